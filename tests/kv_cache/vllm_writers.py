"""Saves what vLLM's page writers store, and the values that they were given: `python -m ... FILE`.

vLLM keeps Triton without a GPU only if CUDA_VISIBLE_DEVICES is empty when it is first imported, so
this needs a process of its own.
"""

import sys

import torch
from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

from tests.kv_cache.pages import make_problem
from tests.triton_host import interpreted


def padded_slots(problem):
    return problem.slots.where(
        (problem.slots >= 0) & (problem.slots < problem.pages[..., 0].numel()), -1
    )


def write_v32(latent_format):

    latent, index = make_problem(latent_format), make_problem("index-fp8")
    tokens = len(latent.slots)
    slots = padded_slots(latent)
    angles = torch.randn(tokens, 32)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    # Norm weights from 2**-24 up reach the floors of both scales.
    gains = 2.0 ** torch.tensor([-24, -5, 0, 9]).repeat_interleave(128)
    seen = {"latent": torch.zeros(tokens, 512), "rope": torch.zeros(tokens, 64)}
    seen["keys"] = torch.zeros(tokens, 128)
    fused_norm_rope(
        positions=torch.arange(tokens),
        q_c=torch.randn(tokens, 128),
        q_rms_norm_w=torch.ones(128),
        q_rms_eps=1e-6,
        kv_c=torch.randn(tokens, 512),
        kv_rms_norm_w=gains,
        kv_rms_eps=1e-6,
        k_pe=torch.randn(tokens, 64),
        k_rope_cos_sin_cache=cos_sin,
        index_k=index.values.float(),
        index_k_layer_norm_w=torch.ones(128),
        index_k_layer_norm_bias=torch.zeros(128),
        index_k_layer_norm_eps=1e-2,
        index_k_rope_cos_sin_cache=cos_sin,
        topk_indices_buffer=torch.empty(tokens, 128, dtype=torch.int32),
        slot_mapping=slots,
        indexer_k_cache=index.pages,
        mla_kv_cache=latent.pages,
        mla_kv_cache_dtype="fp8_ds_mla" if latent.pool.dtype == torch.uint8 else "auto",
        kv_c_out=seen["latent"],
        k_pe_out=seen["rope"],
        index_k_out=seen["keys"],
    )
    return seen | {"slots": slots, "latent_pool": latent.pool, "index_pool": index.pool}


def write_v4():
    problem = make_problem("latent-planar")
    rows, slots = problem.values.contiguous(), padded_slots(problem)
    quantize_and_insert_k_cache(rows, problem.pages.flatten(1), slots, problem.pages.shape[1])
    return {"latent": rows, "rope": None, "slots": slots, "latent_pool": problem.pool}


if __name__ == "__main__":
    torch.manual_seed(0)
    with interpreted(90):
        results = {name: write_v32(name) for name in ("latent-fp8", "latent-bf16")}
        torch.save(results | {"latent-planar": write_v4()}, sys.argv[1])
