"""Redraws the published results: `python -m dsa_backend.bench.report [DOCS_FOLDER]`.

It reads benchmarks.json, then writes benchmarks.svg and the marked part of performance.md.
"""

import argparse
import html
import math
from pathlib import Path

from dsa_backend.bench import results
from dsa_backend.bench.cases import NAMES, TARGETS
from dsa_backend.bench.results import Row

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"

_LABELS, _PLOT, _ROW, _TOP = 250, 480, 17, 62
_AHEAD, _BEHIND, _INK = "#2f7ed8", "#e08a3c", "#24292f"


def redraw(docs: Path) -> None:
    order = {name: place for place, name in enumerate(NAMES)}
    rows = results.load(docs / "benchmarks.json")
    rows.sort(key=lambda row: order.get(row["case"], len(order)))
    page = docs / "performance.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}")
    (docs / "benchmarks.svg").write_text(chart(rows), encoding="utf-8")
    page.write_text(f"{before}{BEGIN}\n{table(rows)}\n{END}{after}", encoding="utf-8")


def table(rows: list[Row]) -> str:
    lines = [
        "![Speed relative to the fastest peer](benchmarks.svg)",
        "",
        "| Case | Ours, µs | Peer, µs | Floor, µs | Ratio | Target | Fastest peer | GPU | Commit |",
        "|---|--:|--:|--:|--:|--:|---|---|---|",
    ]
    for row in rows:
        ratio, target = _ratio(row), TARGETS.get(row["case"])
        missed = ratio is not None and target is not None and ratio < target
        cells = [
            f"`{row['case']}`",
            *map(_time, (row["us"], row["peer_us"], row["floor_us"])),
            "" if ratio is None else f"{ratio:.2f}",
            "" if target is None else f"{target:.2f}{' (missed)' * missed}",
            row["peer"] or "",
            row["gpu"].removeprefix("NVIDIA "),
            row["commit"][:7],
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """One bar for each case that has a target and a peer."""
    bars = [
        (row["case"], ratio) for row in rows if row["case"] in TARGETS and (ratio := _ratio(row))
    ]
    steps = math.ceil(2 * max([1.0, *(max(ratio, TARGETS[name]) for name, ratio in bars)]))
    unit, bottom = 2 * _PLOT / steps, _TOP + _ROW * len(bars)
    width, height = _LABELS + _PLOT + 60, bottom + 12
    gpus = ", ".join(sorted({row["gpu"] for row in rows}))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="11" fill="{_INK}">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(10, 20, f"Speed relative to the fastest peer, on {gpus}", 'font-size="14"'),
        _text(10, 36, "Longer is faster. A black tick marks each target."),
    ]
    for step in range(steps + 1):
        x = _LABELS + step * unit / 2
        parts.append(_line(x, _TOP - 4, bottom, "#777" if step == 2 else "#ddd"))
        parts.append(_text(x, _TOP - 8, f"{step / 2:g}", 'text-anchor="middle"'))
    for place, (name, ratio) in enumerate(bars):
        y, target = _TOP + place * _ROW, TARGETS[name]
        parts += [
            _text(_LABELS - 8, y + 11, name, 'text-anchor="end"'),
            f'<rect x="{_LABELS}" y="{y + 2}" width="{ratio * unit:.1f}" height="{_ROW - 5}" '
            f'fill="{_AHEAD if ratio >= 1 else _BEHIND}"/>',
            _line(_LABELS + target * unit, y, y + _ROW - 1, "black"),
            _text(_LABELS + max(ratio, target) * unit + 5, y + 11, f"{ratio:.2f}"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def _ratio(row: Row) -> float | None:
    return None if row["peer_us"] is None else row["peer_us"] / row["us"]


def _time(us: float | None) -> str:
    return "" if us is None else f"{us:,.{int(us < 100)}f}"


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{html.escape(words)}</text>'


def _line(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}" stroke="{colour}"/>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", nargs="?", type=Path, default=Path("docs"))
    try:
        redraw(parser.parse_args().docs)
    except (ValueError, OSError) as error:
        parser.error(str(error))
