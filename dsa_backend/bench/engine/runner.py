"""One side of a pair: an engine in this process, which prepares a case and times its rounds."""

import contextlib
import functools
import inspect
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from dsa_backend import models, serving
from dsa_backend.bench import released, timing
from dsa_backend.bench.compare.original import link_original
from dsa_backend.bench.engine import contents, host, offload, rank
from dsa_backend.bench.engine.cases import CHUNK, NEW_TOKENS, Case, Engine
from dsa_backend.bench.workloads.lists import union_growth
from dsa_backend.convert.folder import write_json

_TIMED_STEPS, _PROFILED_STEPS = 32, 8
_LONGEST_WARM_UP = 32768
_NEIGHBOURS = (4, 16, 64)
_WATCHED_QUERIES = 256
_WARM_UPS = ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune")


class Runner:
    def __init__(self, engine: Engine, is_ours: bool) -> None:
        self._engine, self._is_ours = engine, is_ours
        self._generator = torch.Generator().manual_seed(0)
        self._requests: list[str] = []
        self._remarks: dict[Case, str] = {}
        self._prepared: Case | None = None

    def start(self) -> None:
        engine, is_random = self._engine, self._engine.folder is None
        if engine.ranks > 1:
            released.register_with_vllm()
            rank.shard_prefills(engine.ranks)
        with tempfile.TemporaryDirectory() as scratch:
            self._llm = LLM(
                str(self._model_folder(Path(scratch))),
                attention_backend="DSA" if self._is_ours else None,
                load_format="dummy" if is_random else "auto",
                skip_tokenizer_init=is_random,
                kv_cache_dtype="fp8" if engine.fp8 else "auto",
                kv_cache_memory_bytes=engine.cache_bytes,
                gpu_memory_utilization=0.01,  # only checked against the free memory
                max_model_len=engine.longest + NEW_TOKENS,
                max_num_seqs=max(engine.batches),
                max_num_batched_tokens=CHUNK,
                enable_prefix_caching=False,
                enable_trace_replay=engine.counts_up,
                language_model_only="text_config" in engine.config,
                compilation_config={"cudagraph_capture_sizes": list(engine.batches)},
                kernel_config=dict.fromkeys(_WARM_UPS, False),
                **offload.options(engine) if engine.offloads_into else {},
            )
            self._text = None if is_random else self._llm.get_tokenizer().encode(engine.text)
        if is_random:
            self._llm.apply_model(contents.randomise_weights)
            is_alike = engine.has_alike_neighbours
            self._llm.apply_model(
                contents.correlate_neighbours if is_alike else contents.separate_tokens
            )

    def prepare(self, case: Case) -> str:
        """Compile what the case needs, and bring its requests to a steady state. Return remarks."""
        if case != self._prepared:
            self._llm.llm_engine.abort_request(self._requests)
            self._requests, self._prepared = [], None
            if case not in self._remarks:
                self._remarks[case] = "; ".join(self._warm_up(case))
            if case.batch is not None and self._engine.offloads_into:
                self._remarks[case] += self._start_offloaded_decodes(case, case.batch)
            elif case.batch is not None:
                self._start_decodes(case, case.batch)
            self._prepared = case
        return self._remarks[case]

    def wall_time(self, case: Case) -> float:
        return self._run(case, _TIMED_STEPS)

    def host_times(self, case: Case) -> dict[str, float]:
        steps = 1 if case.batch is None else _TIMED_STEPS
        return host.profile(lambda: self._run(case, steps), steps)

    def both_times(self, case: Case) -> tuple[float, float]:
        """The wall-clock time under the profiler, and the GPU's time."""
        steps = 1 if case.batch is None else _PROFILED_STEPS
        wall, busy = timing.gpu_busy_microseconds(lambda: self._run(case, steps))
        return wall, busy / steps

    def _warm_up(self, case: Case) -> Iterator[str]:
        yield f"{self._engine.layers} layers"
        if case.batch is not None and self._engine.folder is None:
            return
        length = min(case.prompt, _LONGEST_WARM_UP)
        with _watching_lists(self._engine.layers) as unions:
            self._llm.generate([self._prompt(length)], _options(1), use_tqdm=False)
        if unions:
            means = (statistics.mean(layers) for layers in zip(*unions, strict=True))
            found = (f"{n} list {mean:.2f}" for n, mean in zip(_NEIGHBOURS, means, strict=True))
            yield f"at {length} tokens, neighbours' unions: {', '.join(found)}"

    def _add_requests(self, case: Case, batch: int) -> None:
        engine: Any = self._llm.llm_engine
        self._requests = [f"decode-{case.prompt}-{n}" for n in range(batch)]
        for name in self._requests:
            prompt = self._prompt(case.prompt + (NEW_TOKENS if self._engine.counts_up else 0))
            tokens = prompt["prompt_token_ids"]
            sampling = _options(NEW_TOKENS, trace_decode_token_ids=tokens[case.prompt :] or None)
            engine.add_request(name, prompt | {"prompt_token_ids": tokens[: case.prompt]}, sampling)

    def _start_decodes(self, case: Case, batch: int) -> None:
        engine: Any = self._llm.llm_engine
        self._add_requests(case, batch)
        if self._engine.skips_prefill:
            # Prefill would take longer than all the rest. The scheduler still allots the pages.
            for request in engine.engine_core.engine_core.scheduler.requests.values():
                request.num_computed_tokens = case.prompt - 1
        for _ in range(NEW_TOKENS // 2):
            if len(engine.step()) == batch:
                break
        if self._engine.skips_prefill:
            self._llm.apply_model(contents.randomise_pages)
        self._run(case, _TIMED_STEPS)

    def _start_offloaded_decodes(self, case: Case, batch: int) -> str:
        self._add_requests(case, batch)
        self._run(case, _TIMED_STEPS)
        offload.randomise_pages(self._llm)
        for _ in range(2):  # the first fills the hot buffers
            self._run(case, _TIMED_STEPS)
            ((hits, misses),) = self._llm.apply_model(offload.hits_and_misses)
        return f"; {misses / (hits + misses):.0%} of the selected rows come from the host"

    def _run(self, case: Case, steps: int) -> float:
        """The microseconds of one prompt, or of one of these decode steps."""
        prompts = [self._prompt(case.prompt)] if case.batch is None else []
        torch.accelerator.synchronize()
        started = time.perf_counter()
        if prompts:
            self._llm.generate(prompts, _options(1), use_tqdm=False)
        else:
            decoding = [len(self._llm.llm_engine.step()) for _ in range(steps)][-1]
            if decoding != case.batch:
                raise RuntimeError(f"only {decoding} of {case.batch} requests are decoding")
        torch.accelerator.synchronize()
        return (time.perf_counter() - started) * 1e6 / (1 if prompts else steps)

    def _model_folder(self, scratch: Path) -> Path:
        engine = self._engine
        if engine.folder is None:
            config = engine.config if self._is_ours else engine.dense_config or engine.config
            write_json(scratch / "config.json", config)
        elif self._is_ours:
            return engine.folder
        else:
            family = models.find_family(engine.config["architectures"][0])
            assert family is not None
            link_original(engine.folder, family, scratch)
        return scratch

    def _prompt(self, length: int) -> dict[str, Any]:
        """A passage of the text, or else tokens that count up."""
        vocabulary, text = self._engine.text_config["vocab_size"], self._text
        starts = vocabulary if text is None else len(text) - length + 1
        first = int(torch.randint(starts, (), generator=self._generator))
        if text is None:
            tokens = (torch.arange(first, first + length) % vocabulary).tolist()
        else:
            tokens = text[first : first + length]
        return {"type": "token", "prompt_token_ids": tokens}


def _options(tokens: int, **others: Any) -> SamplingParams:
    return SamplingParams(
        temperature=0,
        max_tokens=tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        **others,
    )


@contextlib.contextmanager
def _watching_lists(layers: int) -> Iterator[list[list[float]]]:
    """Gather the overlap of the last queries' lists in each layer's latest step."""
    unions = list[list[float]]()

    def watched(attend: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(attend).bind(*arguments, **options).arguments
        lists = given["indices"][: given["segments"][-1].rows.stop][-_WATCHED_QUERIES:]
        if len(lists) >= max(_NEIGHBOURS):
            unions.append([union_growth(lists, count) for count in _NEIGHBOURS])
            del unions[:-layers]
        return attend(*arguments, **options)

    names = ("attend_grouped", "attend_latent")
    watchers: Any = {name: functools.partial(watched, getattr(serving, name)) for name in names}
    with mock.patch.multiple(serving, **watchers):
        yield unions
