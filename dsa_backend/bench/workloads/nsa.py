"""Benchmark inputs for Native Sparse Attention: one whole sequence, in BF16."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import Call, Random, WrongResultError
from dsa_backend.bench.workloads.gqa import SCALE, WIDTH
from dsa_kernels import native_sparse_attention

_NEAR_TIE = 1.001  # rounding may swap two blocks whose scores are closer


@dataclass(frozen=True)
class NsaShape:
    step: Literal["forward", "backward"]
    tokens: int
    heads: int = 64
    kv_heads: int = 4
    block: int = 64
    blocks: int = 16
    window: int = 512

    def shrunk(self) -> "NsaShape":
        return replace(self, tokens=50, heads=4, kv_heads=2, block=4, blocks=5, window=6)

    def floor_us(self) -> float:
        """The products alone: the three attentions', and the forward pass's scores of blocks."""
        summaries = self.tokens / self.block / 2
        keys = summaries + self.blocks * self.block + self.window
        products = 5 * keys if self.step == "backward" else 2 * keys + summaries
        multiplying = 2 * products * self.tokens * self.heads * WIDTH
        return workload.EMPTY_GRAPH_US + multiplying / workload.BF16_FLOPS


class NsaInputs:
    """Queries are independent, so neighbours share few blocks but those that all must select."""

    def __init__(self, shape: NsaShape, device: torch.device) -> None:
        self.shape, random, bf16 = shape, Random(device), torch.bfloat16
        q, self.out_grad = random.normal(2, shape.tokens, shape.heads, WIDTH, dtype=bf16)
        k, v = random.normal(2, shape.tokens, shape.kv_heads, WIDTH, dtype=bf16)
        self.tokens = q, k, v, random.normal(shape.tokens, shape.heads, 3, dtype=bf16).sigmoid()

    def ours(self, implementation: str | None) -> Call:
        shape = self.shape
        bounds = torch.tensor([0, shape.tokens], dtype=torch.int32, device=self.out_grad.device)

        def forward(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
            return native_sparse_attention(
                *(q, k, v, gates, bounds),
                block=shape.block,
                blocks=shape.blocks,
                window=shape.window,
                implementation=implementation,
            )

        return self.call_of(forward)

    def call_of(self, forward: Callable[..., Tensor]) -> Call:
        """`forward` on the tokens, or its backward pass, which gives all four gradients."""
        if self.shape.step == "forward":
            return lambda: forward(*self.tokens)
        leaves = [x.detach().requires_grad_() for x in self.tokens]
        out = forward(*leaves)
        return lambda: torch.autograd.grad(out, leaves, self.out_grad, retain_graph=True)

    def check(self, result: Tensor | tuple[Tensor, ...]) -> None:
        """All must be finite, and sampled queries' outputs or gradients must agree with FP64."""
        parts = (result,) if isinstance(result, Tensor) else result
        for part in parts:
            workload.check_finite("the result", part)
        group, checked = self.shape.heads // self.shape.kv_heads, 0
        for token in workload.sample_rows(self.shape.tokens)[1:]:  # the first has no gradient
            for kv_head in range(self.shape.kv_heads):
                heads = slice(kv_head * group, (kv_head + 1) * group)
                if (exact := self._exact(token, kv_head, heads)) is not None:
                    actual = parts[0][token, heads]
                    workload.check_near(f"query {token}", actual, exact, 2**-6, dim=None)
                    checked += 1
        if not checked:
            raise WrongResultError("every sampled query has a near tie")

    def _exact(self, token: int, kv_head: int, heads: slice) -> Tensor | None:
        """The heads' outputs or gradients, unless their choice of blocks is a near tie."""
        shape, (q, k, v, gates) = self.shape, self.tokens
        query = q[token, heads].double().requires_grad_()
        rows = torch.stack([k[: token + 1, kv_head], v[: token + 1, kv_head]]).double()

        def shares(keys: Tensor) -> Tensor:
            return (SCALE * query @ keys.T).softmax(1)

        whole, own = (token + 1) // shape.block, token // shape.block
        means = rows[:, : whole * shape.block].unflatten(1, (whole, shape.block)).mean(2)
        means = means.to(k.dtype).double()
        scores = means.new_full((own + 1,), torch.inf)
        free = slice(1, max(own - 1, 1))
        scores[free] = shares(means[0]).detach().sum(0)[free]
        best, order = scores.sort(descending=True)
        if own >= shape.blocks and best[shape.blocks - 1] < _NEAR_TIE * best[shape.blocks]:
            return None
        blocks = torch.arange(token + 1, device=q.device) // shape.block
        seen = means, rows[:, torch.isin(blocks, order[: shape.blocks])], rows[:, -shape.window :]
        results = torch.stack([shares(keys) @ values for keys, values in seen], 2)
        out = (results * gates[token, heads, None]).sum(2)
        if shape.step == "forward":
            return out.detach()
        return torch.autograd.grad(out, query, self.out_grad[token, heads].double())[0]
