"""An option is declared once, as a dataclass's field. Its check and its flag follow from that."""

import argparse
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from dsa_backend.offline.errors import InputError
from dsa_backend.offline.prompt_files import load_json

# What a value must be, in words and as a test.
Rule = tuple[str, Callable[[Any], bool]]

COUNT: Rule = ("a positive integer", lambda v: type(v) is int and v > 0)
POSITIVE: Rule = ("finite and above 0", lambda v: is_finite(v) and v > 0)
SWITCH: Rule = ("true or false", lambda v: type(v) is bool)

# How the command line takes an option of each type. Any other is JSON.
_FLAGS: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    int | None: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    str: {},
    str | None: {},
    Sequence[str]: {"action": "extend", "nargs": "+", "metavar": "TEXT"},
    Sequence[int]: {"action": "extend", "nargs": "+", "type": int, "metavar": "ID"},
}


def option(default: Any, summary: str, *rules: Rule) -> Any:
    return field(default=default, metadata={"summary": summary, "rules": rules})


def at_least(low: int) -> Rule:
    return f"an integer of at least {low}", lambda v: type(v) is int and v >= low


def at_most(high: int) -> Rule:
    """It follows a rule that admits only numbers."""
    return f"at most {high}", lambda v: v <= high


def one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda v: v in choices


def number(words: str, accepts: Callable[[Any], bool]) -> Rule:
    return words, lambda v: is_finite(v) and accepts(v)


def is_finite(value: Any) -> bool:
    """In FP32."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and abs(value) < 1e38


def check(name: str, value: Any, *rules: Rule) -> None:
    for words, accepts in rules:
        if not accepts(value):
            raise InputError(f"{name} must be {words}, not {value!r:.80}")


@dataclass(frozen=True)
class Declared:
    """The base of a dataclass whose fields all come from `option`."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            if (value := getattr(self, declared.name)) is not declared.default:
                check(declared.name, value, *declared.metadata["rules"])

    @classmethod
    def add_flags(cls, parser: Any, without: Container[str] = ()) -> None:
        for declared in (f for f in fields(cls) if f.name not in without):
            summary, default = declared.metadata["summary"], declared.default
            parser.add_argument(
                f"--{declared.name.replace('_', '-')}",
                help=summary if default in (None, ()) else f"{summary} (default: {default})",
                default=argparse.SUPPRESS,
                **_FLAGS.get(declared.type, {"type": _json, "metavar": "JSON"}),
            )

    @classmethod
    def given_in(cls, arguments: argparse.Namespace) -> dict[str, Any]:
        """The options whose flags were on the command line."""
        return {f.name: getattr(arguments, f.name) for f in fields(cls) if f.name in arguments}


def _json(text: str) -> Any:
    if isinstance(value := load_json(text), InputError):
        raise argparse.ArgumentTypeError(value)
    return value
