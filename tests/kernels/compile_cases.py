"""Cases and inputs for the tests that compile portable kernels without running them."""

import pytest
import torch

from tests.triton_host import CAPABILITIES


def matrix(usual, *options):
    """Each option on each card. All but the `usual` ones wait for --compile-all."""
    cases = [(capability, *option) for capability in CAPABILITIES for option in options]
    rare = pytest.mark.rare_variant
    return [pytest.param(*case, marks=() if case in usual else rare) for case in cases]


def integers(*shape, skipped=0):
    return torch.zeros(skipped + shape[0], *shape[1:], dtype=torch.int32)[skipped:]
