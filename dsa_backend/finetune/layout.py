"""A batch's packed tokens, with their positions, sequences and blocks."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_backend.models import layout as packing
from dsa_backend.models.layout import Ranges


class Blocks(NamedTuple):
    """The complete blocks of tokens of all sequences, in order."""

    firsts: Tensor  # the key row of each block's first token
    positions: Tensor  # that token's distance from the start of its sequence
    visible: Ranges


@dataclass(frozen=True, kw_only=True)
class Layout(packing.Layout):
    positions: Tensor
    sequence_starts: list[int]  # key rows
    sequence_lengths: list[int]
    _blocks: dict[int, Blocks] = field(default_factory=dict)

    @torch.compiler.disable
    def blocks(self, size: int) -> Blocks:
        if size not in self._blocks:
            device, (starts, ends, longest) = self.positions.device, self.tokens
            counts = torch.tensor(self.sequence_lengths, device="cpu") // size
            sequences = torch.repeat_interleave(counts)
            numbers = torch.arange(len(sequences), device="cpu")
            positions = size * (numbers - (counts.cumsum(0) - counts)[sequences])
            offsets = torch.tensor(self.sequence_starts, device="cpu")[sequences]
            firsts = (offsets + positions).to(device)
            before = torch.searchsorted(firsts, starts.long(), out_int32=True)
            visible = Ranges(before, before + (ends - starts) // size, longest // size)
            self._blocks[size] = Blocks(firsts, positions.to(device), visible)
        return self._blocks[size]


def build_layout(inputs: Tensor, call: dict[str, Any]) -> Layout:
    packed = packing.build_layout(inputs, call)
    (starts, ends, _), rows = packed.tokens, packed.key_rows
    if (position_ids := call.get("position_ids")) is not None:
        positions = packed.pack(position_ids.to(inputs.device).expand(packed.shape))
    else:
        # As in serving, they count from 0: FP8 rounds a key differently at another position.
        positions = (ends - 1 - starts).long() if rows is None else rows[ends - 1] - rows[starts]
    firsts, counts = starts.unique_consecutive(return_counts=True)
    return Layout(
        **vars(packed),
        positions=positions,
        sequence_starts=firsts.tolist(),
        sequence_lengths=(ends[counts.cumsum(0) - 1] - firsts).tolist(),
    )
