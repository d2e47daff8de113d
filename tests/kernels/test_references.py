"""The promises that only the references make, and proof that the oracles can fail."""

import contextlib
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsa_kernels import indexer_topk, sparse_attention, top_k
from dsa_kernels.attention import call, reference
from tests.kernels.attention_problem import AttentionProblem
from tests.kernels.compare import assert_same
from tests.kernels.indexer_problem import IndexerProblem
from tests.kernels.pools import int32
from tests.kernels.target import Target, guarded

pytestmark = pytest.mark.usefixtures("seeded")
REFERENCE = Target("reference")
CARDS = [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]
MIB = 1 << 20


class PeakMemory(TorchDispatchMode):
    """Tracks the most bytes that tensors made inside the block hold at once."""

    live = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        known = {id(storage) for storage in self._storages((args, kwargs))}
        for storage in self._storages(result):
            if id(storage) not in known:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    @staticmethod
    def _storages(tree):
        return [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def on_meta(layout):
    """Tensors without values: looking at one raises, and no work can be skipped."""
    return {k: v.to("meta") if torch.is_tensor(v) else v for k, v in layout.arguments.items()}


@pytest.mark.parametrize("layout", ["contiguous", "paged"])
def test_references_never_read_a_value_off_the_cpu(layout):
    indexer = IndexerProblem.random([300, 5]).layout(layout)
    selection = indexer.operator(**on_meta(indexer), k=8, return_softmax=True, return_lse=True)
    assert top_k(selection.softmax, int32([8, 8]).to("meta"), 4).shape == (2, 4)
    attention = AttentionProblem.random(2, 4, 8, cache="fp8").layout(layout)
    assert attention.operator(**on_meta(attention))[0].shape == (2, 4, 512)


@pytest.mark.parametrize(("queries", "context"), [(2, 100000), (400, 300)])
def test_indexer_memory_is_bounded(queries, context):
    layout = IndexerProblem.random([context] * queries, torch.arange(queries) % 2, heads=16).paged()
    with PeakMemory() as memory:
        layout.operator(**layout.arguments, k=2048, return_lse=True)
    assert 0 < memory.peak < 64 * MIB


def test_top_k_memory_is_bounded():
    scores, lengths = torch.randn(1, 60000).expand(200, -1), int32([60000] * 200)
    with PeakMemory() as memory:
        top_k(scores, lengths, 2048)
    assert 0 < memory.peak < 64 * MIB


@pytest.mark.parametrize(("queries", "k"), [(1, 40000), (200, 256)])
def test_attention_memory_is_bounded(queries, k):
    q, kv = torch.randn(queries, 8, 576), torch.randn(100, 576)
    indices = int32(torch.randint(100, (queries, k)))
    with PeakMemory() as memory:
        sparse_attention(q, kv, indices, 0.07)
    assert MIB < memory.peak < 128 * MIB


def test_backward_memory_is_bounded():
    q, kv, indices = (
        torch.randn(200, 8, 512),
        torch.randn(100, 512),
        int32(torch.randint(100, (200, 512))),
    )
    out, lse = sparse_attention(q, kv, indices, 0.07)
    with PeakMemory() as memory:
        reference.backward(call.AttentionCall(q, None, kv, indices, 0.07), out, lse, out, lse)
    assert MIB < memory.peak < 128 * MIB


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_attention_rows_have_the_same_bits_in_any_batch_and_layout(dtype):
    problem = AttentionProblem.random([0] * 30 + [1] * 9, 16, 300, cache="plain", dtype=dtype)
    problem.lengths = int32(torch.randint(300, (39,)))
    whole = REFERENCE.attend(problem.contiguous())
    for rows in (slice(None), slice(7, 8), slice(25, 39)):
        part = REFERENCE.attend(problem.queries(rows).paged())
        assert_same("out", part[0], whole[0][rows])
        assert_same("lse", part[1], whole[1][rows])


def test_autocast_does_not_lower_the_precision():
    problem = IndexerProblem.random([300], dtype=torch.float32, exact=False)
    with torch.autocast("cpu"):
        selection = REFERENCE.select(problem.contiguous(), 16, statistics=True)
    problem.check(selection, REFERENCE)


def test_selection_has_no_gradient():
    arguments = IndexerProblem.random([30], dtype=torch.float32).contiguous().arguments
    arguments["weights"].requires_grad_()
    assert not indexer_topk(**arguments, k=4, return_scores=True).scores.requires_grad


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("fault", ["a lost head", "no scales", "one key too many"])
def test_the_indexer_oracle_rejects(fault, exact):
    problem = IndexerProblem.random([40] * 8 + [3000], exact=exact)
    broken = {
        "a lost head": replace(problem, weights=problem.weights * (torch.arange(64) > 0)),
        "no scales": replace(problem, scales=torch.ones_like(problem.scales)),
        "one key too many": replace(problem, ends=problem.ends + 1),
    }[fault]
    selection = REFERENCE.select(broken.paged(), 512, statistics=True)
    with pytest.raises(AssertionError, match="wrong"):
        problem.check(selection, Target("sm90"))  # the widest tolerance


@pytest.mark.parametrize(
    ("name", "capability", "passes"),
    [
        ("sm90", (9, 0), True),
        *(("portable", card, card in ((8, 9), (9, 0))) for card in CARDS),
        *((name, None, False) for name in ("emulated", "interpreted", "reference")),
    ],
    ids=str,
)
def test_only_short_fp8_sums_excuse_weights_rounded_to_fp16(monkeypatch, name, capability, passes):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    problem = IndexerProblem.random([300], exact=False)
    broken = replace(problem, weights=problem.weights.half().float())
    selection = REFERENCE.select(broken.paged(), 64, statistics=True)
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError, match="wrong"):
        problem.check(selection, Target(name))


@pytest.mark.parametrize("fault", ["one key in 2,048 lost", "scale off by 0.1%", "out off by 2%"])
def test_the_attention_oracle_rejects(fault):
    problem = AttentionProblem.random(1, 16, 2048, cache="fp8")
    broken = {
        "one key in 2,048 lost": replace(problem, lengths=int32([2047])),
        "scale off by 0.1%": replace(problem, scale=problem.scale * 1.001),
    }.get(fault, problem)
    out, lse = REFERENCE.attend(broken.paged())
    with pytest.raises(AssertionError, match="wrong"):
        problem.check((out * 1.02 if broken is problem else out, lse))


def test_guard_bands_notice_a_stray_write():
    with pytest.raises(AssertionError, match="0 bytes before and 4 after"), guarded() as new:
        new((3,), torch.int32).as_strided((4,), (1,)).zero_()
