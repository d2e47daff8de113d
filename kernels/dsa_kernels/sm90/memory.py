"""Loads, stores and asynchronous copies.

Addresses are plain integers: Int64 in global memory, Int32 in shared memory. A *block* of shared
memory has rows of 128 bytes whose 16-byte chunks are swizzled as the tensor cores expect.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.sm90.ptx import emit, kind_of, operand_list

ROW_BYTES = 128
BLOCK_BYTES = 64 * ROW_BYTES


def shared(offset: Int32 | int = 0) -> Int32:
    """The address of a byte of the block's shared memory."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint()) + offset


def swizzled(row: Int32, chunk: Int32) -> Int32:
    """The offset of a 16-byte chunk within a block."""
    return row * ROW_BYTES + (((row & 7) ^ chunk) << 4)


def chunk_address(block: Int32, row: Int32, chunk: Int32) -> Int32:
    """`block + swizzled(row, chunk)`, for copies with a policy.

    The assembler encodes such a copy wrongly if it can split a uniform term off the address.
    """
    operands = block + row * ROW_BYTES, ((row & 7) ^ chunk) << 4
    return emit("xor.b32 $0, $1, $2;", "r", "rr", *operands, pure=True)[0]


def _space(address: Any) -> str:
    return "global" if isinstance(address, Int64) else "shared"


def _shape(kinds: str) -> str:
    vector = f".v{len(kinds)}" if len(kinds) > 1 else ""
    return vector + (".f32" if kinds[0] == "f" else ".b32")


def _operands(first: int, kinds: str) -> str:
    return operand_list(first, len(kinds)) if len(kinds) > 1 else f"${first}"


def _load(space: str, address: Any, kinds: str, when: Any, otherwise: Any) -> list[Any]:
    text = f"ld.{space}{_shape(kinds)} {_operands(0, kinds)}, [${len(kinds)}];"
    initial = [] if when is None else [otherwise] * len(kinds)
    return emit(text, kinds, kind_of(address), address, when=when, initial=initial)


def load_vector(address: Any, kinds: str, *, when: Any = None, otherwise: Any = 0) -> list[Any]:
    """Load one word for each letter of `kinds` (r or f), four at a time."""
    words = []
    for first in range(0, len(kinds), 4):
        words += _load(_space(address), address + 4 * first, kinds[first:][:4], when, otherwise)
    return words


def load(address: Any, kind: str = "r", *, when: Any = None, otherwise: Any = 0) -> Any:
    return load_vector(address, kind, when=when, otherwise=otherwise)[0]


def load_long(address: Int64) -> Int64:
    return emit("ld.global.b64 $0, [$1];", "l", "l", address)[0]


def store(address: Any, *values: Any, when: Any = None, streaming: bool = False) -> None:
    """`streaming` marks data that should not push anything else out of the L2 cache."""
    space, pointer = _space(address), kind_of(address)
    kinds = kind_of(values[0]) * len(values[:4])
    text = f"st.{space}{'.cs' * streaming}{_shape(kinds)} [$0], {_operands(1, kinds)};"
    for first in range(0, len(values), 4):
        emit(text, "", pointer + kinds, address + 4 * first, *values[first:][:4], when=when)


def in_block(address: Int32, rank: Int32) -> Int32:
    """The same place in the shared memory of another block of the cluster."""
    return emit("mapa.shared::cluster.u32 $0, $1, $2;", "r", "rr", address, rank, pure=True)[0]


def load_in_cluster(address: Int32, kinds: str = "ffff", *, when: Any = None) -> list[Any]:
    return _load("shared::cluster", address, kinds, when, 0)


def peek(address: Int64, *, when: Any) -> Int32:
    """A load that leaves no copy in the L1 cache, where it could go stale. -1 unless `when`."""
    return _load("relaxed.gpu.global", address, "r", when, -1)[0]


def send(address: Int32, barrier: Int32, rank: Int32, *words: Int32, when: Any = None) -> None:
    """Start storing words in a block of the cluster, and report them to its `barrier`.

    This needs no fence, whereas a cluster barrier's waits for the L2 cache.
    """
    kinds = "r" * len(words)
    name = f"st.async.shared::cluster.mbarrier::complete_tx::bytes{_shape(kinds)}"
    remote = in_block(address, rank), in_block(barrier, rank)
    emit(f"{name} [$0], {_operands(2, kinds)}, [$1];", "", "rr" + kinds, *remote, *words, when=when)


def store_byte(address: Int32, value: Int32, *, when: Any = None) -> None:
    emit("st.shared.u8 [$0], $1;", "", "rr", address, value, when=when)


