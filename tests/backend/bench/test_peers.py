"""The calls to other libraries, rehearsed without a GPU.

Each peer's kernel is replaced by its documented behaviour in PyTorch, behind the installed
function's own signature. A renamed argument, or a wrong layout or index, fails here.
"""

import ast
import importlib.util
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dsa_backend.bench import cases
from dsa_backend.bench.peers import indexer as indexer_peers
from dsa_backend.bench.runner import OURS, Runner
from dsa_kernels import (
    indexer_topk,
    paged_gqa_sparse_attention,
    paged_indexer_topk,
    sparse_attention,
    top_k,
)
from dsa_kernels.jit import driver
from dsa_kv_cache import read_latent

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")


def installed_signature(path, name):
    """Read from the source, because importing these modules needs a GPU's driver."""
    package, _, inside = path.partition("/")
    source = Path(importlib.util.find_spec(package).origin).parent / inside
    nodes = ast.walk(ast.parse(source.read_text()))
    arguments = next(n.args for n in nodes if isinstance(n, ast.FunctionDef) and n.name == name)
    names, required = [a.arg for a in arguments.args], len(arguments.args) - len(arguments.defaults)
    Parameter = inspect.Parameter
    leading = [
        Parameter(
            n, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty if at < required else None
        )
        for at, n in enumerate(names)
    ]
    trailing = [
        Parameter(a.arg, Parameter.KEYWORD_ONLY, default=None) for a in arguments.kwonlyargs
    ]
    return inspect.Signature(leading + trailing)


def module(path, *behaviours):
    def stand_in(behaviour):
        signature = installed_signature(path, behaviour.__name__)
        return lambda *args, **kwargs: behaviour(**signature.bind(*args, **kwargs).arguments)

    return SimpleNamespace(**{each.__name__: stand_in(each) for each in behaviours})


def dense(selection, width):
    """Columns that a row cannot see are left as the best of all, since no peer cleans them."""
    logits = torch.full((len(selection.indices), width + 1), 1e9)
    return logits.scatter_(1, selection.indices.long() % (width + 1), selection.scores)[:, :width]


def fp8_fp4_mqa_logits(q, kv, weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k):
    arguments = q[0], kv[0], weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k
    return dense(indexer_topk(*arguments, key_scales=kv[1], return_scores=True), max_seqlen_k)


def get_paged_mqa_logits_metadata(context_lens, block_size, num_sms):
    return context_lens


def fp8_fp4_paged_mqa_logits(
    q, kv_cache, weights, context_lens, block_tables, schedule_metadata, max_model_len
):
    assert schedule_metadata is context_lens and context_lens.shape == q[0].shape[:2]
    requests = torch.arange(len(q[0])).repeat_interleave(q[0].shape[1]).int()
    arguments = q[0].flatten(0, 1), kv_cache[:, :, 0], weights, block_tables, requests
    selection = paged_indexer_topk(
        *arguments, context_lens.flatten(), max_model_len, return_scores=True
    )
    return dense(selection, max_model_len)


def top_k_per_row_prefill(
    logits, cu_seqlen_ks, cu_seqlen_ke, raw_topk_indices, num_rows, stride0, stride1, topk_tokens
):
    assert (num_rows, stride0, stride1) == (len(logits), *logits.stride())
    top_k(logits, cu_seqlen_ke - cu_seqlen_ks, topk_tokens, out=raw_topk_indices)


def decode_top_k(logits, lengths, out, scratch, k, longest):
    top_k(logits[:, :longest], lengths, k, out=out)


def top_k_ragged_transform(input, offsets, lengths, k):
    return top_k(input, lengths, k) + offsets[:, None]


