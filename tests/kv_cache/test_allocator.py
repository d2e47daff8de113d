import copy

import pytest
import torch
from hypothesis import strategies as st

from dsa_kv_cache import OutOfPagesError, PageAllocator
from tests.properties import for_all

# A request, and the tokens that it wants room for, or None to release it.
STEPS = st.tuples(st.integers(0, 5), st.integers(0, 90) | st.none())


@for_all(30, steps=st.lists(STEPS, min_size=30))
def test_random_use_never_shares_moves_or_loses_a_page(steps):
    allocator, owned = PageAllocator(20, 4), {}
    for request, tokens in [*steps, (6, 81)]:  # the last is always refused
        if request in owned and tokens is None:
            allocator.release(request)
            del owned[request]
            continue
        tokens, had = tokens or 0, owned.get(request, [])
        needed = max(len(had), -(-tokens // 4))
        fits = needed - len(had) <= 20 - sum(map(len, owned.values()))
        assert allocator.can_reserve(request, tokens) == fits
        if fits:
            allocator.reserve(request, tokens)
            owned[request] = allocator.block_table([request])[0].tolist()
            assert len(owned[request]) == needed and owned[request][: len(had)] == had
        else:
            before = copy.deepcopy(vars(allocator))
            with pytest.raises(OutOfPagesError, match=f"{allocator.free_pages} of 20 are free"):
                allocator.reserve(request, tokens)
            assert vars(allocator) == before
        in_use = [page for pages in owned.values() for page in pages]
        assert len(set(in_use)) == len(in_use) == 20 - allocator.free_pages
        assert set(in_use) <= set(range(20))


def test_block_table_is_padded_in_the_order_asked():
    allocator = PageAllocator(8, 16)
    allocator.reserve("a", 17)
    allocator.reserve("b", 1)
    table = allocator.block_table(["b", "a"])
    assert table.dtype == torch.int32 and table.tolist() == [[2, -1], [0, 1]]
    assert allocator.block_table([]).shape == (0, 0)


def test_misuse_is_refused():
    allocator = PageAllocator(2)
    allocator.reserve("a", 1)
    allocator.release("a")
    with pytest.raises(KeyError, match="'a' has no reservation"):
        allocator.release("a")
    with pytest.raises(ValueError, match="negative"):
        allocator.reserve("a", -1)
    with pytest.raises(ValueError, match="must be positive"):
        PageAllocator(0)
    assert allocator.free_pages == 2
