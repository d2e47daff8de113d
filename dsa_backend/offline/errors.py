"""The error for anything that the user can put right: prompts, options, the model, the output."""

import contextlib
from collections.abc import Iterator, Sequence

_MOST_SHOWN = 10


class InputError(ValueError):
    """A prompt, option, model or output file cannot be used. The message says which, and why."""


def raise_if_any(problems: Sequence[str]) -> None:
    """Report the problems together, so that a file can be repaired in one pass."""
    if not problems:
        return
    shown = list(problems[:_MOST_SHOWN])
    if len(problems) > _MOST_SHOWN:
        shown.append(f"... and {len(problems) - _MOST_SHOWN} more")
    raise InputError("\n".join(shown))


@contextlib.contextmanager
def noting(problems: list[str], origin: str) -> Iterator[None]:
    """Keep a line's problem for `raise_if_any`, and go on."""
    try:
        yield
    except InputError as error:
        problems.append(f"{origin}: {error}")


@contextlib.contextmanager
def naming(file: object) -> Iterator[None]:
    """A failed write, such as one to a full disk, does not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or file
        raise
