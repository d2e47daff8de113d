"""A latent attention layer's decode step, on either side of the selection."""

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.ops import Queries, attention, check_paged, split_queries
from dsa_kernels.formats import FP8_INDEX_BYTES, FP8_LATENT_BYTES, INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kernels.projection import latent_reference
from dsa_kernels.projection.call import Destination, IndexQueries, LatentQueries
from dsa_kernels.projection.sm90 import launch as sm90
from dsa_kernels.projection.weights import LatentWeights
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.layout import strides
from dsa_kernels.runtime.precision import without_autocast

MOST_TOKENS = 128  # with more, GEMMs that keep the tokens on the M axis are faster


def project_latent(
    x: Tensor,
    weights: LatentWeights,
    positions: Tensor,
    pages: Tensor,
    slots: Tensor,
    index_pages: Tensor | None = None,
    index_slots: Tensor | None = None,
    *,
    implementation: str | None = None,
) -> LatentQueries:
    """Cache the tokens' latent rows and index keys, and return their queries. No gradient.

    Args:
        x: [T, hidden], the layer's normalised input.
        positions: [T], each token's row of `weights.angles`.
        pages: [P, page, 576] of the input's type, or uint8 [P, page, 656].
        slots: [T]. One outside its pages, like -1, is skipped.
        index_pages, index_slots: uint8 [P, page, 132] and [T], if the weights have an indexer.
            If its pages are as far apart as those of `pages`, the two may be views of one pool,
            which gives each page to one of them.
        implementation: "sm90" or "reference"; by default the device decides.
    """
    device = checks.leading("x", x, (None, None), checks.FLOATS)
    weights.check(x.dtype, device)
    tokens, heads = len(x), len(weights.key)
    checks.tensor("x", x, (tokens, weights.down.weight.shape[1]), (x.dtype,), device)
    checks.tensor("positions", positions, (tokens,), checks.INTEGERS, device)
    is_fp8 = isinstance(pages, Tensor) and pages.dtype == torch.uint8
    width = FP8_LATENT_BYTES if is_fp8 else LATENT_DIM + ROPE_DIM
    checks.tensor("pages", pages, (None, None, width), (x.dtype, torch.uint8), device)
    checks.tensor("slots", slots, (tokens,), checks.INTEGERS, device)
    index = keys = None
    if weights.indexer is not None:
        if index_pages is None or index_slots is None:
            raise ValueError("the weights have an indexer, so give index_pages and index_slots")
        shape = (None, None, FP8_INDEX_BYTES)
        checks.tensor("index_pages", index_pages, shape, (torch.uint8,), device)
        checks.tensor("index_slots", index_slots, (tokens,), checks.INTEGERS, device)
        if not index_pages[:1].is_contiguous():
            raise ValueError(f"each of index_pages must be contiguous, not {index_pages.stride()}")
        keys, index_heads = Destination(index_pages, index_slots), weights.indexer.heads
        index = IndexQueries(
            x.new_empty((tokens, index_heads, INDEX_DIM), dtype=torch.float8_e4m3fn),
            x.new_empty((tokens, index_heads), dtype=torch.float32),
        )
    if index_pages is not None and strides(pages, 1) == strides(index_pages, 1):
        checks.disjoint({"pages": pages}, x=x)
        checks.disjoint({"index_pages": index_pages}, x=x)
    else:
        checks.disjoint({"pages": pages, "index_pages": index_pages}, x=x)
    checks.no_gradient("project_latent", x)
    q = x.new_empty((tokens, heads, LATENT_DIM)), x.new_empty((tokens, heads, ROPE_DIM))
    rows, out = Destination(pages, slots), LatentQueries(q, index)
    if tokens:
        chosen = dispatch.choose(
            "project_latent",
            device,
            implementation,
            sm90=lambda: sm90.can_implement(weights) and sm90.can_write(rows, keys),
        )
        with torch.no_grad(), without_autocast(device):
            module = sm90 if chosen == "sm90" else latent_reference
            module.project(x, weights, positions, rows, keys, out)
    return out


def attend_and_project(
    q: Queries,
    pages: Tensor,
    indices: Tensor,
    scale: float,
    block_table: Tensor,
    requests: Tensor,
    weights: LatentWeights,
    *,
    lengths: Tensor | None = None,
    tokens_per_request: int | None = None,
    implementation: str | None = None,
) -> Tensor:
    """`paged_sparse_attention`, then the value and output projections: [T, hidden]. No gradient.

    Under tensor parallelism, the result is this rank's term of the sum.
    """
    inputs = (*split_queries(q), pages, indices, checks.real("scale", scale), lengths, None)
    call = AttentionCall(*inputs, block_table, requests, tokens_per_request=tokens_per_request)
    check_paged("attend_and_project", call)
    latent = call.q_latent
    weights.check(latent.dtype, device := latent.device)
    checks.tensor("q", latent, (None, len(weights.key), None), (latent.dtype,), device)
    chosen = dispatch.choose(
        "attend_and_project", device, implementation, sm90=lambda: sm90.can_attend(call, weights)
    )
    if chosen == "sm90" and all(x.numel() for x in (indices, pages, block_table)):
        return sm90.attend_and_project(call, weights)
    attended, _ = attention.infer(call, None, None, implementation)
    with torch.no_grad(), without_autocast(device):
        return latent_reference.project_output(attended, weights)


def is_tuned(weights: LatentWeights, tokens: int) -> bool:
    """Whether the two operators suit a step better than separate GEMMs do."""
    device = weights.key.device
    return (
        tokens <= MOST_TOKENS
        and dispatch.explain(device).implementation == "sm90"
        and bool(sm90.can_implement(weights))
    )
