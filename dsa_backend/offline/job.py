"""What each line asks of an engine, and the result that its samples make."""

from collections.abc import Sequence

from dsa_backend.offline.encoding import check_lengths, check_sampling, encode
from dsa_backend.offline.engine import Engine
from dsa_backend.offline.errors import InputError, raise_if_any
from dsa_backend.offline.line_options import Options, sampling_of
from dsa_backend.offline.prompts import Prompt
from dsa_backend.offline.results import Results, completion_of
from dsa_backend.offline.samples import Sample, seeds
from dsa_backend.offline.settings import Settings, of_sampling


class Job:
    def __init__(self, prompts: Sequence[Prompt], defaults: Options, identity: Settings) -> None:
        self._prompts = prompts
        self._samplings, problems = [], []
        for prompt in prompts:
            try:
                self._samplings.append(sampling_of(defaults, prompt.options))
            except InputError as error:
                problems.append(f"{prompt.origin}: {error}")
        raise_if_any(problems)
        self.settings = [identity | of_sampling(sampling) for sampling in self._samplings]
        self.keys = [(i, n) for i, s in enumerate(self._samplings) for n in range(s.n)]

    def prepare(self, engine: Engine, results: Results) -> list[Sample]:
        """Start the engine, and return the samples that are missing."""
        samples, problems = [], []
        for index, (prompt, sampling) in enumerate(
            zip(self._prompts, self._samplings, strict=True)
        ):
            own = enumerate(seeds(sampling, None if "seed" in prompt.options else index))
            if missing := [(n, seed) for n, seed in own if (index, n) not in results.finished]:
                try:
                    check_sampling(engine, sampling)
                    results.check(sampling)
                    ids = encode(engine, prompt.content, sampling)
                    samples += [Sample(index, n, ids, sampling, seed) for n, seed in missing]
                except InputError as error:
                    problems.append(f"{prompt.origin}: {error}")
        raise_if_any(problems)
        engine.start()
        check_lengths(engine, {self._prompts[s.index].origin: s.prompt_ids for s in samples})
        return samples

    def finish(self, sample: Sample, results: Results) -> None:
        prompt = self._prompts[sample.index]
        if sample.finish_reason == "refused":
            raise InputError(f"{prompt.origin}: {sample.text}")
        results.add(completion_of(prompt, sample, self.settings[sample.index]))
        sample.selections = None  # they are large, and may now be in a file
