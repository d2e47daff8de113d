"""Turn a kernel variant into machine code. Needs no GPU."""

import importlib
import inspect
import re
import tempfile
from typing import Any

from cutlass import Constexpr, Float32, Int32, Int64, cute

from dsa_kernels.jit.parameters import filled, signature

SHARED_LIMIT = 227 * 1024
_TYPES = {"Q": Int64, "q": Int64, "i": Int32, "f": Float32}


@cute.jit
def _trace(kernel: Constexpr, parameters: Any, shared_bytes: Constexpr) -> None:
    kernel.run(parameters).launch(
        grid=(1, 1, 1),
        block=(kernel.threads, 1, 1),
        smem=shared_bytes,
        min_blocks_per_mp=getattr(kernel, "resident_blocks", 1),
        preferred_smem_carveout=0,  # this launch never runs; the default would ask a GPU
    )


def compile_kernel(
    module_name: str, options: dict[str, Any], name: str, architecture: str
) -> tuple[str, int, int, str, str, bytes, int]:
    """Returns the fields of a `Binary`."""
    module = importlib.import_module(module_name)
    kernel = module.Kernel(**options)
    shared_bytes, cluster = getattr(kernel, "shared_bytes", 0), getattr(kernel, "cluster", 1)
    if shared_bytes > SHARED_LIMIT:
        raise ValueError(f"{name} needs {shared_bytes} bytes of shared memory")
    (fields,) = (x.annotation for x in inspect.signature(kernel.run).parameters.values())
    parameters = filled(fields, lambda code: _TYPES[code](0))
    module.Kernel.run.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--gpu-arch {architecture} --keep-ptx --keep-cubin --dump-dir {folder}"
        compiled = cute.compile(_trace, kernel, parameters, shared_bytes, options=flags)
        ptx, cubin = compiled.__ptx__, compiled.__cubin__
    entry = "".join(re.findall(r"\.entry (\w+)", ptx))  # none if the file was cut off
    return entry, kernel.threads, shared_bytes, signature(fields), ptx, cubin, cluster
