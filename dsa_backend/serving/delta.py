"""A step's prefills through delta attention, with the states that a prefix cache asks for midway.

`kda` returns only final states. So a request with a checkpoint is two sequences in the first call,
and the second of them, which had no state to start from, runs again in another. That rest is
usually shorter than a block of the cache.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dsa_kernels


class _Bounds(NamedTuple):
    host: Tensor
    device: Tensor


class Prefills:
    """What every layer of a step needs to know of its requests. Nothing waits for the GPU."""

    def __init__(
        self,
        lengths: Sequence[int],
        checkpoints: Sequence[int],
        upload: Callable[[Tensor], Tensor],
    ) -> None:
        """A checkpoint counts the request's tokens before it, and is 0 for none."""
        sizes: list[int] = []
        owners: list[int] = []
        firsts: list[int] = []  # each request's first sequence
        rests: list[int] = []
        for request, (length, checkpoint) in enumerate(zip(lengths, checkpoints, strict=True)):
            firsts.append(len(sizes))
            parts = [checkpoint, length - checkpoint] if 0 < checkpoint < length else [length]
            if len(parts) == 2:
                rests.append(len(sizes) + 1)
            sizes += parts
            owners += [request] * len(parts)

        def bounds(counts: list[int]) -> _Bounds:
            host = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
            return _Bounds(host, upload(host))

        self.tokens, self._all = sum(sizes), bounds(sizes)
        self._rests = bounds([sizes[n] for n in rests]) if rests else None
        if rests:
            starts = self._all.host.tolist()
            self._rows = upload(torch.cat([torch.arange(starts[n], starts[n + 1]) for n in rests]))
            self._owners, self._firsts, self._cut = (
                upload(torch.tensor(x)) for x in (owners, firsts, [owners[n] for n in rests])
            )

    def run(
        self, inputs: Sequence[Tensor], states: Tensor, out: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Fill `out`, and return each request's state at its checkpoint and at its end.

        `inputs` and `options` are those of `kda`. States are [requests, H, dv, dk], the transpose
        of that operator's.
        """

        def scan(x: Sequence[Tensor], bounds: _Bounds, start: Tensor, into: Tensor) -> Tensor:
            q, k, v, gate, beta = x
            _, final = dsa_kernels.kda(
                q, k, v, gate, beta, bounds.device,
                cu_seqlens_cpu=bounds.host, initial_state=start, out=into, **options,
            )  # fmt: skip
            assert final is not None
            return final

        inputs, out = [x[: self.tokens] for x in inputs], out[: self.tokens]
        if self._rests is None:
            final = _transposed(scan(inputs, self._all, states.mT, out), states.dtype)
            return final, final
        midway = scan(inputs, self._all, states[self._owners].mT, out)[self._firsts]
        again = out.new_empty((len(self._rows), *out.shape[1:]))
        ends = scan([x[self._rows] for x in inputs], self._rests, midway[self._cut], again)
        out.index_copy_(0, self._rows, again)
        midway = _transposed(midway, states.dtype)
        return midway, midway.index_copy(0, self._cut, _transposed(ends, states.dtype))


def _transposed(states: Tensor, dtype: torch.dtype) -> Tensor:
    return states.new_empty(states.mT.shape, dtype=dtype).copy_(states.mT)
