"""Block tables: from FlashInfer's CSR form, and to the slots that writers take."""

import torch
from torch import Tensor

from dsa_kernels.runtime import checks


def slot_mapping(
    block_table: Tensor, requests: Tensor, positions: Tensor, page_size: int
) -> Tensor:
    """Return the int64 slot of each (request, position), or -1 where the table has no page."""
    checks.at_least("page_size", page_size, 1)
    checks.leading("block_table", block_table, (None, None), checks.INTEGERS)
    checks.leading("requests", requests, (None,), checks.INTEGERS)
    checks.leading("positions", positions, (None,), checks.INTEGERS)
    if len(requests) != len(positions):
        raise ValueError(f"got {len(requests)} requests for {len(positions)} positions")
    if block_table.numel() == 0:
        return torch.full_like(positions, -1, dtype=torch.int64)
    columns = positions // page_size
    inside = (requests >= 0) & (requests < block_table.shape[0])
    inside &= (positions >= 0) & (columns < block_table.shape[1])
    pages = block_table[torch.where(inside, requests, 0), torch.where(inside, columns, 0)].long()
    return torch.where(inside & (pages >= 0), pages * page_size + positions % page_size, -1)


def block_table_from_csr(
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    page_size: int,
    *,
    max_pages: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn FlashInfer's page table into an int32 block table and each request's int32 length.

    Request r owns `indices[indptr[r]:indptr[r + 1]]`, and fills `last_page_len[r]` slots of the
    last one. Given `max_pages`, the table's width, nothing waits for the GPU: GPU values are then
    not checked, and longer requests are cut to it.
    """
    checks.at_least("page_size", page_size, 1)
    checks.leading("indptr", indptr, (None,), checks.INTEGERS)
    checks.leading("indices", indices, (None,), checks.INTEGERS)
    checks.leading("last_page_len", last_page_len, (None,), checks.INTEGERS)
    if len(indptr) != len(last_page_len) + 1:
        raise ValueError(
            f"indptr must have one more entry than last_page_len; "
            f"got {len(indptr)} and {len(last_page_len)}"
        )
    counts = indptr.diff()
    if max_pages is None or indptr.device.type == "cpu":
        _check_csr_values(indptr, len(indices), last_page_len, page_size)
        longest = max(counts.tolist(), default=0)
        if max_pages is None:
            max_pages = longest
        elif longest > max_pages:
            raise ValueError(f"a request has {longest} pages, but max_pages is {max_pages}")

    columns = torch.arange(max_pages, device=indptr.device)
    # Padding reads the -1 appended here, so an empty `indices` needs no special case.
    padded = torch.cat([indices, indices.new_full((1,), -1)])
    sources = torch.where(columns < counts[:, None], indptr[:-1, None] + columns, len(indices))
    table = padded[sources.clamp(0, len(indices))]
    lengths = torch.where(counts > 0, (counts - 1) * page_size + last_page_len, 0)
    return table.int(), lengths.clamp(max=max_pages * page_size).int()


def _check_csr_values(
    indptr: Tensor, num_indices: int, last_page_len: Tensor, page_size: int
) -> None:
    counts = indptr.diff()
    if indptr[0] < 0 or (counts < 0).any() or indptr[-1] > num_indices:
        raise ValueError(f"indptr must not decrease, and must stay within [0, {num_indices}]")
    wrong = (counts > 0) & ((last_page_len < 1) | (last_page_len > page_size))
    if wrong.any():
        request = int(wrong.nonzero()[0])
        raise ValueError(
            f"last_page_len[{request}] is {int(last_page_len[request])}, outside [1, {page_size}]"
        )
