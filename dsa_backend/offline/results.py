"""Results as JSON Lines, appended as requests finish, and read back to resume a run."""

import contextlib
import fcntl
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from dsa_backend.offline import selection_files
from dsa_backend.offline.engine import Logprobs, Sampling
from dsa_backend.offline.errors import InputError, naming
from dsa_backend.offline.prompts import Content, Prompt
from dsa_backend.offline.samples import Likeliest, Sample, finite, likeliest
from dsa_backend.offline.settings import Settings, differences

if TYPE_CHECKING:
    from dsa_backend.selections import Selections

_STARTS = (b'{"index": ', b'{"id": "batch_req_')

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Completion:
    """One line of the output, which leaves out the fields that are None."""

    index: int  # the prompt's place among the prompts, from 0
    prompt: Content  # the text, messages or token ids, as given
    text: str  # without special tokens or the stop text
    token_ids: list[int]  # with the end token, if one was generated
    finish_reason: str  # "stop" or "length"
    # What made it. Release 0.1.0 did not record this.
    settings: Settings | None = field(default=None, compare=False, repr=False)
    id: Any = None  # the line's own
    sample: int | None = None  # from 0, where n is above 1
    prompt_token_ids: list[int] | None = None  # with log-probabilities or selections
    logprobs: list[float] | None = None
    top_logprobs: list[Likeliest] | None = None
    prompt_logprobs: list[float | None] | None = None  # the first token has none
    prompt_top_logprobs: list[Likeliest | None] | None = None
    # With an output file, the path of theirs. A line gives it from the output's folder.
    selections: "Selections | str | None" = field(default=None, compare=False)


def completion_of(prompt: Prompt, sample: Sample, settings: Settings) -> Completion:
    sampling, prompt_ids = sample.sampling, sample.prompt_ids
    asked = _scores(sampling.logprobs, sample.token_ids, sample.logprobs)
    of_prompt = _scores(sampling.prompt_logprobs, prompt_ids[1:], sample.prompt_logprobs)
    asked |= {f"prompt_{name}": [None, *values] for name, values in of_prompt.items()}
    assert sample.finish_reason is not None
    return Completion(
        *(sample.index, prompt.content, sample.text, sample.token_ids, sample.finish_reason),
        settings=settings,
        id=prompt.id,
        sample=sample.number if sampling.n > 1 else None,
        prompt_token_ids=prompt_ids if asked or sampling.selections else None,
        selections=sample.selections,
        **asked,
    )


def _scores(count: int | None, token_ids: list[int], positions: list[Logprobs]) -> dict[str, Any]:
    if count is None:
        return {}
    logprobs = [finite(p[token].logprob) for token, p in zip(token_ids, positions, strict=True)]
    if count == 0:
        return {"logprobs": logprobs}
    return {"logprobs": logprobs, "top_logprobs": [likeliest(p, count) for p in positions]}


@dataclass(frozen=True, slots=True)
class BatchResult:
    """The row of OpenAI's batch output that answers one line of its input."""

    id: str
    custom_id: str
    response: dict[str, Any]  # status_code, request_id and body
    error: dict[str, str] | None  # code and message
    settings: Settings = field(compare=False, repr=False)
    sample = selections = None  # no fields: a row holds all of its line's samples


Result = Completion | BatchResult


class Results:
    """The results so far, and the stream that new ones go to. Only a regular file has a `path`."""

    def __init__(self, stream: TextIO | None, path: Path | None = None) -> None:
        self._stream, self._path = stream, path
        self.finished: dict[tuple[int, int], Result] = {}  # by index and sample

    def check(self, sampling: Sampling) -> None:
        if sampling.selections and self._stream is not None and self._path is None:
            raise InputError("selections are stored beside the results, so --output must be a file")

    def add(self, index: int, result: Result) -> None:
        if self._path is not None and not isinstance(result.selections, str | None):
            name = selection_files.save(result.selections, self._path, index, result.sample or 0)
            result = replace(result, selections=name)
        self.keep(index, result)
        record = {f.name: getattr(result, f.name) for f in fields(result)}
        if isinstance(result, Completion):
            record = {name: value for name, value in record.items() if value is not None}
        if self._stream is not None:
            with naming(getattr(self._stream, "name", None)):
                self._stream.write(json.dumps(record, ensure_ascii=False) + "\n")
                self._stream.flush()

    def keep(self, index: int, result: Result) -> None:
        """Take a result as its line has it, without writing."""
        if self._path is not None and result.selections is not None:
            path = selection_files.locate(result.selections, self._path)
            result = replace(result, selections=path)
        self.finished[index, result.sample or 0] = result


