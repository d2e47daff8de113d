"""The results file: `{"rows": [...]}`, with one row for each case."""

import json
import subprocess
from pathlib import Path
from typing import NotRequired, TypedDict


class Row(TypedDict):
    case: str
    gpu: str
    commit: str
    us: float
    peer: str | None
    peer_us: float | None
    floor_us: float | None
    # An engine's two clocks, as [ours, the peer's]. `us` is the GPU's in decode, else the wall's.
    gpu_us: NotRequired[list[float]]
    wall_us: NotRequired[list[float]]


def load(path: Path) -> list[Row]:
    try:
        rows = json.loads(path.read_text())["rows"]
        for row in rows:
            if missing := Row.__required_keys__ - row.keys():
                raise ValueError(f"a row lacks {', '.join(sorted(missing))}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a benchmark results file ({error!r})") from error
    return list(rows)


def save(path: Path, row: Row) -> None:
    """Add the row, in place of an earlier one for its case. An interruption loses nothing."""
    rows = {old["case"]: old for old in (load(path) if path.exists() else [])} | {row["case"]: row}
    lines = ",\n".join(f"  {json.dumps(kept)}" for kept in rows.values())
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(f'{{"rows": [\n{lines}\n]}}\n')
    partial.replace(path)


def current_commit() -> str | None:
    """The commit of the checkout that this file is tracked in, if there is one."""
    here = Path(__file__)

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(here.parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        git("ls-files", "--error-unmatch", here.name)
        return git("rev-parse", "--short", "HEAD")
    except (OSError, subprocess.CalledProcessError):
        return None
