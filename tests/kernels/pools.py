"""Puts test data where an engine might: in shuffled pages, with gaps, or far into a buffer."""

import torch

BEYOND_32_BITS = 2**32 + 2**20  # bytes; in BF16, also more than 2^31 elements


def int32(values):
    return torch.as_tensor(values).to(torch.int32)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def pad_to_pages(rows, page):
    """Pad uint8 [R, L, width] with 0xFF, which is NaN in every format; give [R, n, page, width]."""
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -rows.shape[1] % page), value=0xFF)
    return padded.unflatten(1, (-1, page))


def scatter_pages(pages, dtype, *, gap=0, offset=0):
    """Shuffle uint8 [R, n, page, width] into a pool; return it as `dtype`, and its block table.

    Page 0 and `gap` bytes after each page hold 0xFF. The used pages start `offset` bytes in.
    """
    requests, per_request, page, width = pages.shape
    count, size = requests * per_request, page * width
    first = 1 + offset // (size + gap)
    memory = torch.empty(first + count, size + gap, dtype=torch.uint8)
    memory[0], memory[first:] = 0xFF, 0xFF
    numbers = torch.randperm(count) + first
    memory[numbers, :size] = pages.reshape(count, size)
    pool = memory[:, :size].unflatten(1, (page, width)).view(dtype)
    return pool, int32(numbers.view(requests, per_request))


def after_rows(rows, skipped):
    """Return `rows` at the end of a buffer whose first `skipped` rows are never touched."""
    if skipped == 0:
        return rows
    memory = torch.empty(skipped + len(rows), *rows.shape[1:], dtype=rows.dtype)
    memory[skipped:] = rows
    return memory


def with_row_stride(matrix, extra, filler):
    wide = torch.full((len(matrix), matrix.shape[1] + extra), filler, dtype=matrix.dtype)
    wide[:, : matrix.shape[1]] = matrix
    return wide[:, : matrix.shape[1]]


def misaligned(tensor):
    """A contiguous copy that starts one element past an aligned address."""
    size = tensor.element_size()
    memory = torch.empty((tensor.numel() + 1) * size, dtype=torch.uint8)[size:]
    return memory.copy_(as_bytes(tensor).flatten()).view(tensor.dtype).view(tensor.shape)


def every_other(tensor):
    """A copy whose last axis has stride 2."""
    pairs = as_bytes(tensor).view(*tensor.shape, 1, -1).repeat_interleave(2, -2)
    return pairs.flatten(-2).view(tensor.dtype)[..., 0]