def add_to(address: Int64, values: Sequence[Any], *, when: Any = None) -> None:
    """Add four floats to global memory atomically."""
    text = f"red.global.add.v4.f32 [$0], {operand_list(1, 4)};"
    emit(text, "", "lffff", address, *values, when=when)


def add_rounded(address: Int64, value: Float32, *, when: Any = None) -> None:
    """Add the nearest integer to 64 bits of global memory atomically."""
    rounded = emit("cvt.rni.s64.f32 $0, $1;", "l", "f", value, pure=True)[0]
    emit("red.global.add.u64 [$0], $1;", "", "ll", address, rounded, when=when)


def increment(address: Int32) -> None:
    emit("red.shared.add.u32 [$0], 1;", "", "r", address)


def atomic(operation: str, address: Int32, value: Int32, *, when: Any = None) -> Int32:
    """`operation` is add.u32 or or.b32. Returns the old value, or 0 unless `when` holds."""
    text = f"atom.shared.{operation} $0, [$1], $2;"
    return emit(text, "r", "rr", address, value, when=when, initial=[] if when is None else [0])[0]


def _copy(instruction: str, kinds: str, values: list[Any], policy: Any, when: Any) -> None:
    if policy is not None:
        name, operands = instruction.split(" ", 1)
        instruction = f"{name}.L2::cache_hint {operands}, ${len(kinds)}"
        kinds, values = kinds + "l", [*values, policy]
    emit(instruction + ";", "", kinds, *values, when=when)


def copy_chunk(target: Int32, source: Int64, *, policy: Any = None, when: Any = None) -> None:
    """Start copying 16 bytes into shared memory. `policy` is one from `policies.py`."""
    _copy("cp.async.cg.shared.global [$0], [$1], 16", "rl", [target, source], policy, when)


def copy_or_clear_chunk(
    target: Int32, source: Int64, size: Int32, *, policy: Any = None, when: Any = None
) -> None:
    """With `size` 16 a copy. With 0 it reads nothing and writes zeros."""
    text = "cp.async.cg.shared.global [$0], [$1], 16, $2"
    _copy(text, "rlr", [target, source, size], policy, when)


def copy_row(target: Int32, source: Int64, size: Int32, blocks: int) -> None:
    """`copy_or_clear_chunk` in each of `blocks` blocks, from adjacent lines of 128 bytes."""
    for block in range(blocks):
        copy_or_clear_chunk(target + block * BLOCK_BYTES, source + block * ROW_BYTES, size)


def copy_or_clear_pair(target: Int32, source: Int64, size: Int32, *, when: Any = None) -> None:
    """As `copy_or_clear_chunk`, for two words."""
    _copy("cp.async.ca.shared.global [$0], [$1], 8, $2", "rlr", [target, source, size], None, when)


def copy_word(target: Int32, source: Int64, *, when: Any = None) -> None:
    emit("cp.async.ca.shared.global [$0], [$1], 4;", "", "rl", target, source, when=when)


def commit_copies() -> None:
    emit("cp.async.commit_group;")


def wait_for_copies(pending: int = 0, *, when: Any = None) -> None:
    """Wait until at most `pending` of this thread's committed groups are in flight."""
    emit(f"cp.async.wait_group {pending};", when=when)


def finish_copies() -> None:
    commit_copies()
    wait_for_copies()


def prefetch(address: Int64, *, when: Any = None) -> None:
    emit("prefetch.global.L2 [$0];", "", "l", address, when=when)


def prefetch_bulk(address: Int64, size: Int32, *, policy: Any = None, when: Any = None) -> None:
    """Have the copy engine bring `size` bytes into the L2 cache. Both are multiples of 16."""
    _copy("cp.async.bulk.prefetch.L2.global [$0], $1", "lr", [address, size], policy, when)


def copy_bulk(
    target: Int32, source: Int64, size: int, barrier: Int32, *, policy: Any = None, when: Any = None
) -> None:
    """Have the copy engine move `size` bytes into shared memory and report them to `barrier`."""
    name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    _copy(f"{name} [$0], [$1], {size}, [$2]", "rlr", [target, source, barrier], policy, when)


def load_matrices(address: Int32, *, transpose: bool = False) -> list[Int32]:
    """Four 8x8 matrices; lane i gives the address of row i % 8 of matrix i // 8."""
    shape = f"m8n8.x4{'.trans' * transpose}.shared.b16"
    return emit(f"ldmatrix.sync.aligned.{shape} {operand_list(0, 4)}, [$4];", "rrrr", "r", address)


def store_matrices(address: Int32, words: Sequence[Int32], *, transpose: bool = False) -> None:
    shape = f"m8n8.x4{'.trans' * transpose}.shared.b16"
    emit(f"stmatrix.sync.aligned.{shape} [$0], {operand_list(1, 4)};", "", "rrrrr", address, *words)
