"""What is particular to each of vLLM's implementations of the models that the backend serves.

vLLM runs the families of a kind on the same code, as it runs GLM on DeepSeek-V3.2's, so only a
family with code of its own is named here. The rest of the backend tests no model's name.
"""

from collections.abc import Callable
from dataclasses import dataclass

from dsa_backend import models
from dsa_backend.vllm import saved


@dataclass(frozen=True, kw_only=True)
class Adapter:
    group: str  # what its patched names start with, in `internals.names`
    has_our_layer: bool = False  # in place of its attention layer
    has_triton_writers: bool = False  # which convert to E4M3 themselves
    wrapper_needs_hopper: bool = False  # since it has such writers, which we do not replace
    is_hybrid: bool = False  # with delta layers between the sparse ones
    has_pools: bool = False  # of index keys, and rows without RoPE
    has_dense_layers: bool = False  # wherever `layer_types` does not say otherwise
    has_context_parallelism: bool = False
    is_batch_invariant: bool = False  # if asked; see `invariance`
    can_offload: bool = False  # under HiSparse; see `offload`
    refused_speculation: tuple[str, ...] = ()
    weight_name: Callable[[str], str] | None = None  # vLLM's, for one that transformers saved
    index_dtypes: tuple[str, ...] = ("auto", "fp8")
    # What a model that selects blocks may have.
    head_widths: tuple[int, ...] = ()
    block_sizes: tuple[int, ...] = ()


_BY_KIND = {
    "latent": Adapter(
        group="v32",
        has_our_layer=True,
        has_triton_writers=True,
        has_context_parallelism=True,
        is_batch_invariant=True,
        can_offload=True,
    ),
    "compressed": Adapter(group="v4", weight_name=saved.v4_weight_name),
    "grouped": Adapter(group="converted", is_batch_invariant=True),
}
_OWN_DRAFTS = ("mtp", "dfly", "dspark")
_BY_MODEL_TYPE = {
    # Under context parallelism, each rank's partial softmax would count its sink.
    "hy_v4": Adapter(
        group="hunyuan",
        wrapper_needs_hopper=True,
        has_dense_layers=True,
        refused_speculation=_OWN_DRAFTS,
        weight_name=saved.hunyuan_weight_name,
    ),
    "glm5_next_text": Adapter(
        group="pooled", is_hybrid=True, has_pools=True, refused_speculation=("dspark",)
    ),
    "kimi_k31": Adapter(group="kimi", is_hybrid=True, refused_speculation=(*_OWN_DRAFTS, "eagle3")),
    "mistral_large4_text": Adapter(
        group="mistral", has_triton_writers=True, refused_speculation=_OWN_DRAFTS
    ),
    "minimax_m3_vl_text": Adapter(
        group="minimax",
        refused_speculation=("dflash", "dspark"),
        index_dtypes=("auto", "bf16", "fp8"),
        head_widths=(128,),
        block_sizes=(128,),
    ),
    "qwen4_exp_text": Adapter(
        group="qwen",
        index_dtypes=("auto", "bf16"),  # its FP8 keys have no scales
        head_widths=(128, 256),
        block_sizes=(2, 4, 8),
    ),
}


def find(family: models.Family) -> Adapter:
    return _BY_MODEL_TYPE.get(family.model_types[0]) or _BY_KIND[family.kind]


def served() -> list[models.Family]:
    families = models.all_families()
    return [f for f in families if f.kind in _BY_KIND or f.model_types[0] in _BY_MODEL_TYPE]
