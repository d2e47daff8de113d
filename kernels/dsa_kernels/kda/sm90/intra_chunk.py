"""One warp's work on a chunk: all that does not depend on the state.

Token i meets key j < i through the decay of the tokens after j up to i. Dividing running products
would overflow, so each pair's decay is split at the highest bit in which i and j differ: into the
decay from j to the middle of their block of 2, 4, 8 or 16 tokens, and that from there to i. Each
such *level* is one matrix product, and every factor is a product of decays, whatever their size.

A thread has two neighbouring tokens, so the upper three levels pair lanes. In their products the
later half of a block brings its queries and the earlier half its keys, against everyone's keys:
the lower triangle has query-key pairs and the upper one key-key pairs.

Queries and keys stay as they came, and their norms and beta scale the results in FP32.
"""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32

from dsa_kernels.kda.call import NORM_EPSILON
from dsa_kernels.kda.sm90 import stage
from dsa_kernels.kda.sm90.parameters import CHUNK, Prefill
from dsa_kernels.sm90 import memory, mma, ptx, sync

_ROW_BYTES = 4 * CHUNK + 16  # padded against bank conflicts
SCRATCH_BYTES = CHUNK * _ROW_BYTES

# Accumulators of four floats. Each of the three levels has two, for even and odd columns. Of the
# others only the diagonal counts, where a key's row is above its query's.
_WITH_KEY, _WITH_QUERY, _WITH_NEIGHBOUR = 6, 8, 10
_PRODUCTS = 11


def no_products() -> list[Float32]:
    return [Float32(0)] * (4 * _PRODUCTS)


def add_step(
    at: Int32, step: Int32, decays: Sequence[Float32], sums: list[Float32]
) -> list[Float32]:
    """Add 16 channels to the products, and store their decayed queries and keys."""
    address, sums = stage.fragment_address(at, step), list(sums)
    # Read twice, since a product's two operands want their registers in different orders.
    columns = [stage.load_columns(at + tile, step) for tile in (stage.KEYS, stage.QUERIES)]
    own = [stage.load_key_and_query(at, step, odd) for odd in (0, 1)]
    k, q = ([own[odd][2 * half + i] for half in (0, 1) for odd in (0, 1)] for i in (0, 1))
    later = [ptx.lane() & 4 << level != 0 for level in range(3)]
    channels = [_factors(decays[first], decays[first + 2], later) for first in (0, 1, 4, 5)]

    def add(product: int, a: Sequence[Int32], b: Sequence[Int32]) -> None:
        part = slice(4 * product, 4 * product + 4)
        sums[part] = mma.multiply(sums[part], a, b)

    def factors(kind: int) -> list[Int32]:
        return [
            ptx.pack_bf16(channels[first][kind][odd], channels[first + 1][kind][odd])
            for first in (0, 2)
            for odd in (0, 1)
        ]

    for odd in (0, 1):
        add(_WITH_KEY + odd, own[odd], columns[0][odd])
        add(_WITH_QUERY + odd, own[odd], columns[1][odd])
    between = [ptx.pack_bf16(*decays[first : first + 2]) for first in (2, 6)]
    add(_WITH_NEIGHBOUR, own[1], _times(k[::2], between))
    for level, is_later in enumerate(later):
        to_middle = factors(level)
        keys = _times(k, to_middle)
        rows = _times([ptx.choose(is_later, *pair) for pair in zip(q, k, strict=True)], to_middle)
        for odd in (0, 1):
            add(2 * level + odd, rows, keys[odd::2])

    from_start = factors(3)
    memory.store_matrices(address + stage.KEYS, _times(k, from_start))
    memory.store_matrices(address + stage.QUERIES, _times(q, from_start))
    memory.store_matrices(address + stage.GATES, _times(k, factors(4)))
    whole = [channel[3][1] for channel in channels]
    memory.store(at + stage.DECAYS + stage.channel_offset(step), *whole, when=ptx.lane() >= 28)
    return sums


def _factors(
    even: Float32, odd: Float32, later: Sequence[Boolean]
) -> list[tuple[Float32, Float32]]:
    """One channel's factors for both tokens: at each level, from the start, and to the end."""
    pair = even * odd
    found = [(ptx.choose(later[0], even, odd, "f"), ptx.choose(later[0], pair, 1.0, "f"))]
    other = ptx.exchange(pair, 4)
    before, after = ptx.choose(later[0], other, 1.0, "f"), ptx.choose(later[0], 1.0, other, "f")
    block = pair
    for level in (1, 2):
        is_later = later[level]
        outer = ptx.choose(is_later, before, after, "f")
        found.append(
            (outer * ptx.choose(is_later, even, odd, "f"), _times_if(is_later, outer, pair))
        )
        block = block * other
        other = ptx.exchange(block, 4 << level)
        before, after = _times_if(is_later, before, other), _times_if(~is_later, after, other)
    return [*found, (before * even, before * pair), (after * odd, after)]


def _times_if(condition: Boolean, value: Float32, factor: Float32) -> Float32:
    text = "mul.f32 $0, $0, $1;"
    return ptx.emit(text, "f", "f", factor, when=condition, initial=[value], pure=True)[0]


