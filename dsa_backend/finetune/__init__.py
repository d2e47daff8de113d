"""Fine-tuning on the operators that serve the model. See docs/finetune.md."""

from dsa_backend.finetune.replay import ReplayCollator
from dsa_backend.finetune.training import Training, enable
from dsa_backend.selections import Selections

__all__ = ["ReplayCollator", "Selections", "Training", "enable"]
