"""The gated sum and its gradients. Memory limits both, so each tensor is touched once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.portable import jit
from dsa_kernels.runtime.layout import chunked

_TILE_VALUES = 2048


def gated_sum(a: Tensor, b: Tensor, c: Tensor, gates: Tensor, out: Tensor) -> None:
    _launch(dsa_gated_sum, (a, b, c, gates), (out,))


def gated_sum_backward(
    a: Tensor, b: Tensor, c: Tensor, gates: Tensor, out_grad: Tensor, grads: tuple[Tensor, ...]
) -> None:
    _launch(dsa_gated_sum_backward, (a, b, c, gates, chunked(out_grad.contiguous())), grads)


def _launch(
    kernel: triton.JITFunction, inputs: tuple[Tensor, ...], results: tuple[Tensor, ...]
) -> None:
    tokens, heads, width = inputs[0].shape
    lines, step = tokens * heads, _TILE_VALUES // width
    with torch.cuda.device_of(inputs[0]):
        kernel[(triton.cdiv(lines, step),)](
            *(x.contiguous() for x in inputs), *results, lines, step, width
        )


@jit.kernel(unaligned="gates")
def dsa_gated_sum(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, gates: tl.tensor, out: tl.tensor,
    lines: tl.int64, LINES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    places, exists = line * WIDTH + tl.arange(0, WIDTH)[None, :], line < lines
    total = tl.zeros((LINES, WIDTH), tl.float32)
    for n in tl.static_range(3):
        gate = tl.load(gates + 3 * line + n, exists).to(tl.float32)
        total += tl.load((a, b, c)[n] + places, exists).to(tl.float32) * gate
    tl.store(out + places, total, exists)


@jit.kernel(unaligned="gates")
def dsa_gated_sum_backward(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, gates: tl.tensor, out_grad: tl.tensor,
    a_grad: tl.tensor, b_grad: tl.tensor, c_grad: tl.tensor, gates_grad: tl.tensor,
    lines: tl.int64, LINES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    places, exists = line * WIDTH + tl.arange(0, WIDTH)[None, :], line < lines
    upstream = tl.load(out_grad + places, exists).to(tl.float32)
    for n in tl.static_range(3):
        gate = tl.load(gates + 3 * line + n, exists).to(tl.float32)
        branch = tl.load((a, b, c)[n] + places, exists).to(tl.float32)
        tl.store((a_grad, b_grad, c_grad)[n] + places, upstream * gate, exists)
        tl.store(gates_grad + 3 * line + n, tl.sum(upstream * branch, 1, keep_dims=True), exists)
