"""What the warpgroups share: the shared memory, its barriers, and the columns of the products."""

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels.attention.sm90.forward import block_union
from dsa_kernels.attention.sm90.forward.transposed import FACTOR_BYTES
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import Query, WorkTile
from dsa_kernels.formats import FP8_LATENT_BYTES
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import ROW_BYTES, shared

STAGES = 4
PV_WARPS, QK_WARPS = 8, 8
QK, PV, FINISHED = 3, 4, 5  # named barriers; each QK warpgroup has one too
PITCH = FP8_LATENT_BYTES  # an odd number of chunks, so eight rows never share a bank
TILE_BYTES = TILE * PITCH


class Layout:
    def __init__(self, rope: bool, heads: int, queries: int, cluster: int) -> None:
        self.rope, self.heads, self.queries, self.cluster = rope, heads, queries, cluster
        self.columns = columns = heads * queries
        self.block_bytes = columns * ROW_BYTES  # the queries are nine such blocks
        self.p_at = (LATENT_BLOCKS + 1) * self.block_bytes
        self.p_bytes = max(columns, 16) * ROW_BYTES
        self.tiles_at = self.p_at + 2 * self.p_bytes

        # Like P, these have a part for even tiles and one for odd ones.
        self.factors_at = self.tiles_at + STAGES * TILE_BYTES  # [scale, key]
        self.cells_at = self.factors_at + 2 * 4 * FACTOR_BYTES  # [column, warp], for reductions
        self.shrink_at = self.cells_at + 2 * columns * 16  # [column]: what a rise does to sums
        self.rose_at = self.shrink_at + 2 * columns * 4

        self.maxima_at = self.rose_at + 16
        self.other_lses_at = self.maxima_at + columns * 4
        self.totals_at = self.other_lses_at + columns * 4  # [column]: two maxima, then its share
        self.present_at = self.totals_at + columns * 8  # [stage, warp]: a bit for each of 16 rows

        self.full_at = self.present_at + STAGES * 16
        self.p_ready_at = self.full_at + STAGES * 8
        self.empty_at = self.p_ready_at + STAGES * 8
        self.masked_at = self.empty_at + STAGES * 8  # the union's first list is final
        self.united_at = self.masked_at + 8
        self.got_lses_at = self.united_at + 8  # from the cluster's other block
        self.got_terms_at = self.got_lses_at + 8
        self.union_at = self.got_terms_at + 8
        self.shared_bytes = self.union_at + block_union.SHARED_BYTES * (queries > 1)

    def query_in(self, p: Attend, work: WorkTile, count: Int32, column: Int32) -> Query:
        query, head = column >> (self.heads.bit_length() - 1), column & (self.heads - 1)
        real = (query < count) & (head < p.heads)
        token = work.token + ptx.choose(real, query, 0)
        return Query(Int64(token), Int64(ptx.choose(real, head, 0)), real)

    def tile_at(self, tile: Int32) -> Int32:
        return shared(self.tiles_at) + (tile & (STAGES - 1)) * TILE_BYTES

    def factors_of(self, tile: Int32, scale: Int32) -> Int32:
        return shared(self.factors_at) + ((tile & 1) * 4 + scale) * FACTOR_BYTES

    def cells(self, table: Int32, part: Int32, size: int) -> list[Int32]:
        """In a part of a table with `size` bytes a column, those of the thread's columns."""
        first = table + ((part & 1) * self.columns + 2 * (ptx.lane() & 3)) * size
        return [first + (held // 2 * 8 + held % 2) * size for held in range(self.columns // 4)]

    def read_columns(self, table: Int32, part: Int32) -> list[Float32]:
        return [x for at in self.cells(table, part, 4)[::2] for x in memory.load_vector(at, "ff")]

    def rose(self, tile: Int32) -> Boolean:
        """Whether the tile raised the maxima."""
        flag = memory.load(shared(self.rose_at) + (tile & 1) * 4, when=tile >= 0)
        return ptx.shuffle(flag, 0) != 0

    def wait_for_cluster(self) -> None:
        """Until the other block has set up its barriers."""
        if self.cluster > 1:
            sync.warp()
            sync.cluster_wait()


def wait_for(barriers: Int32, tile: Int32) -> None:
    """At the barrier of the tile's stage. Tiles before the first count as done."""
    sync.wait(barriers + (tile & (STAGES - 1)) * 8, tile >> 2 & 1)


def rank() -> Int32:
    return ptx.block_index() & 1


def receive(barrier: Int32, size: int, leader: Boolean) -> None:
    sync.warp()
    sync.arrive_expecting(barrier, size, when=leader)
    sync.wait(barrier, 0)


def start_product(
    total: wgmma.Accumulator, fragments: list[list[Int32]], b: Int32, offset: int
) -> list[Float32]:
    """Add the products of `fragments` with the steps that follow `b + offset`.

    Waits for the product before, whose fragments' registers the next call will take.
    """
    fragments = [wgmma.pin(fragment) for fragment in fragments]
    right = (wgmma.descriptor(b, offset + i * wgmma.STEP_BYTES) for i in range(len(fragments)))
    total = wgmma.start(total, zip(fragments, right, strict=True))
    wgmma.wait_for_groups(1)
    return total
