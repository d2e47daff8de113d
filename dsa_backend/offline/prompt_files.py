"""The formats of prompt files. Each reader yields records, which `prompts` then checks."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from dsa_backend.offline.errors import InputError

FIELDS = ("prompt", "messages", "prompt_token_ids")
MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} deep"

# Where each record is, and the record or why it cannot be read.
Records = Iterator[tuple[str, Any]]

_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
_SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "tsv"}
# Not str.splitlines, which also splits at form feeds and Unicode separators inside a prompt.
# Files joined with `cat` have a byte order mark at the start of each part.
_LINE_END = re.compile(r"(?:\r{0,2}\n|\r)\ufeff*")
_JSON_START = re.compile(rf'\s*(\[\s*["{{]|\{{.*"({"|".join(FIELDS)}|custom_id)")')
_TABLE_START = re.compile(r'\s*([\w"]*[,;\t])*"?prompt"?([,;\t][\w"]*)*\n', re.IGNORECASE)


class Row(dict[str, str]):
    """The record of a table, in which every value is text."""


def read_records(path: Path, prompt_format: str | None) -> Records:
    if prompt_format not in (None, *FORMATS):
        raise InputError(
            f"prompt_format must be one of {', '.join(FORMATS)}, not {prompt_format!r}"
        )
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    try:
        data = decompress(path.read_bytes()) if decompress else path.read_bytes()
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read prompts from {path}: {reason}") from error
    text = _decode(data, path)
    suffix = Path(path.stem if decompress else path).suffix.lower()
    return FORMATS[prompt_format or _SUFFIXES.get(suffix) or _unnamed(text, path)](text, path)


def _decode(data: bytes, path: Path) -> str:
    try:
        text = _LINE_END.sub("\n", data.decode(json.detect_encoding(data))).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        problem = f"not valid {error.encoding.upper()}"
    else:
        if not (control := re.search("[\0\x1a]", text)):
            return text
        before = text[: control.start()]
        problem = f"holds the control character {control[0]!r}, which is not text"
    line = len(_LINE_END.split(before))
    raise InputError(f"{path}, line {line}: {problem}; save the file as UTF-8 text")


def _unnamed(text: str, path: Path) -> str:
    """Standard input has no suffix, and JSON or a table must not pass for lines of text."""
    if _TABLE_START.match(text):
        raise InputError(f"{path} starts like a table; give --prompt-format csv, tsv or text")
    return "json" if _JSON_START.match(text) else "text"


def _lines(text: str, path: Path) -> Iterator[tuple[str, str]]:
    numbered = enumerate(text.split("\n"), 1)
    return ((f"{path}, line {number}", line) for number, line in numbered if line.strip())


def _read_text(text: str, path: Path) -> Records:
    return ((origin, {"prompt": line}) for origin, line in _lines(text, path))


def _read_json(text: str, path: Path) -> Records:
    if not text.lstrip().startswith("["):
        yield from ((origin, load_json(line)) for origin, line in _lines(text, path))
    elif isinstance(array := load_json(text), InputError):
        line = getattr(array.__cause__, "lineno", 1)
        raise InputError(f"{path}, line {line}: {array}. Plain text needs --prompt-format text")
    else:
        for number, item in enumerate(array, 1):
            yield f"{path}, element {number}", {"prompt": item} if isinstance(item, str) else item


def load_json(text: str) -> Any:
    """Return the value, or else the error, so that a file's problems can be reported together."""
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        return InputError(TOO_DEEP)
    except json.JSONDecodeError as error:
        problem = InputError(f"not valid JSON at column {error.colno}: {error.msg}")
        problem.__cause__ = error
        return problem
    except ValueError as error:
        return InputError(f"not usable JSON: {error}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} appears twice")
        record[key] = value
    return record


def _read_table(text: str, path: Path, *, delimiters: str) -> Records:
    # Spreadsheets write semicolons where the comma is the decimal mark.
    for delimiter in delimiters:
        rows = _rows(text, path, delimiter)
        try:
            origin, header = next(rows)
        except (StopIteration, InputError):
            continue
        names = [name.strip().lower() for name in header]
        if names.count("prompt") == 1:
            break
    else:
        first = text.lstrip().partition("\n")[0][:60]
        raise InputError(f"{path}: the first row must name exactly one column prompt: {first!r}")
    padded = header[names.index("prompt")].startswith(" ")  # as in `id, prompt`
    for origin, row in _rows(text, path, delimiter, skipinitialspace=padded):
        if [cell.strip().lower() for cell in row] == names:
            continue  # files joined with `cat` repeat the header
        if len(row) == len(names):
            yield origin, Row(zip(names, row, strict=True))
        else:
            problem = f"has {len(row)} cells, but the header has {len(names)}"
            yield origin, InputError(f"{problem}; quote a cell with {delimiter!r} or a line break")


def _rows(text: str, path: Path, delimiter: str, **style: Any) -> Iterator[tuple[str, list[str]]]:
    # The module's own limit is below the size of a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, **style)
    origin = f"{path}, line 1"
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield origin, row
            origin = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{origin}: bad quoting: {error}") from error


FORMATS: dict[str, Callable[[str, Path], Records]] = {
    "text": _read_text,
    "json": _read_json,
    "csv": partial(_read_table, delimiters=",;\t"),
    "tsv": partial(_read_table, delimiters="\t,;"),
}
