import itertools

import pytest
import torch
from hypothesis import strategies as st

from dsa_kv_cache import block_table_from_csr, slot_mapping
from tests.properties import for_all, one_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("max_pages", [None, 9])
@pytest.mark.parametrize("device", DEVICES)
@for_all(10, lengths=st.lists(one_of(0, 1, 16, 17) | st.integers(0, 129), min_size=1, max_size=9))
def test_csr_tables(max_pages, device, lengths):
    pages = [torch.randperm(1000)[: -(-length // 16)].tolist() for length in lengths]
    csr = (
        int32([0, *itertools.accumulate(map(len, pages))], device),
        int32([*itertools.chain(*pages), 777], device),  # FlashInfer's buffers have spare entries
        int32([(length - 1) % 16 + 1 for length in lengths], device),
    )
    table, found = block_table_from_csr(*csr, 16, max_pages=max_pages)
    width = max_pages or max(map(len, pages))
    assert table.dtype == found.dtype == torch.int32
    assert table.tolist() == [row + [-1] * (width - len(row)) for row in pages]
    assert found.tolist() == lengths


def test_csr_table_without_pages():
    table, lengths = block_table_from_csr(int32([0, 0]), int32([]), int32([0]), 64, max_pages=2)
    assert table.tolist() == [[-1, -1]] and lengths.tolist() == [0]


@pytest.mark.parametrize(
    ("indptr", "last_page_len", "message"),
    [
        ([0, 1], [1, 1], "one more entry"),
        ([0, 2, 1], [1, 1], "must not decrease"),
        ([0, 2, 5], [1, 1], r"within \[0, 4\]"),
        ([0, 1, 2], [1, 0], r"last_page_len\[1\] is 0"),
        ([0, 1, 2], [65, 1], r"last_page_len\[0\] is 65"),
        ([0, 1, 4], [1, 1], "3 pages, but max_pages is 2"),
    ],
)
def test_bad_csr_tables(indptr, last_page_len, message):
    with pytest.raises(ValueError, match=message):
        block_table_from_csr(
            int32(indptr), int32([3, 2, 1, 0]), int32(last_page_len), 64, max_pages=2
        )


@pytest.mark.parametrize("device", DEVICES)
def test_slots(device):
    table = int32([[5, 2**30], [0, -1]], device)
    cases = {
        (0, 0): 5 * 64,
        (0, 65): 2**36 + 1,
        (1, 63): 63,
        (1, 64): -1,
        (0, 128): -1,
        (0, -1): -1,
        (-1, 0): -1,
        (2, 0): -1,
    }
    requests, positions = int32(list(cases), device).T
    assert slot_mapping(table, requests, positions, 64).tolist() == list(cases.values())
    assert slot_mapping(table[:, :0], requests, positions, 64).tolist() == [-1] * len(cases)
