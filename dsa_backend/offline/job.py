"""What each line asks of an engine, and the result that its samples make."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

from dsa_backend.offline.encoding import check_length, check_lengths, check_sampling, encode
from dsa_backend.offline.engine import Engine, Sampling
from dsa_backend.offline.errors import InputError, noting, raise_if_any
from dsa_backend.offline.line_options import Options, sampling_of
from dsa_backend.offline.openai_batch import CHECKPOINT_OPTIONS, BatchLine
from dsa_backend.offline.prompts import Prompt
from dsa_backend.offline.results import BatchResult, Results, completion_of
from dsa_backend.offline.samples import Sample, seeds
from dsa_backend.offline.settings import Settings, as_stored, with_sampling

logger = logging.getLogger(__name__)


class Job:
    """A bad line of our own stops the job before it starts. One of OpenAI's gets an error row."""

    def __init__(
        self, prompts: Sequence[Prompt], defaults: Options, identity: Settings, names: Any = None
    ) -> None:
        sampling_of({"temperature": 1.0}, defaults)  # name a bad default once, not for each line
        self._prompts, self._defaults = prompts, defaults
        self._names = [names] if isinstance(names, str) else list(names or ())
        self._model = str(self._names[0] if self._names else identity.get("model"))
        self._samplings: dict[int, Sampling] = {}
        self._lines: dict[int, BatchLine] = {}
        self.errors: dict[int, BatchResult] = {}
        self.settings: list[Settings] = []
        self.keys: list[tuple[int, int]] = []  # of every result: its line and its sample
        known: dict[str, tuple[Sampling, Settings]] = {}  # most lines have the same options
        problems, shared = list[str](), dict(identity)
        for name, value in defaults.items():
            if name in CHECKPOINT_OPTIONS or value != getattr(Sampling, name):
                shared |= as_stored({name: value})
        for index, prompt in enumerate(prompts):
            if prompt.url is not None:
                self.settings.append(shared | {"request": _digest([prompt.url, prompt.content])})
                self.keys.append((index, 0))
                continue
            with noting(problems, prompt.origin):
                if (key := repr(prompt.options)) not in known:
                    sampling = sampling_of(defaults, prompt.options)
                    known[key] = sampling, with_sampling(identity, sampling, prompt.options)
                self._samplings[index], settings = known[key]
                self.settings.append(settings)
                self.keys += [(index, number) for number in range(self._samplings[index].n)]
        raise_if_any(problems)

    def prepare(self, engine: Engine, results: Results) -> list[Sample]:
        """Return the samples that are missing, and start the engine if there are any."""
        samples = self._own_samples(engine, results)
        self._read_batch_lines(engine, results)
        if samples or self._lines:
            engine.start()  # a small cache lowers its limit
        check_lengths(engine, {self._prompts[s.index].origin: s.prompt_ids for s in samples})
        for index, line in list(self._lines.items()):
            try:
                check_length(engine, max(len(sample.prompt_ids) for sample in line.samples))
                samples += line.samples
            except InputError as error:
                self._refuse(index, str(error))
        return samples

    def finish(self, sample: Sample, results: Results) -> None:
        index, prompt = sample.index, self._prompts[sample.index]
        if prompt.url is None:
            if sample.finish_reason == "refused":
                raise InputError(f"{prompt.origin}: {sample.text}")
            results.add(index, completion_of(prompt, sample, self.settings[index]))
            sample.selections = None  # they are large, and may now be in a file
        elif index in self.errors:
            pass
        elif sample.finish_reason == "refused":
            self._refuse(index, sample.text)
        else:
            self._lines[index].unfinished -= 1
            if self._lines[index].unfinished == 0:
                body = self._lines.pop(index).response(self._id(index), self._model)
                results.add(index, self._row(index, 200, body))

    def add_errors(self, results: Results) -> None:
        """They come last, where the next run can take them off and try their lines again."""
        for index, row in sorted(self.errors.items()):
            results.add(index, row)

    def _own_samples(self, engine: Engine, results: Results) -> list[Sample]:
        samples, problems = [], list[str]()
        for index, sampling in self._samplings.items():
            prompt = self._prompts[index]
            own = enumerate(seeds(sampling, None if "seed" in prompt.options else index))
            if missing := [(n, seed) for n, seed in own if (index, n) not in results.finished]:
                with noting(problems, prompt.origin):
                    check_sampling(engine, sampling)
                    results.check(sampling)
                    ids = encode(engine, prompt.content, sampling)
                    samples += [Sample(index, n, ids, sampling, seed) for n, seed in missing]
        raise_if_any(problems)
        return samples

    def _read_batch_lines(self, engine: Engine, results: Results) -> None:
        asked = {
            index: str(prompt.content.get("model") or "")
            if isinstance(prompt.content, dict)
            else ""
            for index, prompt in enumerate(self._prompts)
            if prompt.url is not None
        }
        served = {"", self._model, *self._names}
        # OpenAI allows one model a file, so a lone name is only the file's word for ours.
        if len(named := set(asked.values()) - {""}) == 1 and not (self._names or named <= served):
            logger.warning("The requests name %s, and are answered by %s", *named, self._model)
            served |= named
        for index, name in asked.items():
            if (index, 0) in results.finished:
                continue
            if name not in served:
                self._refuse(index, f"model is {name}, but this run serves {self._model}", 404)
                continue
            try:
                self._lines[index] = BatchLine(engine, index, self._prompts[index], self._defaults)
            except InputError as error:
                self._refuse(index, str(error))
        if any(line.leaves_calls for line in self._lines.values()):
            logger.warning(
                "Without vLLM's --tool-call-parser, tool calls stay in `content` as text"
            )

    def _refuse(self, index: int, message: str, status: int = 400) -> None:
        if not self.errors:
            logger.warning("%s gets an error row: %s", self._prompts[index].origin, message)
        code = "model_not_found" if status == 404 else "invalid_request"
        error = {"code": code, "message": message}
        body = {"error": error | {"type": "invalid_request_error", "param": None}}
        self.errors[index] = self._row(index, status, body, error)

    def _row(self, index: int, status: int, body: Any, error: Any = None) -> BatchResult:
        id, custom_id = self._id(index), self._prompts[index].id
        response = {"status_code": status, "request_id": id, "body": body}
        return BatchResult(f"batch_req_{id}", custom_id, response, error, self.settings[index])

    def _id(self, index: int) -> str:
        return _digest([self._prompts[index].id, self.settings[index]])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]
