"""A DSA kernel backend for Megatron-Core. See docs/megatron.md.

Megatron finds the four `run_fused_*` hooks by name. Its tensors are sequence-first, its indices
count from the start of each batch entry, and it has already reduced packing and context
parallelism to a range of keys for each query. A hook that returns None leaves the work to Megatron.
"""

import functools
import importlib
import logging
import sys
from typing import Any

import torch
from torch import Tensor

from dsa_backend.doctor import version_of
from dsa_backend.models.layout import Ranges
from dsa_backend.models.selection import IndexInputs, select
from dsa_kernels import Selection, indexer_loss, sparse_attention
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM

__all__ = ["register"]

_NAME = "dsa_backend"
_RELEASE = "0.21"

_logger = logging.getLogger("dsa_backend")
_fp8_indexer = True


def register(*, fp8_indexer: bool = True) -> str:
    """Add this backend to Megatron-Core, and return its name for `config.dsa_kernel_backend`.

    Call it in every rank, before building the config. `fp8_indexer` selects with queries and keys
    rounded to FP8, as serving does; the latest call's value holds.
    """
    global _fp8_indexer
    version = version_of("megatron-core") or "none"
    if not version.startswith(f"{_RELEASE}."):
        raise ImportError(
            f"dsa-backend needs megatron-core {_RELEASE}, but found {version}. Install "
            "dsa-backend's 'megatron' extra, on Python 3.12 or later."
        )
    # Megatron has no public way to add a backend.
    utils: Any = importlib.import_module("megatron.core.utils")
    hooks = importlib.import_module(
        "megatron.core.transformer.experimental_attention_variant.dsa_kernels"
    )
    hooks._BACKEND_MODULE_NAME_BY_BACKEND[_NAME] = __name__
    if _NAME not in utils._VALID_DSA_KERNEL_BACKENDS:
        utils._VALID_DSA_KERNEL_BACKENDS += (_NAME,)
    _fp8_indexer = fp8_indexer
    return _NAME


def run_fused_qk_topk(
    *,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    index_topk: int,
    starts: Tensor,
    ends: Tensor,
    use_relu: bool,
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor] | None:
    """Return indices [b, sq, K] and their lengths [b, sq]."""
    if not _can_select(q, use_relu):
        return None
    indexer = _Indexer(q, k, weights, starts, ends)
    if config is None:  # Megatron's dispatcher has it, and passes it to the other hooks only
        config = sys._getframe(1).f_locals["config"]
    return indexer.unpack(indexer.select(index_topk, config, softmax=False).indices)