def cp_gather_and_upconvert_fp8_kv_cache(src_cache, dst, block_table, workspace_starts, batch_size):
    for table, start in zip(block_table[:batch_size], workspace_starts, strict=True):
        latent, _, rope = src_cache[table].flatten(0, 1).split([512, 16, 128], 1)  # scales are 1
        parts = latent.view(torch.float8_e4m3fn).bfloat16(), rope.view(torch.bfloat16)
        dst[start : start + len(rope)] = torch.cat(parts, 1)


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, topk_length=None, attn_sink=None):
    options = {"lengths": topk_length, "sink": attn_sink}
    return sparse_attention(q, kv.squeeze(1), indices.squeeze(1), sm_scale, **options)


def flash_mla_with_kvcache(q, k_cache, softmax_scale, is_fp8_kvcache, indices, **more):
    assert is_fp8_kvcache and q.shape[2] in (64, 128) and indices.shape[:2] == q.shape[:2]
    if "extra_k_cache" in more:
        caches = [cache.squeeze(2) for cache in (k_cache, more["extra_k_cache"])]
        parts = [read_latent(cache, torch.arange(64 * len(cache))) for cache in caches]
        rows = torch.cat(parts)
        indices = torch.cat([indices, more["extra_indices_in_kvcache"] + len(parts[0])], 2)
    else:
        rows = k_cache.squeeze(2).flatten(0, 1)
    arguments = q.flatten(0, 1), rows, indices.flatten(0, 1), softmax_scale
    out, lse = sparse_attention(*arguments, sink=more.get("attn_sink"))
    return out.unflatten(0, q.shape[:2]), lse


def sparse_mla(q, sink, scale, positions, cos_sin_cache, out, v4_records, **caches):
    assert v4_records and positions is cos_sin_cache is None
    keys = []
    for name in ("swa", "compressed"):
        slots = caches[f"{name}_indices"]
        assert slots.dtype == torch.int32 and (caches[f"{name}_lens"] == slots.shape[1]).all()
        keys.append(read_latent(caches[f"{name}_cache"], slots.flatten()).unflatten(0, slots.shape))
    rows = torch.cat(keys, 1)
    lists = torch.arange(rows.shape[:2].numel()).int().view(rows.shape[:2])
    sparse_attention(q, rows.flatten(0, 1), lists, scale, sink=sink, out=out)


