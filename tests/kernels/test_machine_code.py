"""What the assembler made of each Hopper kernel. These faults show only in machine code."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

from dsa_kernels import catalog
from dsa_kernels.jit import compile_cache
from tests.kernels import machine_code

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
    instructions = machine_code.parse(code)
    assert any(x.name == "EXIT" for x in instructions)
    assert not machine_code.loads_in_flight_at_barriers(instructions)
    assert not machine_code.products_partly_lost(instructions)


def listing(*lines):
    """Each line is an instruction, the scoreboard it sets, and a mask of those it waits for."""
    return machine_code.parse(
        "".join(
            f"/*{16 * i:04x}*/ {text} ; /* 0x0 */ /* {sets << 46 | waits << 52:#x} */"
            for i, (text, sets, waits) in enumerate(lines)
        )
    )


@pytest.mark.parametrize("barrier", ["BAR.SYNC 0x1, 0x80", "SYNCS.ARRIVE.TRANS64 RZ, [UR4], RZ"])
def test_a_load_in_flight_is_found(barrier):
    def hazards(waits):
        load, copy = ("LDS.128 R8, [R0]", 2, 0), ("UBLKCP.S.G [UR14], [UR26], UR44", 7, 0)
        return machine_code.loads_in_flight_at_barriers(listing(load, (barrier, 7, waits), copy))

    assert hazards(1 << 3) == [("0000", "0010")] and not hazards(1 << 2)


def test_a_lost_part_of_a_product_is_found():
    product = "HGMMA.64x8x16.F32.BF16 R24, R56, gdesc[UR12], R24, !UP0", 7, 0
    low, high = (("F2FP.BF16.F32.PACK_AB " + x, 7, 0) for x in ("R4, R25, R24", "R5, R27, R26"))
    assert machine_code.products_partly_lost(listing(product, high, product, low)) == ["0020"]
    assert not machine_code.products_partly_lost(listing(product, high, low, product))
