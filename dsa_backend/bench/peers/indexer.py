"""Other libraries' scoring and selection on the benchmark's inputs.

Prefill peers are handed their keys already gathered from the pages, which an engine would pay for.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dsa_backend.bench.workload import PAGE, Call, Peer
from dsa_backend.bench.workloads.indexer import IndexerInputs
from dsa_kernels.jit import driver

_LOGITS_BYTES = 512 << 20  # vLLM's limit for one chunk of prefill
_COOPERATIVE_ROWS = 64  # vLLM's limit for its cooperative selector
_CUDNN_LOGITS_BYTES = 2 << 30
_FEWEST_HEADS = 32  # that DeepGEMM takes

Selector = Callable[[Tensor, slice], Tensor]  # the logits of these rows -> their indices
MakeSelector = Callable[[IndexerInputs], Selector]


def peers(inputs: IndexerInputs) -> list[Peer]:
    if inputs.shape.heads < _FEWEST_HEADS:
        padded = functools.partial(_deep_gemm_prefill, inputs, _vllm_prefill_top_k)
        return [Peer("padded DeepGEMM + vLLM top-k", padded)]
    score = _deep_gemm_decode if inputs.shape.decode else _deep_gemm_prefill
    selectors = {
        "vLLM": _vllm_decode_top_k if inputs.shape.decode else _vllm_prefill_top_k,
        "FlashInfer": _flashinfer_top_k,
    }
    found = [
        Peer(f"DeepGEMM + {name} top-k", functools.partial(score, inputs, selector))
        for name, selector in selectors.items()
        if inputs.shape.fp8  # DeepGEMM takes nothing else on Hopper
    ]
    one_chunk = len(inputs.table) == 1 and 4 * len(inputs.q) * inputs.longest <= _CUDNN_LOGITS_BYTES
    if one_chunk and not inputs.shape.decode:
        found.append(Peer("cuDNN", functools.partial(_cudnn, inputs), capturable=False))
    return found


def _deep_gemm_prefill(inputs: IndexerInputs, selector: MakeSelector) -> Call:
    from vllm.utils import deep_gemm

    padding = max(0, _FEWEST_HEADS - inputs.shape.heads)
    q = torch.nn.functional.pad(inputs.q.view(torch.uint8), (0, 0, 0, padding)).view(inputs.q.dtype)
    weights = torch.nn.functional.pad(inputs.weights, (0, padding))
    starts, tokens = torch.zeros_like(inputs.ends), inputs.shape.tokens
    select, chunks = selector(inputs), []
    for request, context in enumerate(inputs.shape.contexts):
        keys, step = inputs.keys_of(request), _LOGITS_BYTES // (4 * context)
        last = (request + 1) * tokens
        for first in range(request * tokens, last, step):
            chunks.append((slice(first, min(first + step, last)), keys, context))

    def score(rows: slice, keys: tuple[Tensor, Tensor], context: int) -> Tensor:
        queries, bounds = (q[rows], None), (starts[rows], inputs.ends[rows])
        return deep_gemm.fp8_fp4_mqa_logits(queries, keys, weights[rows], *bounds, context)

    return lambda: [select(score(*chunk), chunk[0]) for chunk in chunks]


def _deep_gemm_decode(inputs: IndexerInputs, selector: MakeSelector) -> Call:
    from vllm.utils import deep_gemm

    select = selector(inputs)
    q = inputs.q.unflatten(0, (len(inputs.table), -1))
    pages, lengths = inputs.pages[:, :, None], inputs.ends.view(q.shape[:2])
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, driver.multiprocessors(q.device))
    width = inputs.table.shape[1] * PAGE
    arguments = (q, None), pages, inputs.weights, lengths, inputs.table, plan, width
    return lambda: select(deep_gemm.fp8_fp4_paged_mqa_logits(*arguments), slice(None))


def _vllm_prefill_top_k(inputs: IndexerInputs) -> Selector:
    from vllm import _custom_ops

    out, starts = inputs.new_indices(), torch.zeros_like(inputs.ends)

    def select(logits: Tensor, rows: slice) -> Tensor:
        bounds, sizes = (starts[rows], inputs.ends[rows]), (len(logits), *logits.stride())
        _custom_ops.top_k_per_row_prefill(logits, *bounds, out[rows], *sizes, inputs.shape.k)
        return out[rows]

    return select


def _vllm_decode_top_k(inputs: IndexerInputs) -> Selector:
    from vllm import _custom_ops  # noqa: F401 (it registers the operators)

    out, few = inputs.new_indices(), len(inputs.q) <= _COOPERATIVE_ROWS
    top_k = torch.ops._C.cooperative_topk if few else torch.ops._C.persistent_topk
    scratch = out.new_zeros(1 << 20, dtype=torch.uint8)

    def select(logits: Tensor, _: slice) -> Tensor:
        top_k(logits, inputs.ends, out, scratch, inputs.shape.k, inputs.longest)
        return out

    return select


def _flashinfer_top_k(inputs: IndexerInputs) -> Selector:
    from flashinfer import top_k_ragged_transform

    offsets = torch.zeros_like(inputs.ends)
    return lambda logits, rows: top_k_ragged_transform(
        logits, offsets[rows], inputs.ends[rows], inputs.shape.k
    )


def _cudnn(inputs: IndexerInputs) -> Call:
    from cudnn import DSA

    keys, scales = inputs.keys_of(0)
    arguments = inputs.q[None], keys[None, :, None], inputs.weights[None]
    scaling = {"q_scale": torch.ones_like(inputs.weights)[None], "k_scale": scales[None, :, None]}
    options = {"precision": "fp8", **scaling} if inputs.shape.fp8 else {}
    offsets = inputs.ends[:1] - 1

    def call() -> Tensor:
        scores = DSA.indexer_forward_wrapper(
            *arguments, ratio=1, q_causal_offsets=offsets, **options
        )["scores"][0]
        return DSA.indexer_top_k_wrapper(scores, inputs.ends, inputs.shape.k, return_val=False)[
            "indices"
        ]

    return call
