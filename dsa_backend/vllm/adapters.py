"""What is particular to each of vLLM's implementations of the models that the backend serves.

vLLM runs the families of one lineage, or else of one kind, on the same code, as it runs GLM on
DeepSeek-V3.2's. So the backend tests no model's name.
"""

from dataclasses import dataclass

from dsa_backend import models

# Features of an engine, as a refusal names them. So is "METHOD speculation".
CONTEXT_PARALLELISM = "--decode-context-parallel-size above 1"
PIPELINE = "--pipeline-parallel-size above 1"
CONNECTOR = "a KV connector or --kv-offloading-size"
HISPARSE = "HiSparse"
INVARIANCE = "VLLM_BATCH_INVARIANT=1"
SELECTIONS = "dsa_selections"
OWN_DECODE = "decode_backend latency_specialized, which has attention kernels of its own"

_ONLY_V32 = (CONTEXT_PARALLELISM, HISPARSE, INVARIANCE)
_OWN_DRAFTS = ("mtp speculation", "dfly speculation", "dspark speculation")
_PLAIN_CACHES = ("auto", "bfloat16", "fp8", "fp8_e4m3")
_NO_KERNELS = "vLLM's kernels for it need SM90 or later"


@dataclass(frozen=True, kw_only=True)
class Adapter:
    module: str | None  # of this package, whose `prepare(worker)` puts our layers into the model
    refuses: tuple[str, ...] = ()  # of the features above
    needs_hopper: str = ""  # why, if it does
    wrapper_needs_hopper: str = ""  # the same for its vision wrapper alone
    cache_dtypes: tuple[str, ...] = (*_PLAIN_CACHES, "fp8_ds_mla")
    index_dtypes: tuple[str, ...] = ("auto", "fp8")
    is_hybrid: bool = False  # with KDA layers between the sparse ones
    has_pools: bool = False  # of index keys, and rows without RoPE
    has_dense_layers: bool = False  # wherever `layer_types` does not say otherwise
    # What a model that selects blocks may have.
    head_widths: tuple[int, ...] = ()
    block_sizes: tuple[int, ...] = ()


_ADAPTERS = {
    "latent": Adapter(module="v32"),
    "compressed": Adapter(
        module="v4",
        refuses=(*_ONLY_V32, "dspark speculation"),  # whose drafts attend in both directions
        needs_hopper="vLLM runs its hyper-connections and its FP8 output projection on DeepGEMM, "
        "which needs SM90 or later",
        cache_dtypes=("auto", "fp8", "fp8_e4m3", "fp8_ds_mla"),
    ),
    # The classes are ours. A connector that works layer by layer would leave the index keys behind.
    "grouped": Adapter(
        module=None, refuses=(CONTEXT_PARALLELISM, HISPARSE, CONNECTOR), cache_dtypes=_PLAIN_CACHES
    ),
    # Under context parallelism, each rank's partial softmax would count its sink.
    "Hunyuan": Adapter(
        module="hunyuan",
        refuses=(*_ONLY_V32, *_OWN_DRAFTS),
        wrapper_needs_hopper="vLLM's indexer for it converts to FP8 in Triton",
        has_dense_layers=True,
    ),
    "Mistral Large 4": Adapter(module="mistral", refuses=(*_ONLY_V32, *_OWN_DRAFTS)),
    "GLM without RoPE": Adapter(
        module="hybrid.pooled",
        refuses=(*_ONLY_V32, SELECTIONS, PIPELINE, "dspark speculation"),
        needs_hopper=_NO_KERNELS,
        is_hybrid=True,
        has_pools=True,
    ),
    "Kimi K3.1": Adapter(
        module="hybrid.kimi",
        refuses=(*_ONLY_V32, SELECTIONS, OWN_DECODE, *_OWN_DRAFTS, "eagle3 speculation"),
        needs_hopper=_NO_KERNELS,
        is_hybrid=True,
    ),
    "MiniMax-M3": Adapter(
        module="blocks.minimax",
        refuses=(*_ONLY_V32, SELECTIONS, OWN_DECODE, "dflash speculation", "dspark speculation"),
        cache_dtypes=_PLAIN_CACHES,
        index_dtypes=("auto", "bf16", "fp8"),
        head_widths=(128,),
        block_sizes=(128,),
    ),
    "Qwen4-Exp": Adapter(
        module="blocks.qwen",
        refuses=(*_ONLY_V32, SELECTIONS, OWN_DECODE),
        cache_dtypes=_PLAIN_CACHES,
        index_dtypes=("auto", "bf16"),  # its FP8 keys have no scales
        head_widths=(128, 256),
        block_sizes=(2, 4, 8),
    ),
}


def find(family: models.Family) -> Adapter:
    return _ADAPTERS[family.lineage or family.kind]


def served() -> list[models.Family]:
    return [f for f in models.all_families() if (f.lineage or f.kind) in _ADAPTERS]
