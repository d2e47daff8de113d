"""Runs vLLM engines for the tests: `python -m tests.backend.vllm.engine FOLDER...`.

A folder's job.json has `options` for `LLM`, `prompts` as token ids, `new_tokens` and `phases`, the
methods of `Engine` to run in order. It may have `continuations` to force instead of decoding
greedily, `environment`, `after`, a file to wait for, and `patches`, attributes to set in vLLM. Each
phase writes PHASE.pt, and PHASE.trace if the CPU stand-ins noted anything. A phase may also be the
name of one of `faults`.
"""

import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import triton
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from dsa_backend.offline.small_model import build_tokenizer
from dsa_backend.vllm import register
from tests.backend.vllm import crowd, offloaded, recorded, vision

VOCABULARY = len(build_tokenizer())


class Engine:
    def __init__(self, job):
        self.job = job
        self.llm = LLM(max_logprobs=VOCABULARY, **job["options"])
        self.late_triton_kernels = []

    def ready(self):
        """From here on, nothing of ours may compile."""
        triton.knobs.runtime.jit_post_compile_hook = self._note_compilation
        return self.compilations()

    def fresh(self):
        """Log-probabilities of the prompts' tokens, and of the vocabulary at each new token."""
        self.llm.reset_prefix_cache()
        if "continuations" not in self.job:
            return self._generate(prompt_logprobs=0)
        # vLLM does not return a prompt's log-probabilities while it forces tokens.
        scored = self._generate(forced=False, max_tokens=1, prompt_logprobs=0)
        self.llm.reset_prefix_cache()
        results = self._generate()
        return [new | {"prompt": old["prompt"]} for new, old in zip(results, scored, strict=True)]

    def cached(self):
        """The same prompts again, from the prefix cache."""
        return self._generate()

    def interrupted(self):
        sampling = SamplingParams(n=2, seed=0, max_tokens=12, ignore_eos=True, detokenize=False)
        return recorded.interrupted(self.llm, *self.job["prompts"][:0:-1], sampling)

    def pictured(self):
        """For each prompt, with a picture in it: what the text model was given, and `fresh`."""
        return [vision.run(self, prompt) for prompt in self.job["prompts"]]

    def wrongly_pictured(self):
        return self.wrong(self.pictured)

    def crowded(self):
        return crowd.run(self.llm, *(self.job[x] for x in ("prompts", "others", "new_tokens")))

    def warmed(self):
        """The steps without requests that a GPU's worker takes before it serves."""
        return self.llm.collective_rpc(offloaded.warm_up)

    def rounds(self):
        return offloaded.run(self.llm, self.job["rounds"], self.job["new_tokens"], _figures)

    def stale_hot_row(self, fault="stale_hot_row"):
        """The last round again, with one of `cpu_offload`'s faults."""
        from tests.backend.vllm import cpu_offload

        cpu_offload.pending_faults.add(fault)
        return offloaded.run(self.llm, self.job["rounds"][-1:], self.job["new_tokens"], _figures)

    def shifted_staged_page(self):
        return self.stale_hot_row("shifted_staged_page")

    def profile(self):
        """What runs, and what waits for the GPU, on a prompt of which no chunk fits in top-k."""
        self.llm.reset_prefix_cache()
        prompt = {"prompt_token_ids": max(self.job["prompts"], key=len)[:9000]}
        sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with (
            torch.profiler.profile(activities=activities) as profiler,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.llm.generate([prompt], sampling, use_tqdm=False)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        config = self.llm.llm_engine.vllm_config
        return {
            "events": sorted({event.name for event in profiler.events()}),
            "waits": sorted(
                {f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)}
            ),
            "graphs": config.compilation_config.cudagraph_mode.name,
        }

    def decode_profile(self):
        """What runs in steps that only decode."""
        engine = self.llm.llm_engine
        sampling = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
        prompt = {"type": "token", "prompt_token_ids": self.job["prompts"][1]}
        engine.add_request("decode", prompt, sampling)
        for _ in range(4):
            engine.step()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(4):
                engine.step()
            torch.cuda.synchronize()
        while engine.has_unfinished_requests():
            engine.step()
        return sorted({event.name for event in profiler.events()})

    def compilations(self):
        from dsa_kernels.jit import compile_cache

        return {"ours": compile_cache.compilations(), "triton": list(self.late_triton_kernels)}

    def wrong(self, phase=None):
        """`fresh`, with the lowest-scoring keys selected instead of the highest."""
        self.llm.apply_model(_negate_index_weights)
        results = (phase or self.fresh)()
        self.llm.apply_model(_negate_index_weights)
        return results

    def unfused(self):
        """`fresh`, with vLLM's projections in every step."""
        with mock.patch("dsa_backend.vllm.kernels.fuses", return_value=False):
            return self.fresh()

    def reloaded(self):
        """Lose the weights and load them again: those that have moved, and `fresh`."""
        (before,) = self.llm.apply_model(_places)
        self.llm.apply_model(_clear_projections)
        self.llm.collective_rpc("reload_weights")
        (after,) = self.llm.apply_model(_places)
        return [name for name in before if before[name] != after[name]], self.fresh()

    def connected(self):
        """What a KV connector is asked to do, and for which layer, in a prefill and a decode."""
        connector = mock.Mock()
        with mock.patch.multiple(
            "vllm.model_executor.layers.attention.kv_transfer_utils",
            has_kv_transfer_group=lambda: True,
            is_v1_kv_transfer_group=lambda: True,
            get_kv_transfer_group=lambda: connector,
        ):
            sampling = SamplingParams(max_tokens=2, ignore_eos=True)
            self.llm.generate({"prompt_token_ids": [40, 41, 42]}, sampling, use_tqdm=False)
        return [(name, arguments[0]) for name, arguments, _ in connector.method_calls if arguments]

    def plugged_in(self):
        """What `SparseAttnIndexer` builds for this engine, and for one on another backend."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

        config = self.llm.llm_engine.vllm_config
        arguments = (None, 128, "ue8m0", 16, 128, 256, 256, torch.empty(4, 16, dtype=torch.int32))
        with set_current_vllm_config(config):
            ours = SparseAttnIndexer(*arguments)
            with mock.patch.object(config.attention_config, "backend", None):
                stock = SparseAttnIndexer(*arguments)
        return type(ours).__module__, type(stock) is SparseAttnIndexer, stock.topk_tokens

    def without_sinks(self):
        """`fresh`, with sinks that take no share."""
        self.llm.apply_model(_drop_sinks)
        return self.fresh()

    def with_fault(self, name):
        """`fresh`, for the second prompt alone."""
        from tests.backend.vllm import faults

        prompts = self.job["prompts"][1:2]
        with getattr(faults, name)(), mock.patch.dict(self.job, prompts=prompts):
            return self.fresh()

    def _note_compilation(self, *, fn, **_):
        self.late_triton_kernels.append(f"{fn.module}.{fn.name}")

    def _generate(self, forced=True, inputs=None, **options):
        options.setdefault("max_tokens", self.job["new_tokens"])
        prompts = self.job["prompts"]
        traces = (forced and self.job.get("continuations")) or [None] * len(prompts)
        options |= {"temperature": 0, "ignore_eos": True, "detokenize": False}
        options["logprobs"] = VOCABULARY
        sampling = [SamplingParams(trace_decode_token_ids=trace, **options) for trace in traces]
        inputs = inputs or [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = recorded.generate(self.llm, inputs, sampling)
        return [_figures(output) | {"selections": lists} for output, lists in outputs]


def _figures(output):
    (completion,) = output.outputs
    prompt = zip((output.prompt_logprobs or [])[1:], output.prompt_token_ids[1:], strict=False)
    steps = [[step[token].logprob for token in range(VOCABULARY)] for step in completion.logprobs]
    return {
        "tokens": list(completion.token_ids),
        "prompt": torch.tensor([step[token].logprob for step, token in prompt]),
        "decode": torch.tensor(steps),
        "cached_tokens": output.num_cached_tokens,
    }


def _negate_index_weights(model):
    with torch.inference_mode():
        for name, weight in model.named_parameters():
            if name.endswith("indexer.weights_proj.weight"):
                weight.neg_()
            # Mistral and Kimi keep only these.
            if name.endswith(("indexer.wk_weights_proj.weight", "indexer.wkv_index.weight")):
                weight[128:].neg_()
            if name.endswith("indexer.proj.weight"):  # a converted model's
                weight[-8:].neg_()
            if name.endswith(("index_q_norm.weight", "indexer.q_layernorm.weight")):
                weight.neg_().sub_(2)  # MiniMax and Qwen multiply by one more than this
        for module in model.modules():  # GLM without RoPE reads a copy
            if getattr(module, "_gate_weight_fp32", None) is not None:
                module.process_weights_after_loading()


def _places(model):
    """What a CUDA graph remembers of each weight."""
    return {name: (weight.data_ptr(), weight.stride()) for name, weight in model.named_parameters()}


def _clear_projections(model):
    for name, weight in model.named_parameters():
        if "self_attn" in name and weight.ndim > 1:
            weight.data.zero_()


def _drop_sinks(model):
    with torch.inference_mode():
        for name, weight in model.named_parameters():
            if "sink" in name:
                weight.fill_(-30)


def _run(folder):
    with (folder / "log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    job = json.loads((folder / "job.json").read_text())
    os.environ.update({"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | job.get("environment", {}))
    os.environ["DSA_TEST_TRACE"] = str(folder / "trace")
    if earlier := job.get("after"):
        while not (Path(earlier).exists() or Path(earlier).with_name("ended").exists()):
            time.sleep(0.1)
    for target, value in job.get("patches", {}).items():
        mock.patch(target, value).start()
    if "backend_per_kind" in job["options"].get("attention_config", {}):
        register()  # `LLM` parses this dictionary before it loads any plugin
    started = time.perf_counter()
    engine = Engine(job)
    print(f"engine started after {time.perf_counter() - started:.1f} s")
    for phase in job["phases"]:
        try:
            is_method = hasattr(engine, phase)
            results = getattr(engine, phase)() if is_method else engine.with_fault(phase)
            torch.save(results, folder / "partial")
            if (folder / "trace").exists():
                (folder / "trace").rename(folder / f"{phase}.trace")
            (folder / "partial").rename(folder / f"{phase}.pt")
        except Exception:
            traceback.print_exc()
        print(f"{phase} ended after {time.perf_counter() - started:.1f} s")
    engine.llm.llm_engine.engine_core.shutdown()


def _architecture(folder):
    model = Path(json.loads((folder / "job.json").read_text())["options"]["model"])
    if (model / "params.json").exists():
        return "MistralLarge4ForCausalLM"
    return json.loads((model / "config.json").read_text())["architectures"][0]


def main(folders):
    if current_platform.is_cpu():
        worker = importlib.import_module("tests.backend.vllm.cpu_worker")
        for folder in folders:
            worker.load_stand_ins(_architecture(folder))
        gc.freeze()  # or each of vLLM's collections walks, and so copies, all that was imported
    running = {}
    while folders or running:
        while folders and len(running) < 2:
            folder = folders.pop(0)
            child = multiprocessing.get_context("fork").Process(target=_run, args=(folder,))
            child.start()
            running[child.sentinel] = (child, folder)
        for sentinel in multiprocessing.connection.wait(list(running)):
            child, folder = running.pop(sentinel)
            child.join()
            (folder / "ended").touch()


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
