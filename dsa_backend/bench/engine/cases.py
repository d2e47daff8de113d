"""The engine cases, and the models that they run. Cases with equal engines share one pair."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsa_backend import models
from dsa_backend.convert import texts
from dsa_backend.convert.folder import converted_fields
from dsa_kernels import formats

NEW_TOKENS = 512  # enough for a decode case's warm-up and every round
CHUNK = 8192  # tokens of a prefill step

_FEWEST_LAYERS, _V32_LAYERS = 8, 61
_TEXT_CHARACTERS = 1 << 21
# Dense layers with DeepSeek-V3.2's attention and indexer widths.
_V32 = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "first_k_dense_replace": _V32_LAYERS,
    "max_position_embeddings": 163840,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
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
    skips_prefill: bool = False  # in decode cases, which then read random pages
    dense_config: dict[str, Any] | None = None  # of the other side, if it differs
    folder: Path | None = None  # with real weights, in place of random ones
    text: str = ""  # from which to cut prompts, in place of made-up ones

    @property
    def is_converted(self) -> bool:
        return "dsa_format_version" in self.config

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def cache_bytes(self) -> int:
        row = formats.FP8_LATENT_BYTES if self.fp8 else 2 * (formats.LATENT_DIM + formats.ROPE_DIM)
        if self.is_converted:
            row = 4 * self.config["num_key_value_heads"] * self._head_width
        tokens = self.tokens + max(self.batches) * NEW_TOKENS + 4096
        return tokens * self.layers * (row + formats.FP8_INDEX_BYTES)

    @property
    def gpu_bytes(self) -> int:
        """Weights, activations and the process's own share are a generous estimate."""
        config, heads = self.config, self.config["num_attention_heads"]
        if not self.is_converted:
            return int(self.cache_bytes + (3 << 30) + heads * (48 << 20) + self.layers * (96 << 20))
        attention = 2 * (heads + config["num_key_value_heads"]) * self._head_width
        rows = (
            self.layers * (attention + 3 * config["intermediate_size"]) + 2 * config["vocab_size"]
        )
        return int(self.cache_bytes + (6 << 30) + 2 * rows * config["hidden_size"])

    @property
    def _head_width(self) -> int:
        derived = self.config["hidden_size"] // self.config["num_attention_heads"]
        return int(self.config.get("head_dim") or derived)

    def fitted(self, free_bytes: int) -> "Engine":
        """A latent engine gives up layers to fit. A converted one is always the whole model."""
        engine = self
        while not self.is_converted and engine.layers > _FEWEST_LAYERS:
            if engine.gpu_bytes <= 0.9 * free_bytes:
                break
            engine = replace(engine, config=self.config | {"num_hidden_layers": engine.layers - 1})
        return engine


@dataclass(frozen=True)
class Case:
    engine: Engine | None  # None for the user's converted model
    prompt: int
    batch: int | None  # None for prefill
    rounds: int  # on the wall clock; with none, the profiled round gives both times
    profiled_rounds: int = 3


def _v32(heads: int, layers: int, batch: int, context: int, fp8: bool = False) -> Engine:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads}
    config = _V32 | sizes | {"num_hidden_layers": layers}
    return Engine(config, (batch,), context, batch * context, fp8, skips_prefill=batch > 1)


def _converted(dense: dict[str, Any]) -> dict[str, Any]:
    family = models.find_family(f"Dsa{dense['architectures'][0]}")
    assert family is not None
    return converted_fields(dense, family, 2048, ["full"] * dense["num_hidden_layers"])


# vLLM's scheduler takes longer over a decode step than the GPU does over 8 small layers, so decode
# has all of DeepSeek-V3.2's layers, or as many as the GPU can hold the cache of.
_SMALL = _v32(16, _V32_LAYERS, 1, 32768)
_QWEN = Engine(
    _converted(_QWEN3_8B), (1, 2, 8), 131072, 262144, skips_prefill=True, dense_config=_QWEN3_8B
)
# The profiler slows a process's later launches, so each engine's shortest prefill comes first.
CASES = {
    "engine_prefill/bf16/h128/128k": Case(_v32(128, 8, 1, 131072), 131072, None, 2, 1),
    "engine_prefill/bf16/h16/1k": Case(_SMALL, 1024, None, 30),
    "engine_decode/fp8/h16/b128/32k": Case(_v32(16, _V32_LAYERS, 128, 32768, True), 32768, 128, 7),
    "engine_decode/bf16/h16/b1/32k": Case(_SMALL, 32768, 1, 11),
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
