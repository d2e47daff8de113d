"""Describe a call to the portable kernels and launch them."""

from typing import Any

import torch
from torch import Tensor

from dsa_kernels.attention.bound import dkv_scales
from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.portable import dq_dkv, forward, rows, tiles
from dsa_kernels.formats import LATENT_DIM, is_planar
from dsa_kernels.portable import gpu, split_kv
from dsa_kernels.runtime import fixed_point, workspace
from dsa_kernels.runtime.layout import (
    CHUNK_BYTES,
    ceil_div,
    chunked,
    chunks,
    contiguous,
    dense_rows,
    is_chunked,
    strides,
)
from dsa_kernels.verdict import Unsupported, Verdict

_PANEL, _SLOT_TILE = rows.PANEL.value, dq_dkv.SLOT_TILE.value
_GRID_ROWS = 65535
_LONGEST_WINDOW = 1 << 30  # leaves int32 room to count its tiles


def can_implement(call: AttentionCall) -> Verdict:
    if call.q_latent.dtype != torch.bfloat16:
        return Unsupported(f"the queries are {call.q_latent.dtype}, not BF16")
    for cache in [call.kv] if call.window is None else [call.kv, call.window.pages]:
        # The stride of a planar page's rows is nominal.
        if not is_chunked(cache[:, 0] if is_planar(cache) else cache):
            return Unsupported("the cache's rows are not dense and aligned to 16 bytes")
    if call.window is not None and call.window.size > _LONGEST_WINDOW:
        return Unsupported(f"the window is longer than {_LONGEST_WINDOW}")
    return True


def attend(call: AttentionCall, out: Tensor, lse: Tensor) -> None:
    card, (tokens, heads), window = gpu.describe(out.device), lse.shape, call.window
    is_fp8 = call.kv.dtype == torch.uint8
    tile = tiles.for_forward(card, 1 if call.batch_invariant else heads, is_fp8)
    window_pages, window_table, window_ends, window_size = window or (None, None, None, 0)
    blocks = tokens * ceil_div(heads, tile.heads)
    row_tiles = ceil_div(call.indices.shape[1], tile.rows) + ceil_div(window_size, tile.rows)
    at_once = card.multiprocessors * tile.resident(card)
    splits = 1 if call.batch_invariant else tiles.splits(at_once, blocks, row_tiles, tokens * heads)
    partial_out = workspace.borrow(out.device).view(torch.float32)
    partial_lse = partial_out[tokens * heads * splits * LATENT_DIM :] if splits > 1 else partial_out
    sink = _sink(call)
    with torch.cuda.device_of(out):
        forward.dsa_attend[blocks, splits](
            *_queries(call), *_cache(call.kv, call.block_table),
            *_cache(window_pages, window_table), contiguous(window_ends), window_size,
            *_lists(call), contiguous(call.requests), sink, call.scale, heads,
            out, lse, partial_out, partial_lse,
            PAGE=0 if call.block_table is None else call.kv.shape[1],
            WINDOW_PAGE=0 if window_pages is None else window_pages.shape[1],
            **_options(call, card, tile),
        )  # fmt: skip
        if splits > 1:
            split_kv.combine(partial_out, partial_lse, splits, out, lse, sink)


def can_implement_backward(call: AttentionCall) -> Verdict:
    if _p_ds_bytes(call) > workspace.BYTES:
        return Unsupported("one query's list outgrows the workspace")
    return can_implement(call)


def backward(
    call: AttentionCall, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the whole queries, of contiguous `kv` (empty if FP8) and of the sink."""
    card, (tokens, heads), kv = gpu.describe(out.device), lse.shape, call.kv
    is_fp8, panels = kv.dtype == torch.uint8, LATENT_DIM // _PANEL + (call.q_rope is not None)
    tile, dout, dlse = tiles.BACKWARD, dout.contiguous(), dlse.contiguous()
    dq, sink_parts = out.new_empty(tokens, heads, panels * _PANEL), torch.empty_like(lse)
    fixed_scales = None
    if torch.are_deterministic_algorithms_enabled() and not is_fp8:
        fixed_scales = dkv_scales(call, lse, dout, dlse)
    sum_type = torch.float32 if fixed_scales is None else torch.int64
    dkv = kv.new_zeros((0,) if is_fp8 else kv.shape, dtype=sum_type)
    p_ds = None if is_fp8 else workspace.borrow(out.device).view(torch.bfloat16)

    inputs, sink = (*_queries(call), *_lists(call)), _sink(call)
    row_blocks = panels * ceil_div(call.indices.shape[1], _SLOT_TILE)
    with torch.cuda.device_of(out):
        for first, size in chunks(tokens, min(workspace.BYTES // _p_ds_bytes(call), _GRID_ROWS), 1):
            shared = (*inputs, first, heads, dout, p_ds)
            dq_dkv.dsa_backward_dq[(size * ceil_div(heads, tile.heads),)](
                *shared, kv, len(kv), _strides(kv)[0], sink, call.scale,
                out, lse, dlse, dq, sink_parts, **_options(call, card, tile),
            )  # fmt: skip
            if not is_fp8:
                add = dq_dkv.dsa_backward_dkv[row_blocks, size]
                add(*shared, dkv, len(kv), fixed_scales, PANELS=panels, num_warps=8, num_stages=2)
    if fixed_scales is not None:
        dkv = fixed_point.to_float(dkv, fixed_scales)
    return dq, dkv, sink_parts.sum(0)


def _p_ds_bytes(call: AttentionCall) -> int:
    return 4 * call.q_latent.shape[1] * ceil_div(call.indices.shape[1], _SLOT_TILE) * _SLOT_TILE


def _options(call: AttentionCall, card: gpu.Gpu, tile: tiles.Tiles) -> dict[str, Any]:
    sizes = {"WIDTH": call.kv.shape[-1], "ROWS": tile.rows, "HEADS": tile.heads}
    stages = 1 if call.kv.dtype == torch.uint8 else tile.buffers + 1
    return sizes | {"HAS_FP8": card.has_fp8, "num_warps": tile.warps, "num_stages": stages}


def _queries(call: AttentionCall) -> tuple[Any, ...]:
    latent, rope = chunked(call.q_latent), None if call.q_rope is None else chunked(call.q_rope)
    return latent, *_strides(latent), rope, *((0, 0) if rope is None else _strides(rope))


def _cache(kv: Tensor | None, table: Tensor | None) -> tuple[Any, ...]:
    pool = (None, 0, 0, 0) if kv is None else (kv, len(kv), *_strides(kv))
    if table is None:
        return *pool, None, 0, 0, 0
    table = dense_rows(table)
    return *pool, table, *table.shape, table.stride(0)


def _lists(call: AttentionCall) -> tuple[Any, ...]:
    indices = dense_rows(call.indices)
    return indices, indices.stride(0), indices.shape[1], contiguous(call.lengths)


def _sink(call: AttentionCall) -> Tensor | None:
    return None if call.sink is None else call.sink.float().contiguous()


def _strides(tensor: Tensor) -> list[int]:
    return [stride // CHUNK_BYTES for stride in strides(tensor, 2)]