@contextlib.contextmanager
def open_results(
    output: str | Path | TextIO | None, prompts: Sequence[Prompt], settings: Sequence[Settings]
) -> Iterator[Results]:
    """Continue an output file, or write to a stream. Any other file is refused and left alone."""
    if not isinstance(output, str | Path):
        yield Results(output)
        return
    path = Path(output)
    try:
        stream = path.open("a", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write results to {path}: {error.strerror}") from error
    try:
        with naming(str(path)):
            resumed = _resume(path, stream, prompts, settings) if path.is_file() else None
        yield resumed or Results(stream)
    finally:
        with naming(str(path)):
            stream.close()


def _resume(
    path: Path, stream: TextIO, prompts: Sequence[Prompt], settings: Sequence[Settings]
) -> Results:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise InputError(f"another run is writing to {path}") from error
    except OSError:
        pass  # some network file systems have no locks
    data = path.read_bytes()
    lines = data.split(b"\n")
    tail = lines[-1]
    if any(start.startswith(tail[: len(start)]) for start in _STARTS) and _is_unfinished(tail):
        lines.pop()  # it was cut short
    while lines and getattr(_parse(lines[-1]), "error", None):
        lines.pop()  # its line is tried again

    results = Results(stream, path)
    indices = {prompt.id: index for index, prompt in enumerate(prompts) if prompt.url is not None}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            index, result = _match(_parse(line), prompts, indices, settings)
        except InputError as error:
            raise InputError(f"{path}, line {number} {error}; choose another output file") from None
        results.keep(index, result)

    if any(result.settings is None for result in results.finished.values()):
        logger.warning("%s has results that do not record their model and options", path)
    if (size := sum(len(line) + 1 for line in lines)) > len(data):
        stream.write("\n")
    elif size < len(data):
        stream.truncate(size)
    return results


def _match(
    result: Result | None,
    prompts: Sequence[Prompt],
    indices: dict[str, int],
    settings: Sequence[Settings],
) -> tuple[int, Result]:
    """Find the line that a result answers."""
    if result is None:
        raise InputError("is not a result of this command")
    if isinstance(result, BatchResult):
        if result.custom_id not in indices:
            raise InputError(f"answers {result.custom_id!r}, which is no request's custom_id")
        index = indices[result.custom_id]
    else:
        if not 0 <= (index := result.index) < len(prompts):
            raise InputError(f"has index {index}, but there are {len(prompts)} prompts")
        prompt = prompts[index]
        if result.prompt != prompt.content or result.id not in (None, prompt.id):
            raise InputError(f"answers another prompt than {prompt.origin}")
        result = replace(result, id=prompt.id)
    count = settings[index].get("n", 1)
    if result.settings is None and count > 1:
        raise InputError(f"is a lone sample, but n is {count}")
    if result.settings is not None and (changes := differences(result.settings, settings[index])):
        raise InputError(f"was made with other settings: {'; '.join(changes)}")
    return index, result


def _parse(line: bytes) -> Result | None:
    try:
        record = json.loads(line)
        kind = BatchResult if "custom_id" in record else Completion
        result = kind(**{f.name: record[f.name] for f in fields(kind) if f.name in record})
    except (ValueError, TypeError, RecursionError):
        return None
    if isinstance(result, BatchResult):
        kinds = map(type, (result.custom_id, result.response, result.settings))
        return result if tuple(kinds) == (str, dict, dict) else None
    is_whole = (
        type(result.index) is int
        and type(result.sample or 0) is int
        and isinstance(result.text, str)
        and isinstance(result.token_ids, list)
        and all(type(token) is int for token in result.token_ids)
        and result.finish_reason in ("stop", "length")
        and isinstance(result.settings, dict | None)
    )
    return result if is_whole else None


def _is_unfinished(line: bytes) -> bool:
    try:
        json.loads(line)
    except RecursionError:
        return False  # no result is nested so deep
    except ValueError:
        return True
    return False
