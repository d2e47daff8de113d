"""Prepares a small offload case on vLLM's CPU test platform, and prints what it then decodes."""

# ruff: noqa: I001 (the CPU worker patches PyTorch, so it comes first)
from tests.backend.vllm import cpu_worker  # noqa: F401

import json
from dataclasses import replace

from vllm import LLM

from dsa_backend.bench.engine import runner
from dsa_backend.bench.engine.cases import CASES, Case

SMALL = {"hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 128, "vocab_size": 2048}
SMALL |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "index_topk": 128}
ON_A_CPU = {"enforce_eager": True, "block_size": 64, "compilation_config": {"custom_ops": ["none"]}}

if __name__ == "__main__":
    engine = CASES["engine_decode/offload/128k"].engine
    config = {name: x for name, x in engine.config.items() if name != "quantization_config"} | SMALL
    # Without offload, this cache would hold one request.
    sizes = {"batches": (2,), "longest": 2048, "tokens": 4096, "offloads_into": 5 << 20}
    runner.LLM = lambda model, **options: LLM(model, **options | ON_A_CPU)
    runner.CHUNK, runner._TIMED_STEPS = 256, 6
    side = runner.Runner(replace(engine, config=config, **sizes), is_ours=True)
    side.start()
    remarks = side.prepare(Case(None, 2048, 2, 1))
    steps = [[x.outputs[0].token_ids[0] for x in side._llm.llm_engine.step()] for _ in range(2)]
    print(json.dumps({"remarks": remarks, "steps": steps}))
