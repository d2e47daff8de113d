"""One step of a `Trainer`, and the gradients that its optimiser gets."""

import torch
from transformers import TrainerCallback

from tests.backend.finetune import stock

QUIET = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
QUIET |= {"lr_scheduler_type": "constant"}
ONE_STEP = {"max_steps": 1, "max_grad_norm": 0}


def step_gradients(trainer):
    gradients = {}

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.update(stock.gradients(trainer.model))

    trainer.add_callback(Recorder())
    trainer.train()
    return gradients


def cross_entropy(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch
