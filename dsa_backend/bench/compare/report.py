"""A comparison's outcome, as tables and as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from dsa_backend.bench.compare.agreement import Agreement
from dsa_backend.bench.compare.measurement import Speed

_VERDICTS = {
    "agrees": "Agrees: every mean difference is within its limit.",
    "agrees_untested": "Agrees, but the selection is untested: no context reaches twice top-k.",
    "differs": "DIFFERS: a mean difference is clearly above its limit, or is not a number.",
    "unjudged": "No verdict: the baseline is meant to compute something else.",
}
_SPEEDS = {
    "first_token_seconds": ("Time to first token, ms", 1000),
    "tokens_per_second": ("Decode alone, tokens/s", 1),
    "batched_tokens_per_second": ("Decode in one batch, tokens/s", 1),
}


@dataclass(frozen=True)
class Report:
    model: str
    engine: str
    baseline: str
    prompts: int
    longest_context: int
    dense_context: int | None  # None if the model selects nothing
    agreement: list[Agreement]
    speed: Speed
    baseline_speed: Speed
    verdict: str

    def as_json(self) -> str:
        """Figures that are not finite become null."""
        values = json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)
        return json.dumps(values, indent=2) + "\n"

    def show(self, stream: TextIO) -> None:
        console = Console(file=stream, markup=False, highlight=False, soft_wrap=True)
        console.width = max(console.width, 100)
        console.print(f"{self.model}: {self.engine} against {self.baseline}")
        console.print(f"Prompts: {self.prompts}; longest context: {self.longest_context:,} tokens")
        console.print(self._agreement_table(), self._speed_table(), _VERDICTS[self.verdict])

    def _agreement_table(self) -> Table:
        is_judged = self.verdict != "unjudged"
        table = _table(
            *("Phase", "Context", "Tokens", "Same top\ntoken", "Perplexity", "Baseline's"),
            *("Log-prob.\nmean diff.", "Largest", "Baseline\nfrom itself"),
            *["Limit"] * is_judged,
        )
        for row in self.agreement:
            side = ">" if row.beyond_top_k else "<="
            table.add_row(
                row.phase,
                f"{side}{self.dense_context:,}" if self.dense_context else "any",
                f"{row.tokens:,}",
                f"{row.same_top_token:.1%}",
                f"{row.perplexity:.5g}",
                f"{row.baseline_perplexity:.5g}",
                f"{row.mean_difference:.4f}{'!' * (is_judged and row.exceeds_limit)}",
                f"{row.max_difference:.3f}",
                f"{row.baseline_difference:.4f}",
                *[f"{row.limit:.4f}"] * is_judged,
            )
        return table

    def _speed_table(self) -> Table:
        table = _table("", "Ours", "Baseline", "Speed-up")
        for name, (title, unit) in _SPEEDS.items():
            ours, theirs = getattr(self.speed, name), getattr(self.baseline_speed, name)
            cells = [f"{unit * value:,.1f}" if value else "-" for value in (ours, theirs)]
            if ours and theirs:
                cells.append(
                    f"{theirs / ours if name.endswith('_seconds') else ours / theirs:.2f}x"
                )
            if ours or theirs:
                table.add_row(title, *cells)
        return table


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for title in others:
        table.add_column(title, justify="right")
    return table
