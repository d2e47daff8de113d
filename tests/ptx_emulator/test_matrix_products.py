"""Checks the wgmma layouts against PTX from another compiler.

Our kernels and the emulator could share one misreading of the descriptors. Triton cannot share it.
"""

from types import SimpleNamespace

import pytest
import torch

from dsa_kernels.jit import driver
from tests.ptx_emulator import emulated_hopper

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def product(
    a, b, out, n: tl.constexpr, k: tl.constexpr, transposed: tl.constexpr, chained: tl.constexpr
):
    rows, columns, depth = tl.arange(0, 64)[:, None], tl.arange(0, n)[None, :], tl.arange(0, k)
    if transposed:
        left = tl.load(a + rows + depth[None, :] * 64)
        right = tl.load(b + depth[:, None] * n + columns)
    else:
        left = tl.load(a + rows * k + depth[None, :])
        right = tl.load(b + depth[:, None] + columns * k)
    result = tl.dot(left, right)
    if chained:  # the second product takes A from registers
        result = tl.dot(result.to(left.dtype), right)
    tl.store(out + rows * n + columns, result)


def compile_product(dtype, **constants):
    pointer = "*bf16" if dtype == torch.bfloat16 else "*fp8e4nv"
    signature = {"a": pointer, "b": pointer, "out": "*fp32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(3)}
    source = triton.compiler.ASTSource(product, signature, constants, aligned)
    kernel = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
    ptx = kernel.asm["ptx"]
    return SimpleNamespace(
        cluster=1,
        ptx=ptx,
        entry="product",
        threads=128,
        shared_bytes=kernel.metadata.shared,
        signature="Q" * ptx.count(".param .u64"),  # Triton appends scratch pointers
    )


@pytest.mark.parametrize(
    ("dtype", "n", "k", "transposed", "chained"),
    [
        (torch.bfloat16, 256, 128, False, False),
        (torch.bfloat16, 256, 64, True, False),
        (torch.bfloat16, 16, 32, False, False),  # narrower swizzles
        (torch.bfloat16, 16, 32, True, False),
        (torch.bfloat16, 128, 128, True, True),
        (torch.float8_e4m3fn, 128, 128, False, True),
    ],
)
def test_triton_products_are_exact(seeded, dtype, n, k, transposed, chained):
    binary = compile_product(dtype, n=n, k=k, transposed=transposed, chained=chained)
    assert "wgmma.mma_async" in binary.ptx
    a, b = (torch.randint(-2, 3, shape).double() for shape in [(64, k), (k, n)])
    expected = (a @ b).to(dtype).double() @ b if chained else a @ b

    stored = [x.contiguous().to(dtype) for x in ((a.T, b) if transposed else (a, b.T))]
    out = torch.full((64, n), torch.nan)
    scratch = [None] * (len(binary.signature) - 3)
    with emulated_hopper():
        driver.launch(binary, out.device, (1, 1, 1), [*stored, out, *scratch])
    assert torch.equal(out.double(), expected)
