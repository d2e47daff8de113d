"""The benchmark's cases, checks and command."""

import json
from dataclasses import replace

import pytest
import torch

from dsa_backend import cli
from dsa_backend.bench import cases, results
from dsa_backend.bench.runner import OURS, Runner
from dsa_backend.bench.workload import Peer, Random, WrongResultError
from dsa_backend.bench.workloads.attention import AttentionInputs
from dsa_backend.bench.workloads.lists import draw_lists, union_growth
from dsa_backend.bench.workloads.training import TrainingInputs
from dsa_kernels import indexer_topk

CPU = torch.device("cpu")


def bench(*arguments):
    return cli.main(["bench", *map(str, arguments)])


def tiny(name):
    return cases.build(cases.SHAPES[name].shrunk(), CPU)


def row(case, us=10.0, peer_us=15.0):
    peer = peer_us and "FlashMLA"
    fields = {"peer": peer, "peer_us": peer_us, "floor_us": 5.0}
    return results.Row(case=case, gpu="NVIDIA H200", commit="abc1234", us=us, **fields)


def test_globs_reach_stress_and_engine_cases_only_on_request():
    assert set(cases.matching([])) == {x for x in cases.SHAPES if not x.startswith("stress/")}
    assert not set(cases.matching(["*"])) & set(cases.ENGINE_CASES)
    assert cases.matching(["engine_*"]) == list(cases.ENGINE_CASES)
    assert cases.matching(["index_prefill/*/8k", "index_prefill/h32/8k"]) == [
        "index_prefill/h64/8k",
        "index_prefill/h32/8k",
    ]


@pytest.mark.parametrize(
    ("name", "floor"),
    [
        ("index_prefill/h64/128k", 5850),
        ("index_decode/h64/b16/128k", 70),
        ("attend_decode/fp8/h16/b128", 50),
        ("attend_decode/fp8/h128/b128", 95),
        ("attend_decode/bf16/h16/b128", 67),
        ("attend_prefill/bf16/h16/uniform", 1070),
        ("attend_prefill/bf16/h128/shared", 2920),
        ("attend_backward/h128/uniform", 7390),
        ("score_recompute/h128/shared", 1550),
        ("index_backward/h64/shared", 520),
        ("index_prefill_bf16/h64/32k", 2580),
        ("gqa_decode/h32/g8/b64", 132),
        ("gqa_prefill/h32/g8/real", 176),
        ("gqa_prefill/h32/g8/uniform", 374),
        ("gqa_backward/h32/g8/real", 433),
    ],
)
def test_floors(name, floor):
    assert cases.SHAPES[name].floor_us() == pytest.approx(floor, rel=0.015)


@pytest.mark.parametrize(("lists", "low", "high"), [("shared", 0.75, 0.87), ("uniform", 0.05, 0.1)])
def test_neighbouring_lists_overlap_as_described(lists, low, high):
    shape = replace(cases.SHAPES[f"attend_prefill/bf16/h16/{lists}"], tokens=2)
    first, second = AttentionInputs(shape, CPU).indices
    assert low < torch.isin(first, second).float().mean() < high


