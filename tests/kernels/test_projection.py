"""The kernel that fills a grouped-query layer's caches, against FP64 and the cache's writers."""

import math

import pytest
import torch

from dsa_kernels.formats import planes
from dsa_kernels.projection.call import IndexInputs, KeyValues
from dsa_kernels.projection.ops import write_caches
from dsa_kv_cache import quantize_index_queries, write_index_keys
from tests.triton_host import CAPABILITIES, recorded

PAGES, POISON, FP8 = 5, 0x7F, torch.float8_e4m3fn
pytestmark = pytest.mark.only("reference", "interpreted", "portable")


def slots_for(tokens, page_size):
    """The second token is padding, and the third is past the pages."""
    slots = torch.randperm(PAGES * page_size)[:tokens]
    slots[1:3] = torch.tensor([-1, PAGES * page_size])
    return slots


def index_inputs(tokens, heads, width, dtype=torch.bfloat16, page_size=16):
    projected = torch.randn(tokens, (heads + 1) * 128 + heads)
    projected = (projected + 0.5) * torch.randint(-12, 8, (tokens, 1)).exp2()
    projected[0, :128] = 0
    positions = torch.randperm(500)[:tokens]
    angles, turns = torch.full((500, width), math.nan), torch.rand(tokens, width // 2) * 7
    angles[positions] = 1.1 * torch.cat((turns.cos(), turns.sin()), dim=1)
    floats = (projected, torch.randn(128), torch.randn(128), angles)
    pages = torch.full((PAGES, 2, page_size, 132), POISON, dtype=torch.uint8)[:, 1]
    return IndexInputs(
        *(x.to(dtype) for x in floats), positions, pages, slots_for(tokens, page_size)
    )


def key_values(tokens, heads, width, scales=0, order=(0, 1, 2), page_size=16):
    """The keys and values are columns of one projection, and share each row of their pages."""
    _, k, v = (torch.randn(tokens, 3, heads, width) * 40).bfloat16().unbind(1)
    shape = [(PAGES, page_size, heads)[axis] for axis in order]
    memory = torch.full((*shape, 2 * width * (1 if scales else 2)), POISON, dtype=torch.uint8)
    pages = memory.permute(*map(order.index, range(3)), 3).view(FP8 if scales else k.dtype)
    factors = [torch.rand(scales).squeeze() / 4 + 0.05 for _ in "kv"] if scales else []
    return KeyValues(k, v, *pages.chunk(2, dim=3), slots_for(tokens, page_size), *factors)


def exact_rows(index):
    """The queries and then the key, [T, H + 1, 128], in FP64."""
    rows = index.projected[:, : -index.heads].double().unflatten(1, (-1, 128))
    key = rows[:, -1] - rows[:, -1].mean(1, keepdim=True)
    key = key / (key.square().mean(1, keepdim=True) + 1e-6).sqrt()
    rows[:, -1] = key * index.norm_weight + index.norm_bias
    cos, sin = index.angles[index.positions].double().chunk(2, dim=1)
    turns = torch.complex(cos, sin)[:, None, :: cos.shape[1] // 32]
    turned = torch.complex(rows[..., :32], rows[..., 32:64]) * turns
    return torch.cat((turned.real, turned.imag, rows[..., 64:]), dim=2)


def check_index(index, out):
    """FP32 may round a value on the edge either way, so each lies between two nudged oracles'."""
    rows, heads = exact_rows(index), index.heads
    nudge = 2.0**-20 * rows.abs().amax(2, keepdim=True)
    low, high = ((rows + sign * nudge).to(index.projected.dtype) for sign in (-1, 1))
    (low_q, scales), (high_q, _) = (quantize_index_queries(x[:, :heads]) for x in (low, high))
    assert ((low_q.float() <= out.q.float()) & (out.q.float() <= high_q.float())).all()
    weights = index.projected[:, -heads:].double() * (heads * 128) ** -0.5 * scales
    torch.testing.assert_close(out.weights.double(), weights, rtol=2e-7, atol=0)

    bounds = []
    for keys in (low, high):
        pages = torch.full_like(index.pages, POISON)
        write_index_keys(pages, keys[:, heads], index.slots)
        bounds.append(planes(pages))
    codes, scales = planes(index.pages)
    assert torch.equal(scales, bounds[0][1])
    low, high, values = (x.view(FP8).float() for x in (bounds[0][0], bounds[1][0], codes))
    assert ((low <= values) & (values <= high) | (codes == bounds[0][0])).all()


def check_key_values(kv):
    for rows, pages, scale in ((kv.k, kv.k_pages, kv.k_scale), (kv.v, kv.v_pages, kv.v_scale)):
        if scale is not None:
            rows = (rows.double() / scale.view(-1, 1)).float()
            assert rows.abs().max() > 448, "nothing saturates"
            rows = rows.clamp(-448, 448).to(FP8)
        actual = pages.view(torch.uint8).flatten(0, 1)
        expected = torch.full_like(actual, POISON)
        kept = [0, *range(3, len(rows))]
        expected[kv.slots[kept]] = rows.view(torch.uint8)[kept]
        assert torch.equal(actual, expected)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "scales", "order"),
    [(8, 3, 64, 0, (0, 1, 2)), (8, 8, 128, 1, (0, 2, 1)), (5, 2, 256, 2, (2, 0, 1))],
)
@pytest.mark.parametrize("launches", [1, 2])
def test_caches_and_queries_match_fp64(target, heads, kv_heads, width, scales, order, launches):
    tokens = target.sized(gpu=77, cpu=77, interpreted=6)
    index, kv = (
        index_inputs(tokens, heads, width),
        key_values(tokens, kv_heads, width, scales, order),
    )
    if launches == 2:
        assert target.call(write_caches, None, kv) is None
    check_index(index, target.call(write_caches, index, kv if launches == 1 else None))
    check_key_values(kv)


