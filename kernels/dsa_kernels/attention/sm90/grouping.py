"""Cut a call into chunks of queries, and let neighbours with few heads share a list."""

import functools
from collections.abc import Iterator
from typing import Any

from dsa_kernels.attention.sm90.parameters import TILE, UNION_SLOTS, Attend, IndexUnion
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div, chunks
from dsa_kernels.sm90.strided import ByRow, from_token

HEAD_CLASSES = (8, 16, 32, 64)

_PER_TOKEN = (
    "q_latent", "q_rope", "indices", "lengths", "requests", "window_ends", "out", "lse"
)  # fmt: skip


def some_tokens(p: Attend, first: int, count: int) -> Attend:
    if count == p.tokens:
        return p
    moved: dict[str, Any] = {name: from_token(getattr(p, name), first) for name in _PER_TOKEN}
    return p._replace(tokens=count, **moved)


def queries_per_block(heads: int) -> int:
    return TILE // next((size for size in HEAD_CLASSES if heads <= size), TILE)


def queries_per_union(p: Attend) -> int:
    """Index unions pay off when they still fill the GPU and neighbours mostly share a request."""
    queries = queries_per_block(p.heads)
    prefill = 2 * p.tokens >= queries * max(p.multiprocessors, 4 * p.cache.table_rows)
    return queries if prefill and p.slots <= UNION_SLOTS else 1


def in_groups(
    p: Attend, queries: int, window: bool, most_lists: int, step: int = 1
) -> Iterator[tuple[int, Attend]]:
    """Yield a first token and the call for a chunk from it, with one list for each `queries`.

    Chunks start at a multiple of `step` lists. Unions last until the next is asked for.
    """
    if queries == 1:
        for first, size in chunks(p.tokens, most_lists, step):
            yield first, some_tokens(p, first, size)
        return
    device, slots = p.out.device, queries * (p.slots + p.window_size)
    list_bytes, scratch = slots * 8, workspace.borrow(device)
    fitting = min(workspace.BYTES // (list_bytes + 4), most_lists)
    for first, size in chunks(p.tokens, fitting * queries, step * queries):
        part, groups = some_tokens(p, first, size), ceil_div(size, queries)
        lengths = scratch.data_ptr() + groups * list_bytes
        union = IndexUnion(part, scratch, lengths)
        driver.run(union_variant(queries, window), device, (groups, 1, 1), union)
        lists, tiles = ByRow(scratch, list_bytes), queries * p.split_tiles
        yield first, part._replace(indices=lists, slots=slots, lengths=lengths, split_tiles=tiles)


@functools.cache
def union_variant(queries: int, window: bool) -> Variant:
    return Variant.of("attention.sm90.index_union", window=window, queries=queries)
