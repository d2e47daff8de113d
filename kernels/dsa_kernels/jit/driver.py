"""Load compiled kernels and launch them on PyTorch's current stream."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch

from dsa_kernels.jit.compile_cache import Binary, Variant, ensure
from dsa_kernels.verdict import Unsupported, Verdict

Argument = torch.Tensor | int | float | None

_OLDEST_DRIVER = 13000  # the compiler writes CUDA 13 machine code


@functools.cache
def can_implement(device: torch.device) -> Verdict:
    """Whether the Hopper kernels can run on `device`."""
    if device.type != "cuda" or torch.version.cuda is None:
        return Unsupported(
            f"the Hopper kernels need an NVIDIA GPU, and the tensors are on {device}"
        )
    if (capability := torch.cuda.get_device_capability(device)) != (9, 0):
        name = torch.cuda.get_device_name(device)
        return Unsupported(
            f"{name} has compute capability {capability[0]}.{capability[1]}, not Hopper's 9.0"
        )
    try:
        version = _checked(_cuda().cuDriverGetVersion())
    except ImportError:
        return Unsupported("the cuda-bindings package is not installed")
    if version < _OLDEST_DRIVER:
        return Unsupported(
            f"the NVIDIA driver supports CUDA {version // 1000}, and the kernels need CUDA 13"
        )
    return True


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def load(binary: Binary, device: torch.device) -> None:
    """Put a kernel on the GPU ahead of its first launch."""
    with torch.cuda.device(device):
        _function(binary, torch.cuda.current_device())


def launch(
    binary: Binary, device: torch.device, grid: tuple[int, int, int], arguments: Sequence[Argument]
) -> None:
    """Tensors are passed as their address and None as a null pointer."""
    if device.index == torch.cuda.current_device():
        _function(binary, device.index).launch(grid, arguments)
    else:
        with torch.cuda.device(device):
            launch(binary, torch.device("cuda", torch.cuda.current_device()), grid, arguments)


def run(
    variant: Variant, device: torch.device, grid: tuple[int, int, int], parameters: tuple[Any, ...]
) -> None:
    """Launch a variant, compiling it if need be. Parameters may be nested tuples."""
    launch(ensure(variant), device, grid, _flattened(parameters))


def _flattened(parameters: tuple[Any, ...]) -> list[Argument]:
    flat: list[Argument] = []
    for parameter in parameters:
        if isinstance(parameter, tuple):
            flat += _flattened(parameter)
        else:
            flat.append(parameter)
    return flat


class _Function:
    """A kernel on one GPU, with the buffers that its launches reuse."""

    def __init__(self, binary: Binary, device: int) -> None:
        cuda = _cuda()
        self.device = device
        self.context = _checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(device))))
        _checked(cuda.cuCtxSetCurrent(self.context))
        module = _checked(cuda.cuModuleLoadData(binary.cubin))
        self.handle = _checked(cuda.cuModuleGetFunction(module, binary.entry.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(self.handle, limit, binary.shared_bytes))

        # Every kernel begins by waiting for its predecessor, so it may be scheduled early.
        early = cuda.CUlaunchAttribute()
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self.config = config = cuda.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
        config.sharedMemBytes = binary.shared_bytes
        cluster = cuda.CUlaunchAttribute()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = binary.cluster, 1, 1
        config.attrs, config.numAttrs = [early, cluster], 1 + (binary.cluster > 1)

        codes = binary.signature
        self.layout = struct.Struct(codes)
        self.values = ctypes.create_string_buffer(self.layout.size)
        offsets = [
            struct.calcsize(codes[: i + 1]) - struct.calcsize(c) for i, c in enumerate(codes)
        ]
        first = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * len(codes))(*(first + offset for offset in offsets))
        self.lock = threading.Lock()

    def launch(self, grid: tuple[int, int, int], arguments: Sequence[Argument]) -> None:
        cuda, config = _cuda(), self.config
        values = [a.data_ptr() if isinstance(a, torch.Tensor) else a or 0 for a in arguments]
        with self.lock:
            self.layout.pack_into(self.values, 0, *values)
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
            config.hStream = cuda.CUstream(torch._C._cuda_getCurrentRawStream(self.device))
            cuda.cuCtxSetCurrent(self.context)  # a new thread has none yet
            _checked(cuda.cuLaunchKernelEx(config, self.handle, ctypes.addressof(self.pointers), 0))


_function = functools.cache(_Function)


@functools.cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]
