"""Rotary position embedding, alone and differentiable."""

from typing import Any

import torch
from torch import Tensor

from dsa_kernels.projection import reference
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.verdict import Unsupported


def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    angles: Tensor,
    *,
    interleaved: bool = False,
    start: int = 0,
    implementation: str | None = None,
) -> Tensor:
    """Rotate channels `[start, start + R)` of `x` [T, H, D], and copy the others.

    It computes in FP32 and rounds once. The result is differentiable in `x`.

    Args:
        positions: [T], each token's row of `angles`, clamped to those that exist.
        angles: [positions, R]: R / 2 cosines, then their sines.
        interleaved: pair adjacent channels, instead of the two halves.
        implementation: "portable" or "reference"; by default the device decides.
    """
    device = checks.leading("x", x, (None, None, None), checks.FLOATS)
    checks.tensor("positions", positions, x.shape[:1], (torch.int64, torch.int32), device)
    checks.tensor("angles", angles, (None, None), checks.FLOATS, device)
    checks.at_least("start", start, 0)
    if angles.numel() == 0 or angles.shape[1] % 2 or start + angles.shape[1] > x.shape[2]:
        raise ValueError(
            f"angles of shape {list(angles.shape)} need a row, an even width, and that many of "
            f"x's {x.shape[2]} channels from {start} on"
        )
    if checks.needs_gradient(angles):
        raise ValueError("rotary_embedding gives no gradient to angles")
    run = _rotate_op if checks.needs_gradient(x) or dispatch.is_traced(x) else _rotate
    return run(x, positions, angles, bool(interleaved), start, False, implementation)


def _rotate(
    x: Tensor,
    positions: Tensor,
    angles: Tensor,
    interleaved: bool,
    start: int,
    backwards: bool,
    implementation: str | None,
) -> Tensor:
    out = x.new_empty(x.shape)
    chosen = dispatch.choose(
        "rotary_embedding",
        x.device,
        implementation,
        portable=lambda: x.dtype != torch.float64 or Unsupported("x is FP64"),
    )
    if out.numel():
        module = dispatch.portable("projection") if chosen == "portable" else reference
        module.rotary_embedding(x, positions, angles, interleaved, start, backwards, out)
    return out


_rotate_op = torch.library.custom_op("dsa::rotary_embedding", _rotate, mutates_args=())
_rotate_op.register_fake(lambda x, *_: x.new_empty(x.shape))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, positions, angles, ctx.interleaved, ctx.start, ctx.backwards, ctx.implementation = inputs
    ctx.save_for_backward(positions, angles)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    options = ctx.interleaved, ctx.start, not ctx.backwards, ctx.implementation
    return _rotate_op(dout, *ctx.saved_tensors, *options), *[None] * 6


_rotate_op.register_autograd(_backward, setup_context=_save_for_backward)
