"""What an engine relies on: graphs, `torch.compile`, flat memory, no waits and no compiling."""

from dataclasses import replace

import pytest
import torch

from dsa_kernels import Selection, catalog, paged_indexer_topk, paged_sparse_attention, top_k
from dsa_kernels.jit import compile_cache
from tests.kernels.attention_problem import AttentionProblem
from tests.kernels.compare import assert_same
from tests.kernels.indexer_problem import FP8, IndexerProblem, sorted_top_k
from tests.kernels.pools import int32

K = 2048
MIB = 1 << 20
large = pytest.mark.large


class Step:
    """One layer of a serving step: selection, then attention over what was selected."""

    def __init__(self, target, requests, length, k, *, heads=16, cache="fp8", tokens=None):
        self.target, self.k, self.tokens = target, k, tokens
        self.indexer = IndexerProblem.random([length] * len(requests), requests, length=length)
        self.attention = AttentionProblem.random(requests, heads, k, cache=cache, length=length)
        self.select = self.indexer.paged().arguments
        # Name every row, so that the layout poisons none.
        everything = int32(torch.arange(length).repeat(len(requests), 1))
        self.attend = replace(self.attention, indices=everything).paged().arguments
        self.ends = self.select["ends"]

    def __call__(self):
        options = {"implementation": self.target.implementation}
        indices = paged_indexer_topk(
            **self.select, k=self.k, tokens_per_request=self.tokens, **options
        ).indices
        lists = {"indices": indices, "lengths": self.ends.clamp(max=self.k)}
        return indices, *paged_sparse_attention(**(self.attend | lists), **options)

    def check(self, result):
        __tracebackhide__ = True
        replace(self.indexer, ends=self.ends).check(Selection(result[0]), self.target)
        replace(self.attention, indices=result[0]).check(result[1:])


def captured(target, function):
    """Return a function that replays `function`, on a GPU from a CUDA graph."""
    if not target.on_gpu:
        return function
    graph = torch.cuda.CUDAGraph()
    with target.as_a_user():
        function()
        with torch.cuda.graph(graph):
            result = function()

    def replay():
        for tensor in result:
            tensor.fill_(-7)
        graph.replay()
        return result

    return replay


@pytest.mark.parametrize(("heads", "cache"), [(16, "fp8"), pytest.param(128, "bf16", marks=large)])
def test_a_decode_graph_replays_with_other_lengths(target, heads, cache):
    step = Step(target, torch.arange(8) // 2, 5056, K, heads=heads, cache=cache, tokens=2)
    replay = captured(target, step)
    for contexts in ([5000, 9, 1, 0], [0, 0, 0, 0], [2049, 0, 5056, 64]):
        step.ends.copy_((int32(contexts)[:, None] + int32([-1, 0])).clamp(min=0).flatten())
        step.check(replay())


@large
def test_a_prefill_graph_replays_with_other_lengths(target):
    step = Step(target, torch.arange(600) // 300, 20480, 512)
    replay = captured(target, step)
    for first in (20000, 0):
        step.ends.copy_(torch.arange(600) % 300 + first)
        step.check(replay())


@large
def test_a_top_k_graph_replays_with_other_scores(target):
    scores, lengths = torch.zeros(3, 200000), int32([200000] * 3)
    chosen = target.implementation
    replay = captured(target, lambda: [top_k(scores, lengths, K, implementation=chosen)])
    for _ in range(2):
        scores.normal_()
        assert_same("indices", replay()[0], sorted_top_k(scores, K))


@large
@pytest.mark.parametrize(("heads", "cache"), [(8, "fp8"), (16, "bf16"), (128, "fp8"), (64, "bf16")])
@pytest.mark.parametrize(("queries", "tokens"), [(1, 1), (70, 1), (600, None)])
def test_reruns_give_the_same_bits_without_waiting(target, queries, tokens, heads, cache):
    step = Step(target, [0] * queries, 20480, K, heads=heads, cache=cache, tokens=tokens)
    with target.as_a_user():
        first = step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            reruns = [step() for _ in range(12)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for name, expected, *others in zip(("indices", "out", "lse"), first, *reruns, strict=True):
        stacked = torch.stack(others)
        assert_same(f"{name} [run, ...]", stacked, expected.expand_as(stacked))


@large
def test_work_follows_the_current_stream(target):
    step, stream = Step(target, [0, 1], 4096, K, tokens=1), torch.cuda.Stream()
    busy, ends = torch.empty(1 << 28), int32([3000, 77])
    step()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), target.as_a_user():
        for _ in range(20):
            busy.zero_()
        step.ends.copy_(ends)
        result = step()
    stream.synchronize()
    step.check(result)


def test_torch_compile_traces_every_operator_whole(target):
    step = Step(target, [0, 0, 1], 320, 64)
    indexer = step.indexer.contiguous()
    attention = step.attention.contiguous()
    scores, options = torch.randn(3, 400), {"implementation": target.implementation}

    def everything():
        return (
            *step(),
            *indexer.operator(**indexer.arguments, k=64, return_lse=True, **options)[::3],
            *attention.operator(**attention.arguments, **options),
            top_k(scores, step.ends, 64, **options),
        )

    with target.as_a_user():
        torch.compiler.reset()
        compiled, eager = (
            torch.compile(everything, backend="aot_eager", fullgraph=True)(),
            everything(),
        )
    step.check(compiled[:3])
    for number, (left, right) in enumerate(zip(compiled, eager, strict=True)):
        assert_same(f"result {number}", left, right)


@large
@pytest.mark.parametrize("layout", ["contiguous", "paged"])
def test_long_prefill_needs_only_the_workspace(target, layout):
    problem = IndexerProblem.random(torch.arange(200000 - 4096, 200000) + 1, [0] * 4096)
    layout = problem.layout(layout)
    out = Selection(torch.full((4096, K), -7, dtype=torch.int32))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    target.call(layout.operator, **layout.arguments, k=K, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 129 * MIB  # the allocator rounds up
    sample = slice(None, None, 13)
    problem.rows(sample).check(Selection(out.indices[sample]), target)


@large
def test_reserved_memory_is_flat_as_the_context_grows(target):
    step = Step(target, [0] * 512, 262144, K)
    torch.cuda.empty_cache()
    step()
    reserved = []
    for context in range(4096, 262144 + 1, 4096):
        step.ends.fill_(context)
        step.select["max_keys"] = context
        step()
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved) == reserved[0], [size // MIB for size in reserved]


@large
@pytest.mark.only("sm90")
def test_nothing_compiles_after_preloading(target, tmp_path, monkeypatch):
    step = Step(target, [0] * 700, 140032, K)
    model = {"index_heads": 64, "index_dtype": FP8, "attention_heads": 16}
    catalog.preload(step.ends.device, **model, rope=True, fp8_cache=True)
    monkeypatch.setenv("DSA_CACHE_DIR", str(tmp_path))  # so that the disk cannot hide a miss
    before, select, attend = compile_cache.compilations(), step.select, step.attend

    def first(arguments, rows):
        per_query = ("q", "weights", "requests", "ends")
        return arguments | {name: arguments[name][:rows] for name in per_query if name in arguments}

    for trial in range(200):
        rows, context = int(700 ** ((trial * 37 % 200) / 199)), 700 * trial + 1
        step.select, step.attend = first(select, rows) | {"max_keys": context}, first(attend, rows)
        step.ends, step.tokens = step.select["ends"].fill_(context), [None, 1, 2, 3, 4][trial % 5]
        step()
    assert compile_cache.compilations() == before
