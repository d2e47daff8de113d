"""Stands in for the CUDA driver."""

import contextlib
import ctypes
import functools
import random
import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from tests.ptx_emulator.library import Launch, interpreter
from tests.ptx_emulator.parser import PARAMETER_BYTES, EmulationError, Kernel, parse

MAX_SHARED_BYTES = 227 * 1024
MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)


@functools.cache
def load(ptx: str, entry: str) -> tuple[Kernel, ctypes.c_void_p]:
    """Decodes a kernel, or raises an error that lists its unsupported instructions."""
    kernel = parse(ptx, entry)
    program = ctypes.c_void_p()
    if error := interpreter().ptx_load(kernel.listing.encode(), ctypes.byref(program)):
        raise EmulationError(error.decode())
    return kernel, program


def _check_launch(kernel: Kernel, binary: Any, grid: Sequence[int]) -> None:
    if not all(1 <= size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
        raise EmulationError(f"the grid {grid} is outside (1, 1, 1) to {MAX_GRID}")
    if grid[0] % binary.cluster:
        raise EmulationError(f"the grid {grid} is not whole clusters of {binary.cluster}")
    if not 1 <= binary.threads <= MAX_THREADS or kernel.threads not in (None, binary.threads):
        raise EmulationError(f"the kernel cannot run with {binary.threads} threads")
    if (shared := kernel.static_shared_bytes + binary.shared_bytes) > MAX_SHARED_BYTES:
        raise EmulationError(f"{shared} bytes of shared memory exceed {MAX_SHARED_BYTES}")
    if (sizes := [struct.calcsize(code) for code in binary.signature]) != kernel.parameter_sizes:
        raise EmulationError(f"parameters have sizes {kernel.parameter_sizes}, not {sizes}")


def _pack(signature: str, arguments: Sequence[Any]) -> bytes:
    packed = b""
    for code, argument in zip(signature, arguments, strict=True):
        value = argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
        packed += struct.pack(code, 0 if value is None else value).ljust(PARAMETER_BYTES, b"\0")
    return packed


class _Storages:
    """The live storages whose address was taken, since a pointer may arrive as an integer."""

    def __init__(self) -> None:
        self.live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        original = torch.Tensor.data_ptr

        def data_ptr(tensor: torch.Tensor) -> int:
            if tensor.is_cpu:
                self.live.add(tensor.untyped_storage())
            return original(tensor)

        return mock.patch.object(torch.Tensor, "data_ptr", data_ptr)

    def bounds(self, argument: Any) -> tuple[int, int]:
        """The address and size of the storage that an argument points into, or zeros."""
        if isinstance(argument, torch.Tensor):
            if argument.device.type != "cpu":
                raise EmulationError(f"the emulator takes CPU tensors, not {argument.device}")
            return argument.untyped_storage().data_ptr(), argument.untyped_storage().nbytes()
        if isinstance(argument, int):
            for storage in self.live:
                if 0 <= argument - storage.data_ptr() < storage.nbytes():
                    return storage.data_ptr(), storage.nbytes()
        return 0, 0


@contextlib.contextmanager
def emulated_hopper(
    multiprocessors: int = 4, *, seed: int = 0, time_limit: float = 120.0
) -> Iterator[None]:
    """Makes the Hopper kernels run on CPU tensors.

    `multiprocessors` blocks are resident at a time. `seed` fixes the order of blocks and warps.
    A launch fails once it has used `time_limit` seconds of processor time.
    """
    from dsa_kernels.jit import driver

    seeds, storages = random.Random(seed), _Storages()

    def launch(binary: Any, device: Any, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        kernel, program = load(binary.ptx, binary.entry)
        _check_launch(kernel, binary, grid)
        bounds = [number for argument in arguments for number in storages.bounds(argument)]
        request = Launch(
            grid=tuple(grid),
            threads=binary.threads,
            shared_bytes=binary.shared_bytes,
            multiprocessors=multiprocessors,
            cluster_size=binary.cluster,
            seed=seeds.getrandbits(32),
            storage_count=len(arguments),
            storages=(ctypes.c_uint64 * len(bounds))(*bounds),
            parameters=_pack(binary.signature, arguments),
            time_limit=time_limit,
        )
        if error := interpreter().ptx_run(program, request):
            raise EmulationError(f"{error.decode()}\nin kernel {binary.entry}")

    with (
        storages.watching(),
        mock.patch.multiple(
            driver,
            can_implement=lambda device: True,
            multiprocessors=lambda device: multiprocessors,
            launch=launch,
        ),
    ):
        yield
