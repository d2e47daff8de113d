"""The KDA kernels of vLLM, cuDNN and fla-core. The first two keep their states transposed.

fla-core is no peer of the backward pass, since it is what `kda` runs there.
"""

from functools import partial

import torch
from torch import Tensor

from dsa_backend.bench.workload import Call, Peer
from dsa_backend.bench.workloads.kda import GATE_BOUND, KdaInputs


def peers(inputs: KdaInputs) -> list[Peer]:
    step = inputs.shape.step
    named = {
        "prefill": {"FlashKDA": _flash_kda, "cuDNN": _cudnn},
        "decode": {"fla-core": _fla_decode, "vLLM": _vllm_decode},
        "backward": {"cuDNN": _cudnn},
    }[step]
    return [Peer(name, partial(make, inputs), step != "backward") for name, make in named.items()]


def _flash_kda(inputs: KdaInputs) -> Call:
    import vllm._flashkda_C  # noqa: F401

    shape, library, batch = inputs.shape, torch.ops._flashkda_C, [x[None] for x in inputs.tokens]
    out, initial = torch.full_like(batch[2], torch.nan), inputs.states.mT.contiguous()
    scratch = out.new_empty(
        library.get_workspace_size(shape.tokens, shape.heads, 1), dtype=torch.uint8
    )
    gate = inputs.options["a_log"], inputs.options["dt_bias"], GATE_BOUND
    states = {"initial_state": initial, "final_state": torch.empty_like(initial)}

    def call() -> Tensor:
        library.fwd(
            *batch, shape.width**-0.5, out, scratch, *gate, cu_seqlens=inputs.bounds, **states
        )
        return out[0]

    return call


def _cudnn(inputs: KdaInputs) -> Call:
    from cudnn.linear_attention import kimi_delta_attention

    options = inputs.options | {
        "initial_state": inputs.states.mT.contiguous(),
        "output_final_state": True,
        "plan_name": "kda_hopper_cuda",
    }
    return inputs.call_of(lambda *x: kimi_delta_attention(*x, inputs.bounds, **options)[0])


def _fla_decode(inputs: KdaInputs) -> Call:
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    batch, states = [x[:, None] for x in inputs.tokens], inputs.states.clone()
    return lambda: fused_recurrent_kda_fwd(
        *batch, initial_state=states, ssm_state_indices=inputs.slots, **inputs.options
    )[0][:, 0]


def _vllm_decode(inputs: KdaInputs) -> Call:
    from vllm.models.kimi_k3.nvidia.ops.third_party.kda.fused_recurrent import (
        fused_recurrent_kda_fwd,
    )

    # Its slot 0 is padding.
    batch, slots = [x[None] for x in inputs.tokens], inputs.slots + 1
    states = torch.cat([inputs.states[:1], inputs.states]).mT.contiguous()
    return lambda: fused_recurrent_kda_fwd(
        *batch, initial_state=states, cu_seqlens=inputs.bounds, ssm_state_indices=slots
    )[0][0]
