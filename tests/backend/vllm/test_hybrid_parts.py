"""What a model with pooled keys and recurrent states adds to a step, each part on its own."""

import itertools
import math
import random

import pytest
import torch

from dsa_backend.serving.delta import Prefills
from dsa_backend.serving.pages import PageTable, subdivided, subdivided_table
from dsa_backend.serving.pools import write_pools
from dsa_kernels import formats, paged_sparse_attention
from dsa_kv_cache import read_index_keys, write_latent
from tests.backend.vllm.cpu_math import hadamard
from tests.kernels.kda_problem import FUSED, assert_near, make_inputs, oracle
from tests.triton_host import CAPABILITIES, interpreted, recorded

PAGE = 8


class Pools:
    """Three requests' caches, whose blocks lie apart and out of order, and start as NaN."""

    def __init__(self, pool, tokens):
        self.keys, self.gates = torch.randn(2, 3, tokens, 128).bfloat16()
        self.biases, columns = torch.randn(pool, 128), -(-tokens // (pool * PAGE))
        self.table = (torch.randperm(3 * columns).int() + 1).view(3, columns)
        self.pages = torch.full((3 * columns + 1, 2, PAGE, 132), 255, dtype=torch.uint8)[:, 1]
        self.rings = torch.full((4, 3, 2 * pool, 128), math.nan, dtype=torch.bfloat16)[:, 1:]

    def step(self, spans, rejected=(0, 0, 0)):
        """The arguments for each request's tokens [first, end), and for a padding request's."""
        rows = [
            [x[n, a:b].clone() for n, (a, b) in enumerate(spans)] for x in (self.keys, self.gates)
        ]
        for own, count in zip(rows[0], rejected, strict=True):
            own[len(own) - count :].neg_()
        counts = [b - a for a, b in spans] + [len(self.biases)]
        return (
            *(torch.cat([*x, self.keys[0, : counts[-1]]]) for x in rows),
            self.biases,
            torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32),
            torch.tensor([b for _, b in spans] + counts[-1:], dtype=torch.int32),
            max(counts) // 2,
            self.pages,
            torch.cat([self.table, torch.zeros_like(self.table[:1])]),
            self.rings,
            torch.tensor([[2], [3], [1], [0]], dtype=torch.int32),
        )


