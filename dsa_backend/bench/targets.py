"""Reads ratios to reach, which developers keep outside the package: a CSV of `case,target`."""

import csv
from pathlib import Path


def load(path: Path) -> dict[str, float]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            return {row["case"]: float(row["target"]) for row in csv.DictReader(file)}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} needs the columns case and target ({error!r})") from error
