import pytest
import torch
from hypothesis import strategies as st

from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.scheduler import Scheduler, Sequence
from dsa_kv_cache import OutOfPagesError
from tests.properties import for_all


def cache_of(pages, max_sequences=8, max_tokens=100):
    limits = {"max_sequences": max_sequences, "max_step_tokens": max_tokens}
    return Cache(pages, 8, dtype=torch.float32, device=torch.device("cpu"), **limits)


@for_all(
    50,
    lengths=st.lists(st.tuples(st.integers(1, 50), st.integers(1, 10)), min_size=15, max_size=15),
    pages=st.integers(8, 20),
    max_sequences=st.integers(1, 6),
    max_tokens=st.integers(1, 40),
)
def test_every_token_runs_once_within_the_limits(lengths, pages, max_sequences, max_tokens):
    sequences = [Sequence(i, [0] * n, n + new) for i, (n, new) in enumerate(lengths)]
    allocator = cache_of(pages, max_sequences, max_tokens)
    scheduler = Scheduler(sequences, allocator)
    ran = {sequence.id: [] for sequence in sequences}
    while chunks := scheduler.next_chunks():
        assert len(chunks) <= max_sequences
        under_way = {s.id for s in sequences if s.cached and len(s.token_ids) < s.max_length}
        assert under_way == {chunk.sequence.id for chunk in chunks}
        assert sum(stop - start for _, start, stop in chunks) <= max_tokens
        for sequence, start, stop in chunks:
            assert stop <= 8 * allocator.block_table([sequence.id]).shape[1]
            ran[sequence.id] += range(start, stop)
            if stop == len(sequence.token_ids):
                sequence.token_ids.append(0)
                if len(sequence.token_ids) == sequence.max_length:
                    scheduler.finish(sequence)
    assert ran == {sequence.id: list(range(sequence.max_length - 1)) for sequence in sequences}
    assert allocator.free_pages == allocator.num_pages


def test_a_request_starts_as_soon_as_pages_free_up():
    first, second, third = (Sequence(i, [0] * 4, 8) for i in range(3))
    scheduler = Scheduler([first, second, third], cache_of(2))
    assert [chunk.sequence for chunk in scheduler.next_chunks()] == [first, second]
    second.token_ids.append(0)
    scheduler.finish(first)
    assert scheduler.next_chunks() == [(second, 4, 5), (third, 0, 4)]


def test_a_request_that_can_never_fit_is_an_error():
    with pytest.raises(OutOfPagesError):
        Scheduler([Sequence(0, [0], 17)], cache_of(2)).next_chunks()
