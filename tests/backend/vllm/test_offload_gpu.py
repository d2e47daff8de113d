"""HiSparse on a GPU, in CUDA graphs, against the same engine without it. It takes about 10 GB.

The pool holds all that the requests pin, so the engines take the same steps, and must give the
same bits. It does not hold their contexts, whose pages are evicted while they run.
`DSA_TEST_OFFLOAD=v32-fp8` chooses another model and cache than `glm-auto`.
"""

import contextlib
import importlib.util
import os
from pathlib import Path

import pytest

from tests.backend.vllm import gpu_checks as checks
from tests.backend.vllm import jobs
from tests.backend.vllm.checkpoints import random_tokens, save_checkpoint

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

MODEL, CACHE = os.environ.get("DSA_TEST_OFFLOAD", "glm-auto").split("-")
TOP_K, NEW_TOKENS = 2048, 64
# The first step is dense. The six requests then decode in a graph for eight.
PROMPTS = random_tokens((5, 1500, 24000, 20000, 2040, 20000), seed=0)
TAILS = random_tokens((300, 3000, 20), seed=1)
# Prefix hits on the host, one at a time: dense, sparse in two steps, and short.
HITS = [PROMPTS[2][:1024] + TAILS[0], PROMPTS[2][:16000] + TAILS[1], PROMPTS[3] + TAILS[2]]
ROUNDS = [PROMPTS, *([prompt] for prompt in HITS)]
ENGINE = checks.ENGINE | {"attention_backend": "DSA", "kernel_config": jobs.NO_WARM_UP}
ENGINE |= {"kv_cache_dtype": CACHE, "max_model_len": 25000, "max_num_batched_tokens": 2048}


def offloading(blocks, **fields):
    attention = {"hisparse_config": fields | {"auto_total_host_mem_gib": 0.4}}
    return {"attention_config": attention, "num_gpu_blocks_override": blocks}


OFFLOADING = {
    "default": offloading(2500),
    "tight": offloading(2200, device_buffer_size=TOP_K, eager_host_mirror=False),
}
each = pytest.mark.parametrize("name", OFFLOADING)


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offload")
    logs, engines = Path(os.environ.get("DSA_TEST_LOGS") or folder / "logs").absolute(), {}
    items = [item for item in request.session.items if item.module is request.module]
    model = save_checkpoint(folder / "model", checks.MODELS[MODEL][0], index_topk=TOP_K)
    with contextlib.ExitStack() as stack:
        for name in {"off", *(item.callspec.params["name"] for item in items)}:
            engines[name] = jobs.Job(
                logs / f"offload-{name}",
                phases=["ready", "rounds", "compilations", "decode_profile"],
                options=ENGINE | OFFLOADING.get(name, {}) | {"model": model},
                prompts=PROMPTS,
                rounds=ROUNDS,
                new_tokens=NEW_TOKENS,
            )
            stack.callback(jobs.launch([engines[name]], checks.SECONDS).stop)
        yield engines


@each
def test_the_engines_take_the_same_steps(engines, name):
    assert engines[name].result("rounds")["steps"] == engines["off"].result("rounds")["steps"]


@each
def test_every_token_and_log_probability_has_the_bits_that_it_has_without_offload(engines, name):
    on, off = (engines[x].result("rounds")["requests"] for x in (name, "off"))
    pairs = list(zip(on, off, strict=True))
    errors = [float((ours["decode"] - theirs["decode"]).abs().max()) for ours, theirs in pairs]
    print(f"{name}: each request's largest difference is {errors}")
    assert [len(ours["tokens"]) for ours in on] == [NEW_TOKENS] * len(PROMPTS + HITS)
    assert [ours["tokens"] for ours in on] == [theirs["tokens"] for theirs in off]
    assert not any(errors)


@each
def test_prefills_decodes_and_prefix_hits_read_evicted_pages(engines, name):
    result = engines[name].result("rounds")
    print(f"{name}: loaded {result['loaded_rows']} rows into hot buffers")
    assert [request["cached_tokens"] for request in result["requests"][-3:]] == [1024, 16000, 19968]
    assert [1] * len(PROMPTS) in result["steps_from_host"]
    assert all([tokens] in result["steps_from_host"] for tokens in (300, 2048, 52))
    assert min(result["loaded_rows"]) > 2 * TOP_K


@each
def test_decodes_replay_the_same_kernels_of_ours_in_a_graph(engines, name):
    on, off = (engines[x].result("decode_profile") for x in (name, "off"))
    assert [x for x in on if "dsa_" in x] == [x for x in off if "dsa_" in x] != []
    for wanted in ("GraphLaunch", "hisparse_resolve_residency"):
        assert any(wanted in event for event in on), wanted
    checks.check_compilations(engines[name])
