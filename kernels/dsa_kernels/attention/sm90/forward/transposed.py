"""What the swap-AB kernels share: their start, dequantising factors, and transposed outputs.

A *chunk* is 16 channels. In its product, rows r and r + 8 are channels 2r and 2r + 1, and a thread
has two adjacent heads of every eight.
"""

from cutlass import Float32, Int32, Int64

from dsa_kernels.attention.sm90.forward import epilogue
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import Query, WorkTile
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.sm90 import e4m3, memory, ptx

# Converted values are 2**120 too small. A factor, which is a scale times BOOST, makes up most of
# that and overflows only for scales above 2**39. The queries and the epilogue make up the rest.
BOOST = 2.0**88
REMAINDER = e4m3.EXPONENT_GAP / BOOST
FACTOR_BYTES = 2 * TILE  # of a table of one BF16 factor for each key


def prefetch_lookups(p: Attend, work: WorkTile) -> None:
    """Fetch into L2 what finding the first rows reads; harmless before the wait, unlike loads.

    The request is guessed, so that its block table need not wait for the indices.
    """
    thread, cache, token = ptx.thread(), p.cache, Int64(work.token)
    request, slot = work.token // p.tokens_per_request, work.first_tile * TILE + 32 * thread
    table = cache.table + Int64(request) * cache.table_stride + Int64(thread * 128)
    memory.prefetch(table, when=(request < cache.table_rows) & (32 * thread < cache.table_width))
    own = (thread < 2 * p.split_tiles) & (slot < p.slots)
    memory.prefetch(p.indices.at(token) + Int64(slot * 4), when=own)
    for column in (p.requests, p.lengths):
        memory.prefetch(column + token * 4, when=(column != 0) & (thread == 0))


def factor_at(table: Int32, key: Int32) -> Int32:
    """The word for an even key and the next. Those that a lane needs in PV are adjacent."""
    return table + (key & 7) * 16 + (key >> 3) * 4


def load_factors(table: Int32) -> list[Int32]:
    """Word i is for keys 8i + 2 (lane % 4) and the next."""
    return memory.load_vector(table + (ptx.lane() & 3) * 32, "r" * 8)


def column_of(entry: int) -> int:
    """Which of the thread's columns an accumulator entry belongs to."""
    return entry // 4 * 2 + entry % 2


def columns_scaled(total: list[Float32], factors: list[Float32]) -> list[Float32]:
    return [value * factors[column_of(i % (2 * len(factors)))] for i, value in enumerate(total)]


def target_of(p: Attend, work: WorkTile, query: Query, chunk: Int32, whole: bool) -> Int64:
    """Of the thread's part of a chunk; unless `whole`, in the order that `combine.py` reads."""
    pair, (token, head, _) = ptx.lane() >> 2, query
    if whole:
        return p.out + p.dense_row(token, head) * (2 * LATENT_DIM) + Int64(chunk * 32 + pair * 4)
    within = chunk * 512 + (ptx.lane() & 3) * 128 + (pair & 3) * 16 + (pair >> 2) * 8
    row = epilogue.partial_row(p, work, token, head & ~7)
    return p.partial_out + row * (4 * LATENT_DIM) + Int64(within)


def store_chunk(
    p: Attend, query: Query, target: Int64, later: int, values: list[Float32], whole: bool
) -> None:
    """The chunk that is `later` after `target`'s, for `query`'s head and the next."""
    for head, real in enumerate((query.real, query.real & (Int32(query.head) + 1 < p.heads))):
        if whole:
            at = target + (later * 32 + head * 2 * LATENT_DIM)
            memory.store(at, ptx.pack_bf16(*values[head::2]), when=real)
        else:
            memory.store(target + (later * 512 + head * 64), *values[head::2], when=real)
