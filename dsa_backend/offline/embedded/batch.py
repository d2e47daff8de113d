"""One step's tokens as the tensors that the cache and the operators take."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_backend.offline.embedded.scheduler import Chunk
from dsa_kv_cache import PageAllocator, slot_mapping


@dataclass(frozen=True)
class Phase:
    """The decode rows or the prefill rows. The kernels take different paths for the two."""

    rows: slice
    block_table: Tensor
    requests: Tensor
    ends: Tensor
    max_keys: int
    tokens_per_request: int | None


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    phases: list[Phase]
    rows: dict[int, range]  # of each sequence, by id


def build_batch(chunks: Sequence[Chunk], allocator: PageAllocator, device: torch.device) -> Batch:
    decodes = [chunk for chunk in chunks if chunk.stop - chunk.start == 1]
    prefills = [chunk for chunk in chunks if chunk.stop - chunk.start > 1]
    token_ids: list[int] = []
    rows, positions, slots, phases = {}, [], [], []
    for group, tokens_per_request in ((decodes, 1), (prefills, None)):
        if not group:
            continue
        first_row = len(token_ids)
        for sequence, start, stop in group:
            rows[sequence.id] = range(len(token_ids), len(token_ids) + stop - start)
            token_ids += sequence.token_ids[start:stop]

        counts = torch.tensor([chunk.stop - chunk.start for chunk in group])
        requests = torch.repeat_interleave(counts)
        positions.append(torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in group]))
        max_keys = max(chunk.stop for chunk in group)
        table = allocator.block_table([chunk.sequence.id for chunk in group])
        table = table[:, : -(-max_keys // allocator.page_size)]
        slots.append(slot_mapping(table, requests, positions[-1], allocator.page_size))
        phases.append(
            Phase(
                rows=slice(first_row, len(token_ids)),
                block_table=table.to(device),
                requests=requests.to(device, torch.int32),
                ends=(positions[-1] + 1).to(device, torch.int32),
                max_keys=max_keys,
                tokens_per_request=tokens_per_request,
            )
        )
    return Batch(
        token_ids=torch.tensor(token_ids, device=device),
        positions=torch.cat(positions).to(device),
        slots=torch.cat(slots).to(device),
        phases=phases,
        rows=rows,
    )
