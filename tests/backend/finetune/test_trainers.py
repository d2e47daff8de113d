"""The switched model under Trainer and TRL's trainers, and on its way to serving."""

import math

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

from dsa_backend import finetune
from dsa_backend.offline import Generator, Sampling
from dsa_backend.offline.small_model import build_tokenizer, save_model
from tests.backend.finetune import stock
from tests.backend.finetune.stock import tiny_model
from tests.backend.finetune.trainers import ONE_STEP, QUIET, cross_entropy, step_gradients

EXAMPLES = stock.examples([21, 5, 14, 30])
STAGES = ["warmup", "sparse"]
IN_FOURS = ONE_STEP | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}


def _trainer(model, examples, folder, trainer=Trainer, loss=None, collator=None, **options):
    arguments = TrainingArguments(folder, **QUIET | options)
    collator = collator or DataCollatorWithFlattening()
    return trainer(model, arguments, collator, examples, examples, compute_loss_func=loss)


@pytest.mark.parametrize("stage", STAGES)
def test_accumulated_steps_equal_one_large_batch(stage, tmp_path):
    judge = stock.judge("deepseek_v32", stage)
    language, indexer = stock.losses(judge, EXAMPLES)
    loss = indexer if stage == "warmup" else language + indexer

    model = tiny_model()
    stock.enable_unrounded(model, stage=stage)
    trainer = _trainer(model, EXAMPLES, tmp_path, **IN_FOURS)
    evaluated = trainer.evaluate()["eval_loss"]
    assert evaluated == pytest.approx((indexer if stage == "warmup" else language).item(), 1e-5)
    stock.assert_same(step_gradients(trainer), stock.gradients(judge, loss))
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(loss.item(), 1e-5)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("way", ["compute_loss_func", "label smoothing"])
@pytest.mark.stock_comparison
def test_a_loss_from_the_logits_gives_the_indexers_the_same_gradient(way, stage, tmp_path):
    model, expected = tiny_model(), stock.expected_gradients("deepseek_v32", stage, EXAMPLES)
    stock.enable_unrounded(model, stage=stage)
    options = {"label_smoothing_factor": 0.1} if "smoothing" in way else {"loss": cross_entropy}
    actual = step_gradients(_trainer(model, EXAMPLES, tmp_path, **IN_FOURS, **options))
    assert actual.keys() == expected.keys()
    if "smoothing" in way:
        actual, expected = stock.of_indexers(actual), stock.of_indexers(expected)
    stock.assert_same(actual, expected)


@pytest.mark.parametrize(
    ("family", "stage", "options"),
    [
        ("deepseek_v32", "sparse", {}),
        ("glm_moe_dsa", "sparse", {"padding_free": True, "max_length": None}),
        ("deepseek_v4", "warmup", {}),  # TRL adds the loss that balances its experts
    ],
)
def test_trl_sft_gives_the_gradient_of_one_large_batch(family, stage, options, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model = tiny_model(family)
    stock.enable_unrounded(model, stage=stage)
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(tmp_path, bf16=False, **QUIET | ONE_STEP | batches | options),
        train_dataset=datasets.Dataset.from_list(EXAMPLES),
        processing_class=build_tokenizer(),
    )
    stock.assert_same(step_gradients(trainer), stock.expected_gradients(family, stage, EXAMPLES))


