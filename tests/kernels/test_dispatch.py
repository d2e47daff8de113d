"""Which implementation runs, and what the user is told."""

import logging
import subprocess
import sys

import pytest
import torch

from dsa_backend import doctor
from dsa_kernels import top_k
from dsa_kernels.jit import driver
from dsa_kernels.runtime import dispatch
from dsa_kernels.verdict import Unsupported
from tests.kernels.compare import assert_same
from tests.kernels.indexer_problem import sorted_top_k
from tests.kernels.pools import int32


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.delenv("DSA_IMPLEMENTATION", raising=False)
    dispatch._warn_of_reference.cache_clear()


def best_of_three(**options):
    return top_k(torch.tensor([[1.0, 3.0, 2.0]]), int32([3]), 1, **options).item()


def test_the_cpu_runs_the_reference_quietly(caplog):
    assert best_of_three() == 1
    assert not caplog.records
    assert dispatch.explain("cpu") == ("reference", "the kernels need an NVIDIA GPU, not cpu")


def test_asking_for_what_cannot_run_is_an_error(monkeypatch):
    with pytest.raises(dispatch.UnavailableError, match="argument asks for sm90, which cannot run"):
        best_of_three(implementation="sm90")
    monkeypatch.setenv("DSA_IMPLEMENTATION", "sm90")
    for attempt in (best_of_three, lambda: dispatch.explain("cpu")):
        with pytest.raises(dispatch.UnavailableError, match="DSA_IMPLEMENTATION asks for sm90"):
            attempt()


def test_the_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "fastest")
    assert best_of_three(implementation="reference") == 1
    with pytest.raises(ValueError, match="DSA_IMPLEMENTATION is 'fastest'"):
        best_of_three()


def test_the_environment_can_force_the_reference(monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    assert dispatch.explain("cuda") == ("reference", "DSA_IMPLEMENTATION asks for it")


def test_each_reason_for_dropping_to_the_reference_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(driver, "can_implement", lambda device: True)
    with caplog.at_level(logging.WARNING, "dsa_kernels"):
        for _ in range(3):
            chosen = dispatch.choose(
                "top_k", torch.device("cuda", 0), None, sm90=lambda: Unsupported("k is large")
            )
            assert chosen == "reference"
    assert len(caplog.records) == 1
    assert "top_k runs its slow PyTorch reference on cuda:0: k is large" in caplog.text


@pytest.fixture
def install_gpu(monkeypatch):
    """Make PyTorch report one GPU of a given compute capability."""

    def install(*capability):
        facts = {"is_available": True, "device_count": 1, "get_device_name": "The GPU"}
        for name, value in (facts | {"get_device_capability": capability}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    monkeypatch.setattr(
        dispatch, "_triton_can_implement", dispatch._triton_can_implement.__wrapped__
    )
    monkeypatch.setattr(driver, "can_implement", driver.can_implement.__wrapped__)
    return install


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (10, 0), (12, 0)])
def test_doctor_names_portable_on_other_gpus(install_gpu, monkeypatch, capability):
    install_gpu(*capability)
    monkeypatch.setenv("CC", "cc")
    operators, portable = doctor._operators()
    assert operators.text.startswith("portable, because The GPU has compute capability")
    assert "run every call" in portable.text and not portable.is_fault
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    _, portable = doctor._operators()
    assert "Triton needs gcc" in portable.text and portable.is_fault


def test_doctor_names_the_reference_on_older_gpus(install_gpu, monkeypatch):
    install_gpu(7, 5)
    (operators,) = doctor._operators()
    assert operators.text.startswith("reference") and "8.0 or later" in operators.text
    monkeypatch.setenv("DSA_IMPLEMENTATION", "portable")
    (operators,) = doctor._operators()
    assert operators.is_fault and "8.0 or later" in operators.text


@pytest.mark.gpu
def test_hopper_runs_sm90_and_warns_only_when_it_drops_to_the_reference(caplog):
    assert dispatch.explain("cuda").implementation == "sm90"
    scores, lengths = torch.randn(2, 4096, device="cuda"), int32([4096] * 2).cuda()
    with caplog.at_level(logging.WARNING, "dsa_kernels"):
        assert_same("tuned k", top_k(scores, lengths, 2048), sorted_top_k(scores, 2048))
        assert_same("large k", top_k(scores, lengths, 3000), sorted_top_k(scores, 3000))
        assert not caplog.records
        assert_same("FP64", top_k(scores.double(), lengths, 2048), sorted_top_k(scores, 2048))
    assert len(caplog.records) == 1


def test_importing_the_operators_loads_no_compiler_engine_or_model():
    heavy = {"cutlass", "vllm", "transformers", "dsa_backend", "dsa_kv_cache"}
    program = f"import sys, dsa_kernels; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
