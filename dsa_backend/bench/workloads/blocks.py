"""Benchmark inputs for the prefill of grouped-query models that select blocks, in BF16."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import Random
from dsa_backend.bench.workloads.lists import draw_blocks
from dsa_kernels import paged_gqa_sparse_attention

PAGE = 128


@dataclass(frozen=True)
class BlocksShape:
    heads: int
    kv_heads: int
    width: int
    block: int
    k: int
    # Qwen's heads share a list of whole blocks, add the open one and gate their output. In MiniMax
    # each KV head has a list, which counts the open block.
    is_gated: bool
    tokens: int = 4096  # the queries: the last of the context
    context: int = 32768

    def shrunk(self) -> "BlocksShape":
        return replace(self, tokens=6, context=4 * PAGE, k=2)

    def floor_us(self) -> float:
        """The products. Neighbours list enough blocks in common for the rows to come from L2."""
        pairs = self.tokens * self.k * self.block
        return workload.EMPTY_GRAPH_US + 4 * self.heads * self.width * pairs / workload.BF16_FLOPS


MODELS = {
    "minimax_m3": BlocksShape(64, 4, 128, block=128, k=16, is_gated=False),
    "qwen4_exp": BlocksShape(16, 2, 256, block=4, k=512, is_gated=True),
}


class BlocksInputs:
    def __init__(self, shape: BlocksShape, device: torch.device) -> None:
        self.shape, random, bf16 = shape, Random(device), torch.bfloat16
        self.scale = shape.width**-0.5
        self.q, self.gate = random.normal(2, shape.tokens, shape.heads, shape.width, dtype=bf16)
        pages = shape.context // PAGE
        self.table = random.uniform(1, pages).argsort().int()
        # As vLLM has them: a key and its value share a row.
        self.cache = random.normal(pages, PAGE, shape.kv_heads, 2 * shape.width, dtype=bf16)
        self.positions = torch.arange(shape.context - shape.tokens, shape.context, device=device)
        self.ends = self.positions.int() + 1
        self.requests = torch.zeros_like(self.ends)
        if shape.is_gated:
            open_blocks = self.ends // shape.block
            self.selected = draw_blocks(random, open_blocks, shape.k, shape.block, torch.mean)
            self.lists = torch.cat((open_blocks[:, None], self.selected), dim=1)
        else:
            open_blocks = (self.ends - 1) // shape.block
            draw = random, open_blocks, shape.k - 1, shape.block, torch.amax
            heads = [(open_blocks[:, None], draw_blocks(*draw)) for _ in range(shape.kv_heads)]
            self.selected = self.lists = torch.stack([torch.cat(x, dim=1) for x in heads], dim=1)

    def ours(self, implementation: str | None) -> workload.Call:
        from dsa_backend.serving import gate, open_block

        shape, options = self.shape, workload.attention_options(self.q, implementation)
        k_pages, v_pages = self.cache.chunk(2, dim=3)

        def attend(lists: Tensor, lengths: Tensor | None, ends: Tensor) -> Tensor:
            return paged_gqa_sparse_attention(
                *(self.q, k_pages, v_pages, lists, self.scale, self.table, self.requests),
                lengths=lengths,
                block=shape.block,
                ends=ends,
                **options,
            )[0]

        def attend_and_gate() -> Tensor:
            if not self.q.is_cuda:  # the two small kernels need a GPU
                return attend(self.lists, None, self.ends) * self.gate.sigmoid()
            attend(*open_block.prepend(self.selected, self.positions, shape.block))
            gate.apply_gate(options["out"], self.gate)
            return options["out"]

        return attend_and_gate if shape.is_gated else lambda: attend(self.lists, None, self.ends)

    def check(self, result: Tensor) -> None:
        def exact(query: int) -> Tensor:
            out = torch.cat([self._exact(query, head) for head in range(self.shape.kv_heads)])
            return out * self.gate[query].double().sigmoid() if self.shape.is_gated else out

        workload.check_output(result, exact)

    def _exact(self, query: int, kv_head: int) -> Tensor:
        blocks = self.lists[query] if self.shape.is_gated else self.lists[query, kv_head]
        tokens = torch.arange(int(self.ends[query]), device=blocks.device)
        tokens = tokens[torch.isin(tokens // self.shape.block, blocks)]
        rows = self.cache[self.table[0, tokens // PAGE], tokens % PAGE, kv_head]
        k, v = rows.double().chunk(2, dim=1)
        q = self.q[query].chunk(self.shape.kv_heads)[kv_head].double()
        return (self.scale * q @ k.T).softmax(1) @ v
