"""Slots for recurrent states."""

import pytest
import torch
from hypothesis import strategies as st

from dsa_kv_cache.states import OutOfSlotsError, StateSlots, read_states, write_states
from tests.properties import for_all, one_of


@for_all(10, steps=st.lists(st.tuples(one_of(*"abcdef"), st.booleans()), min_size=40, max_size=120))
def test_each_request_keeps_its_own_state_and_starts_from_zeros(steps):
    allocator, expected = StateSlots(4), {}
    pools = [allocator.new_pool(2, 3, 5), allocator.new_pool(7, dtype=torch.bfloat16)]
    for step, (request, ends) in enumerate(steps, 1):
        if request in expected and ends:
            allocator.release(request)
            del expected[request]
        elif allocator.can_reserve(request):
            slots = torch.tensor([allocator.reserve(request)])
            for pool in pools:
                assert (read_states(pool, slots) == expected.get(request, 0)).all()
                write_states(pool, torch.full((1, *pool.shape[1:]), float(step)), slots)
            expected[request] = step
        else:
            assert len(expected) == 4
            with pytest.raises(OutOfSlotsError, match="all 4 are taken"):
                allocator.reserve(request)
        assert allocator.free_slots == 4 - len(expected)
        found = read_states(pools[1], allocator.slots(list(expected)))
        assert found[:, 0].tolist() == list(expected.values())


@pytest.mark.parametrize("slots", [[-1, 2, 9, 0], [1, -1], [-1, 3], [-5], []])
def test_slots_outside_the_pool_are_skipped_and_read_as_zeros(slots):
    pool, states = torch.randn(3, 2, 2), torch.randn(len(slots), 2, 2)
    expected_pool, expected_read = pool.clone(), torch.zeros_like(states)
    for row, slot in enumerate(slots):
        if 0 <= slot < 3:
            expected_pool[slot] = expected_read[row] = states[row]
    write_states(pool, states, torch.tensor(slots, dtype=torch.int32))
    assert torch.equal(pool, expected_pool)
    assert torch.equal(read_states(pool, torch.tensor(slots, dtype=torch.int64)), expected_read)


def test_a_pool_made_for_inference_can_be_cleared_outside_it():
    allocator = StateSlots(1)
    with torch.inference_mode():
        pool = allocator.new_pool(2).fill_(1)
    allocator.reserve("a")
    assert not pool.any()


def test_mistakes_are_named():
    allocator = StateSlots(2)
    pool = allocator.new_pool(3)
    with pytest.raises(KeyError, match="'a' has no state slot"):
        allocator.release("a")
    with pytest.raises(ValueError, match=r"states must have shape \[1, 3\]"):
        write_states(pool, torch.ones(1, 1), torch.tensor([0]))
    with pytest.raises(TypeError, match="slots must be"):
        read_states(pool, torch.tensor([0.0]))
    with pytest.raises(ValueError, match="num_slots must be at least 1"):
        StateSlots(0)
    assert allocator.free_slots == 2