def test_real_lists_overlap_as_a_converted_models_do():
    shape = replace(cases.SHAPES["gqa_prefill/h16/g1/real"], heads=1)
    earlier = torch.full((320,), shape.context - shape.tokens)
    lists = draw_lists(Random(CPU), earlier, shape.k, shape.lists, 320)
    assert (lists.diff() > 0).all()
    measured = {2: 1.24, 4: 1.56, 8: 1.96, 16: 2.48, 32: (2.48 * 3.83) ** 0.5, 64: 3.83}
    assert {n: union_growth(lists, n) for n in measured} == pytest.approx(measured, rel=0.1)
    pages = sum(len((row // 64).unique()) for row in lists) / len(lists)
    assert pages / (earlier[0] / 64) == pytest.approx(0.41, rel=0.1)


def test_union_growth_counts_distinct_keys_and_no_padding():
    lists = torch.tensor([[0, 1, -1], [1, 2, 5], [7, -1, -1], [7, 8, -1], [3, 4, 9]])
    assert union_growth(lists, 2) == (4 + 2) / (8 / 2)


def test_a_training_step_selects_lists_that_overlap_as_described():
    shape = replace(cases.SHAPES["train_step/h128/shared"], heads=1, tokens=2)
    first, second = cases.build(shape, CPU).ours().indices
    assert 0.75 < torch.isin(first, second).float().mean() < 0.87


def test_a_real_training_step_selects_lists_that_overlap_as_real_ones_do():
    shape = replace(cases.SHAPES["train_step/h64/real"], heads=1, tokens=256, context=4096, k=256)
    x = TrainingInputs(shape, CPU)
    ends = x.ends * 0 + shape.context
    lists = indexer_topk(
        x.index_q, x.index_keys, x.weights.float(), ends * 0, ends, shape.k
    ).indices
    measured = {4: 1.56, 16: 2.48, 64: 3.83}
    assert {n: union_growth(lists, n) for n in measured} == pytest.approx(measured, rel=0.1)


def test_every_kernel_case_runs_and_passes_its_check_when_tiny(capsys):
    assert bench("--tiny", "--repeats", 1, "*") == 0
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]]
    assert printed == list(cases.SHAPES)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("index_decode/h64/b16/32k", lambda x: x.roll(1, 0)),
        ("index_decode/h64/b16/32k", lambda x: x.index_fill(1, torch.tensor([0, 1]), 0)),
        ("stress/index_prefill/h64/32k/rising", lambda x: x - 20),
        ("attend_decode/fp8/h16/b16", lambda x: x * 1.02),
        ("attend_prefill/bf16/h8/shared", lambda x: x.index_fill(0, torch.tensor([3]), torch.nan)),
        ("gqa_decode/h32/g8/b16", lambda x: x.roll(1, 1)),
        ("gqa_backward/h32/g8/real", lambda x: (x[0] * 1.03, *x[1:])),
        ("gqa_backward/h32/g8/real", lambda x: (x[0], x[1] * 1.03, x[2])),
        ("gqa_backward/h32/g8/real", lambda x: (*x[:2], x[2].roll(1, 1))),
        ("gqa_prefill/minimax_m3/32k", lambda x: x.roll(16, 1)),
        ("gqa_prefill/qwen4_exp/32k", lambda x: x * 1.02),
        ("nsa_forward/32k", lambda x: x * 1.03),
        ("nsa_backward/32k", lambda x: (x[0] * 1.03, *x[1:])),
        ("v4_decode/h8/b128", lambda x: x * 1.02),
        ("score_recompute/h128/shared", lambda x: x._replace(target=x.target.roll(1, 1))),
        ("attend_backward/h16/shared", lambda x: x._replace(kv_grad=x.kv_grad * 1.03)),
        ("index_backward/h64/shared", lambda x: x._replace(index_q_grad=-x.index_q_grad)),
        ("train_step/h128/shared", lambda x: x._replace(indices=x.indices.flip(0))),
    ],
)
def test_checks_reject_wrong_results(name, spoil):
    workload = tiny(name)
    with pytest.raises(WrongResultError):
        workload.check(spoil(workload.ours()))


def test_missing_broken_and_wrong_peers_do_not_count():
    workload = tiny("attend_decode/bf16/h16/b1")
    right = workload.ours().clone()
    peers = [
        Peer("missing", lambda: __import__("no_such_peer")),
        Peer("broken", lambda: lambda: 1 / 0),
        Peer("wrong", lambda: lambda: -right),
        Peer("slow", lambda: lambda: torch.stack([workload.ours() for _ in range(30)])[0]),
        Peer("quick", lambda: right.clone),
        Peer("unwanted", lambda: right.clone),
    ]
    runner = Runner(CPU, ["[!u]*"], repeats=3)
    measurement = runner.measure(replace(workload, peers=peers))
    assert measurement.fastest_peer() == "quick"
    assert set(measurement.times) == {OURS, "wrong", "slow", "quick"}
    assert set(measurement.faults) == {"broken", "wrong"}
    assert set(runner.missing) == {"missing"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["index_*"], "only the reference runs here"),
        (["index"], "no case matches 'index'"),
        (["--tiny", "--json", "out.json"], "takes no --json"),
        (["--tiny", "--repeats", 0], "at least 1"),
        (["--json", "missing/out.json"], "cannot write to the folder missing"),
        (["--json", "notes.json"], "notes.json is not a benchmark results file"),
    ],
)
def test_a_hopeless_run_stops_at_once(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    (tmp_path / "notes.json").write_text("[1]")
    assert bench("--commit", "abc", *arguments) == 2
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]


def test_list_shows_every_case(capsys):
    assert bench("--list") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == cases.NAMES


def test_saving_replaces_only_the_same_case(tmp_path):
    for new in (row("a"), row("b"), row("a", us=7.0)):
        results.save(tmp_path / "results.json", new)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved == {"rows": [row("a", us=7.0), row("b")]}


@pytest.mark.gpu
def test_a_real_run_writes_plausible_rows(tmp_path):
    names = ["index_decode/h64/b16/32k", "attend_decode/fp8/h16/b16"]
    assert bench(*names, "--no-peers", "--commit", "abc", "--json", tmp_path / "out.json") == 0
    rows = results.load(tmp_path / "out.json")
    assert [saved["case"] for saved in rows] == names
    assert all(saved["floor_us"] / 2 < saved["us"] < 50 * saved["floor_us"] for saved in rows)
