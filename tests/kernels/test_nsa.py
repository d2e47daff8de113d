"""Native Sparse Attention, against dense masked attention in FP64 and against fla-core's."""

import itertools

import pytest
import torch

from dsa_kernels import gqa_sparse_attention, native_sparse_attention
from dsa_kernels.gqa import nsa
from dsa_kernels.gqa.blocks import choose_blocks
from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.gqa.selected import attend_to_blocks
from dsa_kernels.runtime import workspace
from tests.kernels.compare import assert_same, assert_within
from tests.triton_host import recorded

pytestmark = pytest.mark.only("reference", "interpreted", "sm90", "portable")


@pytest.fixture
def choices(monkeypatch):
    """What each call chose, so that the oracle can check it and then follow its near ties."""
    found, choose = [], nsa.choose_blocks
    monkeypatch.setattr(nsa, "choose_blocks", lambda *x: found.append(choose(*x)) or found[-1])
    return found


def inputs(lengths, heads, kv_heads, width, padding=0):
    tokens = sum(lengths) + padding
    shapes = [(heads, width), (kv_heads, width), (kv_heads, width), (heads, 3)]
    tensors = [torch.randn(tokens, *shape).bfloat16() for shape in shapes]
    tensors[0], tensors[3] = 3 * tensors[0], tensors[3].sigmoid()
    for x in tensors:
        x[sum(lengths) :] = torch.nan
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return [x.requires_grad_() for x in tensors], bounds


