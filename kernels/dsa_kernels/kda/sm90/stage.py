"""The shared memory of one chunk, and its copies from and to global memory.

Two swizzled blocks hold 64 channels each of four tiles, and each result overwrites an input. Row g
of a tile is token 2g and row g + 8 is token 2g + 1, so a thread's fragment has two neighbours.
"""

from cutlass import Boolean, Int32, Int64

from dsa_kernels.kda.sm90.parameters import CHUNK, Rows
from dsa_kernels.sm90 import memory, ptx
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES

_TILE_BYTES = CHUNK * ROW_BYTES
KEYS = 0  # then decayed from the chunk's start
QUERIES = _TILE_BYTES  # likewise
GATES = 2 * _TILE_BYTES  # then the keys, decayed to the chunk's end
VALUES = 3 * _TILE_BYTES  # half of an FP32 gate before, and the output after

# Two 16 x 16 matrices, as `wgmma.narrow_descriptor` reads them, with the rest in their gaps.
INVERSE = 2 * BLOCK_BYTES
SCORES = INVERSE + 256
SECOND_COLUMNS = 1024
DECAYS = INVERSE + 512  # over the whole chunk; see `channel_offset`
VALUE_SCALES, KEY_SCALES, OUT_SCALES = (INVERSE + 1536 + 64 * i for i in range(3))
BYTES = INVERSE + 2048

STEPS = 8  # of 16 channels


def channel_offset(step: Int32) -> Int32:
    """In a vector of floats that keeps together the four channels of a thread's fragment."""
    return step * 64 + (ptx.lane() & 3) * 16


def scales_offset() -> Int32:
    """Of the scales of the four tokens that are a thread's columns of a 16 x 16 product."""
    return (ptx.lane() & 3) * 16


def step_address(tile: Int32, row: Int32, step: Int32, half: Int32) -> Int32:
    return tile + (memory.swizzled(row, half) ^ ((step >> 2) * BLOCK_BYTES + (step & 3) * 32))


def fragment_address(tile: Int32, step: Int32) -> Int32:
    return step_address(tile, ptx.lane() & 15, step, ptx.lane() >> 4)


def load_columns(tile: Int32, step: Int32) -> list[list[Int32]]:
    """The even and the odd tokens, each as the right operand of a product."""
    lane = ptx.lane()
    words = memory.load_matrices(
        step_address(tile, (lane & 7) + (lane >> 4) * 8, step, lane >> 3 & 1)
    )
    return [words[:2], words[2:]]


def load_key_and_query(stage: Int32, step: Int32, odd: int) -> list[Int32]:
    """A left operand with the even or odd tokens' keys above their queries."""
    lane = ptx.lane()
    address = step_address(stage + KEYS, (lane & 7) + (lane & 8) * 2, step, lane >> 4)
    return memory.load_matrices(address + odd * 8 * ROW_BYTES)


def wide_gate_address(
    stage: Int32, token: Int32, step: Int32, half: int | Int32, quad: Int32
) -> Int32:
    """Four FP32 gates. A step's lie where its results will, in rows that avoid bank conflicts."""
    return step_address(stage + GATES, CHUNK * half + (token ^ 4 * half), step, quad)


def head_address(rows: Rows, head: Int32) -> Int64:
    return rows.base + Int64(head // rows.group) * rows.head_stride


def _chunks(
    tile: Int32, first: Int64, stride: Int64, count: Int32
) -> list[tuple[Int32, Int64, Boolean]]:
    """A lane's share of a tile: the shared and global addresses, and whether the token exists."""
    odd, chunk = ptx.lane() >> 4, ptx.lane() & 15
    address = first + Int64(odd) * stride + Int64(chunk * 16)
    chunks = []
    for pair in range(CHUNK // 2):
        offset = (chunk >> 3) * BLOCK_BYTES + memory.swizzled(pair + 8 * odd, chunk & 7)
        chunks.append((tile + offset, address, 2 * pair < count - odd))
        address += 2 * stride
    return chunks


def load(tile: Int32, first: Int64, stride: Int64, count: Int32) -> None:
    """Start copying `count` tokens, and zeros for the rest of the chunk."""
    for target, source, exists in _chunks(tile, first, stride, count):
        memory.copy_or_clear_chunk(target, source, ptx.choose(exists, 16, 0))


def load_wide_gates(stage: Int32, first: Int64, stride: Int64, count: Int32) -> None:
    lane = ptx.lane()
    source = first + Int64(lane * 16)
    for token in range(CHUNK):
        target = wide_gate_address(stage, Int32(token), lane >> 2, lane >> 1 & 1, lane & 1)
        memory.copy_or_clear_chunk(target, source, ptx.choose(token < count, 16, 0))
        source += stride


def store(tile: Int32, first: Int64, stride: Int64, count: Int32) -> None:
    chunks = _chunks(tile, first, stride, count)
    words = [memory.load_vector(source, "rrrr") for source, _, _ in chunks]
    for (_, target, exists), four in zip(chunks, words, strict=True):
        memory.store(target, *four, when=exists)


def prefetch(first: Int64, stride: Int64, count: Int32, row_bytes: int) -> None:
    token = ptx.lane() >> 1
    address = first + Int64(token) * stride + Int64((ptx.lane() & 1) * 128)
    for offset in range(0, row_bytes, 256):
        memory.prefetch(address + offset, when=token < count)
