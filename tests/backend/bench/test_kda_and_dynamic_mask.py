"""The benchmark's KDA and dynamic mask cases, and their peers."""

import pytest
import torch

from dsa_backend.bench import cases
from dsa_backend.bench.workload import WrongResultError

NAMES = cases.matching(["*kda_*", "*dynamic_mask/*"])


def tiny(name):
    return cases.build(cases.SHAPES[name].shrunk(), "cpu")


@pytest.mark.parametrize("name", NAMES)
def test_checks_accept_our_result_and_reject_others(name):
    workload = tiny(name)
    assert cases.implementation_for(name, "sm90") == ("sm90" if "prefill" in name else "portable")
    result = workload.ours()
    workload.check(result)
    for wrong in result * 1.02, result.roll(1, 0), result.index_fill(0, torch.tensor(4), torch.nan):
        with pytest.raises(WrongResultError):
            workload.check(wrong)


def test_fla_computes_the_same_decode_step():
    from tests.kernels.fla_host import fla_on_hopper
    from tests.triton_host import interpreted

    workload = tiny("kda_decode/h64/b128")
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
    workload = tiny("dynamic_mask/32k")
    for peer in workload.peers:
        workload.check(peer.prepare()())


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases.matching(["kda_*", "*dynamic_mask/*"]))
def test_every_call_is_right_at_full_size(name):
    workload = cases.build(name, "cuda", cases.implementation_for(name, "sm90"))
    for call in workload.ours, *(peer.prepare() for peer in workload.peers):
        workload.check(call())
