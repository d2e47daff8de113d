"""Prints, as JSON, how vLLM's FP8 kernels and the backend's replacements fare on SM80.

It is a program because vLLM decides at import whether it has Triton.
"""

import functools
import json
from unittest import mock

import torch
from triton.compiler import CompilationError
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.models.deepseek_v32 import attention as v32
from vllm.models.mistral.nvidia import indexer as mistral
from vllm.models.mistral.nvidia import ops as mistral_ops
from vllm.platforms import current_platform

from dsa_backend.vllm import fp8_writers, kernels
from dsa_backend.vllm.mistral import replace_fp8_conversions
from dsa_kv_cache import empty_index_pages, empty_latent_pages, ops, portable
from tests.triton_host import interpreted, recorded

POSITIONS = torch.tensor([0, 7, 30, 2])
SLOTS, KEY_SLOTS = torch.tensor([3, 70, -1, 127, -1]), torch.tensor([67, 6, -1, 63, -1])  # padded
TOKENS = len(POSITIONS)


def draw(*shape, dtype=torch.bfloat16):
    """Values spread so widely that, once scaled, some are subnormal in E4M3 and some zero."""
    return (torch.randn(shape) * torch.randint(-16, 3, shape).exp2()).to(dtype)


def angles():
    turns = torch.rand(32, 32) * 7
    return torch.cat((turns.cos(), turns.sin()), dim=1)


def index_norm():
    return draw(128, dtype=torch.float32), torch.zeros(128), 1e-6


def v32_caches(cache_dtype, has_indexer=True):
    keys = empty_index_pages(2).fill_(0xA5)
    latents = empty_latent_pages(2, dtype=cache_dtype)
    latents.view(torch.uint8).fill_(0xA5)
    latent, rope = draw(TOKENS, 512), draw(TOKENS, 64)
    q = v32.fused_norm_rope(
        *(POSITIONS, draw(TOKENS, 256), draw(256), 1e-6, draw(TOKENS, 512), draw(512), 1e-6),
        *(draw(TOKENS, 64), angles(), draw(TOKENS, 128), *index_norm(), angles()),
        torch.zeros(TOKENS, 2048, dtype=torch.int32),
        slot_mapping=SLOTS,
        indexer_slot_mapping=KEY_SLOTS if has_indexer else None,
        indexer_k_cache=keys if has_indexer else None,
        mla_kv_cache=latents,
        mla_kv_cache_dtype="auto" if cache_dtype == torch.bfloat16 else "fp8_ds_mla",
        has_indexer=has_indexer,
        kv_c_out=latent,
        k_pe_out=rope,
    )
    return q, keys, latents, latent, rope


def mistral_queries():
    """vLLM rounds to BF16 on the way and we do not, so these angles leave nothing to round."""
    quarter_turns = torch.randint(4, (32, 32)) * torch.pi / 2
    exact = torch.cat((quarter_turns.cos(), quarter_turns.sin()), dim=1).round()
    return mistral.fused_indexer_q_rope_quant(
        POSITIONS, draw(TOKENS, 4, 128), exact, draw(TOKENS, 132)[:, 128:], 0.1, 0.2, False
    )


CALLS = {
    "v32_bf16_cache": functools.partial(v32_caches, torch.bfloat16),
    "v32_fp8_cache": functools.partial(v32_caches, torch.float8_e4m3fn),
    "v32_shared_selection": functools.partial(v32_caches, torch.float8_e4m3fn, False),
    "mistral_queries": mistral_queries,
}


def mistral_keys():
    mistral.fused_indexer_k_norm_rope(POSITIONS, draw(TOKENS, 128), *index_norm(), angles(), False)


def written_bytes(call):
    torch.manual_seed(0)
    with interpreted(80):
        return torch.cat([result.flatten().view(torch.uint8) for result in call()])


def compilation_error(call):
    with recorded(80) as launched:
        call()
    assert launched
    try:
        for kernel in launched:
            kernel.assert_fits()
    except (CompilationError, ValueError) as error:
        return repr(error)
    return None


def main():
    cuda = mock.Mock(wraps=current_platform, is_cuda=lambda: True)
    sparse_attn_indexer.current_platform = mistral_ops.current_platform = cuda
    ops._writers, kernels.capability = (lambda device: portable), (lambda device: 80)
    stock = {name: (written_bytes(call), compilation_error(call)) for name, call in CALLS.items()}
    v32.fused_norm_rope = fp8_writers.normalise_then_write
    replace_fp8_conversions()
    assert [x for x in mistral_ops.FUSIONS if not mistral.fusion_enabled(x)] == ["indexer_q"]
    assert compilation_error(mistral_keys) is None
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
