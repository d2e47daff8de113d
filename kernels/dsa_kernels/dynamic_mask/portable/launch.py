"""Choose the dynamic mask kernels' tiles and launch them."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dsa_kernels.dynamic_mask import dropout
from dsa_kernels.dynamic_mask.call import MaskCall, PagedCall
from dsa_kernels.dynamic_mask.portable import decode, keys, queries
from dsa_kernels.dynamic_mask.portable.plan import SPAN, Plan, keys_by_run, make_plan
from dsa_kernels.portable import gpu, split_kv
from dsa_kernels.portable.rows import heads_of
from dsa_kernels.runtime.layout import ceil_div, dense_rows, dot_size
from dsa_kernels.verdict import Unsupported, Verdict

_WIDEST = 256
_DECODE_ROWS = 16
_DECODE_BLOCKS_PER_MULTIPROCESSOR = 2
_GATHERED_PER_BLOCK = 2048


class Tiles(NamedTuple):
    QUERIES: int
    KEYS: int
    num_warps: int
    num_stages: int


class Tiling(NamedTuple):
    forward: Tiles
    dq: Tiles
    dkv: Tiles


# By the widest head that they take. The list and the rows that it names share the stages, as do
# dKV's peaks and the queries that they admit.
_HOPPER = {
    128: Tiling(Tiles(128, 64, 8, 5), Tiles(128, 64, 8, 3), Tiles(32, 64, 4, 3)),
    256: Tiling(Tiles(128, 32, 8, 3), Tiles(64, 32, 8, 3), Tiles(32, 32, 8, 3)),
}
_OTHERS = {
    128: Tiling(Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3), Tiles(32, 64, 8, 3)),
    256: Tiling(Tiles(64, 32, 8, 3), Tiles(32, 32, 8, 3), Tiles(16, 32, 8, 3)),
}


def can_implement(q: Tensor) -> Verdict:
    if q.dtype not in (torch.bfloat16, torch.float16):
        return Unsupported(f"the kernels take BF16 or FP16, not {q.dtype}")
    if q.shape[2] > _WIDEST:
        return Unsupported(f"the kernels take heads up to {_WIDEST} wide, not {q.shape[2]}")
    return True


def attend(call: MaskCall, out: Tensor, lse: Tensor) -> None:
    with torch.cuda.device_of(out):
        plan, tiles = make_plan(call), _tiling(call).forward
        queries.dsa_mask_attend[_query_blocks(call, plan, tiles)](
            *_operands(call, plan), out, lse, **_sizes(call), SPAN=SPAN, **tiles._asdict()
        )


def backward(
    call: MaskCall, out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the bias. Planning again is cheaper than saving lists."""
    (tokens, heads), tiling = lse.shape, _tiling(call)
    q_grad, k_grad, v_grad = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    bias_grad = lse.new_zeros(call.bias.shape)
    statistics = (lse.new_empty((heads, tokens)), lse.new_empty((heads, tokens)), tokens)
    with torch.cuda.device_of(out):
        plan = make_plan(call)
        operands, upstream = _operands(call, plan), heads_of(dense_rows(out_grad))
        queries.dsa_mask_backward_dq[_query_blocks(call, plan, tiling.dq)](
            *operands, out.contiguous(), lse.contiguous(), upstream, lse_grad.contiguous(),
            q_grad, *statistics, **_sizes(call), SPAN=SPAN, **tiling.dq._asdict(),
        )  # fmt: skip
        order, spans = keys_by_run(call, plan)
        blocks = len(spans) * (SPAN // tiling.dkv.KEYS) * call.k.shape[1]
        keys.dsa_mask_backward_dkv[(blocks,)](
            *operands, order, spans, upstream, *statistics, k_grad, v_grad, bias_grad,
            **_sizes(call), SPAN=SPAN, **tiling.dkv._asdict(),
        )  # fmt: skip
    return q_grad, k_grad, v_grad, bias_grad


def gather_importance(call: PagedCall) -> Tensor:
    """Return FP32 [T, key heads, capacity], unwritten from each query's end."""
    (pages, page, key_heads), tokens = call.importance.shape, call.q.shape[0]
    scores = call.q.new_empty((tokens, key_heads, call.capacity), dtype=torch.float32)
    table, padded_heads = dense_rows(call.block_table), triton.next_power_of_2(key_heads)
    tile = max(16, _GATHERED_PER_BLOCK // padded_heads)
    with torch.cuda.device_of(scores):
        decode.dsa_mask_gather[(tokens * ceil_div(call.capacity, tile),)](
            _pages(call.importance), pages, table, len(table), table.stride(0),
            call.requests.contiguous(), call.ends.contiguous(), scores, call.capacity,
            KEY_HEADS=key_heads, PADDED_HEADS=padded_heads, PAGE=page, KEYS=tile,
        )  # fmt: skip
    return scores


def attend_pages(call: PagedCall, positions: Tensor, out: Tensor, lse: Tensor) -> None:
    """Attend to `positions` [T, key heads, keep], all of which have pages or are -1."""
    (tokens, key_heads, keep), widths = positions.shape, _widths(call.q)
    group, tile = call.q.shape[1] // key_heads, 64 if widths["PADDED"] <= 128 else 32
    blocks = tokens * key_heads * ceil_div(group, _DECODE_ROWS)
    wanted = _DECODE_BLOCKS_PER_MULTIPROCESSOR * gpu.describe(out.device).multiprocessors
    splits = max(1, min(wanted // blocks, ceil_div(keep, tile), split_kv.MOST_SPLITS))
    parts = out, lse
    if splits > 1:
        parts = lse.new_empty(out.numel() * splits), lse.new_empty(lse.numel() * splits)
    table = dense_rows(call.block_table)
    with torch.cuda.device_of(out):
        decode.dsa_mask_decode[blocks, splits](
            heads_of(dense_rows(call.q)), _pages(call.k), _pages(call.v),
            _pages(call.importance), table, table.stride(0),
            call.requests.contiguous(), positions, keep, (call.scale, call.softcap or None), *parts,
            KEY_HEADS=key_heads, GROUP=group, **widths, PAGE=call.k.shape[1], ROWS=_DECODE_ROWS,
            KEYS=tile, num_stages=4,
        )  # fmt: skip
        if splits > 1:
            split_kv.combine(*parts, splits, out, lse)


def _tiling(call: MaskCall) -> Tiling:
    tilings = _HOPPER if gpu.describe(call.q.device).capability == 90 else _OTHERS
    # A bias for each pair takes as many registers as a wide head.
    return tilings[256 if call.q.shape[2] > 128 or call.bounds is None else 128]


def _query_blocks(call: MaskCall, plan: Plan, tiles: Tiles) -> tuple[int]:
    return (len(plan.spans) * (SPAN // tiles.QUERIES) * call.q.shape[1],)


def _operands(call: MaskCall, plan: Plan) -> tuple[Any, ...]:
    return (
        *(heads_of(dense_rows(x)) for x in (call.q, call.k, call.v)),
        call.bias,
        plan,
        call.k.shape[0],
        call.bias.shape[2] if call.bounds is None else 0,
        (call.scale, call.softcap or None),
        (call.seed, dropout.threshold(call.dropout), 1 / (1 - call.dropout)),
    )


def _sizes(call: MaskCall) -> dict[str, int]:
    heads, group = call.q.shape[1], call.q.shape[1] // call.k.shape[1]
    return {"HEADS": heads, "GROUP": group, "DENSE": call.bounds is None, **_widths(call.q)}


def _widths(q: Tensor) -> dict[str, int]:
    return {"WIDTH": q.shape[2], "PADDED": dot_size(q.shape[2])}


def _pages(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *tensor.stride()[:3]
