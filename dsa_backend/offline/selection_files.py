"""The selections of a results file: one file a sample, in a folder beside it.

A sample's file is whole before its line is written, so at worst a kill leaves a file unused.
"""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from dsa_backend.offline.errors import InputError, naming

if TYPE_CHECKING:
    from dsa_backend.selections import Selections


def save(selections: "Selections", results: Path, index: int, sample: int) -> str:
    """Return its path from the results' folder."""
    # The lines of a results file that was renamed still name the files that are here.
    name = f"{results.name}.selections/{index}-{sample}-{secrets.token_hex(4)}.safetensors"
    path = results.parent / name
    with naming(str(path)):
        path.parent.mkdir(exist_ok=True)
        selections.save(path)
    return name


def locate(name: object, results: Path) -> str:
    """Return the path that a line's `name` stands for, from any working folder."""
    path = results.absolute().parent / str(name)
    if not path.is_file():
        raise InputError(
            f"{results} names the selections {name}, which are missing; put them back, or delete "
            "that line to generate it again"
        )
    return str(path)
