"""How the references find a request's positions in a pool of pages."""

from torch import Tensor


def locate(
    pages: Tensor, block_table: Tensor, requests: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(page, slot, exists)` for int64 `positions` [rows or 1, n] of `requests` [rows].

    `page` and `slot` are in bounds even where `exists` is false.
    """
    page_count, page_size = pages.shape[:2]
    request_count, table_width = block_table.shape
    request = requests.long()[:, None]
    column = positions // page_size
    page = block_table[request.clamp(0, request_count - 1), column.clamp(0, table_width - 1)]
    exists = (request >= 0) & (request < request_count) & (column >= 0) & (column < table_width)
    exists &= (page >= 0) & (page < page_count)
    return page.long().clamp(0, page_count - 1), positions % page_size, exists
