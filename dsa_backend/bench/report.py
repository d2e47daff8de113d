"""Redraws the published results: `python -m dsa_backend.bench.report [DOCS_FOLDER]`.

From benchmarks.json and development/targets.csv it draws benchmarks.svg, and rewrites the marked
parts of the folder's pages and of the README beside it:

    <!-- results: begin -->the chart and the table of every row<!-- results: end -->
    <!-- ratio: GLOB ... -->these rows' ratios, lowest to highest<!-- end -->
    <!-- wall: GLOB ... -->the same for engine rows, by the wall clock<!-- end -->
"""

import argparse
import csv
import fnmatch
import io
import re
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table

from dsa_backend.bench import results
from dsa_backend.bench.cases import NAMES
from dsa_backend.bench.results import Row

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"

_RESULTS = re.compile(f"{BEGIN}.*?{END}", re.DOTALL)
_RATIO = re.compile(r"(<!-- (ratio|wall): ([^>]*) -->)[^<]*(<!-- end -->)")
_AHEAD, _BEHIND = "#2f7ed8", "#e08a3c"


def redraw(docs: Path) -> None:
    rows, wanted = load(docs)
    pages = rewritten(docs, rows, wanted)
    (docs / "benchmarks.svg").write_text(chart(rows, wanted), encoding="utf-8")
    for page, text in pages.items():
        page.write_text(text, encoding="utf-8")


def load(docs: Path) -> tuple[list[Row], dict[str, float]]:
    order = {name: place for place, name in enumerate(NAMES)}
    rows = results.load(docs / "benchmarks.json")
    rows.sort(key=lambda row: order.get(row["case"], len(order)))
    with (docs / "development/targets.csv").open(encoding="utf-8-sig", newline="") as file:
        try:
            return rows, {line["case"]: float(line["target"]) for line in csv.DictReader(file)}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{file.name} needs the columns case and target") from error


def rewritten(docs: Path, rows: list[Row], wanted: Mapping[str, float]) -> dict[Path, str]:
    """The new text of each page that is out of date."""
    paths = [*docs.resolve().parent.glob("README.md"), *docs.rglob("*.md")]
    pages = {path: path.read_text(encoding="utf-8") for path in paths}
    if not _RESULTS.search(pages.get(docs / "performance.md", "")):
        raise ValueError(f"{docs / 'performance.md'} needs the lines {BEGIN} and {END}")
    section = f"{BEGIN}\n![Speed relative to the fastest peer](benchmarks.svg)\n\n"
    section += f"{table(rows, wanted)}\n{END}"

    def fill(text: str) -> str:
        text = _RESULTS.sub(lambda _: section, text)
        return _RATIO.sub(lambda found: found[1] + _span(rows, found[2], found[3]) + found[4], text)

    return {path: new for path, text in pages.items() if (new := fill(text)) != text}


def table(rows: list[Row], wanted: Mapping[str, float]) -> str:
    figures = ("Ours, µs", "Peer, µs", "Floor, µs", "Ratio", "Target")
    columns = (Column(name, justify="right") for name in figures)
    grid = Table("Case", *columns, "Fastest peer", "GPU", "Commit", box=box.MARKDOWN)
    for row in rows:
        ratio, target = _ratio(row), wanted.get(row["case"])
        missed = ratio is not None and target is not None and ratio < target
        grid.add_row(
            f"`{row['case']}`",
            *map(_time, (row["us"], row["peer_us"], row["floor_us"])),
            "" if ratio is None else f"{ratio:.2f}",
            "" if target is None else f"{target:.2f}{' (missed)' * missed}",
            row["peer"] or "",
            _card(row),
            row["commit"][:7],
        )
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, markup=False).print(grid)
    return text.getvalue().strip()


def _card(row: Row) -> str:
    """H100, for "NVIDIA H100 80GB HBM3"."""
    return row["gpu"].removeprefix("NVIDIA ").removesuffix(" 80GB HBM3")


def chart(rows: list[Row], wanted: Mapping[str, float]) -> str:
    """One bar for each case that has a target and a peer."""
    bars = {row["case"]: ratio for row in rows if row["case"] in wanted and (ratio := _ratio(row))}
    names, ratios, marks = list(bars), list(bars.values()), [wanted[name] for name in bars]
    gpus = ", ".join(sorted(set(map(_card, rows))))
    # Text stays text, and the same rows give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8}):
        figure = Figure((8, 1 + 0.17 * len(bars)), layout="constrained")
        axes = figure.subplots()
        axes.barh(names, ratios, color=[_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios])
        axes.scatter(marks, names, marker="|", color="black", label="target")
        for place, (ratio, mark) in enumerate(zip(ratios, marks, strict=True)):
            axes.text(max(ratio, mark) + 0.05, place, f"{ratio:.2f}", va="center")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(title=f"Speed relative to the fastest peer, on {gpus}", ylim=(len(bars), -1))
        axes.margins(x=0.08)
        axes.tick_params(top=True, labeltop=True)
        axes.legend()
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _span(rows: list[Row], kind: str, patterns: str) -> str:
    ratios, ratio_of = [], _ratio if kind == "ratio" else _wall_ratio
    for pattern in patterns.split():
        named = [row for row in rows if fnmatch.fnmatch(row["case"], pattern)]
        if not (found := [ratio for row in named if (ratio := ratio_of(row))]):
            raise ValueError(f"no recorded ratio matches {pattern}")
        ratios += found
    ends = (f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in (min(ratios), max(ratios)))
    return " to ".join(dict.fromkeys(ends))


def _ratio(row: Row) -> float | None:
    return None if row["peer_us"] is None else row["peer_us"] / row["us"]


def _wall_ratio(row: Row) -> float | None:
    return row["wall_us"][1] / row["wall_us"][0] if "wall_us" in row else None


def _time(us: float | None) -> str:
    return "" if us is None else f"{us:,.{int(us < 100)}f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", nargs="?", type=Path, default=Path("docs"))
    try:
        redraw(parser.parse_args().docs)
    except (ValueError, OSError) as error:
        parser.error(str(error))
