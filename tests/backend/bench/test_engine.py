"""The engine benchmark, mostly without engines: sharing a GPU, recording, and made-up contents."""

import contextlib
import json
import os
import re
import time
from types import SimpleNamespace

import pytest
import torch

from dsa_backend.bench import results, timing
from dsa_backend.bench.engine import contents, host, pairs
from dsa_backend.bench.engine.cases import CASES
from dsa_backend.bench.workloads.lists import union_growth
from dsa_backend.models.converted.indexer import LightningIndexer
from dsa_kernels import formats
from dsa_kernels.projection.reference import rotate
from dsa_kernels.runtime import dispatch
from tests.backend.bench.test_bench import bench
from tests.backend.vllm import jobs, plugin

SMOL = "engine_decode/smollm2/b128/8k"
SMOL_SIZES = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SMOL_SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.fixture
def gpu(monkeypatch):
    """A card whose engines answer at once. Ours takes 4 us, 1 on the GPU, and stock's 6 and 2."""
    card = SimpleNamespace(free=139 << 30, running=[], started=[], before_case=lambda case: None)

    class Worker(contextlib.nullcontext):
        def __init__(self, engine, is_ours):
            super().__init__(self)
            self.engine, self.is_ours, self.was_profiled = engine, is_ours, False

        def send(self, _):
            card.running.append(self)
            card.started.append(len(card.running))
            assert sum(worker.engine.gpu_bytes for worker in card.running) <= card.free

        def close(self):
            card.running.remove(self)

        def call(self, method, case):
            assert self in card.running and case.batch in (None, *self.engine.batches)
            assert case.prompt * (case.batch or 1) <= self.engine.tokens
            card.before_case(case)
            assert method != "wall_time" or not self.was_profiled
            self.was_profiled |= method == "both_times"
            wall, busy = (4.0, 1.0) if self.is_ours else (6.0, 2.0)
            profiled = wall + case.rounds, busy
            answers = {"prepare": "remarks", "wall_time": wall, "both_times": profiled}
            return (answers | {"host_times": {"step": wall, f"own {wall}": 1}})[method]

        def receive(self):
            pass

    monkeypatch.setattr(pairs, "_Worker", Worker)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (card.free,))
    monkeypatch.setattr(dispatch, "explain", lambda device: ("sm90", ""))
    return card


@pytest.fixture
def real_inputs(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMOL_SIZES | {"dsa_format_version": 1}))
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(20000))))
    return "--model", tmp_path, "--data", tmp_path / "text.txt"


@pytest.mark.parametrize("free_gib", [78, 139])
def test_every_case_records_both_clocks_within_the_free_memory(
    gpu, real_inputs, tmp_path, free_gib
):
    gpu.free = free_gib << 30
    assert bench("engine_*", *real_inputs, "--json", tmp_path / "out.json", "--commit", "a") == 0
    rows = results.load(tmp_path / "out.json")
    assert {row["case"] for row in rows} == set(CASES) and not gpu.running
    for row in rows:
        assert (row["gpu_us"], row["wall_us"]) == ([1, 2], [4, 6])
        assert [row["us"], row["peer_us"]] == ([1, 2] if "decode" in row["case"] else [4, 6])


def test_one_pair_serves_every_qwen_case_and_a_failure_loses_no_other(gpu, tmp_path, capsys):
    saved = []

    def fail_at_batch_8(case):
        if (tmp_path / "out.json").exists():
            saved.append(len(results.load(tmp_path / "out.json")))
        if case.batch == 8:
            raise RuntimeError("no room")

    gpu.before_case = fail_at_batch_8
    assert bench("engine_*/qwen3_8b/*", "--json", tmp_path / "out.json", "--commit", "a") == 1
    assert gpu.started == [1, 2] and "failed: RuntimeError: no room" in capsys.readouterr().out
    assert set(saved) == set(range(1, 7)) and len(results.load(tmp_path / "out.json")) == 7


def test_the_hosts_time_is_shown_by_function_for_both_sides(gpu, capsys):
    assert bench("engine_decode/v32/b1/32k", "--profile-host") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[-3:] == ["4 6 step", "1 0 own 4.0", "0 1 own 6.0"]
    times = host.profile(lambda: time.sleep(0.02), steps=4)
    assert 5000 <= times["<built-in method time.sleep>"] <= max(times.values())


def test_the_case_of_a_real_model_names_what_it_lacks(gpu, real_inputs, tmp_path, capsys):
    assert bench("engine_decode/*") == 0 and SMOL not in capsys.readouterr().out
    assert bench(SMOL) == 2 and "needs --model" in capsys.readouterr().err
    (tmp_path / "text.txt").write_text("too short")
    assert bench(SMOL, *real_inputs) == 2 and "has 9 characters" in capsys.readouterr().err
    (tmp_path / "config.json").write_text("{}")
    assert bench(SMOL, *real_inputs) == 2 and "not a converted model" in capsys.readouterr().err


def test_gpu_time_counts_overlapping_kernels_once_and_no_gaps():
    assert timing.covered([(10, 12), (0, 5), (1, 2), (4, 7)]) == 9


