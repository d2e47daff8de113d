"""The indexers learn from any backward pass, and a stage trains nothing else than it should."""

import functools

import pytest
import torch
from accelerate import Accelerator

from dsa_backend import finetune
from tests.backend.finetune import stock
from tests.backend.finetune.stock import assert_same, gradients, of_indexers, tiny_model

IDS = torch.tensor([stock.examples([20])[0]["input_ids"]])
OUTPUTS = {
    "logits": lambda model: model(IDS).logits,
    "logits beside a loss": lambda model: model(IDS, labels=IDS).logits,
    "a tuple": lambda model: model.model(IDS, return_dict=False)[0],
    "hidden_states": lambda model: model(IDS, output_hidden_states=True).hidden_states[-1],
    "the head's weight": lambda model: model.model(IDS)[0] @ model.lm_head.weight.T,
    "changed in place": lambda model: model.model(IDS)[0].mul_(2),
}


@functools.cache
def _indexer_gradients(family, stage):
    """Of the mean over all tokens. A last one that is only predicted makes the judge count them."""
    longer = [*IDS[0].tolist(), 0]
    judge = stock.judge(family, stage)
    return gradients(judge, stock.losses(judge, [{"input_ids": longer, "labels": longer}])[1])


def _expected(family, stage, factor, output=OUTPUTS["logits"]):
    judge = tiny_model(family)
    own = {} if stage == "warmup" else gradients(judge, output(judge).sin().mean())
    return own | {name: factor * g for name, g in _indexer_gradients(family, stage).items()}


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_any_backward_pass_adds_the_mean(family, stage):
    model = tiny_model(family)
    training = stock.enable_unrounded(model, stage=stage, indexer_loss_weight=0.5)
    for name, output in OUTPUTS.items():
        loss = output(model).sin().mean()
        assert training.indexer_loss.item() > 0, f"logging it must change nothing for {name}"
        assert_same(gradients(model, loss), _expected(family, stage, 0.5, output))


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_a_term_added_by_hand_replaces_the_automatic_one(stage):
    model = tiny_model()
    training = stock.enable_unrounded(model, stage=stage, accumulation_steps=4)
    loss = model(IDS).logits.sin().mean() + 3 * training.indexer_loss
    assert_same(gradients(model, loss), _expected("deepseek_v32", stage, 3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_on_an_earlier_layer_trains_the_indexers_that_it_passes(reentrant):
    model, outputs = tiny_model(), []
    stock.enable_unrounded(model, stage="warmup")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    model.model.layers[1].gradient_checkpointing = False
    model(IDS)
    expected = _indexer_gradients("deepseek_v32", "warmup")
    expected = {name: gradient for name, gradient in expected.items() if "layers.0" in name}
    assert_same(gradients(model, outputs[0].sum()), expected)


@pytest.mark.parametrize("loop", ["by hand", "accelerate"])
def test_accumulated_passes_are_averaged(loop):
    model = tiny_model()
    if loop == "accelerate":
        stock.enable_unrounded(model)
        backward = Accelerator(gradient_accumulation_steps=3, cpu=True).backward
    else:
        stock.enable_unrounded(model, accumulation_steps=3)
    for _ in range(3):
        loss = model(IDS).logits.sin().mean()
        backward(loss) if loop == "accelerate" else (loss / 3).backward()
    assert_same(gradients(model), _expected("deepseek_v32", "sparse", 1))


def test_the_warm_up_trains_no_router():
    model = tiny_model("deepseek_v4")
    stock.enable_unrounded(model, stage="warmup")
    output = model(IDS, output_router_logits=True)
    loss = output.logits.sin().mean() + output.aux_loss
    assert_same(gradients(model, loss), _indexer_gradients("deepseek_v4", "warmup"))


def test_a_freeze_for_the_warm_up_ends_with_it():
    model = tiny_model()
    model.lm_head.requires_grad_(False)
    finetune.enable(model, stage="warmup")
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= ".indexer." in name
    finetune.enable(model, stage="warmup")
    finetune.enable(model, stage="sparse")
    assert [n for n, p in model.named_parameters() if not p.requires_grad] == ["lm_head.weight"]


def test_a_model_that_adapters_froze_stays_frozen():
    model = tiny_model()
    finetune.enable(model, stage="warmup")
    model = stock.with_lora(model, target_modules=["wk"])
    finetune.enable(model, stage="sparse")
    trained = gradients(model, model(IDS, labels=IDS).loss)
    assert trained and trained.keys() == of_indexers(trained).keys()