def dequantize_and_gather_k_cache(
    out, k_cache, seq_lens, gather_lens, block_table, block_size, offset
):
    for request, end in enumerate(seq_lens):
        count = end if gather_lens is None else gather_lens[request]
        positions = torch.arange(end - count, end)
        slots = block_table[request, positions // block_size] * block_size + positions % block_size
        out[request, offset : offset + count] = read_latent(k_cache, slots)


def flash_attn_varlen_func(q, k, v, seqused_k, block_table, softmax_scale, q_v=None, **more):
    if q_v is None:  # grouped-query, with the causal mask aligned to each request's last key
        bounds, rows = more["cu_seqlens_q"], torch.arange(len(q))
        requests = torch.bucketize(rows, bounds, right=True).int() - 1
        ends = (seqused_k[requests] - (bounds[requests + 1] - 1 - rows) * more["causal"]).int()
        every = torch.arange(more["max_seqlen_k"]).int().expand(len(q), -1)
        arguments = q, k, v, every, softmax_scale, block_table, requests
        return paged_gqa_sparse_attention(*arguments, ends=ends)[0]
    rows = torch.cat([v, k], 3)[:, 0, 0]
    return sparse_attention((q_v, q), rows, block_table, softmax_scale, lengths=seqused_k)[0]


def indexer_forward_wrapper(q, k, w, ratio, q_causal_offsets, precision="bf16", **scales):
    assert ratio == 1 and (precision == "fp8") == (q.dtype == torch.float8_e4m3fn) == bool(scales)
    scores = torch.einsum("bth,bthn->btn", w.float(), (q.float() @ k[0, :, 0].float().T).relu())
    hidden = torch.arange(k.shape[1]) > q_causal_offsets + torch.arange(q.shape[1])[:, None]
    return {"scores": (scores * scales["k_scale"].mT if scales else scores) - 1e30 * hidden}


def indexer_top_k_wrapper(input_values, seq_lens, top_k, return_val=True):
    assert len(seq_lens) == len(input_values)
    values, indices = input_values.topk(top_k)
    return {"indices": indices.int(), "values": values if return_val else None}


def sparse_attention_forward_wrapper(q, kv, topk_idxs, softmax_scale, attn_sink=None):
    out, lse = sparse_attention(q, kv, topk_idxs, softmax_scale, sink=attn_sink)
    return {"out": out, "lse": lse}


def sparse_attention_backward_wrapper(
    q, kv, out, dout, lse, attn_sink, topk_idxs, softmax_scale, deterministic
):
    leaves = [x.detach().requires_grad_() for x in (q, kv)]
    again = sparse_attention(*leaves, topk_idxs, softmax_scale, sink=attn_sink)
    assert again[0].equal(out) and again[1].equal(lse)
    return dict(zip(("dq", "dkv"), torch.autograd.grad(again[0], leaves, dout), strict=True))


def sparse_attn_score_recompute_wrapper(q_attn, k_attn, lse, topk_indices, softmax_scale):
    logits = softmax_scale * q_attn.float() @ k_attn[0, topk_indices].float().mT
    return {"target": (logits - lse[..., None]).exp().mean(2)}


def listed_scores(q, k, weights, indices):
    return (weights[:, :, None].float() @ (q.float() @ k.float()[0, indices].mT).relu())[:, :, 0]


def sparse_indexer_score_recompute_wrapper(q_indexer, k_indexer, weights, topk_indices):
    return {"predict": listed_scores(q_indexer, k_indexer, weights, topk_indices).softmax(2)}


def indexer_backward_wrapper(
    index_q, weights, index_k, attn_score, index_score, topk_indices, grad_loss
):
    leaves = [x.detach().requires_grad_() for x in (index_q, index_k)]
    signal = attn_score.neg_().add_(index_score).mul_(grad_loss / index_q.shape[1])
    grads = torch.autograd.grad(listed_scores(*leaves, weights, topk_indices), leaves, signal)
    return dict(zip(("d_index_q", "d_index_k"), grads, strict=True))


def cudnn_library():
    folders = {
        "indexer_forward": [indexer_forward_wrapper],
        "indexer_top_k": [indexer_top_k_wrapper],
        "indexer_backward": [indexer_backward_wrapper],
        "sparse_attention_forward": [sparse_attention_forward_wrapper],
        "sparse_attention_backward": [sparse_attention_backward_wrapper],
        "score_recompute": [
            sparse_attn_score_recompute_wrapper,
            sparse_indexer_score_recompute_wrapper,
        ],
    }
    functions = {}
    for folder, behaviours in folders.items():
        functions |= vars(module(f"cudnn/deepseek_sparse_attention/{folder}/api.py", *behaviours))
    return SimpleNamespace(DSA=SimpleNamespace(**functions))


def minimax_m3_sparse_attn(
    q, kv_cache, topk_idx, block_table, prefix_lens, sm_scale, output, **sizes
):
    assert sizes["cu_seqlens_q"].tolist() == [0, len(q)] and sizes["seq_lens"] == prefix_lens + len(
        q
    )
    ends = prefix_lens + torch.arange(1, len(q) + 1, dtype=torch.int32)
    inputs = q, *kv_cache.transpose(1, 2).chunk(2, dim=3), topk_idx.transpose(0, 1), sm_scale
    paged_gqa_sparse_attention(*inputs, block_table, ends * 0, block=128, ends=ends, out=output)


def qsa_sparse_paged_attention(q, k_cache, v_cache, indices, block_table, token_to_req, **rest):
    ends, block = rest["positions"].int() + 1, rest["compress_ratio"]
    lists = torch.cat((indices, ends[:, None] // block), dim=1)
    inputs = q, k_cache, v_cache, lists, q.shape[2] ** -0.5, block_table, token_to_req
    out, _ = paged_gqa_sparse_attention(*inputs, block=block, ends=ends)
    return out * rest["output_gate"].sigmoid()


@pytest.fixture(scope="module")
def stand_ins():
    scorers = fp8_fp4_mqa_logits, get_paged_mqa_logits_metadata, fp8_fp4_paged_mqa_logits
    helpers = top_k_per_row_prefill, cp_gather_and_upconvert_fp8_kv_cache
    interface = "vllm/third_party/flashmla/flash_mla_interface.py"
    flashmla = module(interface, flash_mla_sparse_fwd, flash_mla_with_kvcache)
    flashmla.get_mla_metadata = lambda: (object(), None)
    unpadded = "vllm/models/deepseek_v41/nvidia/specialized_decode/ampere/sparse_mla"
    minimax = "vllm/models/minimax_m3/nvidia/ops/sparse_prefill"
    qwen = "vllm/models/qwen4_exp/nvidia/ops/qsa"
    return {
        minimax.replace("/", "."): module(f"{minimax}.py", minimax_m3_sparse_attn),
        qwen.replace("/", "."): module(f"{qwen}.py", qsa_sparse_paged_attention),
        unpadded.replace("/", "."): module(f"{unpadded}.py", sparse_mla),
        "vllm": SimpleNamespace(_custom_ops=module("vllm/_custom_ops.py", *helpers)),
        "vllm.utils": SimpleNamespace(deep_gemm=module("vllm/utils/deep_gemm.py", *scorers)),
        "vllm.v1.attention.ops": SimpleNamespace(flashmla=flashmla),
        "vllm.vllm_flash_attn": module(
            "vllm/vllm_flash_attn/flash_attn_interface.py", flash_attn_varlen_func
        ),
        "flashinfer": module("flashinfer/topk.py", top_k_ragged_transform),
        "vllm.models.deepseek_v4.common.ops.cache_utils": module(
            "vllm/models/deepseek_v4/common/ops/cache_utils.py", dequantize_and_gather_k_cache
        ),
        "cudnn": cudnn_library(),
    }


@pytest.mark.parametrize(
    "name",
    [
        "stress/index_prefill/h64/ragged",
        "index_decode/h64/b1/32k",
        "stress/index_decode/h64/b16/128k/t4",
        "attend_decode/bf16/h16/b16",
        "stress/attend_decode/fp8/h16/b64/ragged",
        "stress/attend_decode/fp8/h16/b32/t2",
        "stress/attend_prefill/bf16/h16/ragged",
        "attend_prefill/fp8/h16/shared",
        "attend_prefill/fp8/h128/shared",
        "index_prefill/h32/8k",
        "index_prefill_bf16/h64/32k",
        "attend_backward/h16/shared",
        "score_recompute/h128/shared",
        "index_backward/h64/shared",
        "train_step/h128/shared",
        "v4_decode/h8/b128",
        "v4_prefill/h64",
        "index_prefill/h8/128k",
        "gqa_decode/h32/g8/b16",
        "gqa_prefill/h16/g1/real",
        "gqa_prefill/minimax_m3/32k",
        "gqa_prefill/qwen4_exp/32k",
        "gqa_backward/h32/g8/real",
    ],
)
def test_peers_are_asked_for_the_same_result(name, stand_ins, monkeypatch):
    for path, stand_in in stand_ins.items():
        monkeypatch.setitem(sys.modules, path, stand_in)
    monkeypatch.setattr(torch.ops._C, "cooperative_topk", decode_top_k, raising=False)
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(indexer_peers, "_LOGITS_BYTES", 7000)  # several uneven chunks

    workload = cases.build(cases.SHAPES[name].shrunk(), "cpu")
    peers = [peer for peer in workload.peers if peer.name not in ("FlashInfer", "dense cuDNN")]
    measurement = Runner(torch.device("cpu"), repeats=1).measure(replace(workload, peers=peers))
    assert peers and not measurement.faults
    assert set(measurement.times) == {OURS, *(peer.name for peer in peers)}
