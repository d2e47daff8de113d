"""Say whether the kernels can take a call, and turn its tensors into their parameters."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.gqa.sm90.parameters import Attend, Cache, Lists
from dsa_kernels.runtime.layout import ceil_div, contiguous, dense_rows, is_chunked, strides
from dsa_kernels.sm90.strided import ByHead, from_token
from dsa_kernels.verdict import Unsupported, Verdict

_MOST_POSITIONS = 1 << 30
_MOST_SLOTS = 1 << 20  # one query's union then fits the workspace


def can_implement(call: GqaCall) -> Verdict:
    k, v, (pages, page, kv_heads, _) = call.k, call.v, call.k.shape
    if call.q.dtype != torch.bfloat16:
        return Unsupported(f"the queries are {call.q.dtype}, not BF16")
    if not call.scale > 0:
        return Unsupported(f"the scale, {call.scale}, is not positive")
    for name, size in (("block", call.block), ("the page size", page)):
        if size & (size - 1):
            return Unsupported(f"{name}, {size}, is not a power of two")
    if call.slots * call.indices.shape[1] > _MOST_SLOTS:
        return Unsupported(f"a query's lists name over {_MOST_SLOTS} rows")
    if max(pages * page * kv_heads, _positions(call), (page - 1) * k.stride(1)) > _MOST_POSITIONS:
        return Unsupported("the cache's rows cannot be numbered in 30 bits")
    if call.block_table is not None and not _are_alike(k, v):
        return Unsupported("the pages' rows are not dense, aligned to 16 bytes and strided alike")
    return True


def describe(call: GqaCall, out: Tensor, lse: Tensor, block_heads: int) -> Attend:
    """A thread block takes up to `block_heads` query heads."""
    if call.block_table is None and not _are_alike(call.k, call.v):
        k, v = (x.clone(memory_format=torch.contiguous_format) for x in (call.k, call.v))
        call = replace(call, k=k, v=v)
    return Attend._make((
        ByHead.of(call.q), *call.q.shape[:2],
        call.group_size, ceil_div(call.group_size, block_heads),
        call.scale * math.log2(math.e),
        _lists(call), _cache(call), out, lse,
    ))  # fmt: skip


def some_tokens(p: Attend, first: int, count: int) -> Attend:
    if count == p.tokens:
        return p
    per_token = ("indices", "lengths", "ends", "requests")
    lists = p.lists._replace(**{x: from_token(getattr(p.lists, x), first) for x in per_token})
    q = from_token(p.q, first)
    return p._replace(q=q, tokens=count, lists=lists, out=p.out[first:], lse=p.lse[first:])


def _are_alike(k: Tensor, v: Tensor) -> bool:
    return k.stride() == v.stride() and is_chunked(k) and is_chunked(v)


def _positions(call: GqaCall) -> int:
    table = call.block_table
    return len(call.k) if table is None else table.shape[1] * call.k.shape[1]


def _lists(call: GqaCall) -> Lists:
    indices, lengths, (pages, page, *_) = dense_rows(call.indices), call.lengths, call.k.shape
    table = None if call.block_table is None else dense_rows(call.block_table)
    per_head = indices.shape[1] > 1
    return Lists._make((
        indices, 4 * indices.stride(0), 4 * indices.stride(1) * per_head,
        indices.shape[2], call.block.bit_length() - 1,
        lengths,
        *((0, 0) if lengths is None else (4 * lengths.stride(0), 4 * lengths.stride(1) * per_head)),
        contiguous(call.ends), _positions(call), contiguous(call.requests),
        table, *((0, 1) if table is None else (4 * table.stride(0), len(table))),
        page.bit_length() - 1, pages,
    ))  # fmt: skip


def _cache(call: GqaCall) -> Cache:
    page_stride, row_stride, head_stride = strides(call.k, 3)
    row_stride *= call.k.shape[1] > 1
    scales = [(x, 0 if x is None else 4 * x.stride(0)) for x in (call.k_scale, call.v_scale)]
    return Cache._make(
        (call.k, call.v, page_stride, row_stride, head_stride, *scales[0], *scales[1])
    )
