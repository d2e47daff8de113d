"""What `ops.py` hands to an implementation of KDA, once the arguments are checked."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

LEAST_LINEAR_GATE = 1e-10
NORM_EPSILON = 1e-6
DEFAULT_LOWER_BOUND = -5.0
LEAST_INVERTIBLE_GATE = -5.0  # below it, inverting the decay of 16 tokens overflows FP32

_copies = WeakTensorKeyDictionary()  # of each `cu_seqlens`, with its version


class Recipe(NamedTuple):
    """How the raw inputs become the recurrence's queries, keys, decays and step sizes."""

    linear_gate: bool
    lower_bound: float | None  # of the safe gate's logarithm; None without a safe gate
    beta_range: int  # beta = beta_range * sigmoid(input); 0 takes the input as it is
    normalise: bool

    @property
    def is_invertible(self) -> bool:
        return self.lower_bound is not None and self.lower_bound >= LEAST_INVERTIBLE_GATE


@dataclass(frozen=True, slots=True)
class KdaCall:
    q: Tensor  # [T, key heads, dk]
    k: Tensor
    v: Tensor  # [T, value heads, dv]
    gate: Tensor  # [T, heads, dk], where heads is the larger of the two counts
    beta: Tensor  # [T, heads]
    a_log: Tensor | None  # [heads]
    dt_bias: Tensor | None  # [heads, dk]
    scale: float
    recipe: Recipe
    cu_seqlens_cpu: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.q, self.k, self.v, self.gate, self.beta, self.a_log, self.dt_bias

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.gate.shape[0], self.gate.shape[1], self.v.shape[2]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.gate.shape[1], self.gate.shape[2], self.v.shape[2]


class RecipeOptions(TypedDict, total=False):
    """`kda` describes them, and `make_recipe` has their defaults."""

    gate_domain: str
    safe_gate: bool
    gate_lower_bound: float | None
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    use_qk_l2norm_in_kernel: bool


def make_recipe(
    gate_domain: str = "log",
    safe_gate: bool = False,
    gate_lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> Recipe:
    if gate_domain not in ("log", "linear"):
        raise ValueError(f"gate_domain must be 'log' or 'linear', not {gate_domain!r}")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")
    if safe_gate and gate_domain == "linear":
        raise ValueError("safe_gate makes a logarithm, so it needs gate_domain='log'")
    if gate_lower_bound is not None and not safe_gate:
        raise ValueError("gate_lower_bound needs safe_gate=True")
    bound = DEFAULT_LOWER_BOUND if gate_lower_bound is None else float(gate_lower_bound)
    if not -math.inf < bound < 0:
        raise ValueError(f"gate_lower_bound must be negative and finite, not {bound}")
    return Recipe(
        linear_gate=gate_domain == "linear",
        lower_bound=bound if safe_gate else None,
        beta_range=(2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else 0,
        normalise=bool(use_qk_l2norm_in_kernel),
    )


def read_boundaries(call: KdaCall, cu_seqlens: Tensor) -> list[int]:
    """Copy `cu_seqlens` to the host, and check that its sequences cover the tokens."""
    known, tokens = call.cu_seqlens_cpu, call.q.shape[0]
    boundaries = _host_copy(cu_seqlens if known is None else known)
    if boundaries[0] != 0 or boundaries[-1] != tokens:
        raise ValueError(
            f"cu_seqlens must run from 0 to the number of tokens, {tokens}, "
            f"not from {boundaries[0]} to {boundaries[-1]}"
        )
    if boundaries != sorted(boundaries):
        raise ValueError("cu_seqlens must not decrease")
    return boundaries


def _host_copy(cu_seqlens: Tensor) -> list[int]:
    """Waits for the GPU once for all layers, if the tensor counts its changes."""
    if cu_seqlens.is_cpu or cu_seqlens.is_inference():
        return cu_seqlens.tolist()
    version, values = _copies.get(cu_seqlens, (None, []))
    if version != cu_seqlens._version:
        values = cu_seqlens.tolist()
        _copies[cu_seqlens] = cu_seqlens._version, values
    return values
