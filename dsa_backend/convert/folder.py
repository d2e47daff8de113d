"""The files of a converted model, in format version 1."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from dsa_backend.models import Family, grouped

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
INDEXERS = "indexers.safetensors"
# Other files stay behind: vLLM would serve Mistral's own format, densely, if it found it here.
KEPT_FILES = ("generation_config.json", "LICENSE*", "NOTICE*", "USE_POLICY*")


def converted_fields(
    dense: dict[str, Any], family: Family, top_k: int, indexer_types: list[str]
) -> dict[str, Any]:
    """Return the contents of config.json, given the original's."""
    # The original's remote code, if it has any, would load the folder without its indexers.
    return {name: value for name, value in dense.items() if name != "auto_map"} | {
        "model_type": family.model_types[0],
        "architectures": [family.architectures[0]],
        "dsa_format_version": grouped.FORMAT_VERSION,
        "index_topk": top_k,
        "index_n_heads": grouped.INDEX_HEADS,
        "index_head_dim": grouped.INDEX_WIDTH,
        "indexer_types": indexer_types,
    }


def weight_files(source: Path) -> list[Path]:
    """Return the files that transformers loads the weights from."""
    if (source / WEIGHTS).exists() or not (source / WEIGHT_INDEX).exists():
        return [source / WEIGHTS]
    names = json.loads((source / WEIGHT_INDEX).read_bytes())["weight_map"].values()
    return [source / name for name in sorted(set(names))]


def write_model(
    folder: Path, source: Path, fields: dict[str, Any], indexers: dict[str, Tensor]
) -> None:
    """Write all of a converted model but its tokenizer into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = dict.fromkeys(indexers, INDEXERS)
    (folder / INDEXERS).write_bytes(save(indexers, metadata={"format": "pt"}))
    for path in weight_files(source):
        # transformers would read a model.safetensors alone, and ignore the index.
        name = "model-00001-of-00001.safetensors" if path.name == WEIGHTS else path.name
        shutil.copyfile(path, folder / name)
        with safe_open(path, "pt") as weights:
            weight_map |= dict.fromkeys(weights.keys(), name)
    for path in (path for pattern in KEPT_FILES for path in source.glob(pattern)):
        if path.is_file():
            shutil.copyfile(path, folder / path.name)
    write_json(folder / WEIGHT_INDEX, {"metadata": {}, "weight_map": weight_map})
    write_json(folder / "config.json", fields)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
