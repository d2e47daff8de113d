"""`VLLM_BATCH_INVARIANT=1` on Hopper, at the released hidden sizes, with experts, in CUDA graphs.

The engines start at once, in about 25 GB. They also record selections, so that those of a graph's
decodes can be held against those of an eager prefill.
"""

import contextlib
import importlib.util
import os
import random
from pathlib import Path

import pytest

from tests.backend.models import tiny
from tests.backend.vllm import gpu_checks as checks
from tests.backend.vllm import jobs, recorded
from tests.backend.vllm.checkpoints import random_tokens, save_checkpoint

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

TOP_K, NEW_TOKENS = 2048, 24
# Alone, vLLM would take the first for a decode, and give the second dense attention.
PROMPTS = random_tokens((12, 700, 3 * TOP_K + 50), seed=0)
OTHERS = random_tokens(random.Random(0).choices([3, 20, 90, 300, 2200], [6, 6, 6, 3, 1], k=100), 1)
# With these widths, vLLM's first projection has the shape that its other GEMM is built for.
V32 = {"hidden_size": 7168, "q_lora_rank": 1536, "first_k_dense_replace": 1, "index_topk": TOP_K}
QWEN3 = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
ENGINE = checks.ENGINE | recorded.RECORDING | {"kernel_config": jobs.NO_WARM_UP}
ENGINE |= {"attention_backend": "DSA", "max_model_len": 8192, "max_num_seqs": 128}
ENGINE |= {"kv_cache_memory_bytes": 1 << 30}
ENGINE |= {"compilation_config": {"cudagraph_capture_sizes": [1, 3, 24, 128]}}
RUNS = {
    "v32": {},
    "v32-fp8-ngram": {
        "kv_cache_dtype": "fp8",
        "speculative_config": checks.TWO_DRAFTS | checks.NGRAM,
    },
    "qwen3": {},
    "v32-off": {},
}
INVARIANT = ["v32", "v32-fp8-ngram", "qwen3"]


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("invariance")
    logs, engines = Path(os.environ.get("DSA_TEST_LOGS") or folder / "logs").absolute(), {}
    items = [item for item in request.session.items if item.module is request.module]
    with contextlib.ExitStack() as stack:
        for name in filter({item.callspec.params["name"] for item in items}.__contains__, RUNS):
            model = folder / name.split("-")[0]
            if name == "qwen3":
                tiny.save_converted(model, "qwen3_moe", top_k=TOP_K, **QWEN3)
            elif not model.exists():
                save_checkpoint(model, "deepseek_v32", **V32)
            engines[name] = jobs.Job(
                logs / f"invariance-{name}",
                phases=["crowded"],
                environment={"VLLM_BATCH_INVARIANT": str(int(name in INVARIANT))},
                options=ENGINE | RUNS[name] | {"model": model},
                prompts=PROMPTS,
                others=OTHERS,
                new_tokens=NEW_TOKENS,
            )
            stack.callback(jobs.launch([engines[name]], checks.SECONDS).stop)
        yield engines


def differences(engine, way, part):
    """For each prompt, how many values of `part` differ from those that it gave alone."""
    results = engine.result("crowded")
    pairs = list(zip(results["alone"], results[way], strict=True))
    # Forced acceptance of drafts is random, and so are the tokens that follow.
    if part == "selections" and "speculative_config" in engine.settings["options"]:
        ends = map(len, PROMPTS)
        return [
            int((a[part] != b[part])[:, :n].sum()) for (a, b), n in zip(pairs, ends, strict=True)
        ]
    return [int((a[part] != b[part]).sum()) for a, b in pairs]


@pytest.mark.parametrize("name", INVARIANT)
def test_a_prompt_has_the_same_bits_alone_and_among_100_others(engines, name):
    assert differences(engines[name], "among", "prompt") == [0, 0, 0]
    assert differences(engines[name], "among", "selections") == [0, 0, 0]


@pytest.mark.parametrize("way", ["among", "cached"])
@pytest.mark.parametrize("name", ["v32", "qwen3"])
def test_so_have_its_decodes(engines, name, way):
    assert engines[name].result("crowded")["cached"][2]["cached_tokens"] >= 3 * TOP_K - 128
    assert differences(engines[name], way, "decode") == [0, 0, 0]


@pytest.mark.parametrize("name", INVARIANT)
def test_decodes_have_the_bits_and_selections_of_a_prefill(engines, name):
    results = engines[name].result("crowded")
    for decoded, prefilled in zip(results["alone"], results["prefilled"], strict=True):
        assert decoded["selections"].equal(prefilled["selections"][:, :-1])
        assert decoded["decode"].equal(prefilled["prompt"][-NEW_TOKENS:])


@pytest.mark.parametrize("name", ["v32-off"])
def test_without_the_mode_bits_differ_and_recorded_selections_nearly_agree(engines, name):
    assert any(differences(engines[name], "among", "decode"))
    results = engines[name].result("crowded")
    # In the first layer, only the indexer's own rounding parts a decode from a prefill.
    decoded = results["alone"][2]["selections"][0, 1 - NEW_TOKENS :]
    prefilled = results["prefilled"][2]["selections"][0, -NEW_TOKENS:-1]
    shared = (decoded[:, :, None] == prefilled[:, None]).any(2).float().mean(1)
    assert (decoded >= 0).all() and shared.min() > 0.95