@torch.no_grad()
def test_the_random_model_selects_lists_that_overlap_as_real_ones_do():
    """At half the engine's context and top-k, and with a narrow model."""
    tokens, hidden = 16384, 192
    description = SimpleNamespace(heads=8, width=128, rotary=SimpleNamespace(width=64))
    layers = [{"indexer": LightningIndexer(hidden, description)} for _ in range(8)]
    model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(tokens, hidden)})
    model["layers"] = torch.nn.ModuleList(map(torch.nn.ModuleDict, layers))
    contents.randomise_weights(model)
    contents.correlate_neighbours(model)

    inputs = torch.nn.functional.rms_norm(model["embed_tokens"].weight, (hidden,))
    angles = torch.arange(tokens)[:, None] * 1e6 ** (-torch.arange(64) / 64).repeat(2)
    rows, lists = torch.arange(tokens - 128, tokens), []
    for layer in layers:
        q, keys, weights = layer["indexer"](inputs, (angles.cos(), angles.sin()), rows)
        scores = (weights[:, None] @ (q @ keys.T).relu_())[:, 0, : rows[0]]
        lists.append(scores.topk(tokens // 16).indices)
    unions = [union_growth(torch.cat(lists), count) for count in (4, 16, 64)]
    assert unions == pytest.approx([1.56, 2.48, 3.83], rel=0.1)


@torch.no_grad()
def test_so_does_the_random_rank_of_v32():
    """At a quarter of the context and top-k, and with a narrow model."""
    tokens, hidden = 8192, 256
    model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(tokens, hidden)})
    widths = {"wq_b": 64 * 128, "wk": 128, "weights_proj": 64}
    layers = {name: torch.nn.Linear(hidden, width, bias=False) for name, width in widths.items()}
    model["indexer"] = torch.nn.ModuleDict(layers)
    angles = torch.arange(tokens)[:, None] * 1e4 ** (-torch.arange(32) / 32)
    angles, lists = torch.cat([angles.cos(), angles.sin()], 1), []
    contents.randomise_weights(model)
    contents.correlate_neighbours(model)

    inputs = torch.nn.functional.rms_norm(model["embed_tokens"].weight, (hidden,))
    keys = rotate(layers["wk"](inputs), angles, interleaved=False)
    for last in range(tokens, tokens - 2048, -512):
        rows = slice(last - 64, last)
        q = rotate(layers["wq_b"](inputs[rows]).view(-1, 64, 128), angles[rows, None], False)
        scores = layers["weights_proj"](inputs[rows])[:, None] @ (q @ keys[: rows.start].T).relu_()
        lists.append(scores[:, 0].topk(tokens // 16).indices)
    unions = [union_growth(torch.cat(lists), count) for count in (4, 16, 64)]
    assert unions == pytest.approx([1.56, 2.48, 3.83], rel=0.1)


def test_random_fp8_weights_keep_the_size_of_their_input():
    layer = torch.nn.Module()
    for name, value in (("weight", torch.zeros(2, 128, 256)), ("weight_scale_inv", torch.ones(2))):
        value = value.to(torch.float8_e4m3fn) if name == "weight" else value
        layer.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))
    contents.randomise_weights(layer)
    weight = layer.weight.float() * layer.weight_scale_inv[:, None, None]
    assert weight.norm(dim=2).mean() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("width", [132, 656, 576])
def test_every_slot_of_the_random_pages_holds_a_key_of_its_own(monkeypatch, width):
    monkeypatch.setattr(contents, "_ROWS_AT_ONCE", 128)
    layer = torch.nn.Module()
    layer.kv_cache = torch.zeros(
        5, 64, width, dtype=torch.bfloat16 if width == 576 else torch.uint8
    )
    contents.randomise_pages(layer)
    slots = torch.arange(5 * 64)
    rows = formats.dequantise(formats.gather(layer.kv_cache, slots // 64, slots % 64)).float()
    assert len(rows.unique(dim=0)) == len(slots) and 0.95 < rows.std() < 1.05


@pytest.mark.skipif(not os.environ.get("DSA_TEST_SLOW"), reason="set DSA_TEST_SLOW=1")
def test_the_offload_case_decodes_its_whole_batch_from_the_host(tmp_path):
    environment = plugin.environment(tmp_path) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    arguments = ["-m", "tests.backend.bench.offloaded_runner"]
    process = jobs.Process(arguments, tmp_path / "log.txt", 600, environment)
    try:
        assert process.succeeds(), jobs.tail(process.log)
    finally:
        process.stop()
    (found,) = [json.loads(x) for x in process.log.read_text().splitlines() if x.startswith("{")]
    first, second = found["steps"]
    assert len(first) == 2 and second == [token + 1 for token in first]
    # Equal keys would select the same rows at every step, and unrelated queries nearly none.
    assert 0 < int(re.search(r"(\d+)% of the selected", found["remarks"])[1]) < 50


@pytest.mark.gpu("portable")
def test_gpu_time_leaves_out_the_hosts_pauses():
    values = torch.zeros(1 << 28, device="cuda")

    def work():
        for _ in range(2):
            values.add_(1)
            torch.cuda.synchronize()
            time.sleep(0.1)

    work()
    assert 200 < timing.gpu_busy_microseconds(work)[1] < 50_000
