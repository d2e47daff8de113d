"""From a chunk's products to what the recurrence needs of them, by one warp.

Queries and keys stay as they came, and their norms and beta scale the results in FP32.
"""

from cutlass import Float32, Int32

from dsa_kernels.kda.call import NORM_EPSILON
from dsa_kernels.kda.sm90 import stage
from dsa_kernels.kda.sm90.parameters import CHUNK, Prefill
from dsa_kernels.kda.sm90.products import Products
from dsa_kernels.sm90 import memory, ptx, sync

_ROW_BYTES = 4 * CHUNK + 16  # padded against bank conflicts
SCRATCH_BYTES = CHUNK * _ROW_BYTES


def finish(p: Prefill, at: Int32, scratch: Int32, products: Products, betas: list[Float32]) -> None:
    """Store the tokens' scales, the scores and the inverse."""
    _store_scales(p, at, products, betas)
    sync.warp()
    _store_scores(at, products)
    _store_overlaps(at, scratch, products)
    sync.warp()
    _store_inverse(at, scratch)


def _store_scales(p: Prefill, at: Int32, products: Products, betas: list[Float32]) -> None:
    row, column = ptx.lane() >> 2, ptx.lane() & 3

    def inverse_norm(query: bool, odd: int) -> Float32:
        root = ptx.rsqrt(products.square(query, odd) + NORM_EPSILON)
        return ptx.choose(p.normalise != 0, root, 1.0)

    keys = [inverse_norm(False, odd) for odd in (0, 1)]
    values = [beta * key for beta, key in zip(betas, keys, strict=True)]
    scales = {
        stage.VALUE_SCALES: values,
        stage.KEY_SCALES: [value * key for value, key in zip(values, keys, strict=True)],
        stage.OUT_SCALES: [inverse_norm(True, odd) * p.scale for odd in (0, 1)],
    }
    for offset, pair in scales.items():
        memory.store(at + offset + row * 8, *pair, when=column == row >> 1)


def _store_scores(at: Int32, products: Products) -> None:
    scales = memory.load_vector(at + stage.OUT_SCALES + (ptx.lane() >> 2) * 8, "ff")
    words = [
        ptx.pack_bf16(*(products.score(row, column, e) * scales[row] for e in (0, 1)))
        for column in (0, 1)
        for row in (0, 1)
    ]
    memory.store_matrices(at + stage.SCORES + _half_row_offset(), words)


def _store_overlaps(at: Int32, scratch: Int32, products: Products) -> None:
    """N: the overlaps below the diagonal with their rows scaled, in the tokens' order."""
    scales = memory.load_vector(at + stage.KEY_SCALES + stage.scales_offset(), "ffff")
    address = scratch + (ptx.lane() & 3) * (4 * _ROW_BYTES) + (ptx.lane() >> 2) * 8
    for token, scale in enumerate(scales):
        pair = [products.overlap(odd, token % 2, token // 2) * scale for odd in (0, 1)]
        memory.store(address + token * _ROW_BYTES, *pair)


def _store_inverse(at: Int32, scratch: Int32) -> None:
    """(I + N)^-1 - I, a row to a lane. Substitution stays accurate where keys repeat; a series of
    powers of N would not.
    """

    def read_row(address: Int32, count: int) -> list[Float32]:
        return memory.load_vector(address, "ffff" * ((count + 3) // 4))

    lane = ptx.lane()
    token = 2 * (lane & 7) + (lane >> 3 & 1)
    row = [-value for value in read_row(scratch + token * _ROW_BYTES, CHUNK)]
    for pivot in range(CHUNK - 2, 0, -1):
        for column, value in enumerate(read_row(scratch + pivot * _ROW_BYTES, pivot)[:pivot]):
            row[column] = ptx.fma(-row[pivot], value, row[column])
    half = [ptx.choose(lane < 16, row[i], row[i + 1]) for i in range(0, CHUNK, 2)]
    memory.store(at + stage.INVERSE + _half_row_offset(), *ptx.pack_pairs(half))


def _half_row_offset() -> Int32:
    return (ptx.lane() & 15) * 16 + (ptx.lane() >> 4) * stage.SECOND_COLUMNS
