"""A vLLM platform on which the CUDA wheel runs its real engine and GPU model classes on a CPU.

vLLM's Triton kernels, its cache writer among them, run in the interpreter. `plugin.py` selects it.
"""

import dataclasses
import gc
import inspect

import torch
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.triton_shortcuts import REPLACEMENTS


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has no CPU kernels."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        """They tune a compiler that does not run here."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        selected_backend = selected_backend or AttentionBackendEnum.TRITON_ATTN  # a dense draft's
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend.name} is not valid here: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def get_hisparse_backend_cls(cls):
        from tests.backend.vllm import cpu_offload  # which patches what the model's layers call

        return f"{cpu_offload.__name__}.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "tests.backend.vllm.cpu_worker.InterpretedWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []


def _convert_float(bits, source, target, rounding_mode):
    """Round as a GPU does; the interpreter's own casts to E4M3 and BF16 do not."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    unsigned = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
    values = torch.from_numpy(bits.copy()).view(dtypes[source.name]).to(dtypes[target.name])
    return values.view(unsigned[values.element_size()]).numpy()


def _constexprs(kernel):
    """A compiled kernel has this attribute, and vLLM reads it."""
    parameters = inspect.signature(kernel.fn).parameters.values()
    return [index for index, p in enumerate(parameters) if "constexpr" in str(p.annotation)]


def _launch(kernel, *arguments, stock=interpreter.InterpretedFunction.run, **options):
    _patched_modules.clear()
    return stock(kernel, *arguments, **options)


def _call(function, *arguments, **options):
    """Triton patches its language anew at each call of a device function, which dominates."""
    if (module := function.fn.__module__) not in _patched_modules:
        _patched_modules.add(module)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **options)


_patched_modules = set()
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
interpreter.InterpretedFunction.run = _launch
interpreter.InterpretedFunction.__call__ = _call
interpreter._convert_float = _convert_float
interpreter.InterpretedFunction.constexprs = property(_constexprs)
for _replacement in REPLACEMENTS:
    setattr(*_replacement)
# vLLM collects at every start and shutdown, which takes a second each time.
gc.collect = lambda generation=2: 0
