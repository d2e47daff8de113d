"""Decides where each test runs.

A test that takes the `target` fixture runs on the reference (CPU), and on sm90 and portable (GPU).
Marked `small`, it also runs the Hopper kernels on the PTX emulator; marked `interpreted`, the
portable ones in Triton's interpreter; marked `large`, only on the GPU.
"""

import contextlib
import os
import zlib

import pytest
import torch

from tests.kernels.target import Target

_CPU_TARGETS = ["reference", "emulated", "interpreted"]
_GPU_TARGETS = [pytest.param(name, marks=pytest.mark.gpu(name)) for name in ("sm90", "portable")]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail every GPU test that would be skipped"
    )
    parser.addoption(
        "--emulate-all", action="store_true", help="emulate all but the large tests; takes minutes"
    )
    parser.addoption(
        "--interpret-all", action="store_true", help="interpret all but the large tests; is slow"
    )
    parser.addoption(
        "--interpret-as", type=int, default=80, help="the compute capability to interpret for"
    )
    parser.addoption(
        "--compile-all", action="store_true", help="compile every Triton variant for every GPU"
    )
    parser.addoption("--input-seed", type=int, default=0, help="vary the operators' random inputs")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # parallel workers' thread pools would fight for the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    config.addinivalue_line("markers", "small: cheap enough for the PTX emulator too")
    config.addinivalue_line("markers", "interpreted: cheap enough for Triton's interpreter too")
    config.addinivalue_line("markers", "only(*targets): makes sense on these targets alone")
    config.addinivalue_line("markers", "rare_variant: compiled only with --compile-all")
    config.addinivalue_line("markers", "large: too costly for a CPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[i for i in items if not _is_wanted(i, config)])
    items[:] = [item for item in items if _is_wanted(item, config)]
    for item in filter(_runs_on_any_gpu, items):
        item.extra_keyword_matches.add("portable")


def _target_name(item):
    return item.callspec.params.get("target") if hasattr(item, "callspec") else None


def _runs_on_any_gpu(item):
    return any("portable" in marker.args for marker in item.iter_markers("gpu"))


def _is_wanted(item, config):
    name, marker = _target_name(item), item.get_closest_marker
    if name is not None and marker("only") and name not in marker("only").args:
        return False
    if name not in _CPU_TARGETS:
        return config.option.compile_all or not marker("rare_variant")
    if marker("large"):
        return False
    if name == "emulated":
        return config.option.emulate_all or marker("small")
    return name == "reference" or config.option.interpret_all or marker("interpreted")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    if _runs_on_any_gpu(item):
        if capability < (8, 0):
            pytest.skip("needs a GPU of compute capability 8.0 or later")
    elif capability != (9, 0):
        pytest.skip("needs a Hopper GPU")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu"):
        torch.cuda.empty_cache()  # or each of xdist's workers keeps its largest test's memory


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


@pytest.fixture(params=_CPU_TARGETS + _GPU_TARGETS)
def target(request, seeded):
    """One implementation of the operators. The test's new tensors land on its device."""
    with contextlib.ExitStack() as stack:
        if request.param == "emulated":
            from tests.ptx_emulator import emulated_hopper

            stack.enter_context(emulated_hopper())
        elif request.param == "interpreted":
            from tests.triton_host import interpreted

            stack.enter_context(interpreted(request.config.option.interpret_as))
        yield stack.enter_context(Target(request.param))
