"""What the assembler made of each Hopper kernel. These faults show only in machine code."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

from dsa_kernels import catalog
from dsa_kernels.jit import compile_cache

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
MOST_SPILLED_BYTES = 64


def dump(option, cubin):
    command = [TOOLS / "cuobjdump", option, cubin]
    environment = {"PATH": str(TOOLS)}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("variant", catalog.variants(), ids=lambda variant: variant.name)
def test_machine_code(variant, tmp_path):
    binary, cubin = compile_cache.ensure(variant), tmp_path / "kernel.cubin"
    assert ".version 9." in binary.ptx, "GPUs have run only what the CUDA 13 build compiles"
    cubin.write_bytes(binary.cubin)
    code = dump("-sass", cubin)
    assert "EXIT" in code
    assert int(re.search(r"STACK:(\d+)", dump("-res-usage", cubin))[1]) <= MOST_SPILLED_BYTES
    # Short of registers, the assembler waits after every product.
    assert code.count("WARPGROUP.DEPBAR") <= binary.ptx.count("wgmma.wait_group")
    assert code.count("GMMA.") >= binary.ptx.count("wgmma.mma_async")
    # A descriptor in an odd register is an illegal instruction; see `memory.chunk_address`.
    assert not re.search(r"desc\[UR\d*[13579]\]", code)
