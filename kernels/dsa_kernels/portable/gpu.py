"""The facts about a GPU from which the portable launchers choose their tiles."""

import functools
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    capability: int  # 80 for SM80
    multiprocessors: int
    shared_bytes: int  # the most that one block may use

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def rounds_to_fp8(self) -> bool:
        """On SM89 Triton converts through FP16, which rounds twice."""
        return self.capability >= 90


@functools.cache
def describe(device: torch.device) -> Gpu:
    card: Any = torch.cuda.get_device_properties(device)  # whose stub omits the opt-in size
    capability = 10 * card.major + card.minor
    return Gpu(capability, card.multi_processor_count, card.shared_memory_per_block_optin)
