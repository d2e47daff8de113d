"""Benchmark inputs for Kimi Delta Attention, whose peer is fla-core called directly."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import Call, Peer, Random
from dsa_kernels import kda, kda_decode


@dataclass(frozen=True)
class KdaShape:
    heads: int
    tokens: int  # of one prompt, or one for each request of a decode step
    decode: bool
    width: int = 128

    def shrunk(self) -> "KdaShape":
        return replace(self, heads=2, tokens=min(self.tokens, 20), width=32)

    def floor_us(self) -> float:
        """Moving BF16 q, k, v and out and the FP32 gate once, and each state that decode uses."""
        channel_bytes = 4 * 2 + 4 + (2 * 4 * self.width if self.decode else 0)
        moved = self.tokens * self.heads * self.width * channel_bytes
        return workload.EMPTY_GRAPH_US + moved / workload.MEMORY_BYTES


class KdaInputs:
    """Decode changes its states, so each call has a copy and only its first run can be checked."""

    def __init__(self, shape: KdaShape, device: torch.device) -> None:
        self.shape, random = shape, Random(device)
        rows = shape.tokens, shape.heads, shape.width
        q, k, v = random.normal(3, *rows, dtype=torch.bfloat16)
        # Channels forget in anything from one token to ten thousand.
        gate = -(10 ** (-4 * random.uniform(*rows[1:]))) * 2 * random.uniform(*rows)
        self.tokens = q, k, v, gate, random.uniform(*rows[:2])
        sequences = shape.tokens if shape.decode else 1
        self.states = random.normal(sequences, shape.heads, shape.width, shape.width)
        self.slots = random.uniform(sequences).argsort().int()
        self.bounds = torch.arange(0, shape.tokens + 1, shape.tokens // sequences, device=device)

    def ours(self, implementation: str | None) -> Call:
        if not self.shape.decode:
            return lambda: kda(
                *self.tokens,
                self.bounds,
                initial_state=self.states,
                use_qk_l2norm_in_kernel=True,
                implementation=implementation,
            )[0]
        states, out = self.states.clone(), torch.full_like(self.tokens[2], torch.nan)
        return lambda: kda_decode(
            *self.tokens,
            states,
            self.slots,
            use_qk_l2norm_in_kernel=True,
            out=out,
            implementation=implementation,
        )

    def peers(self) -> list[Peer]:
        return [Peer("fla-core", self._fla_decode if self.shape.decode else self._fla_prefill)]

    def _fla_prefill(self) -> Call:
        from fla.ops.kda import chunk_kda

        batch = [x[None] for x in self.tokens]
        return lambda: chunk_kda(
            *batch, initial_state=self.states, output_final_state=True, use_qk_l2norm_in_kernel=True
        )[0][0]

    def _fla_decode(self) -> Call:
        from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

        batch, states = [x[:, None] for x in self.tokens], self.states.clone()
        return lambda: fused_recurrent_kda_fwd(
            *batch, initial_state=states, ssm_state_indices=self.slots, use_qk_l2norm_in_kernel=True
        )[0][:, 0]

    def check(self, out: Tensor) -> None:
        """All of `out` must be finite, and sampled heads within BF16 rounding of FP64's."""
        workload.check_finite("the output", out)
        heads = workload.sample_rows(self.shape.heads)
        q, k, v, gate, beta = (x[:, heads].double() for x in self.tokens)
        expected, _ = kda(
            *(q, k, v, gate, beta),
            self.bounds,
            initial_state=self.states[:, heads][self.slots],
            use_qk_l2norm_in_kernel=True,
            implementation="reference",
        )
        workload.check_near("a head", out[:, heads], expected, 2**-7, dim=(0, 2))
