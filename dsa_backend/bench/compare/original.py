"""The dense model inside a converted one."""

import json
import logging
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from dsa_backend.convert.folder import WEIGHT_INDEX, weight_files, write_json
from dsa_backend.models import Family

_ADDED_FIELDS = (
    "dsa_format_version",
    "index_topk",
    "index_n_heads",
    "index_head_dim",
    "indexer_types",
)

logger = logging.getLogger(__name__)


def link_original(converted: Path, family: Family, folder: Path) -> None:
    """Fill `folder` with the original's configuration, and links to the other files."""
    weight_map: dict[str, str] = {}
    for path in weight_files(converted):
        with safe_open(path, "pt") as weights:
            stored = weights.keys()
            names = [name for name in stored if ".self_attn.indexer." not in name]
            if len(names) == len(stored):
                (folder / path.name).symlink_to(path.absolute())
            elif names:  # saved again after tuning; vLLM refuses weights that it has no place for
                logger.info("Copying %s to %s without its indexers", path, folder)
                dense = {name: weights.get_tensor(name) for name in names}
                save_file(dense, folder / path.name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, path.name)
    write_json(folder / WEIGHT_INDEX, {"metadata": {}, "weight_map": weight_map})

    fields = json.loads((converted / "config.json").read_bytes())
    for name in _ADDED_FIELDS:
        fields.pop(name, None)
    fields["model_type"] = family.converted_from
    fields["architectures"] = [family.architectures[0].removeprefix("Dsa")]
    write_json(folder / "config.json", fields)

    for path in converted.iterdir():
        if path.suffix != ".safetensors" and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.absolute())
