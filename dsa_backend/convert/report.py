"""What a conversion did, as a table, a JSON file and a plot of the loss."""

from dataclasses import asdict, dataclass
from pathlib import Path

from matplotlib.figure import Figure
from rich.table import Table

from dsa_backend.convert.evaluation import Evaluation
from dsa_backend.convert.folder import write_json
from dsa_backend.convert.options import Options

REPORT, PLOT = "conversion.json", "conversion_loss.png"


@dataclass(frozen=True)
class Report:
    options: Options  # with the defaults filled in
    held_out: Evaluation
    training_seconds: float
    losses: list[float]  # each step's KL divergence, the mean over layers

    def table(self) -> Table:
        result = self.held_out
        table = Table("Keys a query sees", box=None)
        for title in ("Perplexity", "Change", f"Needles found of {result.needles}"):
            table.add_column(title, justify="right")
        table.add_row("all", f"{result.dense.perplexity:.3f}", "", str(result.dense.needles_found))
        for keys, score in result.sparse.items():
            change = score.perplexity / result.dense.perplexity - 1
            cells = (f"{score.perplexity:.3f}", f"{change:+.2%}", str(score.needles_found))
            table.add_row(f"{keys:,}", *cells)
        return table

    def write(self, folder: Path) -> None:
        write_json(folder / REPORT, asdict(self))
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(range(1, len(self.losses) + 1), self.losses, linewidth=1, marker=",")
        axes.set(xlabel="Step", ylabel="KL(attention ‖ indexer), mean over layers", yscale="log")
        axes.grid(which="both", alpha=0.3)
        figure.savefig(folder / PLOT, dpi=120)
