"""A padded or packed transformers batch as the one token axis that the operators take."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache


class Ranges(NamedTuple):
    """Query t sees the keys `[starts[t], ends[t])`."""

    starts: Tensor
    ends: Tensor
    longest: int

    def to(self, device: torch.device) -> "Ranges":
        return Ranges(self.starts.to(device), self.ends.to(device), self.longest)


@dataclass(frozen=True)
class Layout:
    """Padding is dropped. The keys are the queries, unless a cache holds earlier tokens."""

    shape: tuple[int, int]  # batch and length of the input
    tokens: Ranges
    query_rows: Tensor | None = None  # into the flattened input; None without padding
    key_rows: Tensor | None = None  # into the flattened cache and input; likewise

    def pack(self, padded: Tensor) -> Tensor:
        """[batch, length, ...] to [T, ...]."""
        return _take(padded, self.query_rows)

    def pack_keys(self, cached: Tensor) -> Tensor:
        """[batch, cached + length, ...] to a contiguous [N, ...]."""
        return _take(cached, self.key_rows).contiguous()

    def unpack(self, packed: Tensor) -> Tensor:
        """[T, ...] to [batch, length, ...], with zeros for the padding."""
        if self.query_rows is not None:
            zeros = packed.new_zeros(self.shape[0] * self.shape[1], *packed.shape[1:])
            packed = zeros.index_copy(0, self.query_rows.to(packed.device), packed)
        return packed.unflatten(0, self.shape)


def one_sequence(length: int, device: torch.device) -> Layout:
    """Unlike `build_layout`, it does not wait for the device."""
    ends = torch.arange(1, length + 1, dtype=torch.int32, device=device)
    return Layout((1, length), Ranges(torch.zeros_like(ends), ends, length))


def read_call(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], Tensor]:
    """Check a decoder's arguments. Return them by name, and its tokens or embeddings."""
    kwargs = dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False)) | kwargs
    inputs = kwargs.get("inputs_embeds")
    if inputs is None and (inputs := kwargs.get("input_ids")) is None:
        raise ValueError("the model needs input_ids or inputs_embeds")
    cache = find_cache(kwargs)
    if cache is not None and not isinstance(cache, DynamicCache):
        raise ValueError(f"the cache must be a DynamicCache, not a {type(cache).__name__}")
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise ValueError("output_attentions is not supported: the weights are never stored")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported: the indexers select earlier tokens")
    return kwargs, inputs


def find_cache(kwargs: dict[str, Any]) -> Any:
    """The argument's name depends on the version of transformers."""
    cache = kwargs.get("cache")
    return kwargs.get("past_key_values") if cache is None else cache


def build_layout(inputs: Tensor, call: dict[str, Any]) -> Layout:
    """Find the sequences of `inputs`, [batch, length, ...], given a decoder's other arguments.

    One starts with each row, and where the mask's number changes, positions restart or
    `cu_seq_lens_q` has a bound.
    """
    mask, position_ids = call.get("attention_mask"), call.get("position_ids")
    cached = 0 if (cache := find_cache(call)) is None else cache.get_seq_length()
    (batch, length), device = inputs.shape[:2], inputs.device
    width = cached + length
    samples = _sample_numbers(mask, (batch, width), device).flatten()
    key_rows = samples.nonzero()[:, 0]
    own_keys = (key_rows % width >= cached).nonzero()[:, 0]
    if len(own_keys) == 0:
        raise ValueError("the batch has no tokens, or attention_mask hides them all")
    query_rows = key_rows[own_keys] - (key_rows[own_keys] // width + 1) * cached

    is_first = torch.ones_like(key_rows, dtype=torch.bool)
    is_first[1:] = ((key_rows // width).diff() != 0) | (samples[key_rows].diff() != 0)
    if cached == 0 and position_ids is not None:
        steps = position_ids.to(device).expand(batch, length).flatten()[query_rows].diff()
        # Positions may jump over masked tokens without starting a sequence.
        is_first[1:] |= steps != 1 if mask is None else steps < 1
    if cached == 0 and (cu_seqlens := call.get("cu_seq_lens_q")) is not None:
        bounds = cu_seqlens.flatten().long().to(device)
        if bounds[0] != 0 or bounds[-1] != len(key_rows) or (bounds.diff() < 0).any():
            raise ValueError(f"cu_seq_lens_q must rise from 0 to the {len(key_rows)} tokens")
        is_first[bounds[bounds < len(key_rows)]] = True

    starts, ends = is_first.nonzero()[:, 0][is_first.cumsum(0)[own_keys] - 1], own_keys + 1
    tokens = Ranges(starts.int(), ends.int(), int((ends - starts).max()))
    if len(key_rows) == batch * width:
        return Layout((batch, length), tokens)
    return Layout((batch, length), tokens, query_rows, key_rows)


def _sample_numbers(mask: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.long, device=device)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"attention_mask must be {list(shape)}, with 0 for padding, not {found}")
    return mask.to(device, torch.long)


def _take(values: Tensor, rows: Tensor | None) -> Tensor:
    flat = values.flatten(0, 1)
    return flat if rows is None else flat.index_select(0, rows.to(flat.device))