@pytest.mark.parametrize(
    ("method", "stage", "lora"),
    [("DPO", "sparse", False), ("DPO", "warmup", True), ("GRPO", "sparse", True)],
)
def test_trl_preferences_and_rewards_train_the_indexers(method, stage, lora, tmp_path):
    """They count no tokens, so the indexers' loss is the mean of the accumulated passes'."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folder = save_model(tiny_model(), tmp_path / "base")

    def load():
        model = AutoModelForCausalLM.from_pretrained(folder)
        model = stock.with_lora(model) if lora else model
        return model, finetune.enable(model, stage=stage)

    rows = [
        {"prompt": "Some words " * n, "chosen": "yes", "rejected": "no!!"} for n in (1, 2, 3, 4)
    ]
    options = QUIET | ONE_STEP | {"bf16": False, "per_device_train_batch_size": 2}
    options |= {"gradient_accumulation_steps": 2}
    arguments = {"train_dataset": datasets.Dataset.from_list(rows)}
    if method == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 4}
        arguments["reward_funcs"] = lambda completion_ids, **_: [
            ids[0] / 9 for ids in completion_ids
        ]
    (model, _), passes = load(), []

    def record(decoder, args, kwargs):
        if torch.is_grad_enabled():
            passes.append((kwargs["input_ids"], kwargs["attention_mask"]))

    decoder = (model.get_base_model() if lora else model).model
    decoder.register_forward_pre_hook(record, with_kwargs=True, prepend=True)
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=getattr(trl, f"{method}Config")(tmp_path, **options),
        processing_class=build_tokenizer(),
        **arguments,
    )
    actual = step_gradients(trainer)
    if method == "DPO" and not lora:  # TRL's own copy of the model must select as the policy does
        assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(math.log(2), 1e-5)

    judge, training = load()
    assert len(passes) == 2
    for ids, mask in passes:
        judge(ids, mask)
        (training.indexer_loss / 2).backward()
    stock.assert_same(stock.of_indexers(actual), stock.of_indexers(stock.gradients(judge)))
    others = [gradient for name, gradient in actual.items() if ".indexer." not in name]
    assert others == [] if stage == "warmup" else others and all(map(torch.any, others))


def _with_indices(examples):
    """Each token attends to itself and to the first few, for both indexers."""
    return [
        example | {"dsa_indices": [[[t, *range(n)]] * 2 for t in range(len(example["labels"]))]}
        for n, example in enumerate(examples)
    ]


def test_a_column_of_indices_is_replayed(tmp_path):
    examples, judge, model = _with_indices(EXAMPLES), tiny_model(), tiny_model()
    items = sum(label != -100 for example in examples for label in example["labels"])
    finetune.enable(judge)
    for example in examples:
        inputs = {name: torch.tensor([value]) for name, value in example.items()}
        judge(**inputs, num_items_in_batch=items).loss.backward()
    finetune.enable(model)
    options = ONE_STEP | {"collator": finetune.ReplayCollator(), "remove_unused_columns": False}
    trainer = _trainer(model, examples, tmp_path, **options)
    stock.assert_same(step_gradients(trainer), stock.gradients(judge))
    with pytest.raises(ValueError, match=r"5 tokens needs dsa_indices \[5, indexers, K\]"):
        finetune.ReplayCollator()([examples[0], EXAMPLES[1]])


@pytest.mark.parametrize("remove", [False, True])
@pytest.mark.parametrize("container", ["list", "Dataset", "IterableDataset"])
def test_a_column_of_indices_that_is_dropped_is_an_error(container, remove, tmp_path):
    examples, model = _with_indices(EXAMPLES), tiny_model()
    if container != "list":
        examples = pytest.importorskip("datasets").Dataset.from_list(examples)
        examples = examples if container == "Dataset" else examples.to_iterable_dataset()
    finetune.enable(model)
    with pytest.raises(ValueError, match="dsa_indices, but they did not reach the model"):
        _trainer(model, examples, tmp_path, remove_unused_columns=remove, **ONE_STEP).train()


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_train_merge_save_and_generate(family, tmp_path):
    tokenizer = build_tokenizer()
    prompt, answer = "The code word is", " kestrel"
    ids = tokenizer(prompt + answer).input_ids
    examples = [{"input_ids": ids, "labels": ids}]
    base = save_model(tiny_model(family), tmp_path / "base")
    model = stock.with_lora(AutoModelForCausalLM.from_pretrained(base), r=8)

    class LoggingTrainer(Trainer):
        def log(self, logs, *args, **kwargs):
            super().log(logs | {"indexer_loss": training.indexer_loss.item()}, *args, **kwargs)

    options = {"trainer": LoggingTrainer, "learning_rate": 1e-2, "logging_steps": 1}
    training = finetune.enable(model, stage="warmup")
    warmup = _trainer(model, examples, tmp_path, max_steps=8, **options)
    warmup.train()
    history = [entry["indexer_loss"] for entry in warmup.state.log_history]
    assert history[-1] < 0.5 * history[0]

    finetune.enable(model, stage="sparse")
    options |= {"bf16": True, "gradient_checkpointing": True}
    _trainer(model, examples, tmp_path, max_steps=25, **options).train()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")

    def complete(folder):
        with Generator(folder, engine="embedded", max_model_len=64) as generator:
            sampling = Sampling(max_tokens=len(answer))
            return generator.generate([prompt], sampling, progress=False)[0].text

    assert complete(tmp_path / "merged") == answer
    assert complete(base) != answer
