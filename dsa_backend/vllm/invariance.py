"""`VLLM_BATCH_INVARIANT=1`: a token's results have the same bits in any batch.

vLLM sees to its own GEMMs, norms and experts. Selection is always invariant, and attention is asked
to be. That leaves the paths that a step's shape chooses:

| Path | In this mode |
|---|---|
| vLLM's dense attention, for prefills within top-k | off |
| the fused decode step | off |
| V3.2's first projection, which takes another GEMM for up to 16 tokens | off |
| a converted indexer's projection, for which cuBLAS picks a kernel | vLLM's invariant GEMM |
| listing all keys, in a converted model's step within top-k | stays: it is the same list |
| token-sharded prefill | stays: the number of heads changes no bits |
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dsa_backend.vllm import internals
from dsa_backend.vllm.internals import patches


def linear_on(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """The function that applies a weight which is no layer of vLLM's."""
    if internals.is_batch_invariant() and device.type == "cuda":
        return internals.linear_batch_invariant
    return nn.functional.linear


def prepare(worker: Any) -> None:
    def keep_one_gemm(*_: Any, **__: Any) -> None:
        internals.avoid_low_latency_gemms(worker.model_runner.get_model())

    patches.follow(worker, "load_model", keep_one_gemm)