@pytest.mark.interpreted
def test_fp32_is_not_rounded_before_it_is_quantised(target):
    index = index_inputs(6, 4, 64, torch.float32)
    check_index(index, target.call(write_caches, index, None))


@pytest.mark.parametrize(
    ("part", "field", "change", "message"),
    [
        (0, "projected", lambda x: x[:, 1:], "128 \\+ H wide"),
        (0, "angles", lambda x: x[:, :32], "multiple of 64"),
        (0, "positions", lambda x: x[1:], "positions must have shape"),
        (0, "pages", lambda x: x[:, ::2], "must be contiguous"),
        (1, "v_pages", lambda x: x.contiguous(), "the same strides"),
        (1, "k_scale", lambda x: None, "k_scale must be given"),
        (1, "v_pages", lambda x: x.as_strided(x.shape, x.stride(), 16), "k_pages overlaps v_pages"),
    ],
)
def test_bad_arguments_are_named(part, field, change, message):
    parts = [index_inputs(4, 8, 64), key_values(4, 2, 64, scales=1)]
    parts[part] = parts[part]._replace(**{field: change(getattr(parts[part], field))})
    with pytest.raises(ValueError, match=message):
        write_caches(*parts)


@pytest.mark.parametrize(
    "capability",
    [c if c in (80, 90) else pytest.param(c, marks=pytest.mark.rare_variant) for c in CAPABILITIES],
)
def test_one_kernel_serves_every_step_and_layout(capability):
    with recorded(capability) as kernels:
        for tokens, order in ((3, (0, 1, 2)), (16, (0, 2, 1)), (65, (2, 0, 1))):
            index, kv = index_inputs(tokens, 8, 128), key_values(tokens, 8, 128, 1, order)
            unaligned = torch.zeros(2 * tokens, dtype=torch.int64)[tokens:]
            index = index._replace(positions=unaligned, slots=unaligned)
            write_caches(index, kv._replace(slots=unaligned), implementation="portable")
    (kernel,) = kernels
    kernel.assert_fits(most_spilled=0)
