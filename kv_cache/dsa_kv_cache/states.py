"""Recurrent states: a layer keeps a pool [slots, ...], and a request keeps one slot in every pool.

A slot outside the pool, such as the padding value -1, is skipped by writers and reads as zeros.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from dsa_kernels.kda import slots as state_slots
from dsa_kernels.runtime import checks


class OutOfSlotsError(RuntimeError):
    """Every slot is taken. The allocator is as it was before the call."""


class StateSlots:
    """Hands out slots to requests, which are named by any hashable value, and makes the pools."""

    def __init__(self, num_slots: int) -> None:
        checks.at_least("num_slots", num_slots, 1)
        self.num_slots = num_slots
        self._free = list(reversed(range(num_slots)))
        self._owned: dict[Hashable, int] = {}
        self._pools: list[Tensor] = []

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def new_pool(
        self,
        *shape: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Return zeros [num_slots, *shape], of which `reserve` clears each slot that it gives."""
        self._pools.append(torch.zeros((self.num_slots, *shape), dtype=dtype, device=device))
        return self._pools[-1]

    def can_reserve(self, request: Hashable) -> bool:
        return request in self._owned or bool(self._free)

    def reserve(self, request: Hashable) -> int:
        """Return the request's slot. A new request starts from zeros in every pool."""
        if not self.can_reserve(request):
            raise OutOfSlotsError(
                f"request {request!r} needs a state slot, but all {self.num_slots} are taken"
            )
        if request not in self._owned:
            with torch.inference_mode():  # pools made in that mode can be changed only in it
                for pool in self._pools:
                    pool[self._free[-1]].zero_()
            self._owned[request] = self._free.pop()
        return self._owned[request]

    def release(self, request: Hashable) -> None:
        self._free.append(self._slot_of(request))
        del self._owned[request]

    def slots(
        self, requests: Sequence[Hashable], device: torch.device | str | None = None
    ) -> Tensor:
        """Return each request's slot, as int32."""
        return torch.tensor(list(map(self._slot_of, requests)), dtype=torch.int32, device=device)

    def _slot_of(self, request: Hashable) -> int:
        if request not in self._owned:
            raise KeyError(f"request {request!r} has no state slot")
        return self._owned[request]


def read_states(pool: Tensor, slots: Tensor) -> Tensor:
    """Return a copy of the states at `slots` [N]."""
    _check(pool, slots)
    return state_slots.read(pool, slots)


def write_states(pool: Tensor, states: Tensor, slots: Tensor) -> None:
    """Store `states` [N, ...] at `slots` [N], which must differ, rounding to the pool's type."""
    _check(pool, slots)
    shape = (slots.shape[0], *pool.shape[1:])
    checks.tensor("states", states, shape, checks.FLOATS, pool.device)
    checks.disjoint({"pool": pool}, states=states, slots=slots)
    state_slots.write(pool, states.detach(), slots)


def _check(pool: Tensor, slots: Tensor) -> None:
    if pool.ndim == 0 or pool.shape[0] == 0:
        raise ValueError(f"pool must hold at least one state, not shape {list(pool.shape)}")
    checks.tensor("slots", slots, (None,), checks.INTEGERS, pool.device)
