"""Each converted family's transformers classes, derived from its original's at their first use.

They are also attributes of this module, such as `DsaLlamaConfig` and `DsaLlamaForCausalLM`.
"""

import functools
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from dsa_backend.models import grouped
from dsa_backend.models.converted.decoder import make_sparse
from dsa_backend.models.description import Family
from dsa_backend.models.registry import find_family


@functools.cache
def config_class(family: Family) -> Any:
    """Build the family's configuration and model classes, and register them with transformers."""
    dense: Any = CONFIG_MAPPING[family.converted_from]

    class Config(dense):
        model_type = family.model_types[0]

        dsa_format_version: int = grouped.FORMAT_VERSION
        index_topk: int = 2048
        index_n_heads: int = grouped.INDEX_HEADS
        index_head_dim: int = grouped.INDEX_WIDTH
        indexer_types: list[str] | None = None

        def __post_init__(self, **kwargs: Any) -> None:
            grouped.check_format(self)
            if self.indexer_types is None:
                self.indexer_types = ["full"] * self.num_hidden_layers
            super().__post_init__(**kwargs)

    model = _model_class(MODEL_FOR_CAUSAL_LM_MAPPING[dense], Config)
    model.__name__ = model.__qualname__ = family.architectures[0]
    Config.__name__ = Config.__qualname__ = model.__name__.replace("ForCausalLM", "Config")
    AutoConfig.register(Config.model_type, Config, exist_ok=True)
    AutoModelForCausalLM.register(Config, model, exist_ok=True)
    # Experts are stored one by one, and joined as they load.
    if conversions := get_checkpoint_conversion_mapping(family.converted_from):
        register_checkpoint_conversion_mapping(Config.model_type, conversions, overwrite=True)
    return Config


def _model_class(dense: Any, converted_config: type) -> type:
    class Model(dense):
        config_class = converted_config

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            make_sparse(self.model, config)
            self.post_init()

        @classmethod
        def from_pretrained(
            cls, *args: Any, output_loading_info: bool = False, **kwargs: Any
        ) -> Any:
            model, report = super().from_pretrained(*args, output_loading_info=True, **kwargs)
            _check_indexers(model.name_or_path, report)
            return (model, report) if output_loading_info else model

        @classmethod
        def _can_set_experts_implementation(cls) -> bool:
            # transformers searches the class's source file, and would pick its slowest experts.
            return dense._can_set_experts_implementation()

    return Model


def _check_indexers(name: str, report: dict[str, Any]) -> None:
    """transformers would make up missing weights, drop surplus ones, and carry on."""
    for fault, keys in (
        ("lacks", report["missing_keys"]),
        ("has the wrong shape for", [key for key, *_ in report["mismatched_keys"]]),
        ("has no layer in its indexer_types for", report["unexpected_keys"]),
    ):
        if found := sorted(key for key in keys if ".indexer." in key):
            raise ValueError(f"{name} {fault} {len(found)} indexer weights, such as {found[0]}")


def __getattr__(name: str) -> type:
    family = find_family(name.replace("Config", "ForCausalLM"))
    if family is None or family.converted_from is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    config = config_class(family)
    return config if name == config.__name__ else MODEL_FOR_CAUSAL_LM_MAPPING[config]
