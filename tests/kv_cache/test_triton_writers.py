"""The Triton writers without a GPU: interpreted, compiled for each card, and beside vLLM's."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

import dsa_kv_cache
from dsa_kv_cache import portable
from tests.kv_cache.pages import FORMATS, far_pages, make_problem
from tests.triton_host import CAPABILITIES, interpreted, recorded

FP8_FORMATS = ["latent-fp8", "latent-planar", "index-fp8"]
with_and_without_fp8 = pytest.mark.parametrize("capability", [80, 90])


@with_and_without_fp8
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate((torch.bfloat16, torch.float32))))
def test_bytes_follow_the_format(name, seed, dtype, capability):
    problem = make_problem(name, seed=seed, dtype=dtype, tokens=14)
    with interpreted(capability):
        assert torch.equal(problem.write(portable), problem.expected())


@pytest.mark.parametrize("name", FP8_FORMATS)
def test_pages_beyond_two_gibibytes(name):
    problem = far_pages(name, "cpu")
    with interpreted():
        assert torch.equal(problem.write(portable), problem.expected())


@with_and_without_fp8
@pytest.mark.parametrize("name", ["latent-fp8", "latent-planar"])
def test_values_that_are_not_finite_stay_so(name, capability):
    problem = make_problem(name, tokens=12)
    problem.values[6, 3], problem.values[8, 200] = torch.nan, -torch.inf
    with interpreted(capability):
        problem.write(portable)
    finite = dsa_kv_cache.read_latent(problem.pages, problem.slots).isfinite().all(1)
    assert (~finite).nonzero().tolist() == [[6], [8]]


@pytest.fixture(scope="module")
def written_by_vllm(tmp_path_factory, pytestconfig):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    output = tmp_path_factory.mktemp("vllm") / "pages.pt"
    subprocess.run(
        [sys.executable, "-m", "tests.kv_cache.vllm_writers", output],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=pytestconfig.rootpath,
        check=True,
    )
    return torch.load(output)


@pytest.mark.parametrize("name", ["latent-fp8", "latent-bf16", "latent-planar"])
def test_bytes_equal_those_of_vllms_own_writers(written_by_vllm, name):
    theirs, latent, index = written_by_vllm[name], make_problem(name), make_problem("index-fp8")
    dsa_kv_cache.write_latent(latent.pages, theirs["latent"], theirs["rope"], theirs["slots"])
    assert theirs["latent"].any()
    assert torch.equal(latent.pool.view(torch.uint8), theirs["latent_pool"].view(torch.uint8))
    if name != "latent-planar":
        dsa_kv_cache.write_index_keys(index.pages, theirs["keys"], theirs["slots"])
        assert theirs["keys"].any() and torch.equal(index.pool, theirs["index_pool"])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_compiles(name, capability):
    with recorded(capability) as kernels:
        for tokens in (24, 64):
            make_problem(name, tokens=tokens).write(portable)
    (kernel,) = kernels
    kernel.assert_fits(most_spilled=0)
    converts = "cvt.rn.satfinite.e4m3x2.f32" in kernel.compiled.asm["ptx"]
    assert converts == (FORMATS[name][0] == torch.uint8 and capability >= 90)
