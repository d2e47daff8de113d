"""Dynamic mask attention for decoding: select with `top_k`, then read the kept keys in place."""

from dataclasses import replace

from torch import Tensor

from dsa_kernels.dynamic_mask.call import PagedCall, check_heads, scale_and_softcap
from dsa_kernels.indexer.ops import top_k
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.library import Operator, attend_to_nothing
from dsa_kernels.runtime.precision import without_autocast

_SCORE_BYTES = 128 << 20  # of gathered importances at a time
_KERNELS = dispatch.Implementations(
    "paged_dynamic_mask_attention", "dynamic_mask", portable="portable.launch"
)


def paged_dynamic_mask_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    importance_pages: Tensor,
    keep: int,
    block_table: Tensor,
    requests: Tensor,
    ends: Tensor,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`dynamic_mask_attention` over a paged cache, without gradients or dropout.

    Query t sees positions `[0, ends[t])` of its request. A request outside the table has no keys,
    and a table entry outside the pool hides that page's positions.

    Args:
        q: [T, H, D].
        k_pages, v_pages: [P, page, Hk, D], with any strides but the last.
        importance_pages: [P, page, Hk].
        block_table: int32 [R, max_pages].
        requests, ends: int32 [T]; `requests` holds each query's row of `block_table`.
    """
    device = checks.leading("q", q, (None, None, None), checks.FLOATS)
    checks.tensor("k_pages", k_pages, (None, None, None, q.shape[2]), (q.dtype,), device)
    checks.tensor("v_pages", v_pages, k_pages.shape, (q.dtype,), device)
    check_heads(q, k_pages)
    if q.shape[2] > 1 and (k_pages.stride(3) != 1 or v_pages.stride(3) != 1):
        raise ValueError("the last axis of k_pages and v_pages must be contiguous")
    checks.tensor("importance_pages", importance_pages, k_pages.shape[:3], checks.FLOATS, device)
    checks.at_least("keep", keep, 1)
    checks.page_table(block_table, requests, q)
    checks.tensor("ends", ends, q.shape[:1], checks.INT32, device)
    checks.no_gradient("paged_dynamic_mask_attention", q, k_pages, v_pages, importance_pages)
    out, lse = checks.out_and_lse(q, out, lse)
    inputs = (q, k_pages, v_pages, importance_pages, block_table, requests, ends)
    call = PagedCall(*inputs, *scale_and_softcap(q, scale, softcap))
    _attend_op(call, keep, out, lse, implementation)
    return out, lse


def _attend(
    call: PagedCall, keep: int, out: Tensor, lse: Tensor, implementation: str | None
) -> None:
    q, k, table, requests, ends = call.q, call.k, call.block_table, call.requests, call.ends
    pages = {"k_pages": k, "v_pages": call.v, "importance_pages": call.importance}
    lists = {"block_table": table, "requests": requests, "ends": ends}
    checks.disjoint({"out": out, "lse": lse}, q=q, **pages, **lists)
    if 0 in (q.numel(), k.numel(), table.numel()):
        return attend_to_nothing(out, lse)
    module, key_heads = _KERNELS.choose(q.device, implementation, q), k.shape[2]
    keep = min(keep, call.capacity)
    step = max(1, _SCORE_BYTES // (4 * key_heads * call.capacity))
    for first in range(0, q.shape[0], step):
        rows = slice(first, first + step)
        part = replace(call, q=q[rows], requests=requests[rows], ends=ends[rows])
        scores = module.gather_importance(part).flatten(0, 1)
        lengths = part.ends.clamp(0, call.capacity).repeat_interleave(key_heads)
        positions = top_k(scores, lengths, keep, implementation=implementation)
        with without_autocast(q.device):
            module.attend_pages(part, positions.view(-1, key_heads, keep), out[rows], lse[rows])


_attend_op = Operator("dsa::paged_dynamic_mask_attention", _attend, mutates=("out", "lse"))
