"""Two real CPU ranks train a switched model with FSDP2, with DDP, and with `Trainer`."""

import functools
import itertools
import os
import tempfile

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from tests.backend.finetune import stock
from tests.backend.finetune.trainers import ONE_STEP, QUIET, cross_entropy, step_gradients
from tests.ranks import run_ranks

STAGES = ["warmup", "sparse"]
# The family, the stage, whether it has LoRA and checkpointing, and whether the loss is from logits.
FSDP_CASES = [
    *itertools.product(["glm_moe_dsa"], STAGES, [False, True], [False]),
    *itertools.product(["deepseek_v4"], STAGES, [True], [False]),
    *itertools.product(["glm_moe_dsa"], STAGES, [False], [True]),
]
# The family, DDP's options, checkpointing's `use_reentrant`, and whether the loss is from logits.
DDP_CASES = [
    ("glm_moe_dsa", {}, None, False),
    ("glm_moe_dsa", {"find_unused_parameters": True}, False, True),
    ("deepseek_v4", {"gradient_as_bucket_view": True}, True, True),
]
DDP_STAGES = [{"stage": "warmup"}, {"indexer_loss_weight": 0}, {"stage": "sparse"}]
EXAMPLES = stock.examples([21, 5, 14, 11])
ITEMS = sum(label != -100 for example in EXAMPLES for label in example["labels"])


def _accumulate(model, own_loss):
    model.zero_grad()
    for example in EXAMPLES[dist.get_rank() :: 2]:
        batch = stock.padded([example])
        labels = batch.pop("labels") if own_loss else None
        output = model(**batch, num_items_in_batch=ITEMS)
        loss = cross_entropy(output, labels, ITEMS) if own_loss else output.loss
        (2 * loss).backward()  # the ranks' gradients are averaged


def _with_fsdp(family, stage, lora, own_loss):
    model = base = stock.tiny_model(family)
    if lora:
        base.gradient_checkpointing_enable()
        model = stock.with_lora(base)
    stock.enable_unrounded(model, stage=stage)
    mesh = init_device_mesh("cpu", (2,))
    for module in [*base.model.layers, model]:
        fully_shard(module, mesh=mesh)
    _accumulate(model, own_loss)
    return {name: part.full_tensor() for name, part in stock.gradients(model).items()}


def _with_ddp(family, options, reentrant, own_loss):
    """One wrapper serves every stage."""
    model, results = stock.tiny_model(family), []
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock.enable_unrounded(model, stage="warmup")
    wrapped = DistributedDataParallel(model, **options)
    for stage in DDP_STAGES:
        stock.enable_unrounded(model, **stage)
        _accumulate(wrapped, own_loss)
        results.append(stock.gradients(model))
    return results


def _with_trainer(stage):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    model = stock.tiny_model("glm_moe_dsa")
    stock.enable_unrounded(model, stage=stage)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, gradient_checkpointing=True, **QUIET | ONE_STEP | options
        )
        collator = DataCollatorWithFlattening()
        trainer = Trainer(model, arguments, collator, EXAMPLES, compute_loss_func=cross_entropy)
        gradients = step_gradients(trainer)
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    return gradients


def _train():
    return {
        "fsdp": [_with_fsdp(*case) for case in FSDP_CASES],
        "ddp": [_with_ddp(*case) for case in DDP_CASES],
        "trainer": [_with_trainer(stage) for stage in STAGES],
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(_train, tmp_path_factory.mktemp("ranks"))[0]


@functools.cache
def _expected(family, stage, lora=False):
    adapt = {"adapt": stock.with_lora} if lora else {}
    return stock.expected_gradients(family, stage, EXAMPLES, **adapt)


def test_fsdp_gives_the_gradients_of_one_process(results):
    for (family, stage, lora, _), actual in zip(FSDP_CASES, results["fsdp"], strict=True):
        stock.assert_same(actual, _expected(family, stage, lora))


def test_ddp_gives_them_in_every_stage_and_none_to_idle_parameters(results):
    for (family, *_), (warmup, unweighted, sparse) in zip(DDP_CASES, results["ddp"], strict=True):
        stock.assert_same(warmup, _expected(family, "warmup"))
        expected = _expected(family, "sparse")
        stock.assert_same(sparse, expected)
        stock.assert_same(unweighted, {n: g for n, g in expected.items() if ".indexer." not in n})


def test_trainer_gives_them_for_a_loss_from_the_logits(results):
    for stage, actual in zip(STAGES, results["trainer"], strict=True):
        stock.assert_same(actual, _expected("glm_moe_dsa", stage))
