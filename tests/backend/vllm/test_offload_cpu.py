"""HiSparse in the real engine on a CPU, against the same engine without it.

`test_engine_cpu.py` holds that one against transformers. The device's pool is so small that pages
are evicted under running requests, and a hot buffer holds only one step's selection.
"""

import importlib.util
import os

import pytest
import torch

from tests.backend.vllm import jobs, plugin, recorded
from tests.backend.vllm import test_engine_cpu as plain
from tests.backend.vllm.checkpoints import draft_for, random_tokens, save_checkpoint

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

NEW_TOKENS = 6
SMALL = plain.SMALL | {"max_position_embeddings": 1024}
MODELS = {
    "glm": plain.MODELS["glm"],  # whose second layer shares the first one's selection
    "v32": ("deepseek_v32", SMALL | {"index_topk": 256}),
    "hunyuan": plain.MODELS["hunyuan"],
}
ENGINE = plain.ENGINE | {"max_model_len": 384, "max_num_batched_tokens": 64, "block_size": 64}
ENGINE |= {"skip_tokenizer_init": True}
LONG, OTHER, THIRD, SHORT, TAIL = random_tokens((260, 270, 330, 100, 12), seed=0)
# The second prompt takes the first one's pages while that decodes. The last finds them on the host.
ROUNDS = [[LONG, SHORT], [LONG[:192] + TAIL]]
HITS = [[LONG, OTHER], [LONG[:192] + TAIL * 3, OTHER[:128] + TAIL, LONG[:128] + TAIL * 2]]
# Prompts begin dense, and so does the last one's remainder, whose context is on the host. The first
# keeps that from the host's first page, which has the same number when it is staged.
DENSE = {"model": "v32", "max_model_len": 640, "max_num_batched_tokens": 192}
DENSE["rounds"] = [[SHORT], [LONG + THIRD, OTHER[:200]], [LONG[:64] + THIRD[:150]]]
SOME_DRAFTS = plain.MTP | plain.ACCEPT_SOME
WARMED = {"phases": ["warmed", "rounds"], "speculative_config": plain.MTP}
FAULTS = ["stale_hot_row", "shifted_staged_page"]


def offloading(blocks, hot_rows=16, host_gib=0.02, **fields):
    fields |= {"device_buffer_size": hot_rows, "auto_total_host_mem_gib": host_gib}
    return {"num_gpu_blocks_override": blocks, "hisparse_config": fields}


