"""What the stand-ins of both models with KDA layers share."""

import importlib
from unittest import mock

import triton.language as tl
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter as Exporter
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.platforms import current_platform

import dsa_kernels
from tests.backend.vllm import cpu_writers  # noqa: F401 (it patches vLLM)
from tests.backend.vllm.cpu_worker import _announced


def interpret(layer, recurrence):
    """Make a model's two modules decode with their Triton kernels."""
    layer.causal_conv1d_fn = _convolve_prefills
    layer.causal_conv1d_update = causal_conv1d.causal_conv1d_update
    recurrence.exp = lambda x: tl.exp(x)  # the interpreter replaces it only under its own name


_convolve_prefills = causal_conv1d.causal_conv1d_fn  # the CPU's, which the reload replaces
with mock.patch.object(current_platform, "is_cpu", return_value=False):
    importlib.reload(causal_conv1d)
dsa_kernels.kda = _announced("KDA prefill of ours", dsa_kernels.kda)
Exporter.export = _announced("checkpoint", Exporter.export)
