"""What a `can_implement` function answers: True, or a false value that says why not."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Unsupported:
    reason: str

    def __bool__(self) -> Literal[False]:
        return False


Verdict = Literal[True] | Unsupported
