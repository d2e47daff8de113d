"""Train a tiny DeepSeek-V3.2 to recall a pass key: python -m serving_examples.pass_key.train FOLDER

It follows DeepSeek's recipe. A dense DeepSeek-V3 is pre-trained and given indexers. They warm up by
imitating its attention, and then everything trains on the selected tokens. FOLDER receives the
checkpoint, a plot, and each finished stage, from which a later run continues.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_backend import finetune
from dsa_backend.offline.small_model import save_model
from serving_examples.pass_key.model import Batch, build, encode, indexer_recall
from serving_examples.pass_key.plot import plot
from serving_examples.pass_key.task import draw_problem

SHORTEST, LONGEST = 64, 768  # bytes in a prompt
REPORTS = 20  # at most, in each stage

Record = dict[str, Any]


class Stage(NamedTuple):
    name: str
    steps: int
    batch_tokens: int
    learning_rate: float
    lengths: Callable[[float], tuple[float, float]]  # the prompts' range, by the stage's progress
    text_weight: float  # of the loss on all tokens, beside the loss on the answers
    crowded: bool = False  # whether every other prompt is full of other numbers

    @property
    def is_dense(self) -> bool:
        return self.name not in ("warmup", "sparse")


def growing_lengths(progress: float) -> tuple[float, float]:
    """Copying is learned on short prompts, which are cheap, and then carries over to long ones."""
    growth = min(max((progress - 0.2) / 0.4, 0), 1)
    return SHORTEST, 110 * (LONGEST / 110) ** growth


STAGES = (
    Stage("dense", 2400, 2048, 2e-3, growing_lengths, 0.5),
    Stage("crowded", 800, 2048, 6e-4, lambda _: (128, LONGEST), 0.1, crowded=True),
    Stage("warmup", 60, 1024, 3e-3, lambda _: (128, LONGEST), 0),
    Stage("sparse", 30, 1280, 1e-4, lambda _: (256, 640), 0.1),
)


def draw_batch(rng: random.Random, stage: Stage, progress: float) -> Batch:
    length = round(math.exp(rng.uniform(*map(math.log, stage.lengths(progress)))))
    crowded = [stage.crowded and row % 2 == 0 for row in range(stage.batch_tokens // length)]
    return encode([draw_problem(rng, length, crowded=each) for each in crowded])


def compute_losses(model: Any, training: Any, stage: Stage, batch: Batch) -> dict[str, Tensor]:
    """Return what to minimise as "total", and the parts to plot."""
    tokens, mask, answers = (tensor.to(model.device) for tensor in batch)
    output = model(tokens, attention_mask=mask, labels=answers, use_cache=False)

    def language_loss(labels: Tensor) -> Tensor:
        logits = output.logits[:, :-1].flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())

    # The model's loss covers the labelled tokens. The answers are few, and would drown in the rest.
    losses = {"total": output.loss, "answer": language_loss(answers)}
    if stage.text_weight:
        text_loss = language_loss(tokens.masked_fill(mask == 0, -100))
        losses["total"] = losses["total"] + stage.text_weight * text_loss
    if not stage.is_dense:
        losses["indexer"] = training.indexer_loss
        losses["total"] = losses["total"] + training.indexer_loss
    return losses


def train_stage(model: Any, stage: Stage) -> list[Record]:
    training = None
    if stage.name == "warmup":
        training = finetune.enable(model, stage="warmup")
    elif stage.name == "sparse":
        training = finetune.enable(model, stage="sparse")

    rng = random.Random(stage.name)
    optimizer = torch.optim.AdamW(
        model.parameters(), stage.learning_rate, betas=(0.9, 0.98), fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1, 2 * (1 - step / stage.steps))
    )
    records: list[Record] = []
    recent: list[dict[str, float]] = []
    started = time.process_time()
    if training is not None:
        records.append({"stage": stage.name, "step": 0, "recall": indexer_recall(model)})
    for step in range(1, stage.steps + 1):
        batch = draw_batch(rng, stage, step / stage.steps)
        # The GPU kernels take BF16. Most CPUs are faster in FP32.
        with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
            losses = compute_losses(model, training, stage, batch)
        losses.pop("total").backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        recent.append({name: loss.item() for name, loss in losses.items()})
        if step % max(stage.steps // REPORTS, 5) == 0 or step == stage.steps:
            record: Record = {"stage": stage.name, "step": step}
            record |= {name: sum(r[name] for r in recent) / len(recent) for name in losses}
            if training is not None:
                record["recall"] = indexer_recall(model)
            record["cpu_seconds"] = round(time.process_time() - started)
            print(json.dumps(record), flush=True)
            records.append(record)
            recent.clear()
    return records


def train(folder: Path, stages: list[Stage], device: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights: dict[str, Tensor] = {}
    history: list[Record] = []
    name = ""
    for stage in stages:
        name += f"{stage.name}{stage.steps}."  # a stage depends on all before it
        path = folder / f"{name}pt"
        if path.exists():
            print(f"Continuing from {path}")
            weights, history = torch.load(path, map_location="cpu")
            continue
        torch.manual_seed(0)
        model = build(weights, dense=stage.is_dense).to(device).train()
        history += train_stage(model, stage)
        weights = model.cpu().state_dict()
        torch.save((weights, history), folder / "unfinished")
        (folder / "unfinished").rename(path)

    save_model(build(weights).bfloat16(), folder / "model")
    plot(history, folder / "training.svg")
    print(f"Wrote {folder / 'model'} and {folder / 'training.svg'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for stage in STAGES:
        parser.add_argument(f"--{stage.name}-steps", type=int, default=stage.steps, metavar="N")
    arguments = parser.parse_args()
    stages = [stage._replace(steps=getattr(arguments, f"{stage.name}_steps")) for stage in STAGES]
    if any(stage.steps < 1 for stage in stages):
        parser.error("each stage needs at least one step")
    torch.set_flush_denormal(True)  # sharp attention makes many, and they slow a CPU down
    train(arguments.folder, stages, arguments.device)


if __name__ == "__main__":
    main()