def run_fused_qk_topk_with_loss(
    *,
    config: Any,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    index_topk: int,
    starts: Tensor,
    ends: Tensor,
    query: Tensor,
    key: Tensor,
    use_relu: bool,
    **loss_options: Any,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return indices [b, sq, K], their lengths [b, sq] and the sparse loss."""
    if not (_can_select(q, use_relu) and _can_attend(key, LATENT_DIM)):
        return None
    indexer = _Indexer(q, k, weights, starts, ends)
    selection = indexer.select(index_topk, config, softmax=True)
    support = {"indices": selection.indices, "softmax": selection.softmax}
    loss = indexer.loss(_pack(query), _pack(key[:, :, 0]), support, **loss_options)
    return *indexer.unpack(selection.indices), loss


def run_fused_absorbed_sparse_attention(
    query: Tensor,
    key: Tensor,
    topk_indices: Tensor,
    softmax_scale: float,
    v_channels: int,
    topk_length: Tensor | None = None,
) -> Tensor | None:
    """Return the latent output [sq, b, H, 512]."""
    if not _can_attend(key, v_channels):
        return None
    keys, batch = key.shape[:2]
    inside = (topk_indices >= 0) & (topk_indices < keys)
    indices = topk_indices.int() + _first_keys(batch, keys, key.device)[:, :, None]
    out, _ = sparse_attention(
        _pack(query),
        _pack(key[:, :, 0]),
        indices.where(inside, -1).flatten(0, 1),
        softmax_scale,
        lengths=None if topk_length is None else topk_length.int().flatten(),
    )
    return _unpack(out, batch)


def run_fused_dsa_attention(
    *,
    config: Any,
    query: Tensor,
    key: Tensor,
    up_v_weight: Tensor | None,
    q_indexer: Tensor,
    k_indexer: Tensor,
    indexer_weights: Tensor,
    indexer_topk: int,
    sparse_loss: bool,
    varlen_starts: Tensor | None,
    varlen_ends: Tensor | None,
    key_positions: Tensor | None,
    use_relu: bool,
    **loss_options: Any,
) -> tuple[Tensor, Tensor | None] | None:
    """Return the up-projected output [sq, b, H * dv], and the loss unless `loss_coeff` is 0."""
    if up_v_weight is None:
        _decline("attention is not absorbed MLA")
        return None
    if varlen_starts is None or varlen_ends is None or key_positions is not None:
        _decline("the mask is not causal")
        return None
    if not (_can_attend(key, up_v_weight.shape[2]) and _can_select(q_indexer, use_relu)):
        return None

    scale, learns = loss_options["softmax_scale"], loss_options["loss_coeff"] > 0
    indexer = _Indexer(q_indexer, k_indexer, indexer_weights, varlen_starts, varlen_ends)
    selection = indexer.select(indexer_topk, config, softmax=learns and sparse_loss)
    q, kv, indices = _pack(query), _pack(key[:, :, 0]), selection.indices
    latent, lse = sparse_attention(q, kv, indices, scale, lengths=_lengths(indices))
    out = torch.einsum("sbhc,hdc->sbhd", _unpack(latent, indexer.batch), up_v_weight)
    out = out.contiguous().flatten(2)
    if not learns:
        return out, None

    support: dict[str, Any] = {"starts": indexer.visible.starts, "ends": indexer.visible.ends}
    if sparse_loss:
        support = {"indices": indices, "lse": lse, "softmax": selection.softmax}
    return out, indexer.loss(q, kv, support, **loss_options)


class _Indexer:
    """The indexer's arguments, with the batch's entries one after another."""

    def __init__(self, q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> None:
        self.keys, self.batch = keys, batch = k.shape[:2]
        first = _first_keys(batch, keys, k.device)
        starts, ends = ((first + bound.clamp(0, keys).int()).flatten() for bound in (starts, ends))
        self.visible = Ranges(starts, ends, keys)
        # Autocast leaves the keys in FP32, because they come from a LayerNorm.
        self.inputs = IndexInputs(_pack(q), _pack(k).to(q.dtype), _pack(weights).float())

    def select(self, count: int, config: Any, *, softmax: bool) -> Selection:
        (q, keys, weights), count = self.inputs, min(count, self.keys)
        if _fp8_indexer and config.dsa_indexer_rotate_activation:
            # vLLM rounds without Megatron's Hadamard rotation, which is its own inverse.
            q, keys = (x.detach() @ _hadamard(x.dtype, x.device) for x in (q, keys))
        inputs = IndexInputs(q, keys, weights)
        return select(inputs, self.visible, count, fp8=_fp8_indexer, softmax=softmax)

    def loss(
        self,
        q: Tensor,
        kv: Tensor,
        support: dict[str, Any],
        /,
        softmax_scale: float,
        loss_coeff: float,
        pg_collection: Any,
        query_valid_rows: Tensor | None,
        calculate_per_token_loss: bool,
        **_: Any,
    ) -> Tensor:
        """The sum over real tokens if the trainer divides by their number, or else their mean."""
        group = getattr(pg_collection, "tp", None)  # the ranks that share attention's heads
        group = group if group is not None and group.size() > 1 else None
        losses = indexer_loss(*self.inputs, q, kv, softmax_scale, **support, group=group)
        if query_valid_rows is None:
            return loss_coeff * (losses.sum() if calculate_per_token_loss else losses.mean())
        losses = losses.view(self.batch, -1)
        valid = query_valid_rows.bool().expand_as(losses)
        count = 1 if calculate_per_token_loss else valid.sum().clamp(min=1)
        return loss_coeff * (losses.where(valid, 0).sum() / count)

    def unpack(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        indices = indices.unflatten(0, (self.batch, -1))
        first = _first_keys(self.batch, self.keys, indices.device)[:, :, None]
        return (indices - first).clamp_(min=-1), _lengths(indices)


@functools.cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    butterfly = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) * 0.5**0.5
    return functools.reduce(torch.kron, [butterfly] * 7).to(device, dtype)  # 2**7 channels


def _pack(tensor: Tensor) -> Tensor:
    """[s, b, ...] to [b * s, ...]: a view if b is 1. Kernels want a sequence's rows adjacent."""
    return tensor.transpose(0, 1).flatten(0, 1)


def _unpack(tensor: Tensor, batch: int) -> Tensor:
    return tensor.unflatten(0, (batch, -1)).transpose(0, 1)


def _first_keys(batch: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(batch, dtype=torch.int32, device=device)[:, None] * keys


def _lengths(indices: Tensor) -> Tensor:
    return (indices >= 0).sum(-1, dtype=torch.int32)


def _can_select(q: Tensor, use_relu: bool) -> bool:
    if q.shape[3] != INDEX_DIM:
        return _decline(f"dsa_indexer_head_dim is {q.shape[3]}, not {INDEX_DIM}")
    return use_relu or _decline("dsa_indexer_scoring_relu is off")


def _can_attend(key: Tensor, v_channels: int) -> bool:
    if key.shape[2] != 1:
        return _decline("attention is not absorbed MLA")
    if v_channels != LATENT_DIM or key.shape[3] - LATENT_DIM not in (0, ROPE_DIM):
        return _decline("kv_lora_rank is not 512, or qk_pos_emb_head_dim is neither 64 nor 0")
    return True


@functools.cache
def _decline(reason: str) -> bool:
    """Warn once for each reason: Megatron falls back silently, to length x length tensors."""
    _logger.warning("Megatron will use its unfused DSA path, because %s", reason)
    return False
