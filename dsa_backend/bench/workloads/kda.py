"""Benchmark inputs for Kimi Delta Attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from dsa_backend.bench import workload
from dsa_backend.bench.workload import Call, Random
from dsa_kernels import kda, kda_decode

Step = Literal["prefill", "decode", "backward"]
GATE_BOUND = -5.0


@dataclass(frozen=True)
class KdaShape:
    step: Step
    heads: int
    tokens: int  # of one prompt, or one for each request of a decode step
    # Of prefill: a typical channel forgets in 10 tokens, or at -11 in 10,000.
    gate_bias: float = -4.0
    width: int = 128

    def shrunk(self) -> "KdaShape":
        width = self.width if self.step == "prefill" else 32
        return replace(self, heads=2, tokens=min(self.tokens, 20), width=width)

    def floor_us(self) -> float:
        """Moving q, k, v, the gate and the results once, and each state that decode uses."""
        channel_bytes = {"prefill": 10, "decode": 12 + 8 * self.width, "backward": 22}[self.step]
        moved = self.tokens * self.heads * self.width * channel_bytes
        return workload.EMPTY_GRAPH_US + moved / workload.MEMORY_BYTES


class KdaInputs:
    """Prefill fuses every activation, as FlashKDA must, and the backward pass none, as cuDNN must.

    Decode changes its states, so each call has a copy and only its first run can be checked.
    """

    def __init__(self, shape: KdaShape, device: torch.device) -> None:
        self.shape, random = shape, Random(device)
        rows = shape.tokens, shape.heads, shape.width
        q, k, v = random.normal(3, *rows, dtype=torch.bfloat16)
        self.options: dict[str, Any] = {"use_qk_l2norm_in_kernel": shape.step != "backward"}
        if shape.step == "prefill":
            gate, beta = (random.normal(*size, dtype=torch.bfloat16) for size in (rows, rows[:2]))
            self.options |= {
                "safe_gate": True,
                "gate_lower_bound": GATE_BOUND,
                "a_log": random.normal(shape.heads) / 8,
                "dt_bias": random.normal(*rows[1:]) + shape.gate_bias,
                "use_beta_sigmoid_in_kernel": True,
            }
        else:
            # Channels forget in anything from one token to ten thousand.
            gate = -(10 ** (-4 * random.uniform(*rows[1:]))) * 2 * random.uniform(*rows)
            beta = random.uniform(*rows[:2])
        if shape.step == "backward":
            q, k = normalize(q, dim=2), normalize(k, dim=2)
            self.out_grad = random.normal(*rows, dtype=torch.bfloat16)
        self.tokens = q, k, v, gate, beta
        sequences = shape.tokens if shape.step == "decode" else 1
        self.states = random.normal(sequences, shape.heads, shape.width, shape.width)
        self.slots = random.uniform(sequences).argsort().int()
        self.bounds = torch.arange(sequences + 1, device=device).int() * (shape.tokens // sequences)

    def ours(self, implementation: str | None) -> Call:
        options: dict[str, Any] = self.options | {"implementation": implementation}
        if self.shape.step == "decode":
            states, out = self.states.clone(), torch.full_like(self.tokens[2], torch.nan)
            return lambda: kda_decode(*self.tokens, states, self.slots, out=out, **options)
        return self.call_of(
            lambda *x: kda(*(*x, self.bounds), initial_state=self.states, **options)[0]
        )

    def call_of(self, forward: Callable[..., Tensor]) -> Call:
        """`forward` on the tokens, or its backward pass, which gives the keys' gradient."""
        if self.shape.step == "prefill":
            return lambda: forward(*self.tokens)
        leaves = [x.detach().requires_grad_() for x in self.tokens]
        out = forward(*leaves)
        return lambda: torch.autograd.grad(out, leaves, self.out_grad, retain_graph=True)[1]

    def check(self, result: Tensor) -> None:
        """All of it must be finite, and sampled heads within BF16 rounding of FP64's."""
        workload.check_finite("the result", result)
        heads, backward = workload.sample_rows(self.shape.heads), self.shape.step == "backward"
        q, k, v, gate, beta = (x[:, heads].double() for x in self.tokens)
        options = self.options.copy()
        options.update((name, x[heads]) for name, x in self.options.items() if torch.is_tensor(x))
        expected, _ = kda(
            *(q, k.requires_grad_(backward), v, gate, beta),
            self.bounds,
            initial_state=self.states[:, heads][self.slots],
            implementation="reference",
            **options,
        )
        if backward:
            (expected,) = torch.autograd.grad(expected, k, self.out_grad[:, heads].double())
        tolerance = 2**-6 if backward else 2**-7
        workload.check_near("a head", result[:, heads], expected, tolerance, dim=(0, 2))
