"""Results as JSON Lines, appended as requests finish, and read back to resume a run."""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TextIO

from dsa_backend.offline.errors import InputError
from dsa_backend.offline.prompts import Content, Prompt

_LINE_START = b'{"index": '


@dataclass(frozen=True, slots=True)
class Completion:
    """One line of the output."""

    index: int  # the prompt's place among the prompts, from 0
    prompt: Content  # the text, messages or token ids, as given
    text: str  # without special tokens
    token_ids: list[int]  # with the end token, if one was generated
    finish_reason: str  # "stop" or "length"


class Results:
    """The completions so far, by index, and the stream that new ones go to."""

    def __init__(self, stream: TextIO | None, finished: dict[int, Completion]) -> None:
        self._stream = stream
        self.finished = finished

    def add(self, completion: Completion) -> None:
        self.finished[completion.index] = completion
        if self._stream is not None:
            self._stream.write(json.dumps(asdict(completion), ensure_ascii=False) + "\n")
            self._stream.flush()


@contextlib.contextmanager
def open_results(
    output: str | Path | TextIO | None, prompts: Sequence[Prompt]
) -> Iterator[Results]:
    """Continue an output file, or write to a stream. Any other file is refused and left alone."""
    if not isinstance(output, str | Path):
        yield Results(output, {})
        return
    path = Path(output)
    try:
        stream = path.open("a", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write results to {path}: {error.strerror}") from error
    with stream:
        yield Results(stream, _resume(path, stream, prompts) if path.is_file() else {})


def _resume(path: Path, stream: TextIO, prompts: Sequence[Prompt]) -> dict[int, Completion]:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise InputError(f"another run is writing to {path}") from error
    except OSError:
        pass  # some network file systems have no locks
    data = path.read_bytes()
    lines = data.split(b"\n")
    tail = lines[-1]
    cut_short = _LINE_START.startswith(tail[: len(_LINE_START)]) and not _is_json(tail)
    if cut_short:
        lines.pop()

    finished = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        result = _parse(line)
        if result is None:
            problem = "is not a result of this command"
        elif not 0 <= result.index < len(prompts):
            problem = f"has index {result.index}, but there are {len(prompts)} prompts"
        elif result.prompt != prompts[result.index].content:
            problem = f"answers another prompt than {prompts[result.index].origin}"
        else:
            finished[result.index] = result
            continue
        raise InputError(f"{path}, line {number} {problem}; choose another output file")

    if not cut_short:
        stream.write("\n")
    elif tail:
        stream.truncate(len(data) - len(tail))
    return finished


def _parse(line: bytes) -> Completion | None:
    try:
        record = json.loads(line)
        result = Completion(*(record[field.name] for field in fields(Completion)))
    except (ValueError, KeyError, TypeError):
        return None
    return result if type(result.index) is int else None


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
