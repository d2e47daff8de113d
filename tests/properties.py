"""Property tests that are quick and the same on every run."""

import functools

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st


def for_all(examples, **strategies):
    """`given`, where each example also starts from the same state of PyTorch's generators.

    Failures are not shrunk, since one example may take seconds of an emulator or a GPU.
    """

    def decorate(test):
        @functools.wraps(test)
        def seeded(**arguments):
            torch.manual_seed(torch.initial_seed())
            test(**arguments)

        return settings(
            max_examples=examples,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.explicit, Phase.generate],
            suppress_health_check=list(HealthCheck),
        )(given(**strategies)(seeded))

    return decorate


def sizes(most):
    """From 1 to `most`, evenly on a logarithmic scale."""
    return st.integers(0, 100).map(lambda percent: round(most ** (percent / 100)))


def one_of(*values):
    return st.sampled_from(values)
