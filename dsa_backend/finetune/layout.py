"""A padded or packed transformers batch as the one token axis that the operators take."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Ranges(NamedTuple):
    """Query t sees the keys `[starts[t], ends[t])`."""

    starts: Tensor
    ends: Tensor
    longest: int

    def to(self, device: torch.device) -> "Ranges":
        return Ranges(self.starts.to(device), self.ends.to(device), self.longest)


class Blocks(NamedTuple):
    """The complete blocks of tokens of all sequences, in order."""

    firsts: Tensor  # the key row of each block's first token
    positions: Tensor  # that token's distance from the start of its sequence
    visible: Ranges


@dataclass(frozen=True)
class Layout:
    """Padding is dropped. The keys are the queries, unless a cache holds earlier tokens."""

    shape: tuple[int, int]  # batch and length of the input
    query_rows: Tensor  # into the flattened input
    key_rows: Tensor  # into the flattened cache and input
    positions: Tensor
    tokens: Ranges
    sequence_lengths: list[int]
    _blocks: dict[int, Blocks] = field(default_factory=dict)

    def pack(self, padded: Tensor) -> Tensor:
        """[batch, length, ...] to [T, ...]."""
        return padded.flatten(0, 1).index_select(0, self.query_rows.to(padded.device))

    def unpack(self, packed: Tensor) -> Tensor:
        """[T, ...] to [batch, length, ...], with zeros for the padding."""
        padded = packed.new_zeros(self.shape[0] * self.shape[1], *packed.shape[1:])
        return padded.index_copy(0, self.query_rows.to(packed.device), packed).unflatten(
            0, self.shape
        )

    def pack_keys(self, cached: Tensor) -> Tensor:
        """[batch, cached + length, ...] to [N, ...]."""
        return cached.flatten(0, 1).index_select(0, self.key_rows.to(cached.device))

    @torch.compiler.disable
    def blocks(self, size: int) -> Blocks:
        if size not in self._blocks:
            device, (starts, ends, longest) = self.key_rows.device, self.tokens
            lengths = torch.tensor(self.sequence_lengths, device="cpu")
            sequences = torch.repeat_interleave(counts := lengths // size)
            numbers = torch.arange(len(sequences), device="cpu")
            positions = size * (numbers - (counts.cumsum(0) - counts)[sequences])
            firsts = ((lengths.cumsum(0) - lengths)[sequences] + positions).to(device)
            before = torch.searchsorted(firsts, starts.long(), out_int32=True)
            visible = Ranges(before, before + (ends - starts) // size, longest // size)
            self._blocks[size] = Blocks(firsts, positions.to(device), visible)
        return self._blocks[size]


def build_layout(
    inputs: Tensor,
    cached: int,
    mask: Tensor | None,
    position_ids: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Layout:
    """Find the sequences of `inputs`, [batch, length, ...], which follow `cached` tokens a row."""
    (batch, length), device = inputs.shape[:2], inputs.device
    real = _real_tokens(mask, (batch, cached + length), device)
    key_rows = real.flatten().nonzero()[:, 0]
    query_rows = real[:, cached:].flatten().nonzero()[:, 0]
    if len(query_rows) == 0:
        raise ValueError("the batch has no tokens, or attention_mask hides them all")

    if position_ids is None:
        position_ids = torch.arange(cached, cached + length, device=device)
    positions = position_ids.to(device).expand(batch, length).flatten()[query_rows]

    is_first = torch.ones_like(key_rows, dtype=torch.bool)
    is_first[1:] = (key_rows // (cached + length)).diff() != 0
    if cached == 0:
        # Positions may jump over masked tokens without starting a sequence.
        is_first[1:] |= positions.diff() != 1 if mask is None else positions.diff() < 1
        if cu_seqlens is not None:
            is_first[_first_tokens(cu_seqlens, len(key_rows)).to(device)] = True

    firsts = is_first.nonzero()[:, 0]
    own_keys = (key_rows % (cached + length) >= cached).nonzero()[:, 0]
    starts = firsts[is_first.cumsum(0)[own_keys] - 1]
    lengths = firsts.diff(append=firsts.new_tensor([len(key_rows)])).tolist()
    return Layout(
        shape=(batch, length),
        query_rows=query_rows,
        key_rows=key_rows,
        positions=positions,
        tokens=Ranges(starts.int(), (own_keys + 1).int(), max(lengths)),
        sequence_lengths=lengths,
    )


def _real_tokens(mask: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be {list(shape)}, with 0 for padding, not {found}; "
            "mark packed sequences with position_ids that restart"
        )
    return mask.to(device) != 0


def _first_tokens(cu_seqlens: Tensor, tokens: int) -> Tensor:
    bounds = cu_seqlens.flatten().long()
    if bounds[0] != 0 or bounds[-1] != tokens or (bounds.diff() < 0).any():
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {tokens} tokens")
    return bounds[bounds < tokens]
