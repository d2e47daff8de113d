"""The task: five random digits, stated once among sentences that hold other numbers."""

import random
import string
from typing import NamedTuple

CUE = "The pass key is"
QUESTION = "What is the pass key?"

_NOUNS = "bird boat cat clock dog door field fox hill horse lamp moon river road sky tree wind"
_ADJECTIVES = "big blue bright cold dark dry green old quiet red small soft warm wet yellow"
_VERBS = "finds follows hears hides keeps likes misses passes sees wakes wants watches"
_PLAIN = (
    "The {noun} is {adjective}.",
    "A {adjective} {noun} {verb} the {other}.",
    "{name} {verb} a {noun}.",
    "Is the {noun} {adjective}?",
    "We walk to {name}, then back.",
)
_WITH_NUMBERS = (
    "Room {number} is {adjective}.",
    "{name} has {number} coins.",
    "The {noun} code is {number}.",
)


class Problem(NamedTuple):
    sentences: list[str]
    key: str

    @property
    def prompt(self) -> str:
        return " ".join(self.sentences)

    @property
    def answer(self) -> str:
        return f" {self.key}."


def draw_problem(rng: random.Random, length: int, *, crowded: bool = False) -> Problem:
    """As many whole sentences as fit in `length` bytes. If `crowded`, each holds a number."""
    key = _digits(rng, 5)
    statement = f"{CUE} {key}."
    room = length - len(statement) - len(CUE) - 1
    ending = [QUESTION, CUE] if room > 4 * len(QUESTION) and rng.random() < 0.75 else [CUE]
    room -= len(" ".join(ending)) - len(CUE)
    sentences = []
    while (room := room - len(sentence := _filler(rng, crowded)) - 1) >= 0:
        sentences.append(sentence)
    # If the key often came last, a model would learn to copy from a fixed distance.
    latest = len(sentences) if rng.random() < 0.1 else max(len(sentences) - 1, 0)
    sentences.insert(rng.randint(0, latest), statement)
    return Problem(sentences + ending, key)


def _filler(rng: random.Random, crowded: bool) -> str:
    return rng.choice(_WITH_NUMBERS if crowded else _PLAIN + _WITH_NUMBERS).format(
        noun=rng.choice(_NOUNS.split()),
        other=rng.choice(_NOUNS.split()),
        adjective=rng.choice(_ADJECTIVES.split()),
        verb=rng.choice(_VERBS.split()),
        name="".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7))).title(),
        number=_digits(rng, rng.choice((2, 3, 4, 5, 5, 5))),
    )


def _digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.digits, k=count))
