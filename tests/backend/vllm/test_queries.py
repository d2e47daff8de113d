"""The kernel that rotates and quantises queries, against FP64 and against vLLM's own."""

import importlib.util
import math

import pytest
import torch

from dsa_backend.vllm import kernels
from dsa_backend.vllm.queries import prepare_queries
from dsa_kv_cache import quantize_index_queries
from tests.backend.vllm.cpu_math import rotate
from tests.kernels.compare import assert_same
from tests.triton_host import CAPABILITIES, recorded

SOFTMAX_SCALE, HEAD_SCALE = 128**-0.5, 0.3
LAYERS = [(16, 64), (128, 64), (8, 32), (20, 24), (4, 0), (64, 0)]
on_triton = pytest.mark.only("interpreted", "portable")


def draw(*shape, after):
    """Values of every size that E4M3 can hold, as the last channels of rows full of NaN."""
    rows = torch.full((*shape[:-1], after + shape[-1]), math.nan, dtype=torch.bfloat16)
    sizes = torch.randint(-16, 3, shape) + torch.randint(-20, 12, (*shape[:-1], 1))
    return rows[..., after:].copy_(torch.randn(shape) * sizes.exp2())


def inputs(tokens, heads, index_heads, angle_type=torch.bfloat16):
    """With angles that BF16 can hold, products are exact in FP32 and a rotation rounds once."""
    positions = torch.randint(500, (tokens,))

    def angles():
        turns = torch.rand(len(positions), 32) * 7
        table = torch.full((500, 64), math.nan, dtype=angle_type)
        table[positions] = torch.cat((turns.cos(), turns.sin()), dim=1).bfloat16().to(angle_type)
        return table

    index = None, None, None
    if index_heads:
        index_q = draw(tokens, index_heads, 128, after=16)
        index_q[0, 0], index_q[0, 1], index_q[0, 1, -1] = 0, 0.01, 448
        # This head's largest value, once rotated, is one FP32 step above 448 / 256.
        index_angles = angles()
        index_angles[positions[0], 0], index_angles[positions[0], 32] = 1, 2**-10
        index_q[0, 2], index_q[0, 2, 0] = -(2**-13), 1.75
        index = index_q, index_angles, draw(tokens, index_heads, after=128)
    return positions, draw(tokens, heads, 64, after=128), angles(), *index


def rotated_index_queries(positions, index_q, angles, interleaved):
    front = rotate(index_q[..., :64].double(), angles[positions], interleaved)
    return torch.cat((front, index_q[..., 64:]), -1).float()


def prepared(positions, q_rope, angles, *index, interleaved, in_place=False):
    rotated = q_rope if in_place else draw(*q_rope.shape, after=512).fill_(math.nan)
    index += (SOFTMAX_SCALE, HEAD_SCALE, interleaved)
    return *prepare_queries(positions, q_rope, angles, rotated, *index), rotated


def as_bytes(results):
    return [None if result is None else result.view(torch.uint8) for result in results]


def assert_same_bytes(actual, expected):
    names = "index queries", "weights", "rotary queries"
    for name, found, wanted in zip(names, as_bytes(actual), as_bytes(expected), strict=True):
        assert (found is None) == (wanted is None), name
        if wanted is not None:
            assert_same(name, found, wanted)


@on_triton
@pytest.mark.interpreted
@pytest.mark.memcheck
@pytest.mark.parametrize(("heads", "index_heads"), LAYERS)
@pytest.mark.parametrize(
    ("interleaved", "angle_type", "capability"),
    [(False, torch.bfloat16, 90), (True, torch.float32, 90), (True, torch.bfloat16, 80)],
)
def test_matches_fp64_and_the_quantiser_of_training(
    target, monkeypatch, heads, index_heads, interleaved, angle_type, capability
):
    card = kernels.capability(target.device)
    monkeypatch.setattr(kernels, "capability", lambda device: min(capability, card))
    arguments = inputs(target.sized(gpu=301, cpu=5), heads, index_heads, angle_type)
    positions, q_rope, angles, index_q, index_angles, weights = arguments

    codes = scaled = None
    if index_heads:
        exact = rotated_index_queries(positions, index_q, index_angles, interleaved)
        codes, scales = quantize_index_queries(exact)
        assert scales[0, 1:3].tolist() == [1, 2**-7]
        scaled = weights * scales * SOFTMAX_SCALE * HEAD_SCALE
    rotated = rotate(q_rope.double(), angles[positions], True).float().bfloat16()
    results = prepared(*arguments, interleaved=interleaved, in_place=angle_type == torch.float32)
    assert_same_bytes(results, (codes, scaled, rotated))


@pytest.mark.only("sm90")
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize(("heads", "index_heads"), [(16, 64), (64, 32)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_writes_the_same_bytes_as_vllm(target, heads, index_heads, interleaved):
    from vllm.models.deepseek_v32.common.kernels import fused_q

    *queries, weights = inputs(301, heads, index_heads)
    unread = torch.empty(301, heads, 512), torch.ones(1)
    options = {"index_rope_interleave": interleaved, "quantize_mqa": False}
    expected = fused_q(*queries, *unread, weights, SOFTMAX_SCALE, HEAD_SCALE, **options)
    results = prepared(*queries, weights, interleaved=interleaved)

    # Just above 448 times a power of two, vLLM's logarithm rounds down and it clips the value.
    exact = rotated_index_queries(queries[0], *queries[3:], interleaved)
    halved_scales = quantize_index_queries(exact)[1] / 2
    excess = exact.abs().amax(-1).double() / (448 * halved_scales) - 1
    clear = (excess <= 0) | (excess > 2**-18)
    assert 1 <= (~clear).sum() <= 20
    assert_same_bytes(
        *(
            (codes.view(torch.uint8)[clear], scaled[clear], rotated)
            for codes, scaled, rotated in (results, expected)
        )
    )


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("index_heads", [64, 0])
def test_compiles_once_for_any_batch(monkeypatch, capability, index_heads):
    monkeypatch.setattr(kernels, "capability", lambda device: capability)
    with recorded(capability) as compiled:
        for tokens in (1, 2, 16, 33):
            positions, *rest = inputs(tokens, 16, index_heads)
            shifted = positions.repeat(2)[tokens:]
            prepared(shifted, *rest, interleaved=False, in_place=tokens == 2)
    (kernel,) = compiled
    kernel.assert_fits(most_spilled=0)
