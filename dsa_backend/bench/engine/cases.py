"""The engine cases, and the models that they run. Cases with equal engines share one pair."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsa_backend import models
from dsa_backend.bench.engine.shapes import SHAPES, Shape
from dsa_backend.bench.released import rank_config
from dsa_backend.convert import texts
from dsa_backend.convert.folder import converted_fields
from dsa_kernels import formats

NEW_TOKENS = 512  # enough for a decode case's warm-up and every round
CHUNK = 8192  # tokens of a prefill step

_TEXT_CHARACTERS = 1 << 21
_QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 163840,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Engine:
    config: dict[str, Any]  # of our side
    batches: tuple[int, ...]
    longest: int  # prompt
    tokens: int  # of all the prompts in a batch
    fp8: bool = False
    ranks: int = 1  # of which this engine is one
    skips_prefill: bool = False  # in decode cases, which then read random pages
    counts_up: bool = False  # in the decoded tokens too, so that both sides decode the same
    has_alike_neighbours: bool = True  # among the tokens of a random model
    offloads_into: int = 0  # under HiSparse, the bytes of the GPU's cache
    stated_gib: tuple[int, int] | None = None  # of the weights and the cache, or else derived
    dense_config: dict[str, Any] | None = None  # of the other side, if it differs
    folder: Path | None = None  # with real weights, in place of random ones
    text: str = ""  # from which to cut prompts, in place of made-up ones

    @property
    def is_converted(self) -> bool:
        return "dsa_format_version" in self.config

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    @property
    def layers(self) -> int:
        return int(self.text_config["num_hidden_layers"])

    @property
    def cache_bytes(self) -> int:
        if self.stated_gib:
            return self.stated_gib[1] << 30
        index_bytes = self._rows * formats.FP8_INDEX_BYTES
        return self.offloads_into or self._rows * self._row_bytes + index_bytes

    @property
    def host_bytes(self) -> int:
        return self._rows * self._row_bytes if self.offloads_into else 0

    @property
    def gpu_bytes(self) -> int:
        """Weights, activations and the process's own share are a generous estimate."""
        if self.stated_gib:
            return (sum(self.stated_gib) + 7) << 30
        config, heads = self.config, self.config["num_attention_heads"]
        if not self.is_converted:
            experts = 3 * config["n_routed_experts"] * config["moe_intermediate_size"]
            return int(self.cache_bytes + (7 << 30) + self.layers * experts * config["hidden_size"])
        attention = 2 * (heads + config["num_key_value_heads"]) * self._head_width
        rows = (
            self.layers * (attention + 3 * config["intermediate_size"]) + 2 * config["vocab_size"]
        )
        return int(self.cache_bytes + (6 << 30) + 2 * rows * config["hidden_size"])

    @property
    def _rows(self) -> int:
        return self.layers * (self.tokens + max(self.batches) * NEW_TOKENS + 4096)

    @property
    def _row_bytes(self) -> int:
        if self.is_converted:
            return int(4 * self.config["num_key_value_heads"] * self._head_width)
        return formats.FP8_LATENT_BYTES if self.fp8 else 2 * (formats.LATENT_DIM + formats.ROPE_DIM)

    @property
    def _head_width(self) -> int:
        derived = self.config["hidden_size"] // self.config["num_attention_heads"]
        return int(self.config.get("head_dim") or derived)


@dataclass(frozen=True)
class Case:
    engine: Engine | None  # None for the user's converted model
    prompt: int
    batch: int | None  # None for prefill
    rounds: int  # on the wall clock; with none, the profiled round gives both times
    profiled_rounds: int = 2


def _converted(dense: dict[str, Any]) -> dict[str, Any]:
    family = models.find_family(f"Dsa{dense['architectures'][0]}")
    assert family is not None
    return converted_fields(dense, family, 2048, ["full"] * dense["num_hidden_layers"])


def _prefilling(shape: Shape) -> Case:
    """Such a model's pages lie over its recurrent states, which random ones would overwrite."""
    sizes, gib = ((16,), 32768, 16 * 32768), (shape.weights_gib, shape.cache_gib)
    engine = Engine(shape.config, *sizes, fp8=shape.fp8_cache, stated_gib=gib)
    return Case(replace(engine, counts_up=True, has_alike_neighbours=False), 32768, 16, 5)


_V32 = Engine(
    rank_config("v32", 8, 16), (1, 4, 16, 64), 131072, 524288, fp8=True, ranks=8, skips_prefill=True
)
# That engine's cache holds 4 such requests. Offloading, it holds 20 of ours and 16 of stock's.
_OFFLOAD = replace(
    _V32, batches=(16,), tokens=16 * 131072, ranks=1, counts_up=True, offloads_into=_V32.cache_bytes
)
_QWEN = Engine(
    _converted(_QWEN3_8B), (1, 2, 8), 131072, 262144, skips_prefill=True, dense_config=_QWEN3_8B
)
CASES = {
    "engine_decode/v32/b1/32k": Case(_V32, 32768, 1, 7),
    "engine_decode/v32/b16/32k": Case(_V32, 32768, 16, 5),
    "engine_decode/v32/b64/8k": Case(_V32, 8192, 64, 5),
    "engine_decode/v32/b4/128k": Case(_V32, 131072, 4, 5),
    "engine_decode/offload/128k": Case(_OFFLOAD, 131072, 16, 5),
    **{f"engine_decode/{name}/b16/32k": _prefilling(shape) for name, shape in SHAPES.items()},
    "engine_prefill/v32/1k": Case(_V32, 1024, None, 21, 1),
    "engine_prefill/v32/32k": Case(_V32, 32768, None, 3, 1),
    "engine_prefill/v32/128k": Case(_V32, 131072, None, 1, 1),
    "engine_prefill/qwen3_8b/8k": Case(_QWEN, 8192, None, 3, 1),
    "engine_prefill/qwen3_8b/16k": Case(_QWEN, 16384, None, 3, 1),
    "engine_prefill/qwen3_8b/32k": Case(_QWEN, 32768, None, 1, 1),
    "engine_decode/qwen3_8b/b1/1k": Case(_QWEN, 1024, 1, 3),
    "engine_decode/qwen3_8b/b1/32k": Case(_QWEN, 32768, 1, 3),
    "engine_decode/qwen3_8b/b8/32k": Case(_QWEN, 32768, 8, 3),
    "engine_decode/qwen3_8b/b2/128k": Case(_QWEN, 131072, 2, 3),
    "engine_prefill/qwen3_8b/128k": Case(_QWEN, 131072, None, 0, 1),
    "engine_decode/smollm2/b128/8k": Case(None, 8192 - NEW_TOKENS, 128, 3),
}


def engine_of(name: str, model: Path | None, data: Path | None) -> Engine:
    """Raise `ValueError` if the case needs a model and text, and these will not do."""
    case = CASES[name]
    if case.engine is not None:
        return case.engine
    if model is None or data is None:
        raise ValueError(f"{name} needs --model, a converted folder, and --data, its prompts' text")
    config = json.loads((model / "config.json").read_bytes())
    if "dsa_format_version" not in config:
        raise ValueError(f"{model} is not a converted model; dsa-backend convert makes one")
    text = "\n\n".join(texts.sample_documents(data, _TEXT_CHARACTERS, _TEXT_CHARACTERS // 8))
    if len(text) < 8 * case.prompt:
        raise ValueError(f"{data} has {len(text)} characters; {name} needs {8 * case.prompt}")
    assert case.batch is not None
    sizes = (case.batch,), case.prompt, case.batch * case.prompt
    return Engine(config, *sizes, folder=model, text=text)
