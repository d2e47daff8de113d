"""One layer's selection and attention: a call of the operator for each segment of the step."""

from collections.abc import Sequence

import torch
from torch import Tensor

import dsa_kernels
from dsa_backend.serving.segment import Segment
from dsa_kernels import LatentWeights, Selection, Window


def select(
    segments: Sequence[Segment],
    q: Tensor,
    weights: Tensor,
    pages: Tensor,
    indices: Tensor,
    *,
    block_table: Tensor | None = None,
    return_scores: bool = False,
    implementation: str | None = None,
) -> list[Selection]:
    """Fill the segments' rows of `indices` [T, k], and return each segment's selection.

    `block_table` is the index cache's whole table, if the segments were cut from another.
    """
    return [
        dsa_kernels.paged_indexer_topk(
            q[segment.rows],
            pages,
            weights[segment.rows],
            segment.block_table if block_table is None else block_table[segment.table_window],
            segment.requests,
            segment.ends,
            indices.shape[1],
            return_scores=return_scores,
            max_keys=segment.max_keys,
            tokens_per_request=segment.tokens_per_request,
            out=Selection(indices[segment.rows]),
            implementation=implementation,
        )
        for segment in segments
    ]


def attend_latent(
    segments: Sequence[Segment],
    q: Tensor | tuple[Tensor, Tensor],
    pages: Tensor,
    indices: Tensor,
    scale: float,
    out: Tensor,
    *,
    sink: Tensor | None = None,
    windows: Sequence[Window] | None = None,
    batch_invariant: bool = False,
    implementation: str | None = None,
) -> Tensor:
    """Fill the segments' rows of `out`, and return the LSE.

    `indices` is a selection, [T, k], or every position in order, [N], which each query then reads
    up to its end. `windows` has one entry for each segment.
    """
    lse = out.new_empty(out.shape[:2], dtype=torch.promote_types(out.dtype, torch.float32))
    for number, segment in enumerate(segments):
        rows = segment.rows
        if indices.ndim == 1:
            lists, lengths = indices[: segment.max_keys].expand(len(segment.ends), -1), segment.ends
        else:
            lists, lengths = indices[rows], segment.lengths
        dsa_kernels.paged_sparse_attention(
            (q[0][rows], q[1][rows]) if isinstance(q, tuple) else q[rows],
            pages,
            lists,
            scale,
            segment.block_table,
            segment.requests,
            lengths=lengths,
            sink=sink,
            window=None if windows is None else windows[number],
            tokens_per_request=segment.tokens_per_request,
            batch_invariant=batch_invariant,
            out=out[rows],
            lse=lse[rows],
            implementation=implementation,
        )
    return lse


def attend_and_project(
    decodes: Segment,
    q: tuple[Tensor, Tensor],
    pages: Tensor,
    indices: Tensor,
    scale: float,
    weights: LatentWeights,
    *,
    implementation: str | None = None,
) -> Tensor:
    """The layer's output for a step of decodes alone, whose `q` came from `project_latent`."""
    return dsa_kernels.attend_and_project(
        q,
        pages,
        indices[decodes.rows],
        scale,
        decodes.block_table,
        decodes.requests,
        weights,
        lengths=decodes.lengths,
        tokens_per_request=decodes.tokens_per_request,
        implementation=implementation,
    )


def attend_grouped(
    segments: Sequence[Segment],
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    indices: Tensor,
    scale: float,
    out: Tensor,
    *,
    block: int = 1,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
    implementation: str | None = None,
) -> None:
    """Fill the segments' rows of `out` [T, H, D], with the keys that `indices` selects.

    `indices` is [T, k] or [T, G, k]. An entry names `block` keys, up to the query's end.
    """
    for segment in segments:
        dsa_kernels.paged_gqa_sparse_attention(
            q[segment.rows],
            k_pages,
            v_pages,
            indices[segment.rows],
            scale,
            segment.block_table,
            segment.requests,
            lengths=segment.lengths,
            block=block,
            ends=segment.ends if block > 1 else None,
            k_scale=k_scale,
            v_scale=v_scale,
            batch_invariant=batch_invariant,
            out=out[segment.rows],
            implementation=implementation,
        )
