"""Checking prompts, from a file or from Python, before anything is tokenised."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dsa_backend.offline import chat, line_options
from dsa_backend.offline.errors import InputError, noting, raise_if_any
from dsa_backend.offline.prompt_files import (
    FIELDS,
    MAX_DEPTH,
    TOO_DEEP,
    Records,
    Row,
    load_json,
    read_records,
)

Content = str | list[int] | chat.Messages

# About four million tokens of English.
MAX_BYTES = 16 << 20
_USED = {*FIELDS, *line_options.KNOWN, "id", "custom_id"}

logger = logging.getLogger(__name__)


class Prompt(NamedTuple):
    content: Any  # text, token ids or chat messages; or a batch line's body, or why it has none
    origin: str  # where to look, for error messages
    options: line_options.Options
    id: Any
    url: str | None = None  # of a line in OpenAI's batch format


def read_prompts(path: Path, prompt_format: str | None = None) -> list[Prompt]:
    """Return the file's prompts, skipping blank lines, or raise with every malformed one."""
    prompts = _check_all(read_records(path, prompt_format))
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts


def as_prompts(items: Iterable[Any]) -> list[Prompt]:
    """Check Python values: strings, or dictionaries like the lines of a JSON Lines file."""
    if isinstance(items, str | bytes | dict):
        raise InputError("prompts must be a list of prompts, or the pathlib.Path of a prompt file")
    return _check_all(
        (f"prompts[{index}]", {"prompt": item} if isinstance(item, str) else item)
        for index, item in enumerate(items)
    )


def _check_all(records: Records) -> list[Prompt]:
    prompts, problems = [], list[str]()
    ignored: set[str] = set()
    taken: dict[str, str] = {}
    for origin, record in records:
        with noting(problems, origin):
            if _is_batch_line(record):
                prompts.append(_check_batch_line(record, origin, taken))
                continue
            prompts.append(_check(record, origin))
            ignored.update(str(f) for f in record if f not in _USED and record[f] is not None)
    raise_if_any(problems)
    if ignored:
        logger.warning("Ignoring these fields of the prompts: %s", ", ".join(sorted(ignored)))
    return prompts


def _is_batch_line(record: Any) -> bool:
    has = {f for f in record if record[f] is not None} if type(record) is dict else set()
    return has.isdisjoint(FIELDS) and ("body" in has or {"custom_id", "url"} <= has)


def _check_batch_line(record: dict[str, Any], origin: str, taken: dict[str, str]) -> Prompt:
    """Only a line that no error row could name is refused here."""
    if not isinstance(id := _as_stored(record.get("custom_id"), "custom_id"), str):
        raise InputError("a line with a body needs a custom_id, which is a string")
    if taken.setdefault(id, origin) != origin:
        raise InputError(f"custom_id {id!r} is also that of {taken[id]}")
    try:
        body = _as_stored(record.get("body"), "body")
    except InputError as error:
        body = error
    return Prompt(body, origin, {}, id, str(record.get("url")))


def _read_cell(name: str, cell: str) -> Any:
    """A table spells an option as JSON does, but for its text and its TRUE and FALSE."""
    if name not in line_options.KNOWN or (name == "stop" and not cell.startswith('["')):
        return cell or None
    value = load_json(cell.lower() if cell.isalpha() else cell.strip() or "null")
    return cell if isinstance(value, InputError) else value


def _check(record: Any, origin: str) -> Prompt:
    if isinstance(record, InputError):
        raise record
    # Tables exported as JSON Lines hold null in the fields that a row does not use.
    given = [f for f in FIELDS if record.get(f) is not None] if isinstance(record, dict) else []
    if len(given) != 1:
        found = f"; it has {' and '.join(given)}" if given else ""
        raise InputError(f"expected an object with exactly one of {', '.join(FIELDS)}{found}")
    (field,) = given
    if isinstance(record, Row):
        record = {name: _read_cell(name, cell) for name, cell in record.items()}
    stored = {f: _as_stored(value, f) for f, value in record.items() if f in _USED}
    content, options = stored[field], line_options.read_options(stored, is_chat=field == "messages")
    if field == "messages":
        chat.check(content)
    elif field == "prompt":
        if not isinstance(content, str) or not content:
            raise InputError("prompt must be a string, and not empty")
    elif not isinstance(content, list) or set(map(type, content)) != {int}:
        raise InputError("prompt_token_ids must be a list of integers, and not empty")
    return Prompt(content, origin, options, stored.get("id", stored.get("custom_id")))


def _as_stored(value: Any, field: str) -> Any:
    """Return what a resumed run will read back from the output file."""
    if _is_deeper(value, MAX_DEPTH):
        raise InputError(f"{field} is {TOO_DEEP}")
    try:
        data = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{field} holds half of a surrogate pair") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"{field}: {error}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{field} takes {len(data):,} bytes, but the limit is {MAX_BYTES:,}")
    return json.loads(data)


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)
