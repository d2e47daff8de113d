"""Times vLLM with the `DSA` backend beside stock vLLM: `python -m dsa_backend.vllm.bench [CASE]`.

A prefill case is the wall-clock time of one prompt, and a decode case that of one step. Each engine
has a process of its own. They start together and are timed in turns, as far as memory allows.

vLLM's scheduler takes longer over a decode step than the GPU does over 8 small layers, which hides
the backend. So decode has DeepSeek-V3.2's 61 layers, or as many as the GPU can hold the cache of.
"""

import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import dsa_kv_cache

__all__ = ["CASES", "measure", "measure_many"]

_FEWEST_LAYERS, _REAL_LAYERS = 8, 61
_VOCABULARY = 1024
_MODEL = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "vocab_size": _VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "first_k_dense_replace": _REAL_LAYERS,
    "max_position_embeddings": 163840,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_TIMED_STEPS = 32
_NEW_TOKENS = 512  # enough for the warm-up and every round
_PATIENCE = 900  # seconds


@dataclass(frozen=True)
class _Engine:
    heads: int
    fp8: bool
    batch: int
    context: int
    layers: int = _REAL_LAYERS

    @property
    def cache_bytes(self) -> int:
        token_bytes = self.layers * (132 + (656 if self.fp8 else 1152))
        return (self.batch * (self.context + _NEW_TOKENS) + 4096) * token_bytes

    @property
    def gpu_bytes(self) -> int:
        """Weights, activations and the process's own share are a generous estimate."""
        return self.cache_bytes + (3 << 30) + self.heads * (48 << 20) + self.layers * (96 << 20)

    def fitted(self, free_bytes: int) -> "_Engine":
        depths = (replace(self, layers=n) for n in range(self.layers, _FEWEST_LAYERS, -1))
        fitting = (engine for engine in depths if engine.gpu_bytes <= 0.9 * free_bytes)
        return next(fitting, replace(self, layers=_FEWEST_LAYERS))


@dataclass(frozen=True)
class _Case:
    engine: _Engine
    prompt: int | None  # None for decode
    rounds: int


_SMALL = _Engine(heads=16, fp8=False, batch=1, context=32768)
_CASES = {
    "engine_prefill/bf16/h128/128k": _Case(_Engine(128, False, 1, 131072, 8), 131072, rounds=2),
    "engine_prefill/bf16/h16/1k": _Case(_SMALL, 1024, rounds=30),
    "engine_decode/fp8/h16/b128/32k": _Case(_Engine(16, True, 128, 32768), None, rounds=7),
    "engine_decode/bf16/h16/b1/32k": _Case(_SMALL, None, rounds=11),
}
CASES = tuple(_CASES)


def measure(case_name: str) -> tuple[float, float]:
    """Return the case's median time in microseconds with `DSA`, and with stock vLLM."""
    return measure_many([case_name])[case_name]


def measure_many(case_names: Sequence[str]) -> dict[str, tuple[float, float]]:
    """`measure` for several cases, which share the engines' start-up."""
    return dict(_measurements(case_names))


