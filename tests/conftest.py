"""Decides where each test runs.

A test that takes the `target` fixture runs on the reference (CPU) and on sm90 (GPU). Marked
`small`, it also runs the Hopper kernels on the PTX emulator; marked `large`, only on the GPU.
"""

import contextlib
import zlib

import pytest
import torch

from tests.kernels.target import Target

_TARGETS = ["reference", "emulated", pytest.param("sm90", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail every GPU test that would be skipped"
    )
    parser.addoption(
        "--emulate-all", action="store_true", help="emulate all but the large tests; takes minutes"
    )
    parser.addoption("--input-seed", type=int, default=0, help="vary the operators' random inputs")


def pytest_configure(config):
    config.addinivalue_line("markers", "small: cheap enough for the PTX emulator too")
    config.addinivalue_line("markers", "large: too costly for a CPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[i for i in items if not _is_affordable(i, config)])
    items[:] = [item for item in items if _is_affordable(item, config)]


def _is_affordable(item, config):
    name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    if name not in ("reference", "emulated"):
        return True
    if item.get_closest_marker("large"):
        return False
    return name == "reference" or config.option.emulate_all or item.get_closest_marker("small")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.config.option.require_gpu and item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu forbids skipping this test. {report.longrepr[2]}"
    return report


@pytest.fixture
def seeded(request):
    """Give each test its own random inputs, the same on every run."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()) + request.config.option.input_seed)


@pytest.fixture(params=_TARGETS)
def target(request, seeded):
    """One implementation of the operators. The test's new tensors land on its device."""
    with contextlib.ExitStack() as stack:
        if request.param == "emulated":
            from tests.ptx_emulator import emulated_hopper

            stack.enter_context(emulated_hopper())
        yield stack.enter_context(Target(request.param))
