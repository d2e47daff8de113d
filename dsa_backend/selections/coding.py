"""An ascending list of k indices as a row of bytes: the Elias-Fano code.

    k bytes           the lowest 8 bits of each index
    k bits, repeated  its next bit, and so on up to `low_bits`
    a bitmap          for entry i, bit `i + (index >> low_bits)`; padding sets none

Bits fill a byte from its lowest. An index takes at most `low_bits + 2` bits: under 10 at 128K keys
and k = 2048, and at most 16 up to 16,384 k keys. No code of any kind holds 25,000 k keys in two
bytes an index.

Rows have one width, and neither direction waits for the device, so a CUDA graph can hold them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_backend import models

_PART_ROWS = 2048  # bounds the temporaries, which take some 30 bytes an index


@dataclass(frozen=True)
class Coding:
    top_k: int
    ratio: int  # the tokens that a key stands for
    max_tokens: int  # a bound on the sequence's length

    @classmethod
    def of(cls, layers: Sequence[models.Layer], max_tokens: int) -> "Coding":
        for layer in layers:
            if layer.indexer is not None:
                return cls(layer.indexer.top_k, layer.compression or 1, max_tokens)
        raise ValueError("the model has no indexer, and so no selections")

    @property
    def first_token(self) -> int:
        """The first that sees more than top-k keys. Earlier ones select all, and have no row."""
        return (self.top_k + 1) * self.ratio - 1

    @property
    def low_bits(self) -> int:
        return max(8, (self._largest_index // self.top_k).bit_length())

    @property
    def row_bytes(self) -> int:
        bits = self._bitmap_start + self.top_k + (self._largest_index >> self.low_bits)
        return self.top_k + -(-bits // 8)

    def encode(self, indices: Tensor, out: Tensor | None = None) -> Tensor:
        """[T, top_k], padded at the end with -1, to uint8 [T, row_bytes]."""
        if out is None:
            out = indices.new_empty((len(indices), self.row_bytes), dtype=torch.uint8)
        for part, codes in zip(indices.split(_PART_ROWS), out.split(_PART_ROWS), strict=True):
            self._encode(part, codes)
        return out

    def decode(self, codes: Tensor) -> Tensor:
        """The inverse of `encode`, in int32."""
        return torch.cat([self._decode(part) for part in codes.split(_PART_ROWS)])

    @property
    def _largest_index(self) -> int:
        return max(self.max_tokens // self.ratio - 1, 0)

    @property
    def _bitmap_start(self) -> int:
        return (self.low_bits - 8) * self.top_k

    def _encode(self, indices: Tensor, out: Tensor) -> None:
        k, start, device = self.top_k, self._bitmap_start, indices.device
        # Padding goes to a spare bit, as does whatever an engine's unused rows hold.
        spare = 8 * (self.row_bytes - k)
        bits = out.new_zeros((len(indices), spare + 1))
        for plane in range(self.low_bits - 8):
            bits[:, plane * k : (plane + 1) * k] = indices >> (8 + plane) & 1
        places = (indices >> self.low_bits) + torch.arange(start, start + k, device=device)
        bits.scatter_(1, places.masked_fill_(indices < 0, spare).clamp_(max=spare), 1)
        out[:, :k] = indices & 255
        shifted = bits[:, :spare].unflatten(1, (-1, 8)) << _bit_numbers(device)
        out[:, k:] = shifted.sum(2, dtype=torch.uint8)

    def _decode(self, codes: Tensor) -> Tensor:
        k, device = self.top_k, codes.device
        bits = (codes[:, k:, None] >> _bit_numbers(device) & 1).flatten(1)
        ranks = bits[:, self._bitmap_start :].cumsum(1, dtype=torch.int32)
        entries = torch.arange(k, dtype=torch.int32, device=device).repeat(len(codes), 1)
        places = torch.searchsorted(ranks, entries, right=True, out_int32=True)
        indices = (places - entries) << self.low_bits | codes[:, :k]
        for plane in range(self.low_bits - 8):
            indices |= bits[:, plane * k : (plane + 1) * k].int() << (8 + plane)
        return indices.masked_fill_(places == ranks.shape[1], -1)


def _bit_numbers(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
