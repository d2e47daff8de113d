"""Rotary position embedding, alone and differentiable."""

from typing import Any

from torch import Tensor

from dsa_kernels.projection.call import Rotation
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.library import Operator

_KERNELS = dispatch.Implementations("rotary_embedding", "projection", portable="portable.rotary")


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
    checks.tensor("positions", positions, x.shape[:1], checks.INTEGERS, device)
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
    return run(Rotation(positions, angles, bool(interleaved), start, False), implementation, x)


def _rotate(rotation: Rotation, implementation: str | None, x: Tensor) -> Tensor:
    out, module = x.new_empty(x.shape), _KERNELS.choose(x.device, implementation, x)
    if out.numel():
        module.rotary_embedding(x, rotation, out)
    return out


def _undone(ctx: object, rotation: Rotation, implementation: str | None, *_: Tensor) -> Any:
    """The gradient is the same operator, turning the other way."""
    return rotation._replace(backwards=not rotation.backwards), implementation


_rotate_op = Operator("dsa::rotary_embedding", _rotate, fake=lambda _, __, x: x.new_empty(x.shape))
_rotate_op.register_autograd(_rotate_op, lambda turn, dx: (*[None] * len(turn), None, dx), _undone)
