"""The products of a chunk's queries and keys with its keys, summed 16 channels at a time.

Token i meets key j < i through the decay of the tokens after j up to i, which differs by channel,
so it must be split into a factor for each side. The same step stores the queries and keys decayed
from the chunk's start, and the keys decayed to its end.

A thread has two neighbouring tokens, an even and an odd one. Of a 16 x 16 result it holds those
rows, and the columns of the pairs `2 * (lane % 4) + e`.
"""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32

from dsa_kernels.kda.sm90 import stage
from dsa_kernels.sm90 import memory, mma, ptx

Factors = tuple[Float32, Float32]  # one channel's, for the even and the odd token

# Accumulators of four floats, in twos for even and odd tokens. In the first four only the diagonal
# counts, where a key's row is above its query's.
_WITH_KEY, _WITH_QUERY, _OTHERS = 0, 2, 4
_HEADROOM = 2.0**40  # keeps a large key finite when its decay is inverted


class Products:
    def __init__(self, sums: Sequence[Float32]) -> None:
        self.sums = list(sums)

    def add_step(self, at: Int32, step: Int32, decays: Sequence[Float32]) -> list[Float32]:
        # Read twice, since a product's two operands want their registers in different orders.
        keys, queries = (
            stage.load_columns(at + tile, step) for tile in (stage.KEYS, stage.QUERIES)
        )
        own = [stage.load_key_and_query(at, step, odd) for odd in (0, 1)]
        for odd in (0, 1):
            self._add(_WITH_KEY + odd, own[odd], keys[odd])
            self._add(_WITH_QUERY + odd, own[odd], queries[odd])
        channels = [(decays[first], decays[first + 2]) for first in (0, 1, 4, 5)]
        tiles, whole = self._add_decayed(own, channels)
        for tile, words in zip((stage.KEYS, stage.QUERIES, stage.GATES), tiles, strict=True):
            memory.store_matrices(stage.fragment_address(at + tile, step), words)
        memory.store(at + stage.DECAYS + stage.channel_offset(step), *whole, when=ptx.lane() >= 28)
        return self.sums

    def square(self, query: bool, odd: int) -> Float32:
        """A token's squared norm, in the lane that has the diagonal."""
        first = 4 * ((_WITH_QUERY if query else _WITH_KEY) + odd) + 2 * query
        return ptx.choose(ptx.lane() & 4 == 0, self.sums[first], self.sums[first + 1])

    def score(self, odd_row: int, odd_column: int, e: int) -> Float32:
        """Of the row's query with the column's key; zero above the diagonal."""
        row, column = _pairs(e)
        own: Float32 | float = 0.0
        if odd_row == odd_column:
            own = self._sum(_WITH_KEY + odd_row, 1, e)
        elif odd_row:
            own = self._of_neighbours(True, e)
        value = ptx.choose(row == column, own, 0.0)
        return ptx.choose(row > column, self._of_pairs(True, odd_row, odd_column, e), value)

    def overlap(self, odd_row: int, odd_column: int, e: int) -> Float32:
        """Of the row's key with the column's; zero unless above the diagonal."""
        row, column = _pairs(e)
        own = self._of_neighbours(False, e) if odd_row < odd_column else 0.0
        value = ptx.choose(row == column, own, 0.0)
        return ptx.choose(row < column, self._of_pairs(False, odd_row, odd_column, e), value)

    def _add(self, product: int, a: Sequence[Int32], b: Sequence[Int32]) -> None:
        part = slice(4 * product, 4 * product + 4)
        self.sums[part] = mma.multiply(self.sums[part], a, b)

    def _sum(self, product: int, odd_row: int, e: int) -> Float32:
        return self.sums[4 * product + 2 * odd_row + e]

    def _add_decayed(
        self, own: list[list[Int32]], channels: list[Factors]
    ) -> tuple[list[list[Int32]], list[Float32]]:
        """Returns the three tiles' fragments, and in the last four lanes the chunk's decays."""
        raise NotImplementedError

    def _of_neighbours(self, query: bool, e: int) -> Float32:
        """The odd token's query or key with the even token's key."""
        raise NotImplementedError

    def _of_pairs(self, query: bool, odd_row: int, odd_column: int, e: int) -> Float32:
        raise NotImplementedError


