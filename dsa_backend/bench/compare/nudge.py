"""Makes a model round differently, without making it another model.

An engine may repeat its own bits at every batch size, yet no other implementation will. Once the
last bit of some inputs has changed, every later rounding falls anew and near ties among keys and
experts break either way. What that does to the output is what a right implementation may do too.
"""

from typing import Any

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@torch.inference_mode()
def nudge_embeddings(model: torch.nn.Module) -> None:
    """Flip the last bit of every fourth channel, in memory."""
    for name, weight in model.named_parameters():
        if "embed" in name and weight.is_floating_point() and weight.ndim == 2:
            weight.data.view(_INTEGERS[weight.itemsize])[:, ::4].bitwise_xor_(1)


class WorkerExtension:
    """vLLM mixes this into its workers."""

    def nudge_embeddings(self: Any) -> None:
        nudge_embeddings(self.get_model())
