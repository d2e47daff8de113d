"""What the embedded runner carries from step to step, under random schedules."""

import pytest
import torch
from hypothesis import strategies as st

from dsa_backend.offline.embedded import window
from dsa_backend.offline.embedded.batch import build_batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.history import History
from dsa_backend.offline.embedded.scheduler import Scheduler, Sequence
from dsa_kv_cache import slot_mapping
from tests.properties import for_all, one_of

SCHEDULES = for_all(
    6,
    lengths=st.lists(st.integers(2, 300), min_size=6, max_size=6),
    limits=st.fixed_dictionaries(
        {"max_sequences": one_of(3, 1, 2, 4), "max_step_tokens": one_of(65, 7, 64, 200)}
    ),
)


def cache_of(limits):
    return Cache(100, 64, dtype=torch.float32, device=torch.device("cpu"), **limits)


def batches(lengths, cache):
    """A token's id is 1000 * (its request + 1) + its position."""
    texts = [range(1000 * i, 1000 * i + length) for i, length in enumerate(lengths, 1)]
    sequences = [
        Sequence(i, list(text[: max(1, len(text) - 4)]), len(text)) for i, text in enumerate(texts)
    ]
    scheduler = Scheduler(sequences, cache)
    while chunks := scheduler.next_chunks():
        yield build_batch(chunks, cache)
        for sequence, _, stop in chunks:
            if stop == sequence.max_length:
                scheduler.finish(sequence)
            elif stop == len(sequence.token_ids):
                sequence.token_ids.append(texts[sequence.id][stop])
    assert cache.states.free_slots == cache.states.num_slots


def recent_ids(batch, count):
    back = torch.arange(1 - count, 1)
    return (batch.token_ids[:, None] + back).where(batch.positions[:, None] + back >= 0, 0)


@pytest.mark.parametrize("size", [1, 2, 64, 65, 66, 128, 129, 190])
@SCHEDULES
def test_a_window_holds_the_recent_tokens_in_a_fixed_number_of_pages(size, lengths, limits):
    cache = cache_of(limits)
    allocator = window.WindowAllocator(cache, size)
    pages = torch.full((allocator.num_pages * window.PAGE_SIZE,), -1)
    for batch in batches(lengths, cache):
        table, ends, slots = allocator.advance(batch)
        pages[slots] = batch.token_ids
        positions = (ends[:, None] + torch.arange(-size, 0)).flatten()
        read = slot_mapping(
            table, batch.owners.repeat_interleave(size), positions, window.PAGE_SIZE
        )
        assert torch.equal(pages[read].where(read >= 0, 0).view(-1, size), recent_ids(batch, size))


@pytest.mark.parametrize("span", [1, 4, 8, 128])
@SCHEDULES
def test_history_gives_a_request_its_own_rows_only(span, lengths, limits):
    cache = cache_of(limits)
    history = History(cache, span, 1, torch.float32)
    for batch in batches(lengths, cache):
        wanted = (batch.positions % 3 == 0).nonzero()[:, 0]
        spans = history.advance(batch, batch.token_ids[:, None].float(), wanted)
        assert torch.equal(spans[:, :, 0].long(), recent_ids(batch, span)[wanted])
