"""Starts one of `shapes` in the benchmark's runner on vLLM's CPU test platform, and prints facts.

`decode NAME` runs it shrunk. `size NAME` builds it whole, without storage, and plans its cache.
"""

# ruff: noqa: I001 (the CPU worker patches PyTorch, so it comes first)
from tests.backend.vllm import cpu_math, cpu_worker

import json
import sys
from dataclasses import replace
from unittest import mock

import torch
from vllm import LLM
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.engine import core

from dsa_backend import serving
from dsa_backend.bench.engine import runner
from dsa_backend.bench.engine.cases import CASES, Case

ON_A_CPU = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
SMALL = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 2048, "num_hidden_layers": 4}
DENSE = {"mlp_layer_types": ["dense"] * 4}  # vLLM has no kernels for experts here
KIMI = CASES["engine_decode/kimi_k31/b16/32k"].engine.text_config
# The prompt's length, the tokens in a selected block, and what else shrinks.
SHRUNK = {
    "glm5next": (256, 1, DENSE | {"q_lora_rank": 128, "index_topk": 64}),
    "kimi_k31": (
        256,
        1,
        {
            "q_lora_rank": 128,
            "first_k_dense_replace": 4,
            "linear_attn_config": KIMI["linear_attn_config"]
            | {"kda_layers": [1, 2, 3], "full_attn_layers": [4]},
            "dsa_config": KIMI["dsa_config"] | {"dsa_layers": [4], "index_topk": 64},
        },
    ),
    "minimax_m3": (
        1024,
        128,
        DENSE
        | {"layer_types": ["full_attention"] + ["indexed_attention"] * 3, "index_topk_blocks": 3},
    ),
    "qwen4_exp": (256, 4, {"num_experts": 16, "hc_lowrank": 64, "indexer_budget": 64}),
}


def decode(engine, prompt, block, fields):
    text = engine.text_config | SMALL | fields
    config = engine.config | {"text_config": text} if "text_config" in engine.config else text
    small = {"dtype": "float32", "kv_cache_memory_bytes": 128 << 20}
    runner.LLM = lambda model, **options: LLM(model, **options | ON_A_CPU | small)
    runner.CHUNK, runner._TIMED_STEPS = prompt * 3 // 4, 2
    side = runner.Runner(replace(engine, config=config, batches=(2,), longest=prompt), True)
    side.start()
    case = Case(None, prompt, 2, 1)
    side.prepare(case)
    side.wall_time(case)  # which raises unless the whole batch decodes

    lists, logits = [], []

    def watch(owner, name, note):
        def watched(*arguments, stock=getattr(owner, name), **options):  # noqa: B008
            result = stock(*arguments, **options)
            note(arguments, result)
            return result

        setattr(owner, name, watched)

    def note_lists(segments, indices):
        (segment,) = segments
        rows = zip(indices[segment.rows].flatten(1), segment.lengths, strict=True)
        lists.append([[x * block / prompt for x in row[:n].tolist() if x >= 0] for row, n in rows])

    watch(serving, "attend_latent", lambda given, _: note_lists(given[0], given[3]))
    watch(serving, "attend_grouped", lambda given, _: note_lists(given[0], given[4]))
    (model,) = side._llm.apply_model(lambda model: model)
    watch(model, "compute_logits", lambda _, result: logits.append(result.clone()))
    steps = [[x.outputs[0].token_ids[0] for x in side._llm.llm_engine.step()] for _ in range(2)]
    return {
        "steps": steps,
        "spread of logits": float(torch.cat(logits).std()),
        "lists": lists,
    }


def size(engine):
    found = {}

    def build(loader, vllm_config, model_config, prefix=""):
        with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
            model = loader.create_model(vllm_config, model_config, prefix)
        weights = dict(model.named_parameters())
        found["weight bytes"] = sum(x.nbytes for x in weights.values())
        found["FP8"] = [name for name, x in weights.items() if x.itemsize == 1]
        return model

    def plan(config, *arguments, stock=core.plan_kv_cache):
        cache, _ = stock(config, *arguments)
        found["requests"] = get_max_concurrency_for_kv_cache_config(config, cache)
        raise StopIteration

    DummyModelLoader.load_model, core.plan_kv_cache = build, plan
    experts.select_unquantized_moe_backend = lambda moe_config: (None, None)
    fp8.select_fp8_moe_backend = lambda **_: (None, None)
    runner.LLM = lambda model, **options: LLM(model, **options | ON_A_CPU)
    room = {"determine_available_memory": lambda worker: engine.cache_bytes}
    with mock.patch.multiple(cpu_worker.InterpretedWorker, **room):
        try:
            runner.Runner(engine, True).start()
        except StopIteration:
            return found


if __name__ == "__main__":
    work, name = sys.argv[1:]
    engine = CASES[f"engine_decode/{name}/b16/32k"].engine
    if work == "size":
        cpu_math.WithoutBf16 = lambda module: module
    cpu_worker.load_stand_ins(engine.config["architectures"][0])
    print(json.dumps(decode(engine, *SHRUNK[name]) if work == "decode" else size(engine)))
