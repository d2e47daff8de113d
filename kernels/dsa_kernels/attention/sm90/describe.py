"""Turn a call's tensors into the attention kernels' parameters."""

import math

from torch import Tensor

from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.sm90.parameters import TILE, Attend, Cache
from dsa_kernels.formats import PLANAR_VALUE_BYTES, is_planar
from dsa_kernels.jit import driver
from dsa_kernels.runtime.layout import (
    CHUNK_BYTES,
    ceil_div,
    contiguous,
    dense_rows,
    is_chunked,
    strides,
)
from dsa_kernels.sm90.policies import READ_AGAIN, READ_ONCE
from dsa_kernels.sm90.strided import ByHead, ByRow
from dsa_kernels.verdict import Unsupported, Verdict

_LARGEST_PAGE = 1 << 20  # keeps offsets within a page to 32 bits
_NO_CACHE = Cache(None, 0, 0, 0, 0, None, 0, 0, 0)


def can_read(rows: Tensor, paged: bool) -> Verdict:
    if is_planar(rows):
        if (rows.data_ptr() | rows.stride(0)) % CHUNK_BYTES:
            return Unsupported("the planar pages are not aligned to 16 bytes")
    elif not is_chunked(rows):
        return Unsupported("the cache's rows are not dense and aligned to 16 bytes")
    if paged and (rows.shape[1] & (rows.shape[1] - 1) or rows.shape[1] > _LARGEST_PAGE):
        return Unsupported(
            f"the page size, {rows.shape[1]}, is not a power of two up to {_LARGEST_PAGE}"
        )
    return True


def describe(call: AttentionCall, out: Tensor, lse: Tensor) -> Attend:
    (tokens, heads, _), slots, window = call.q_latent.shape, call.indices.shape[1], call.window
    cache, size = _cache(call.kv, call.block_table), 0 if window is None else window.size
    return Attend._make((
        ByHead.of(call.q_latent), ByHead.of(call.q_rope), tokens, heads,
        cache, ByRow.of(dense_rows(call.indices)), slots,
        contiguous(call.lengths), contiguous(call.requests),
        _NO_CACHE if window is None else _cache(window.pages, window.block_table),
        None if window is None else window.ends.contiguous(), size,
        call.scale * math.log2(math.e),
        None if call.sink is None else call.sink.float().contiguous(),
        out, lse,
        driver.multiprocessors(out.device),
        READ_ONCE if call.tokens_per_request or cache.table_rows == tokens else READ_AGAIN,
        ceil_div(slots, TILE) + ceil_div(size, TILE), None, None,
        min(call.tokens_per_request or 1, tokens), None,
    ))  # fmt: skip


def _cache(rows: Tensor, table: Tensor | None) -> Cache:
    page_stride, row_stride = strides(rows, 2)
    if table is None:
        return _NO_CACHE._replace(rows=rows, page_stride=page_stride, pages=len(rows))
    table, (pages, page, _) = dense_rows(table), rows.shape
    if is_planar(rows):
        row_stride = PLANAR_VALUE_BYTES
    paging = page.bit_length() - 1, pages, table, table.stride(0) * 4, *table.shape
    return Cache._make((rows, page_stride, row_stride, *paging))
