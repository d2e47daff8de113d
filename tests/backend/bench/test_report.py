"""The chart, table and figures that are drawn from the recorded results."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dsa_backend.bench import cases, report, results
from tests.backend.bench.test_bench import row

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def docs(tmp_path):
    docs = tmp_path / "docs"
    (docs / "development").mkdir(parents=True)
    (docs / "development/targets.csv").write_text("case,target\nfast/a,1.1\nfast/b,2.5\n")
    for new in (row("fast/a"), row("fast/b", us=7.5), row("old", peer_us=None)):
        results.save(docs / "benchmarks.json", new)
    (docs / "performance.md").write_text(f"above\n{report.BEGIN}\nstale\n{report.END}\nbelow\n")
    return docs


def test_redrawing_replaces_only_the_marked_parts(docs):
    readme = docs.parent / "README.md"
    marked = "is <!-- ratio: fast/* -->{}<!-- end --> and <!-- ratio: fast/b -->{}<!-- end -->.\n"
    readme.write_text(marked.format("9\xd7", ""))
    report.redraw(docs)
    assert readme.read_text() == marked.format("1.50\xd7 to 2.00\xd7", "2.00\xd7")
    text = re.sub(" +", " ", (docs / "performance.md").read_text())
    assert text.startswith("above\n") and text.endswith("|\n" + report.END + "\nbelow\n")
    assert "| `fast/a` | 10.0 | 15.0 | 5.0 | 1.50 | 1.10 | FlashMLA | H200 |" in text
    assert "| 2.00 | 2.50 (missed) |" in text and "stale" not in text
    labels = {element.text for element in ElementTree.parse(docs / "benchmarks.svg").iter()}
    assert {"fast/a", "1.50", "2.00"} <= labels and "old" not in labels


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("performance.md", "no markers", "needs the lines"),
        ("other.md", "<!-- ratio: old --><!-- end -->", "no recorded ratio matches old"),
        ("development/targets.csv", "name,ratio\na,1\n", "needs the columns case and target"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(docs, name, text, message):
    (docs / name).write_text(text)
    before = {path: path.read_text() for path in docs.rglob("*.*")}
    with pytest.raises(ValueError, match=message):
        report.redraw(docs)
    assert {path: path.read_text() for path in docs.rglob("*.*")} == before


def test_the_targets_are_those_of_the_cases():
    named = {name for name in cases.NAMES if not name.startswith("stress/")}
    assert named <= set(report.load(DOCS)[1])


def test_an_engine_row_is_quoted_by_either_clock(docs):
    results.save(docs / "benchmarks.json", row("engine", us=2, peer_us=6) | {"wall_us": [10, 8]})
    readme = docs.parent / "README.md"
    readme.write_text("a <!-- ratio: engine --><!-- end --> <!-- wall: engine --><!-- end -->")
    report.redraw(docs)
    assert re.findall(r"\d\.\d+", readme.read_text()) == ["3.00", "0.80"]


def test_the_published_figures_are_the_recorded_ones():
    assert not report.rewritten(DOCS, *report.load(DOCS)), "run python -m dsa_backend.bench.report"
