"""Switches PyTorch's deterministic mode, which the operators' gradients follow."""

import contextlib
import os
from unittest import mock

import torch


@contextlib.contextmanager
def deterministic_algorithms(enabled=True):
    before = torch.are_deterministic_algorithms_enabled()
    with mock.patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8"):
        torch.use_deterministic_algorithms(enabled)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(before)
