"""Lets Triton's interpreter run fla-core's kernels, on the paths that a Hopper GPU takes."""

import contextlib
import importlib
import sys
import warnings
from unittest import mock

import triton.language as tl
from triton.runtime.autotuner import Autotuner

_HOPPER_FLAGS = ("IS_TF32_SUPPORTED", "IS_NVIDIA_HOPPER")


@contextlib.contextmanager
def fla_on_hopper():
    with warnings.catch_warnings(action="ignore"):  # it warns that there is no GPU
        importlib.import_module("fla.ops.kda")

    def run_untuned(tuner, *arguments, **options):
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        largest = max(tuner.prune_configs(options), key=lambda config: [*config.kwargs.values()])
        return tuner.fn.run(*arguments, **options, **largest.all_kwargs())

    with contextlib.ExitStack() as stack:
        for tuner in Autotuner, *Autotuner.__subclasses__():
            stack.enter_context(mock.patch.object(tuner, "run", run_untuned))
        for name, module in list(sys.modules.items()):
            if name.startswith(("fla.ops.kda.", "fla.ops.common.", "fla.ops.gla.")):
                stack.enter_context(mock.patch.object(module, "range", _typed_range, create=True))
                for flag in vars(module).keys() & _HOPPER_FLAGS:
                    stack.enter_context(mock.patch.object(module, flag, True))
        yield


def _typed_range(*bounds):
    """A compiled loop counts in tensors, and fla-core calls their methods."""
    if not any(isinstance(bound, tl.tensor) for bound in bounds):
        return range(*bounds)
    return [tl.full((), step, tl.int32) for step in range(*bounds)]