@pytest.mark.only("interpreted", "portable")
@pytest.mark.interpreted
@pytest.mark.parametrize("pool", [4, 16])
def test_pools_do_not_depend_on_the_steps_or_on_rejected_drafts(target, pool):
    tokens, draw = 9 * pool, random.Random(pool)
    caches, done = Pools(pool, tokens), [0, 0, 0]
    while min(done) < tokens:
        spans = [(a, min(a + draw.choice([1, 2, pool + 1, 3 * pool + 2]), tokens)) for a in done]
        rejected = [draw.randrange(min(b - a, pool + 1)) if b < tokens else 0 for a, b in spans]
        write_pools(*caches.step(spans, rejected))
        done = [b - count for (_, b), count in zip(spans, rejected, strict=True)]

    keys, gates = (x.unflatten(1, (-1, pool)).double() for x in (caches.keys, caches.gates))
    means = (keys * (gates + caches.biases).softmax(2)).sum(2).flatten(0, 1)
    codes, scales = formats.quantize(hadamard(means.bfloat16().double()).bfloat16(), 2.0**-22)
    wanted, places = codes.float() * scales[:, None], torch.arange(tokens // pool)
    slots = (caches.table[:, places // PAGE] * PAGE + places % PAGE).flatten()
    found = read_index_keys(caches.pages, slots).float()
    # A mean on the edge between two BF16 values may move a few codes by one.
    assert (found != wanted).float().mean() < 0.005
    assert ((found - wanted).abs() <= wanted.abs() / 8 + scales[:, None] / 4).all()
    assert (caches.pages[0] == 255).all() and caches.rings[0].isnan().all()


@pytest.mark.parametrize("capability", [x for x in CAPABILITIES if x >= 90])
def test_the_pools_kernel_compiles_once(capability):
    with recorded(capability) as kernels:
        for tokens, first in ((32, 0), (160, 17)):
            write_pools(*Pools(4, tokens).step([(first, first + 1), (0, 3), (first, tokens)]))
    (kernel,) = kernels
    kernel.assert_fits()


@pytest.mark.parametrize(
    ("size", "width", "gap"), [(384, 512, 3 * 512), (192, 656, 1024), (64, 512, 0), (64, 656, 1024)]
)
def test_pages_are_the_rows_of_a_requests_blocks(size, width, gap):
    stride = size * width + gap
    cache = torch.randn(5 * stride + 16)[16:].as_strided((5, size, width), (stride, width, 1))
    table, pages = PageTable(cache, 64, 3, 3), subdivided(cache, 64)
    first, second = torch.tensor(
        [[[4, 1, 3], [0, 2, 1]], [[2, 4, 0], [3, 1, 4]]], dtype=torch.int32
    )
    kept = table.fill(first)  # as a CUDA graph does
    with interpreted(90):
        assert torch.equal(subdivided_table(first, cache, 64), kept)
    assert torch.equal(pages[kept].flatten(1, 2), cache[first].flatten(1, 2))
    table.fill(second, size + 1)
    assert torch.equal(pages[kept].flatten(1, 2)[:, : 2 * size], cache[second[:, :2]].flatten(1, 2))


@pytest.mark.interpreted
@pytest.mark.parametrize("width", [512, 656])
def test_the_kernels_read_such_pages_and_lists_longer_than_top_k(target, width):
    dtype, tokens = torch.uint8 if width == 656 else torch.bfloat16, target.sized(gpu=700, cpu=2)
    dense = torch.empty(12, 192, width, dtype=dtype)
    write_latent(dense, torch.randn(12 * 192, 512).bfloat16(), None, torch.arange(12 * 192))
    stride = 192 * width + 1024 // dtype.itemsize
    cache = torch.full((12 * stride,), 255, dtype=dtype).as_strided(dense.shape, (stride, width, 1))
    order = torch.randperm(12)
    table = PageTable(cache.copy_(dense), 64, 1, 12).fill(order[None].int())
    q = torch.randn(tokens, 8, 512).bfloat16()
    lists = torch.rand(tokens, 12 * 192).argsort()[:, :2176].int()
    lists[:, 2050], lengths = -1, torch.full((tokens,), 2051, dtype=torch.int32)
    paging = table, torch.zeros_like(lengths)
    pages = subdivided(cache, 64)
    out, _ = target.call(paged_sparse_attention, q, pages, lists, 0.2, *paging, lengths=lengths)
    rows = formats.dequantise(dense[order].flatten(0, 1))[:, :512].float()[lists[:, :2050]]
    assert_near("out", out.float(), (0.2 * q.float() @ rows.mT).softmax(2) @ rows, 2**-7)


@pytest.mark.only("reference", "emulated", "sm90")
@pytest.mark.small
@pytest.mark.parametrize("checkpoints", [[0, 0, 0, 0], [16, 0, 5, 3]])
def test_prefills_give_the_states_at_their_checkpoints(target, checkpoints):
    lengths = [21, 0, 5, 20]
    inputs = make_inputs(lengths, heads=(1, 1), widths=(128, 128), dtype=torch.bfloat16, **FUSED)
    out, final = oracle(**inputs)
    # As vLLM has them: columns of wider rows.
    names = "q", "k", "v", "gate", "beta"
    tokens = [torch.cat([inputs.pop(name)] * 2, dim=1)[:, 1:] for name in names]
    starts, states = inputs.pop("cu_seqlens").tolist(), inputs.pop("initial_state")
    found = torch.full(out.shape, math.nan, dtype=torch.bfloat16)
    with target.as_a_user():
        prefills = Prefills(lengths, checkpoints, lambda values: values.to(target.device))
    midway, ends = target.call(prefills.run, tokens, states.mT.contiguous(), found, **inputs)
    for request, (start, end) in enumerate(itertools.pairwise(starts)):
        assert_near("out", found[start:end], out[start:end], 2**-7)
        assert_near("state", ends[request].mT, final[request], 2**-7)
        if count := checkpoints[request]:
            part, state = [x[start : start + count] for x in tokens], states[request : request + 1]
            _, wanted = oracle(*part, torch.tensor([0, count]), initial_state=state, **inputs)
            assert_near("checkpoint", midway[request].mT, wanted[0], 2**-7)