class ByLevels(Products):
    """For any decay: every factor is a product of decays, so none can overflow.

    A decay is split at the highest bit in which i and j differ: from j to the middle of their block
    of 2, 4, 8 or 16 tokens, and from there to i. Each such *level* is one matrix product. In the
    upper three, the later half of a block brings its queries and the earlier half its keys, against
    everyone's keys: the lower triangle has the scores and the upper one the overlaps.
    """

    _NEIGHBOURS = _OTHERS + 6
    SUMS = 4 * (_NEIGHBOURS + 1)

    def _add_decayed(
        self, own: list[list[Int32]], channels: list[Factors]
    ) -> tuple[list[list[Int32]], list[Float32]]:
        k, q = _keys_and_queries(own)
        self._add(self._NEIGHBOURS, own[1], _times(k[::2], _packed(channels)[1::2]))
        *levels, from_start, to_end = zip(*map(self._factors, channels), strict=True)
        for level, to_middle in enumerate(map(_packed, levels)):
            rows = [ptx.choose(_is_later(level), *pair) for pair in zip(q, k, strict=True)]
            rows, keys = _times(rows, to_middle), _times(k, to_middle)
            for odd in (0, 1):
                self._add(_OTHERS + 2 * level + odd, rows, keys[odd::2])
        start = _packed(from_start)
        tiles = [_times(k, start), _times(q, start), _times(k, _packed(to_end))]
        return tiles, [odd for _, odd in from_start]

    @staticmethod
    def _factors(channel: Factors) -> list[Factors]:
        """At each of the upper levels, from the start, and to the end."""
        (even, odd), later = channel, _is_later(0)
        block = pair = even * odd
        found = [(ptx.choose(later, even, odd), ptx.choose(later, pair, 1.0))]
        other = ptx.exchange(pair, 4)
        before, after = ptx.choose(later, other, 1.0), ptx.choose(later, 1.0, other)
        for level in (1, 2):
            later = _is_later(level)
            outer = ptx.choose(later, before, after)
            found.append((outer * ptx.choose(later, even, odd), _times_if(later, outer, pair)))
            block = block * other
            other = ptx.exchange(block, 4 << level)
            before, after = _times_if(later, before, other), _times_if(~later, after, other)
        return [*found, (before * even, before * pair), (after * odd, after)]

    def _of_neighbours(self, query: bool, e: int) -> Float32:
        return self._sum(self._NEIGHBOURS, query, e)

    def _of_pairs(self, query: bool, odd_row: int, odd_column: int, e: int) -> Float32:
        row, column = _pairs(e)
        lowest, *higher = (self._sum(_OTHERS + 2 * n + odd_column, odd_row, e) for n in range(3))
        for level, value in enumerate(higher, 1):
            lowest = ptx.choose((row ^ column) >> level != 0, value, lowest)
        return lowest


class ByInversion(Products):
    """For gates of at least `LEAST_INVERTIBLE_GATE`: the decay to i, over the decay to j."""

    _OVERLAPS, _SCORES = _OTHERS, _OTHERS + 2
    SUMS = 4 * (_OTHERS + 4)

    def _add_decayed(
        self, own: list[list[Int32]], channels: list[Factors]
    ) -> tuple[list[list[Int32]], list[Float32]]:
        k, q = _keys_and_queries(own)
        from_start, inverse, to_end, whole = zip(*map(self._factors, channels), strict=True)
        start, grown = _packed(from_start), _times(k, _packed(inverse))
        keys, queries = _times(k, start), _times(q, start)
        for odd in (0, 1):
            self._add(self._OVERLAPS + odd, grown, keys[odd::2])
            self._add(self._SCORES + odd, queries, grown[odd::2])
        return [keys, queries, _times(k, _packed(to_end))], list(whole)

    @staticmethod
    def _factors(channel: Factors) -> tuple[Factors, Factors, Factors, Float32]:
        even, odd = channel
        block = pair = even * odd
        other = ptx.exchange(pair, 4)
        before = ptx.choose(_is_later(0), other, 1.0)
        for level in (1, 2):
            block = block * other
            other = ptx.exchange(block, 4 << level)
            before = _times_if(_is_later(level), before, other)
        whole, through = block * other, before * pair
        inverse = ptx.reciprocal(through)
        after, inverse = whole * inverse, inverse * (1 / _HEADROOM)
        return (before * even, through), (inverse * odd, inverse), (after * odd, after), whole

    def _of_neighbours(self, query: bool, e: int) -> Float32:
        return self._of_pairs(query, query, not query, e)

    def _of_pairs(self, query: bool, odd_row: int, odd_column: int, e: int) -> Float32:
        product = (self._SCORES if query else self._OVERLAPS) + odd_column
        return self._sum(product, odd_row, e) * _HEADROOM


def _pairs(e: int) -> tuple[Int32, Int32]:
    """The pairs of tokens in an entry's row and column."""
    return ptx.lane() >> 2, 2 * (ptx.lane() & 3) + e


def _is_later(level: int) -> Boolean:
    """Whether the thread's tokens are in the later half of their block of 4, 8 or 16."""
    return ptx.lane() & 4 << level != 0


def _keys_and_queries(own: list[list[Int32]]) -> list[list[Int32]]:
    return [[own[odd][2 * half + i] for half in (0, 1) for odd in (0, 1)] for i in (0, 1)]


def _packed(channels: Sequence[Factors]) -> list[Int32]:
    return [ptx.pack_bf16(channels[i][odd], channels[i + 1][odd]) for i in (0, 2) for odd in (0, 1)]


def _times(words: Sequence[Int32], factors: Sequence[Int32]) -> list[Int32]:
    return [ptx.multiply_bf16x2(*pair) for pair in zip(words, factors, strict=True)]


def _times_if(condition: Boolean, value: Float32, factor: Float32) -> Float32:
    text = "mul.f32 $0, $0, $1;"
    return ptx.emit(text, "f", "f", factor, when=condition, initial=[value], pure=True)[0]
