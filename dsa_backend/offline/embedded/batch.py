"""One step's tokens as the tensors that the cache and the operators take."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.scheduler import Chunk
from dsa_backend.serving import Segment
from dsa_kv_cache import slot_mapping

Record = Callable[[Tensor], None] | None  # takes each indexer's selection


@dataclass(frozen=True)
class Batch:
    chunks: list[Chunk]  # in the order of their rows
    bounds: Tensor  # the first row of each chunk, then the number of rows
    state_slots: Tensor  # of each chunk
    owners: Tensor  # each row's chunk
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    segments: list[Segment]  # the decodes, then the prefills, before any selection
    rows: dict[int, range]  # of each sequence, by id
    record: Record


def build_batch(chunks: Sequence[Chunk], cache: Cache, record: Record = None) -> Batch:
    device = cache.device
    chunks = sorted(chunks, key=lambda chunk: chunk.stop - chunk.start > 1)
    ids, counts = [c.sequence.id for c in chunks], [c.stop - c.start for c in chunks]
    bounds, decodes = [0, *itertools.accumulate(counts)], counts.count(1)
    owners, table = torch.repeat_interleave(torch.tensor(counts)), cache.block_table(ids)
    positions = torch.cat([torch.arange(start, stop) for _, start, stop in chunks])
    token_ids = [token for own, start, stop in chunks for token in own.token_ids[start:stop]]

    def segment(first: int, stop: int, tokens_per_request: int | None) -> Segment:
        rows, max_keys = slice(bounds[first], bounds[stop]), max(c.stop for c in chunks[first:stop])
        window = (slice(first, stop), slice(-(-max_keys // cache.page_size)))
        ends = (positions[rows] + 1).to(device, torch.int32)
        return Segment(
            rows=rows,
            table_window=window,
            block_table=table[window].to(device),
            requests=(owners[rows] - first).to(device, torch.int32),
            ends=ends,
            lengths=ends,
            max_keys=max_keys,
            tokens_per_request=tokens_per_request,
        )

    groups = ((0, decodes, 1), (decodes, len(chunks), None))
    return Batch(
        chunks=chunks,
        bounds=torch.tensor(bounds, device=device),
        state_slots=cache.states.slots(ids, device),
        owners=owners.to(device),
        token_ids=torch.tensor(token_ids, device=device),
        positions=positions.to(device),
        slots=slot_mapping(table, owners, positions, cache.page_size).to(device),
        segments=[segment(first, stop, tokens) for first, stop, tokens in groups if first < stop],
        rows=dict(zip(ids, map(range, bounds, bounds[1:]), strict=True)),
        record=record,
    )