def one_sequence(q, k, v, gates, chosen, block, window):
    tokens, heads, width = q.shape
    group, position = heads // k.shape[1], torch.arange(tokens)[:, None, None]
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))

    def attend(keys, values, mask):
        logits = (torch.einsum("thd,nhd->thn", q, keys) * width**-0.5).masked_fill(~mask, -1e300)
        shares = logits.softmax(2) * mask
        return torch.einsum("thn,nhd->thd", shares, values), shares

    whole, count = tokens // block, position // block + 1
    means = (x[: whole * block].view(whole, block, heads, width).mean(1) for x in (k, v))
    compressed, shares = attend(*means, torch.arange(whole) < (position + 1) // block)

    index = torch.arange(whole + 1)
    scores = shares.detach().view(tokens, heads // group, group, whole).sum(2)
    scores = torch.nn.functional.pad(scores, (0, 1))
    scores = scores.masked_fill((index == 0) | (index >= count - 2), 1e9) * (index < count)
    is_chosen = (chosen[..., None] == index).any(2)
    assert (is_chosen.sum(2, True) == count.clamp(max=chosen.shape[2])).all()
    assert not (is_chosen & (index >= count)).any()
    worst, best_left = scores.where(is_chosen, 2e9).amin(2), scores.where(~is_chosen, 0).amax(2)
    assert (worst >= 0.97 * best_left).all()  # the means are rounded to BF16

    other = torch.arange(tokens)
    mask = is_chosen[..., other // block].repeat_interleave(group, 1) & (other <= position)
    recent = attend(k, v, (other <= position) & (other > position - window))[0]
    return (torch.stack([compressed, attend(k, v, mask)[0], recent], 3) * gates[:, :, None]).sum(3)


def assert_rows_near(name, actual, expected, relative):
    __tracebackhide__ = True
    # By token: a peaked softmax cancels a head's gradient, but not the rounding of its terms.
    errors, sizes = (x.flatten(1).norm(dim=1) for x in (actual - expected, expected))
    assert_within(name, errors, torch.zeros_like(errors), relative * (sizes + sizes.mean()))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "blocks"),
    [pytest.param(6, 2, 5, marks=pytest.mark.interpreted), (16, 1, 4)],
)
def test_output_and_gradients(target, choices, heads, kv_heads, blocks):
    lengths, block, window, width = target.sized(
        gpu=([70, 0, 2300, 1, 1024], 16, 100, 128),
        cpu=([9, 0, 290, 1, 32], 4, 20, 64),
        interpreted=([3, 0, 15], 2, 6, 64),
    )
    tensors, bounds = inputs(lengths, heads, kv_heads, width, padding=3)
    options = {"block": block, "blocks": blocks, "window": window}
    out, real = target.call(native_sparse_attention, *tensors, bounds, **options), sum(lengths)
    exact_inputs = [x[:real].detach().double().requires_grad_() for x in tensors]
    parts = zip(*(x.split(lengths) for x in (*exact_inputs, choices[0][:real])), strict=True)
    exact = torch.cat([one_sequence(*part, block, window) for part in parts if len(part[0])])
    assert_rows_near("out", out[:real], exact.detach(), 2**-6)
    assert not out[real:].any()

    dout = torch.randn_like(out)
    found = torch.autograd.grad(out, tensors, dout)
    expected = torch.autograd.grad(exact, exact_inputs, dout[:real].double())
    for name, gradient, wanted in zip(("q", "k", "v", "gates"), found, expected, strict=True):
        assert_rows_near(f"d{name}", gradient[:real], wanted, 2**-5)
        assert not gradient[real:].any(), name


def test_a_sequence_of_nan_leaves_the_others_alone(target):
    tensors, bounds = inputs([150, 70, 300], 4, 2, 64)
    options = {"block": 16, "blocks": 4, "window": 30}
    with torch.no_grad():
        clean = target.call(native_sparse_attention, *tensors, bounds, **options)
        for x in tensors:
            x[150:220] = torch.nan
        out = target.call(native_sparse_attention, *tensors, bounds, **options)
    for rows in (slice(150), slice(220, None)):
        assert_rows_near("out", out[rows], clean[rows].double(), 2**-7)


def test_learned_compression_gets_a_gradient_and_traces_whole(target):
    tensors, bounds = inputs([40, 9], 2, 1, 64)
    weights = torch.full((2, 4, 1, 1), 0.25, requires_grad=True)
    compress = tuple(lambda x, n=n: (x * weights[n]).sum(1) for n in (0, 1))
    options = {"block": 4, "blocks": 16, "window": 0}
    compiled = torch.compile(native_sparse_attention, fullgraph=True, backend="aot_eager")
    out = target.call(compiled, *tensors, bounds, compress=compress, **options)
    assert_same("out", out, target.call(native_sparse_attention, *tensors, bounds, **options))
    assert torch.autograd.grad(out.sum(), weights)[0].all()


@pytest.mark.only("reference")
def test_it_matches_fla_core(target, monkeypatch):
    """Its pooling needs a GPU and its window FlashAttention, so this covers the rest."""
    naive = pytest.importorskip("fla.ops.nsa.naive")
    monkeypatch.setattr(naive, "mean_pooling", lambda x, n, _: x.unflatten(1, (-1, n)).mean(2))
    tensors, bounds = inputs([96], 16, 1, 64)
    q, k, v, gates = (x.detach().float() for x in tensors)
    out = native_sparse_attention(q, k, v, gates, bounds, block=8, blocks=4, window=0)
    theirs = naive.naive_nsa(
        q[None], k[None], v[None], *gates[None].unbind(3), block_counts=4, block_size=8
    )
    assert_within("out", out, theirs[0].double(), 1e-4)


@pytest.mark.interpreted
def test_long_lists_of_scores_are_ranked_in_chunks(target, monkeypatch):
    monkeypatch.setattr(workspace, "BYTES", 4 * 600 * 2)
    q, keys = (torch.randn(*shape, 64).bfloat16() for shape in ((3, 3), (600, 1)))
    keys[300:] = keys[:300]  # ties
    starts, counts = torch.tensor([[0, 70, 9], [600, 290, 2]], dtype=torch.int32)
    arguments = q, keys, torch.randn(3, 3), starts, counts, 0.125, 6
    expected = choose_blocks(*arguments, "reference")
    assert_same("chosen", target.call(choose_blocks, *arguments), expected)


@pytest.mark.interpreted
@pytest.mark.parametrize(("heads", "block"), [(6, 80), (32, 64)])
def test_the_backward_pass_by_block(target, monkeypatch, heads, block):
    """Queries 0 and 1 end inside a block. One is NaN, and so is the key after the other's end."""
    tokens, count, width = target.sized(gpu=(900, 9, 128), cpu=(9, 4, 64), interpreted=(9, 4, 64))
    if target.name == "sm90":
        block = 1 << (block - 1).bit_length()  # as its forward pass needs
    if target.name == "interpreted":
        for name, value in (("_CHUNK_QUERIES", 0), ("_LEAST_CHUNK", 6)):
            monkeypatch.setattr(f"dsa_kernels.gqa.portable.by_block.{name}", value)
    q, dout = torch.randn(2, tokens, heads, width).bfloat16()
    k, v = torch.randn(2, count * block, 2, width).bfloat16()
    chosen = torch.rand(tokens, 2, count - 1).argsort(2)[:, :, :2].int() + 1
    ends = torch.randint(3 * block + 1, count * block, (tokens,), dtype=torch.int32)
    chosen[:2], chosen[2], ends[:2] = torch.tensor([0, -1]), -1, torch.tensor([5, 20])

    exact = [x.double().requires_grad_() for x in (q, k, v)]
    out, _ = gqa_sparse_attention(*exact, chosen, 0.125, block=block, ends=ends)
    expected = torch.autograd.grad(out, exact, dout.double())
    q[0] = dout[0] = k[20] = v[20] = torch.nan
    tensors = [x.requires_grad_() for x in (q, k, v)]
    call = GqaCall(q, k[:, None], v[:, None], chosen, 0.125, block=block, ends=ends)
    out = target.call(attend_to_blocks, call)
    found = torch.autograd.grad(out, tensors, dout)
    for name, spoilt, gradient, wanted in zip("qkv", (1, 5, 5), found, expected, strict=True):
        assert gradient[:spoilt].isnan().all(), name
        assert_rows_near(f"d{name}", gradient[spoilt:], wanted[spoilt:], 2**-7)


@pytest.mark.parametrize(
    ("capability", "width"),
    [(90, 128), *(pytest.param(89, n, marks=pytest.mark.rare_variant) for n in (128, 256))],
)
def test_the_kernels_fit(capability, width):
    tensors, bounds = inputs([2], 64, 4, width)
    with recorded(capability) as kernels:
        out = native_sparse_attention(*tensors, bounds, implementation="portable")
        out.backward(out)
    own = [kernel for kernel in kernels if "block" in kernel.name or "gated" in kernel.name]
    assert len(own) == (6 if width == 128 else 4)
    for kernel in own:
        kernel.assert_fits()