def _times(words: Sequence[Int32], factors: Sequence[Int32]) -> list[Int32]:
    return [ptx.multiply_bf16x2(*pair) for pair in zip(words, factors, strict=True)]


def finish(
    p: Prefill, at: Int32, scratch: Int32, sums: list[Float32], betas: list[Float32]
) -> None:
    """Store the tokens' scales, the query-key products and the inverse."""
    _store_scales(p, at, sums, betas)
    sync.warp()
    _store_scores(at, sums)
    _store_overlaps(at, scratch, sums)
    sync.warp()
    _store_inverse(at, scratch)


def _store_scales(p: Prefill, at: Int32, sums: list[Float32], betas: list[Float32]) -> None:
    row, column = ptx.lane() >> 2, ptx.lane() & 3

    def inverse_norm(entry: int) -> Float32:
        squares = ptx.choose(row & 1 == 0, sums[entry], sums[entry + 1], "f") + NORM_EPSILON
        return ptx.choose(p.normalise != 0, ptx.rsqrt(squares), 1.0, "f")

    keys = [inverse_norm(4 * (_WITH_KEY + odd)) for odd in (0, 1)]
    values = [beta * key for beta, key in zip(betas, keys, strict=True)]
    scales = {
        stage.VALUE_SCALES: values,
        stage.KEY_SCALES: [value * key for value, key in zip(values, keys, strict=True)],
        stage.OUT_SCALES: [inverse_norm(4 * (_WITH_QUERY + odd) + 2) * p.scale for odd in (0, 1)],
    }
    for offset, pair in scales.items():
        memory.store(at + offset + row * 8, *pair, when=column == row >> 1)


def _entry(
    sums: list[Float32],
    odd_row: int,
    odd_column: int,
    e: int,
    lower: bool,
    diagonal: Float32 | float,
) -> Float32:
    """An entry of the lower or upper triangle, from the level that has it. Zero in the other."""
    row, column = ptx.lane() >> 2, 2 * (ptx.lane() & 3) + e
    value = ptx.choose(row == column, diagonal, 0.0, "f")
    for level in range(3):
        at_level = ((row ^ column) >> level == 1) & ((row > column) if lower else (row < column))
        value = ptx.choose(
            at_level, sums[4 * (2 * level + odd_column) + 2 * odd_row + e], value, "f"
        )
    return value


def _store_scores(at: Int32, sums: list[Float32]) -> None:
    diagonals = {(0, 0): _WITH_KEY, (1, 1): _WITH_KEY + 1, (1, 0): _WITH_NEIGHBOUR}
    scales = memory.load_vector(at + stage.OUT_SCALES + (ptx.lane() >> 2) * 8, "ff")

    def entry(odd_row: int, odd_column: int, e: int) -> Float32:
        product = diagonals.get((odd_row, odd_column))
        diagonal = 0.0 if product is None else sums[4 * product + 2 + e]
        return _entry(sums, odd_row, odd_column, e, True, diagonal) * scales[odd_row]

    words = [ptx.pack_bf16(entry(r, c, 0), entry(r, c, 1)) for c in (0, 1) for r in (0, 1)]
    memory.store_matrices(at + stage.SCORES + _half_row_offset(), words)


def _store_overlaps(at: Int32, scratch: Int32, sums: list[Float32]) -> None:
    """N, the key-key products below the diagonal with their rows scaled, in the tokens' order."""
    scales = memory.load_vector(at + stage.KEY_SCALES + stage.scales_offset(), "ffff")
    address = scratch + (ptx.lane() & 3) * (4 * _ROW_BYTES) + (ptx.lane() >> 2) * 8
    for token, scale in enumerate(scales):
        e, odd = divmod(token, 2)
        diagonals = sums[4 * _WITH_NEIGHBOUR + e] if odd else 0.0, 0.0
        pair = [_entry(sums, r, odd, e, False, diagonals[r]) * scale for r in (0, 1)]
        memory.store(address + token * _ROW_BYTES, *pair)


def _store_inverse(at: Int32, scratch: Int32) -> None:
    """(I + N)^-1 - I, a row to a lane. Substitution stays accurate where keys repeat; a series of
    powers of N would not.
    """

    def read_row(address: Int32, count: int) -> list[Float32]:
        return [x for i in range(0, count, 4) for x in memory.load_vector(address + 4 * i, "ffff")]

    lane = ptx.lane()
    token = 2 * (lane & 7) + (lane >> 3 & 1)
    row = [-value for value in read_row(scratch + token * _ROW_BYTES, CHUNK)]
    for pivot in range(CHUNK - 2, 0, -1):
        for column, value in enumerate(read_row(scratch + pivot * _ROW_BYTES, pivot)[:pivot]):
            row[column] = ptx.fma(-row[pivot], value, row[column])
    half = [ptx.choose(lane < 16, row[i], row[i + 1], "f") for i in range(0, CHUNK, 2)]
    words = [ptx.pack_bf16(*half[i : i + 2]) for i in range(0, 8, 2)]
    memory.store(at + stage.INVERSE + _half_row_offset(), *words)


def _half_row_offset() -> Int32:
    return (ptx.lane() & 15) * 16 + (ptx.lane() >> 4) * stage.SECOND_COLUMNS
