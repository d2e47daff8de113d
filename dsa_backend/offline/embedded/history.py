"""The last few rows of each request, for layers that combine neighbouring tokens."""

import torch
from torch import Tensor

import dsa_kv_cache
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache


class History:
    def __init__(self, cache: Cache, span: int, width: int, dtype: torch.dtype) -> None:
        self._pool = cache.new_states(span - 1, width, dtype=dtype)

    def advance(self, batch: Batch, rows: Tensor, wanted: Tensor) -> Tensor:
        """Add the batch's `rows`, and return those that end at each token in `wanted`.

        The result is [wanted, span, width], with zeros before the start of a request.
        """
        kept = self._pool.shape[1]
        earlier = dsa_kv_cache.read_states(self._pool, batch.state_slots).flatten(0, 1)
        table = torch.cat([earlier, rows])

        def ending_at(tokens: Tensor, count: int) -> Tensor:
            owners = batch.owners[tokens, None]
            sources = tokens[:, None] + torch.arange(1 - count, 1, device=rows.device)
            offsets = sources - batch.bounds[owners]
            return table[
                torch.where(offsets < 0, (owners + 1) * kept + offsets, len(earlier) + sources)
            ]

        latest = ending_at(batch.bounds[1:] - 1, kept)
        dsa_kv_cache.write_states(self._pool, latest, batch.state_slots)
        return ending_at(wanted, kept + 1)
