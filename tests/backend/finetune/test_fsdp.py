"""Two real CPU ranks shard a switched model with FSDP2."""

import itertools

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dsa_backend import finetune
from tests.backend.finetune import stock
from tests.ranks import run_ranks

CASES = [
    *itertools.product(["glm_moe_dsa"], ["warmup", "sparse"], [False, True]),
    *itertools.product(["deepseek_v4"], ["warmup", "sparse"], [True]),
]
EXAMPLES = stock.examples([21, 5, 14, 11])


def _sharded_gradients():
    mesh = init_device_mesh("cpu", (2,))
    labelled = sum(label != -100 for example in EXAMPLES for label in example["labels"])
    results = []
    for family, stage, lora in CASES:
        model = base = stock.tiny_model(family)
        if lora:
            base.gradient_checkpointing_enable()
            model = stock.with_lora(base)
        finetune.enable(model, stage=stage)
        for module in [*base.model.layers, model]:
            fully_shard(module, mesh=mesh)
        for example in EXAMPLES[dist.get_rank() :: 2]:
            # FSDP averages over the ranks.
            (2 * model(**stock.padded([example]), num_items_in_batch=labelled).loss).backward()
        results.append({name: part.full_tensor() for name, part in stock.gradients(model).items()})
    return results


def test_gradients_equal_those_of_one_process(tmp_path):
    results, _ = run_ranks(_sharded_gradients, tmp_path)
    for (family, stage, lora), actual in zip(CASES, results, strict=True):
        judge = stock.judge(family, stage)
        judge = stock.with_lora(judge) if lora else judge
        language, indexer = stock.losses(judge, EXAMPLES)
        loss = indexer if stage == "warmup" else language + indexer
        stock.assert_same(actual, stock.gradients(judge, loss))