def connector(blocks):
    """vLLM then infers the rest."""
    transfer = {"kv_connector": "HiSparseConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"host_pool_gib": 0.02}
    return {"num_gpu_blocks_override": blocks, "kv_transfer_config": transfer}


ONE_AT_A_TIME = {"patches": {"dsa_backend.vllm.offload._LEAST_STAGED_PAGES": 0}}
TOKEN_SHARDED = plain.TOKEN_SHARDED | {"rounds": HITS}
# What both engines have, and what only the one that offloads has.
RUNS = {
    "glm": ({}, offloading(15) | {"phases": ["rounds", *FAULTS]}),
    "v32": (DENSE, offloading(44, 256)),
    "fp8": (plain.FP8, offloading(15, eager_host_mirror=False)),
    "fp8_sm80": (plain.FP8 | plain.pretending(80), offloading(15)),
    "piecewise": (plain.PIECEWISE, offloading(15)),
    "connector": ({"new_tokens": 16}, connector(16)),
    "invariant": (plain.INVARIANT, offloading(15)),
    "ngram": ({"speculative_config": plain.NGRAM}, offloading(15, 48)),
    "mtp": ({"speculative_config": SOME_DRAFTS}, offloading(22, 48)),
    "sharing_mtp": (plain.SHARING_MTP, offloading(22, 48)),
    "warmed": (WARMED, offloading(22, 48)),
    "staged_apart": ({"rounds": HITS}, offloading(21) | ONE_AT_A_TIME),
    "token_sharded": (TOKEN_SHARDED, offloading(21) | ONE_AT_A_TIME),
}
# Requests wait and are preempted, and the host's pages are reused too.
CROWDED = {"rounds": [[LONG[:250], OTHER[:250], THIRD], [OTHER[:192] + TAIL, LONG[:192] + TAIL]]}
PAIRS = RUNS | {"crowded": (CROWDED | {"new_tokens": 30}, offloading(15, host_gib=0.005))}
REFUSED = {
    "options": (
        offloading(15) | recorded.RECORDING | {"speculative_config": plain.DENSE_DRAFT},
        "HiSparse with dsa_selections; HiSparse with draft_model speculation",
    ),
    "family": (connector(15) | {"model": "hunyuan"}, "Hunyuan with HiSparse"),
    "release": (offloading(15) | {"patches": {"vllm.__version__": "0.35.0"}}, "on vLLM 0.35"),
}
SLOW = pytest.mark.skipif(not os.environ.get("DSA_TEST_SLOW"), reason="set DSA_TEST_SLOW=1")


def each(names):
    return pytest.mark.parametrize(
        "name", [name if name == "glm" else pytest.param(name, marks=SLOW) for name in names]
    )


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("offload"), {}
    for item in request.session.items:
        if item.module is request.module and not _is_skipped(item):
            if (name := item.callspec.params["name"]) in REFUSED:
                settings[name] = REFUSED[name][0]
            else:
                both, own = PAIRS[name]
                patches = both.get("patches", {}) | own.get("patches", {})
                settings |= {name: both | own | {"patches": patches}, f"{name}-off": both}
    runs = {name: _job(folder, name, ENGINE | options) for name, options in settings.items()}
    process = jobs.launch(list(runs.values()), 1800, plugin.environment(folder / "plugin"))
    yield runs
    process.stop()


def _is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


def _job(folder, name, options):
    family, config = MODELS[model := options.pop("model", "glm")]
    if not (path := folder / "models" / model).exists():
        save_checkpoint(path, family, False, dtype=torch.float32, **config)
        if model == "glm":
            draft_for(family, **config).add_to(path)
    if options.get("speculative_config") is plain.DENSE_DRAFT:
        draft = plain.tiny.save_dense(folder / "dense", "qwen3", num_hidden_layers=1, head_dim=64)
        options["speculative_config"] = plain.DENSE_DRAFT | {"model": draft}
    if fields := options.pop("hisparse_config", None):
        attention = options.get("attention_config", {})
        options["attention_config"] = attention | {"hisparse_config": fields}
    own = {"phases": ["rounds"], "environment": {}, "patches": {}, "rounds": ROUNDS}
    own["new_tokens"] = NEW_TOKENS
    own = {key: options.pop(key, default) for key, default in own.items()}
    return jobs.Job(folder / name, options=options | {"model": path}, **own)


def results(runs, name):
    for phase in runs[name].settings["phases"]:
        runs[name].result(phase)
    on, off = runs[name].result("rounds"), runs[f"{name}-off"].result("rounds")
    print({key: value for key, value in on.items() if key != "requests"})
    assert len(on["requests"]) == sum(map(len, runs[name].settings["rounds"]))
    return on, off, list(zip(on["requests"], off["requests"], strict=True))


@each(RUNS)
def test_every_token_and_log_probability_has_the_bits_that_it_has_without_offload(runs, name):
    on, off, pairs = results(runs, name)
    assert on["steps"] == off["steps"]
    for ours, theirs in pairs:
        assert len(ours["tokens"]) == runs[name].settings["new_tokens"]
        assert ours["tokens"] == theirs["tokens"]
        assert ours["decode"].equal(theirs["decode"])


@each(PAIRS)
def test_prefills_decodes_and_prefix_hits_read_evicted_pages(runs, name):
    on, _, _ = results(runs, name)
    from_host = on["steps_from_host"]
    assert any(max(step) > 3 for step in from_host) and any(max(step) <= 3 for step in from_host)
    assert any(request["cached_tokens"] for request in on["requests"])
    assert min(on["loaded_rows"]) > 0
    assert "replaced a hot row" in runs[name].log


@each(["glm"])
@pytest.mark.parametrize("fault", FAULTS)
def test_stale_or_wrong_rows_are_noticed(runs, name, fault):
    (faulty,) = runs[name].result(fault)["requests"]
    right = runs[f"{name}-off"].result("rounds")["requests"][-1]
    assert plain.largest_error(faulty, right, ["decode"]) > plain.TOLERANCE


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("glm", "fused step"),
        pytest.param("v32", "dense prefill", marks=SLOW),
        pytest.param("token_sharded", "token-sharded step", marks=SLOW),
    ],
)
def test_steps_take_the_paths_that_they_take_without_offload(runs, name, path):
    results(runs, name)
    on, off = (runs[x].log.split("rounds ended")[0] for x in (name, f"{name}-off"))
    assert on.count(f"ran a {path}") == off.count(f"ran a {path}") > 0


@each(["crowded"])
def test_tokens_stay_the_same_when_a_full_pool_changes_the_steps(runs, name):
    on, off, pairs = results(runs, name)
    assert on["steps"] != off["steps"] and on["preemptions"]
    assert "loaded index keys" in runs[name].log
    for ours, theirs in pairs:
        assert ours["tokens"] == theirs["tokens"]
        assert plain.largest_error(ours, theirs, ["decode"]) < plain.TOLERANCE


@each(REFUSED)
def test_refuses_by_name_at_start_up(runs, name):
    assert REFUSED[name][1] in runs[name].failure()
