"""Reading the user's text: a file, a folder of files, or strings."""

import contextlib
import gzip
import hashlib
import heapq
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from dsa_backend.offline.errors import InputError

Texts = str | Path | Iterable[str]

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def sample_documents(texts: Texts, characters: int, longest: int) -> list[str]:
    """Return distinct documents in a shuffled order, of `characters` in all if there are so many.

    The order is that of their hashes, so it does not depend on file names, and a corpus of any size
    passes through in bounded memory. A document is cut into pieces of at most `longest` characters.
    """
    kept: dict[int, str] = {}
    ranks: list[int] = []  # a heap, whose top is the first to go
    total = 0
    for piece in _pieces(texts, longest):
        digest = hashlib.blake2b(piece.encode(), digest_size=16).digest()
        if piece.isspace() or (rank := int.from_bytes(digest)) in kept:
            continue
        kept[rank] = piece
        heapq.heappush(ranks, rank)
        total += len(piece)
        while total - len(kept[ranks[0]]) >= characters:
            total -= len(kept.pop(heapq.heappop(ranks)))
    return [kept[rank] for rank in sorted(kept, reverse=True)]


def _pieces(texts: Texts, longest: int) -> Iterator[str]:
    if not isinstance(texts, str | Path):
        for number, text in enumerate(texts):
            yield from _cut(_checked(text, f"text {number}"), longest)
        return
    for path in _files(Path(texts)):
        with _opened(path) as stream:
            if path.name.lower().removesuffix(".gz").endswith(_JSON_LINES):
                for number, line in enumerate(stream, 1):
                    if not line.isspace():
                        yield from _cut(_text_field(line, f"{path}, line {number}"), longest)
                continue
            while piece := stream.read(longest):
                if "\0" in piece:
                    raise InputError(f"{path} is not a text file: it holds NUL characters")
                yield piece


def _files(path: Path) -> Iterator[Path]:
    """Hidden files and folders, such as .git, are not the user's text."""
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from _files(child)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            yield io.TextIOWrapper(raw, encoding)
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8: {error}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read text from {path}: {error}") from error


def _text_field(line: str, origin: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not valid JSON ({error})") from error
    if not isinstance(record, dict) or "text" not in record:
        raise InputError(f'{origin}: expected an object with a "text" field')
    # Exported tables hold null for an empty cell.
    return "" if record["text"] is None else _checked(record["text"], f"{origin}: the text")


def _checked(text: object, origin: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{origin} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"{origin} holds half of a surrogate pair") from error
    return text


def _cut(text: str, longest: int) -> Iterator[str]:
    return (text[first : first + longest] for first in range(0, len(text), longest))
