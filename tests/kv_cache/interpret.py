"""Runs our Triton writers, and vLLM's, in Triton's interpreter: `python -m ... OUTPUT`.

The interpreter is chosen when Triton is imported, so this needs a process of its own.
"""

import importlib.util
import sys

import torch
from triton.runtime import interpreter

from dsa_kv_cache import portable
from tests.kv_cache.pages import FORMATS, far_pages, make_problem


def convert_float(bits, source, target, rounding_mode):
    """The interpreter's own casts to E4M3 and BF16 do not round as a GPU does."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    values = torch.from_numpy(bits.copy()).view(dtypes[source.name]).to(dtypes[target.name])
    unsigned = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
    return values.view(unsigned[values.element_size()]).numpy()


def write_with_vllm(latent_format):
    """Return what vLLM's fused writer stored, and the values that it was about to store."""
    from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

    latent, index = make_problem(latent_format), make_problem("index-fp8")
    tokens = len(latent.slots)
    slots = latent.slots.where(latent.slots < latent.pages[..., 0].numel(), -1)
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


def main(output):
    interpreter._convert_float = convert_float
    torch.manual_seed(0)
    results = {}
    for name in FORMATS:
        for seed, dtype in enumerate((torch.bfloat16, torch.float32)):
            results[name, seed] = make_problem(name, seed=seed, dtype=dtype).write(portable)
    for name in ("latent-fp8", "index-fp8"):
        results[name, "far"] = far_pages(name, "cpu").write(portable).contiguous()
    if importlib.util.find_spec("vllm"):
        for name in ("latent-fp8", "latent-bf16"):
            results[name, "vllm"] = write_with_vllm(name)
    torch.save(results, output)


if __name__ == "__main__":
    main(sys.argv[1])
