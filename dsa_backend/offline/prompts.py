"""Reading and checking prompts: text with one prompt a line, JSON Lines, or Python values."""

import codecs
import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsa_backend.offline.errors import InputError, raise_if_any

Content = str | list[int] | list[dict[str, Any]]

_FIELDS = ("prompt", "messages", "prompt_token_ids")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Not str.splitlines, which also splits at form feeds and Unicode separators inside a prompt.
_LINE_END = re.compile(r"\r*\n|\r")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Prompt:
    content: Content  # text, token ids or chat messages
    origin: str  # where to look, for error messages


def read_prompts(path: Path) -> list[Prompt]:
    """Return the file's prompts, skipping blank lines, or raise with every malformed line."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read prompts from {path}: {error.strerror}") from error
    # Files joined with `cat` have a byte order mark at the start of each part.
    lines = (line.lstrip("\ufeff") for line in _LINE_END.split(_decode(data, path)))
    numbered = [(f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise InputError(f"{path} holds no prompts")
    if not _is_json_lines(path, numbered[0][1]):
        return [Prompt(line, origin) for origin, line in numbered]
    if numbered[0][1].lstrip().startswith("["):
        raise InputError(f"{numbered[0][0]}: found a JSON array; write one JSON object a line")
    return _parse_all(numbered, encoded=True)


def as_prompts(items: Iterable[Any]) -> list[Prompt]:
    """Check Python values: strings, or dictionaries like the lines of a JSON Lines file."""
    if isinstance(items, str | bytes | dict):
        raise InputError("prompts must be a list of prompts, or the pathlib.Path of a prompt file")
    records = [{"prompt": item} if isinstance(item, str) else item for item in items]
    return _parse_all([(f"prompts[{i}]", item) for i, item in enumerate(records)], encoded=False)


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, errors="replace")
        problem = f"not valid {encoding.upper()}"
    else:
        if "\0" not in text:
            return text.removesuffix("\x1a")  # the end-of-file byte that DOS tools append
        before = text.partition("\0")[0]
        problem = "holds a NUL byte, so it is binary, or UTF-16 without a byte order mark"
    line = len(_LINE_END.split(before))
    raise InputError(f"{path}, line {line}: {problem}; save the file as UTF-8")


def _is_json_lines(path: Path, first_line: str) -> bool:
    if path.suffix.lower() in _JSON_SUFFIXES:
        return True
    # Under any other name, the first line must open an object and mention one of our fields.
    names_a_field = any(f'"{field}"' in first_line for field in _FIELDS)
    return first_line.lstrip().startswith("{") and names_a_field


def _parse_all(items: list[tuple[str, Any]], *, encoded: bool) -> list[Prompt]:
    prompts, problems = [], []
    ignored: set[str] = set()
    for origin, item in items:
        try:
            record = _load_json(item) if encoded else item
            prompts.append(Prompt(_content_of(record), origin))
        except InputError as error:
            problems.append(f"{origin}: {error}")
        else:
            ignored.update(str(field) for field in record if field not in _FIELDS)
    raise_if_any(problems)
    if ignored:
        logger.warning("Ignoring these fields of the prompts: %s", ", ".join(sorted(ignored)))
    return prompts


def _load_json(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at column {error.colno}: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"not usable JSON: {error}") from error


def _content_of(record: Any) -> Content:
    # Tables exported as JSON Lines hold null in the fields that a row does not use.
    given = [f for f in _FIELDS if record.get(f) is not None] if isinstance(record, dict) else []
    if len(given) != 1:
        found = f"; it has {' and '.join(given)}" if given else ""
        raise InputError(f"expected an object with exactly one of {', '.join(_FIELDS)}{found}")
    (field,) = given
    content = record[field]
    if field == "prompt":
        if not isinstance(content, str) or not content:
            raise InputError("prompt must be a string, and not empty")
    elif field == "prompt_token_ids":
        if not _is_list_of(content, int):
            raise InputError("prompt_token_ids must be a list of integers, and not empty")
    elif not _is_list_of(content, dict) or not all(map(_is_message, content)):
        raise InputError("messages must be a list of objects whose role and content are strings")
    else:
        _check_roles(content)
    try:
        # The round trip leaves what a resumed run will read back from the output file.
        return json.loads(json.dumps(content, ensure_ascii=False).encode())
    except UnicodeEncodeError as error:
        raise InputError(f"{field} holds half of a surrogate pair") from error
    except TypeError as error:
        raise InputError(f"{field}: {error}") from error


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)


def _is_message(message: dict[str, Any]) -> bool:
    has_body = isinstance(message.get("content"), str) or bool(message.get("tool_calls"))
    return isinstance(message.get("role"), str) and has_body


def _check_roles(messages: list[dict[str, Any]]) -> None:
    """Chat templates skip a message whose role they do not know, without a word."""
    for message in messages:
        if message["role"] not in _ROLES:
            raise InputError(f"role must be one of {', '.join(_ROLES)}, not {message['role']!r}")
