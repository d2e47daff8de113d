"""One step's tokens as the tensors that the cache and the operators take."""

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
    decodes = [chunk for chunk in chunks if chunk.stop - chunk.start == 1]
    prefills = [chunk for chunk in chunks if chunk.stop - chunk.start > 1]
    token_ids: list[int] = []
    rows: dict[int, range] = {}
    positions, slots, segments = [], [], []
    for group, tokens_per_request in ((decodes, 1), (prefills, None)):
        if not group:
            continue
        first_row, first_chunk = len(token_ids), len(rows)
        for sequence, start, stop in group:
            rows[sequence.id] = range(len(token_ids), len(token_ids) + stop - start)
            token_ids += sequence.token_ids[start:stop]

        counts = torch.tensor([chunk.stop - chunk.start for chunk in group])
        requests = torch.repeat_interleave(counts)
        positions.append(torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in group]))
        max_keys = max(chunk.stop for chunk in group)
        table = cache.block_table([chunk.sequence.id for chunk in group])
        table = table[:, : -(-max_keys // cache.page_size)]
        slots.append(slot_mapping(table, requests, positions[-1], cache.page_size))
        ends = (positions[-1] + 1).to(device, torch.int32)
        segments.append(
            Segment(
                rows=slice(first_row, len(token_ids)),
                table_window=(slice(first_chunk, len(rows)), slice(table.shape[1])),
                block_table=table.to(device),
                requests=requests.to(device, torch.int32),
                ends=ends,
                lengths=ends,
                max_keys=max_keys,
                tokens_per_request=tokens_per_request,
            )
        )
    bounds = torch.tensor([0, *(own.stop for own in rows.values())])
    return Batch(
        chunks=decodes + prefills,
        bounds=bounds.to(device),
        state_slots=cache.states.slots(list(rows), device),
        owners=torch.repeat_interleave(bounds.diff()).to(device),
        token_ids=torch.tensor(token_ids, device=device),
        positions=torch.cat(positions).to(device),
        slots=torch.cat(slots).to(device),
        segments=segments,
        rows=rows,
        record=record,
    )