def _measurements(case_names: Sequence[str]) -> Iterator[tuple[str, tuple[float, float]]]:
    """Yield every case that works, then raise for those that did not."""
    if unknown := [name for name in case_names if name not in _CASES]:
        raise ValueError(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        raise RuntimeError("the engine benchmarks need a GPU")
    free_bytes, failures = torch.cuda.mem_get_info()[0], []
    engine_of = {name: _CASES[name].engine.fitted(free_bytes) for name in case_names}
    with contextlib.ExitStack() as stack:
        pairs = {
            engine: [stack.enter_context(_Worker(engine, backend)) for backend in ("DSA", None)]
            for engine in dict.fromkeys(engine_of.values())
        }
        for wave in _waves(list(pairs), free_bytes):
            times: dict[str, list[float]] = {n: [] for n in case_names if engine_of[n] in wave}
            together = 2 * sum(engine.gpu_bytes for engine in wave) <= free_bytes
            for sides in [slice(2)] if together else [slice(1), slice(1, 2)]:
                with _running([worker for engine in wave for worker in pairs[engine][sides]]):
                    for name, found in times.items():
                        try:
                            found += _time_in_turns(_CASES[name], pairs[engine_of[name]][sides])
                        except RuntimeError as error:
                            failures.append(f"{name}: {error}")
            for name, found in times.items():
                if len(found) == 2:
                    print(f"{name} had {engine_of[name].layers} layers", file=sys.stderr)
                    yield name, (found[0], found[1])
    if failures:
        raise RuntimeError("\n".join(failures))


def _waves(engines: list[_Engine], free_bytes: int) -> list[list[_Engine]]:
    """Group the engines so that each group's pairs fit on the GPU together, or one is alone."""
    waves: list[list[_Engine]] = []
    for engine in sorted(engines, key=lambda engine: -engine.gpu_bytes):
        for wave in waves:
            if 2 * sum(other.gpu_bytes for other in (*wave, engine)) <= free_bytes:
                wave.append(engine)
                break
        else:
            waves.append([engine])
    return waves


@contextlib.contextmanager
def _running(workers: list["_Worker"]) -> Iterator[None]:
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.wait_until_started()
    yield
    for worker in workers:
        worker.close()


def _time_in_turns(case: _Case, workers: list["_Worker"]) -> list[float]:
    for worker in workers:
        worker.send("prepare", case.prompt)
    for worker in workers:
        worker.receive()
    rounds = [[worker.time(case) for worker in workers] for _ in range(case.rounds)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


class _Worker(contextlib.AbstractContextManager["_Worker"]):
    """A `_Runner` in another process, which imports vLLM at once and takes the GPU on `start`."""

    def __init__(self, engine: _Engine, backend: str | None) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = backend or "stock vLLM"
        self._failure: str | None = None
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, engine, backend))
        self._process.start()
        far_end.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def start(self) -> None:
        self.send("start")

    def wait_until_started(self) -> None:
        with contextlib.suppress(RuntimeError):  # it comes back with the engine's first case
            self.receive()

    def time(self, case: _Case) -> float:
        self.send("time", case.prompt)
        return self.receive()

    def send(self, *call: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead process
            self._pipe.send(call)

    def receive(self) -> Any:
        if self._failure is None:
            try:
                if not self._pipe.poll(_PATIENCE):
                    raise TimeoutError(f"no answer in {_PATIENCE} s")
                result, self._failure = self._pipe.recv()
            except (EOFError, OSError) as error:
                self._failure = repr(error)
        if self._failure is not None:
            self.close()
            raise RuntimeError(f"the engine with {self._name} failed: {self._failure}")
        return result


def _serve(pipe: Connection, engine: _Engine, backend: str | None) -> None:
    os.dup2(2, 1)  # vLLM logs to standard output, which is the caller's
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        runner = _Runner(engine, backend)
        while True:
            method, *arguments = pipe.recv()
            pipe.send((getattr(runner, method)(*arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


class _Runner:
    def __init__(self, engine: _Engine, backend: str | None) -> None:
        from vllm import LLM, SamplingParams

        self._create, self._sampling = LLM, SamplingParams
        self._engine, self._backend = engine, backend
        self._generator = torch.Generator().manual_seed(0)
        self._requests: list[str] = []

    def start(self) -> None:
        engine = self._engine
        heads = {"num_attention_heads": engine.heads, "num_key_value_heads": engine.heads}
        config = _MODEL | heads | {"num_hidden_layers": engine.layers}
        # Prefilling a large batch would take longer than all the rest. This connector skips that.
        connector = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            self._llm = self._create(
                folder,
                attention_backend=self._backend,
                load_format="dummy",
                skip_tokenizer_init=True,
                kv_cache_dtype="fp8" if engine.fp8 else "auto",
                kv_cache_memory_bytes=engine.cache_bytes,
                gpu_memory_utilization=0.01,  # only checked against the free memory
                max_model_len=engine.context + _NEW_TOKENS,
                max_num_seqs=engine.batch,
                max_num_batched_tokens=8192,
                enable_prefix_caching=False,
                kv_transfer_config=connector if engine.batch > 1 else None,
                compilation_config={"cudagraph_capture_sizes": [engine.batch]},
                kernel_config={"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
            )
        self._llm.apply_model(_randomise_weights)

    def prepare(self, prompt: int | None) -> None:
        """Compile what the case needs; for decode, also bring its requests to a steady state."""
        engine = self._llm.llm_engine
        engine.abort_request(self._requests)
        if prompt is not None:
            self.time(min(prompt, 32768))
            return
        self._requests = [f"decode-{index}" for index in range(self._engine.batch)]
        for name in self._requests:
            engine.add_request(name, self._prompt(self._engine.context), self._options(_NEW_TOKENS))
        self.time(None)
        if self._engine.batch > 1:
            self._llm.apply_model(_randomise_pages)
        self.time(None)

    def time(self, prompt: int | None) -> float:
        engine = self._llm.llm_engine
        tokens = self._prompt(prompt or 0)
        torch.accelerator.synchronize()
        started = time.perf_counter()
        if prompt is None:
            for _ in range(_TIMED_STEPS):
                outputs = engine.step()
            if len(outputs) != self._engine.batch:
                raise RuntimeError(f"only {len(outputs)} requests are decoding")
        else:
            self._llm.generate([tokens], self._options(1), use_tqdm=False)
        torch.accelerator.synchronize()
        return (time.perf_counter() - started) * 1e6 / (_TIMED_STEPS if prompt is None else 1)

    def _prompt(self, length: int) -> dict[str, Any]:
        tokens = torch.randint(_VOCABULARY, (length,), generator=self._generator)
        return {"type": "token", "prompt_token_ids": tokens.tolist()}

    def _options(self, tokens: int) -> Any:
        from vllm.sampling_params import RequestOutputKind

        return self._sampling(
            temperature=0, max_tokens=tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )


@torch.inference_mode()
def _randomise_weights(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that all scores crowd together, unlike a real model's."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        elif "norm" in name:
            weight.fill_(name.endswith("weight"))


@torch.inference_mode()
def _randomise_pages(model: torch.nn.Module) -> None:
    for module in model.modules():
        if (pool := getattr(module, "kv_cache", None)) is None:
            continue
        first, *others = pool.split(1024)
        slots = torch.arange(first.shape[0] * first.shape[1], device=pool.device)
        rows = torch.randn(len(slots), 576, dtype=torch.bfloat16, device=pool.device)
        if pool.shape[2] == 132:
            dsa_kv_cache.write_index_keys(first, rows[:, :128], slots)
        else:
            dsa_kv_cache.write_latent(first, rows[:, :512], rows[:, 512:], slots)
        for pages in others:
            pages.copy_(first[: len(pages)])


if __name__ == "__main__":
    for case_name, (us, peer_us) in _measurements(sys.argv[1:] or CASES):
        print(json.dumps({"case": case_name, "us": us, "peer_us": peer_us}), flush=True)
