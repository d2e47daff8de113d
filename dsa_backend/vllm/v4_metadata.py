"""What DeepSeek-V4's layers share in one step, for each of its caches.

A layer has a window cache, and may have a compressed cache and an index cache. All are described
alike and split into the same segments; they differ in how many tokens a key stands for.
"""

from typing import Any

import torch

from dsa_backend.vllm.builder import Step, StepBuilder, compressed_slots
from dsa_backend.vllm.declared import OurMetadata
from dsa_backend.vllm.internals import (
    DeepseekSparseSWABackend,
    DeepseekV4IndexerBackend,
    DeepseekV4SparseMLABackend,
)


class CacheMetadataBuilder(StepBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Draft layers have only a window, whose slots the runner keeps current.
        self.supports_draft_decode_metadata_update = self.ratio == 1
        self._slots = torch.empty(self.most_rows, dtype=torch.int64, device=self.device)

    def build(self, *arguments: Any, **options: Any) -> Step:
        step = super().build(*arguments, **options)
        if self.ratio > 1:
            step.slot_mapping = compressed_slots(
                step.batch, self.page_rows, self.ratio, self._slots
            )
        return step


class WindowBackend(OurMetadata, DeepseekSparseSWABackend):
    name, builder = "DSA_WINDOW", CacheMetadataBuilder


class CompressedBackend(OurMetadata, DeepseekV4SparseMLABackend):
    name, builder = "DSA_COMPRESSED", CacheMetadataBuilder


class IndexBackend(OurMetadata, DeepseekV4IndexerBackend):
    name, builder = "DSA_COMPRESSED_INDEXER", CacheMetadataBuilder
