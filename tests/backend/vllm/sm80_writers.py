"""Prints, as JSON, how vLLM's FP8 kernels fare on SM80 before and after the backend rebuilds them.

It is a program because vLLM decides at import whether it has Triton.
"""

import functools
import json
from unittest import mock

import torch
from triton.compiler import CompilationError
from vllm.model_executor.layers import sparse_attn_indexer as generic
from vllm.models.deepseek_v32.common import kernels as v32
from vllm.models.mistral.nvidia.ops import indexer as mistral
from vllm.platforms import current_platform

from dsa_backend.vllm.internals import patches
from dsa_backend.vllm.software_fp8 import without_fp8_instructions
from dsa_kv_cache import empty_index_pages, empty_latent_pages
from tests.triton_host import interpreted, recorded

POSITIONS, SLOTS = torch.tensor([0, 7, 30, 2]), torch.tensor([3, 70, -1, 127])
TOKENS = len(POSITIONS)


def draw(*shape, dtype=torch.bfloat16):
    """Values spread so widely that, once scaled, some are subnormal in E4M3 and some zero."""
    return (torch.randn(shape) * torch.randint(-16, 3, shape).exp2()).to(dtype)


def angles():
    turns = torch.rand(32, 32) * 7
    return torch.cat((turns.cos(), turns.sin()), dim=1)


def index_norm():
    return draw(128, dtype=torch.float32), torch.zeros(128), 1e-6


def v32_caches(cache_dtype):
    keys = empty_index_pages(2).fill_(0xA5)
    latents = empty_latent_pages(2, dtype=cache_dtype)
    latents.view(torch.uint8).fill_(0xA5)
    q = v32.fused_norm_rope(
        *(POSITIONS, draw(TOKENS, 256), draw(256), 1e-6, draw(TOKENS, 512), draw(512), 1e-6),
        *(draw(TOKENS, 64), angles(), draw(TOKENS, 128), *index_norm(), angles()),
        torch.zeros(TOKENS, 2048, dtype=torch.int32),
        slot_mapping=SLOTS,
        indexer_k_cache=keys,
        mla_kv_cache=latents,
        mla_kv_cache_dtype="auto" if cache_dtype == torch.bfloat16 else "fp8_ds_mla",
    )
    return q, keys, latents


def mistral_keys():
    keys = empty_index_pages(2).fill_(0xA5)
    mistral.fused_indexer_k_norm_rope_cache_write(
        POSITIONS, draw(TOKENS, 128), *index_norm(), angles(), False, keys, SLOTS
    )
    return (keys,)


def mistral_queries(has_rope):
    return mistral.fused_indexer_q_ssmax_rope_quant(
        *(POSITIONS, draw(TOKENS, 16, 128), angles() if has_rope else None, draw(TOKENS, 16)),
        *(POSITIONS.log1p(), draw(16), draw(16), 0.1, 0.2, False),
    )


def mistral_unscaled_queries():
    return generic.fused_indexer_q_rope_quant(
        POSITIONS, draw(TOKENS, 4, 128), angles(), draw(TOKENS, 4), 0.1, 0.2, False
    )


CALLS = {
    "v32_bf16_cache": functools.partial(v32_caches, torch.bfloat16),
    "v32_fp8_cache": functools.partial(v32_caches, torch.float8_e4m3fn),
    "mistral_keys": mistral_keys,
    "mistral_queries": functools.partial(mistral_queries, True),
    "mistral_queries_without_rope": functools.partial(mistral_queries, False),
    "mistral_unscaled_queries": mistral_unscaled_queries,
}


def written_bytes(call):
    torch.manual_seed(0)
    with interpreted(80):
        return torch.cat([result.flatten().view(torch.uint8) for result in call()])


def compilation_error(call):
    with recorded(80) as kernels:
        call()
    (kernel,) = kernels
    try:
        kernel.assert_fits()
    except (CompilationError, ValueError) as error:
        return repr(error)
    return None


def main():
    cuda = mock.Mock(wraps=current_platform, is_cuda=lambda: True)
    generic.current_platform = mistral.current_platform = cuda
    stock = {name: (written_bytes(call), compilation_error(call)) for name, call in CALLS.items()}
    for group in ("v32_fp8_kernels", "mistral_fp8_kernels"):
        patches.rebuild_kernels(group, without_fp8_instructions)
    report = {
        name: {
            "stock_error": stock[name][1],
            "error": compilation_error(call),
            "different_bytes": int((written_bytes(call) != stock[name][0]).sum()),
        }
        for name, call in CALLS.items()
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
