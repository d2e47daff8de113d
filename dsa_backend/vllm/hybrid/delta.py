"""What the models' KDA layers share. Our kernel prefills; vLLM's decodes faster, and stays."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsa_backend.serving.delta import Prefills
from dsa_backend.vllm import kernels, support
from dsa_backend.vllm.internals import async_tensor_h2d, get_forward_context, patches

_COPIES = 3  # of its state, that a request's prefill may hold at once


def take_over(layer: Any, config: Any, gate_lower_bound: float) -> bool:
    """Get ready for the layer's prefills, unless the card or the user leaves them to vLLM."""
    device = torch.empty(0, device=config.device_config.device).device  # with its index
    implementation = kernels.implementation(device)
    is_named = support.extra(config, "kda_prefill_backend") not in (None, "auto")
    if is_named or not kernels.runs_as_hopper(device, implementation):
        return False
    kernels.take_over_delta(device, implementation, gate_lower_bound)
    requests = config.scheduler_config.max_num_seqs
    shape = (_COPIES * requests, layer.local_num_heads, layer.head_dim, layer.head_dim)

    def reserve_memory(*_: Any, **__: Any) -> None:
        """vLLM sizes its cache by the peak of a run without metadata, which skips the prefill."""
        is_dry = get_forward_context().attn_metadata is None
        if is_dry and not torch.cuda.is_current_stream_capturing():  # a graph would keep it
            torch.empty(shape, dtype=torch.float32, device=device)

    patches.follow(layer, "forward", reserve_memory)
    return True


def describe(metadata: Any, lengths: Tensor) -> Prefills:
    """`lengths`, on the host, are those of the requests that verify no drafts, decodes first."""
    first, checkpoint = metadata.num_decodes, metadata.checkpoint
    offsets = [0] * len(lengths) if checkpoint is None else checkpoint.offsets
    upload = functools.partial(async_tensor_h2d, device=metadata.has_initial_state.device)
    return Prefills(lengths.tolist()[first:], offsets[first:], upload)


def prefill(
    prefills: Prefills,
    tokens: Sequence[Tensor],
    states: Tensor,
    out: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    gate_lower_bound: float,
) -> tuple[Tensor, Tensor]:
    """`Prefills.run`, with the raw gates and step sizes that vLLM's layers pass."""
    return prefills.run(
        tokens,
        states,
        out,
        safe_gate=True,
        gate_lower_bound=gate_lower_bound,
        a_log=a_log.view(-1),
        dt_bias=dt_bias.view(out.shape[1], -1),
        use_beta_sigmoid_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
        implementation=kernels.implementation(out.device),
    )
