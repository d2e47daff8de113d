"""The Triton writers without a GPU: interpreted, compared with vLLM's, and compiled for Hopper."""

import os
import subprocess
import sys

import pytest
import torch

import dsa_kv_cache
from tests.kv_cache.pages import FORMATS, far_pages, make_problem

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory, pytestconfig):
    output = tmp_path_factory.mktemp("interpreted") / "results.pt"
    subprocess.run(
        [sys.executable, "-m", "tests.kv_cache.interpret", output],
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        cwd=pytestconfig.rootpath,
        check=True,
    )
    return torch.load(output)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate((torch.bfloat16, torch.float32))))
def test_bytes_follow_the_format(interpreted, name, seed, dtype):
    expected = make_problem(name, seed=seed, dtype=dtype).expected()
    assert torch.equal(interpreted[name, seed], expected)


@pytest.mark.parametrize("name", ["latent-fp8", "index-fp8"])
def test_pages_beyond_two_gibibytes(interpreted, name):
    assert torch.equal(interpreted[name, "far"], far_pages(name, "cpu").expected())


@pytest.mark.parametrize("name", ["latent-fp8", "latent-bf16"])
def test_bytes_equal_those_of_vllms_own_writer(interpreted, name):
    if (name, "vllm") not in interpreted:
        pytest.skip("needs vLLM")
    theirs = interpreted[name, "vllm"]
    latent, index = make_problem(name), make_problem("index-fp8")
    dsa_kv_cache.write_latent(latent.pages, theirs["latent"], theirs["rope"], theirs["slots"])
    dsa_kv_cache.write_index_keys(index.pages, theirs["keys"], theirs["slots"])
    assert theirs["keys"].any() and theirs["latent"].any()
    assert torch.equal(latent.pool.view(torch.uint8), theirs["latent_pool"].view(torch.uint8))
    assert torch.equal(index.pool, theirs["index_pool"])


@pytest.mark.parametrize("name", FORMATS)
def test_compiles_for_hopper(name):
    from triton.backends.compiler import GPUTarget

    from dsa_kv_cache import portable

    page_dtype, width, kind, has_rope = FORMATS[name]
    is_fp8 = page_dtype == torch.uint8
    kernel, constants = portable.write_index_keys_kernel, {"PAGE_SIZE": 64, "FP8": is_fp8}
    if kind == "latent":
        kernel = portable.write_latent_kernel
        constants |= {"WIDTH": width, "HAS_ROPE": has_rope}
    types = {"pages": "*u8" if is_fp8 else "*bf16", "slots": "*i32"}
    types |= dict.fromkeys(("latent", "rope", "keys"), "*bf16")
    types |= dict.fromkeys(constants, "constexpr")
    signature = {p.name: types.get(p.name, p.annotation_type) for p in kernel.params}
    assert {signature[name] for name in signature.keys() - types.keys()} == {"i64"}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1})
    assert compiled.asm["cubin"]
    assert ("cvt.rn.satfinite.e4m3x2.f32" in compiled.asm["ptx"]) == is_fp8
