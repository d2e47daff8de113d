import copy
import random

import pytest
import torch

from dsa_kv_cache import OutOfPagesError, PageAllocator


@pytest.mark.parametrize("seed", range(5))
def test_random_use_never_shares_moves_or_loses_a_page(seed):
    rng = random.Random(seed)
    allocator, owned, refusals = PageAllocator(20, 4), {}, 0
    for _ in range(300):
        request = rng.randrange(6)
        if request in owned and rng.random() < 0.3:
            allocator.release(request)
            del owned[request]
            continue
        tokens, had = rng.randrange(40), owned.get(request, [])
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
            refusals += 1
        in_use = [page for pages in owned.values() for page in pages]
        assert len(set(in_use)) == len(in_use) == 20 - allocator.free_pages
        assert set(in_use) <= set(range(20))
    assert refusals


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
