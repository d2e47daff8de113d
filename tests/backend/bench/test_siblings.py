"""The benchmark's KDA and dynamic mask cases, and their peers."""

import pytest
import torch

from dsa_backend.bench.siblings import SHAPES
from dsa_backend.bench.workload import WrongResultError

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", SHAPES)
def test_checks_accept_our_result_and_reject_others(name):
    workload = SHAPES[name].shrunk().workload(CPU, None)
    result = workload.ours()
    workload.check(result)
    for wrong in result * 1.02, result.roll(1, 0), result.index_fill(0, torch.tensor(4), torch.nan):
        with pytest.raises(WrongResultError):
            workload.check(wrong)


@pytest.mark.parametrize("name", ["kda_prefill/h64/8k", "kda_decode/h64/b128"])
def test_fla_computes_the_same_case(name):
    from tests.kernels.fla_host import fla_on_hopper
    from tests.triton_host import interpreted

    workload = SHAPES[name].shrunk().workload(CPU, None)
    with interpreted(), fla_on_hopper():
        workload.check(workload.peers[0].prepare()())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_pytorch_computes_the_same_dynamic_mask(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda call, **options: real(call, **options) if "backend" in options else call,
    )
    workload = SHAPES["dynamic_mask/32k"].shrunk().workload(CPU, None)
    for peer in workload.peers:
        workload.check(peer.prepare()())


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_every_call_is_right_at_full_size(name):
    workload = SHAPES[name].workload(torch.device("cuda"), "sm90")
    for call in workload.ours, *(peer.prepare() for peer in workload.peers):
        workload.check(call())
