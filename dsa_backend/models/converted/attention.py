"""A converted layer's attention: the original's projections, then select and attend."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

import dsa_kernels
from dsa_backend.models.converted.indexer import LightningIndexer
from dsa_backend.models.description import Layer
from dsa_backend.models.layout import Layout, find_cache
from dsa_backend.models.projections import Angles
from dsa_backend.models.selection import IndexInputs, select, whole_tiles


class Pass(Protocol):
    """How the layers attend in one forward pass. The model takes one as `dsa_pass`."""

    layout: Layout

    def attend(
        self, module: "SparseAttention", hidden: Tensor, angles: Angles, cache: Any
    ) -> Tensor:
        """Return the heads' results, [T, heads, width], for the packed layer input."""


class SparseAttention(nn.Module):
    """Takes the place of transformers' attention module, and keeps its children and their names.

    It never reads the model's attention implementation, so no setting can make it dense.
    """

    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module

    def __init__(self, dense: Any, config: Any, description: Layer) -> None:
        super().__init__()
        self.config, self.layer_idx = config, dense.layer_idx
        self.head_dim, self.scaling = dense.head_dim, dense.scaling
        self.indices_from = description.indices_from
        for name, child in dense.named_children():
            self.add_module(name, child)
        own = description.indexer
        self.indexer = None if own is None else LightningIndexer(config.hidden_size, own)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Angles,
        *,
        dsa_pass: Pass | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        if dsa_pass is None:
            raise RuntimeError("a converted layer runs only as a part of its model")
        if self.training and self.config.attention_dropout:
            raise ValueError(f"attention_dropout must be 0, not {self.config.attention_dropout}")
        layout = dsa_pass.layout
        cos, sin = (layout.pack(x.expand(*layout.shape, -1)) for x in position_embeddings)
        out = dsa_pass.attend(self, layout.pack(hidden_states), (cos, sin), find_cache(kwargs))
        return self.o_proj(layout.unpack(out.flatten(1))), None

    @property
    def is_shared_next(self) -> bool:
        """Whether the next layer uses the same selection."""
        return self.config.indexer_types[self.layer_idx + 1 :][:1] == ["shared"]

    def project(self, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        """Return the original model's queries, keys and values, each [T, its heads, width]."""
        q, k, v = (
            projection(hidden).unflatten(1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if "q_norm" in self._modules:
            q, k = self.get_submodule("q_norm")(q), self.get_submodule("k_norm")(k)
        # Autocast leaves norms and angles in FP32.
        return _rotate(q, angles).to(v.dtype), _rotate(k, angles).to(v.dtype), v


class SparsePass:
    """The model's own way to attend, with or without a cache.

    Not a dataclass: FSDP would copy that for each layer, and lose the shared selections.
    """

    def __init__(self, layout: Layout, top_k: int | None = None) -> None:
        self.layout = layout
        self._top_k = top_k  # in place of the model's own
        self._shared: dict[int, Tensor] = {}
        # Checkpointing runs layers again, last first, so they may ask for any earlier selection.
        self._may_repeat = torch.is_grad_enabled()

    def attend(self, module: SparseAttention, hidden: Tensor, angles: Angles, cache: Any) -> Tensor:
        q, k, v = module.project(hidden, angles)
        visible = self.layout.tokens.to(hidden.device)
        with torch.no_grad():  # a selection has no gradient
            index = None if module.indexer is None else module.indexer(hidden, angles)
        k, v, index = with_cached(self.layout, cache, module.layer_idx, k, v, index)
        if index is None:
            assert module.indices_from is not None
            indices = self._shared[module.indices_from].to(hidden.device)
        else:
            top_k = min(self._top_k or module.config.index_topk, whole_tiles(visible.longest))
            indices = select(index, visible, top_k).indices
            self._share(module, indices)
        lengths = (visible.ends - visible.starts).clamp(max=indices.shape[1])
        out, _ = dsa_kernels.gqa_sparse_attention(q, k, v, indices, module.scaling, lengths=lengths)
        return out

    def _share(self, module: SparseAttention, indices: Tensor) -> None:
        if not self._may_repeat:
            self._shared.clear()
        if module.is_shared_next:
            self._shared[module.layer_idx] = indices


def with_cached(
    layout: Layout, cache: Any, layer: int, k: Tensor, v: Tensor, index: IndexInputs | None
) -> tuple[Tensor, Tensor, IndexInputs | None]:
    """Add the new tokens to the cache, if there is one, and return those of all."""
    if cache is None:
        return k, v, index
    # The index key joins its token's keys, so that beam search and cropping keep them together.
    index_keys = k[:, 0, :0] if index is None else index.keys
    new = (torch.cat([k.flatten(1), index_keys], 1), v.flatten(1))
    keys, values = cache.update(*(layout.unpack(x)[:, None] for x in new), layer)
    parts = (*keys.tensor_split([values.shape[-1]], -1), values)
    all_k, index_keys, all_v = (layout.pack_keys(x[:, 0]) for x in parts)
    index = None if index is None else index._replace(keys=index_keys)
    return all_k.unflatten(1, k.shape[1:]), all_v.unflatten(1, v.shape[1:]), index


def _rotate(values: Tensor, angles: Angles) -> Tensor:
    """Half-split RoPE that rounds where transformers does."""
    x, y = values.chunk(2, -1)
    return values * angles[0][:, None] + torch.cat([-y, x], -1) * angles[1][:, None]
