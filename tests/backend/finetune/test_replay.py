"""Selections that one pass records, and that another replays in any layout and trainer."""

from unittest import mock

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

import dsa_kernels
from dsa_backend import finetune
from dsa_backend.offline.small_model import build_tokenizer
from dsa_backend.selections import Selections
from tests.backend.finetune import stock
from tests.backend.finetune.stock import FAMILIES, tiny_model
from tests.backend.finetune.trainers import ONE_STEP, QUIET, step_gradients
from tests.backend.models import tiny

EXAMPLES = stock.examples([33, 5, 26, 30])
LAYOUTS = {
    "right": stock.padded,
    "left": lambda examples: stock.padded(examples, "left"),
    "packed": DataCollatorWithFlattening(),
}


def contrary(family="deepseek_v32"):
    """Its indexers prefer the lowest scores, and all else is as in `tiny_model`."""
    model = tiny_model(family)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("weights_proj.weight"):
                weight.neg_()
    return model, finetune.enable(model, indexer_loss_weight=0)


def roll_out(examples, family="deepseek_v32"):
    """As an engine does, it leaves out each last token."""
    model, training = contrary(family)
    with torch.no_grad(), training.record() as recorded:
        model(**stock.padded([{k: v[:-1] for k, v in e.items()} for e in examples], "left"))
    return recorded


def learner(family="deepseek_v32"):
    model = tiny_model(family)
    return model, finetune.enable(model, indexer_loss_weight=0)


def gradients_of(model, batch):
    return stock.gradients(model, model(**batch).loss)


@pytest.fixture(scope="module")
def expected():
    return gradients_of(contrary()[0], stock.padded(EXAMPLES))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selections")
    for number, selections in enumerate(roll_out(EXAMPLES)):
        selections.save(folder / str(number))
    return [e | {"dsa_indices": str(folder / str(n))} for n, e in enumerate(EXAMPLES)]


@pytest.mark.parametrize(("family", "layout"), [*zip(FAMILIES, LAYOUTS, strict=True)])
def test_a_replay_gives_the_recorded_models_gradients(family, layout):
    recorded, batch = roll_out(EXAMPLES, family), LAYOUTS[layout](EXAMPLES)
    (model, training), judge = learner(family), contrary(family)[0]
    assert (model(**batch).loss - judge(**batch).loss).abs() > 1e-3
    model.gradient_checkpointing_enable()
    with training.record() as again:
        actual = gradients_of(model, batch | {"dsa_indices": recorded[::-1]})
    stock.assert_same(actual, gradients_of(judge, batch))
    for old, new in zip(recorded, again, strict=True):
        assert all(new.indices(layer)[:-1].equal(old.indices(layer)) for layer in old.layers)
        # The last token has no list, and selects.
        counts = (new.indices(new.layers[0]) >= 0).sum(1)
        assert counts[-1] >= counts[-2] > 0


def test_recorded_lists_mean_what_a_tensor_of_indices_does():
    (model, training), batch = learner(), LAYOUTS["packed"](EXAMPLES)
    with training.record() as recorded:
        logits = model(**batch).logits
    lists = [torch.stack([one.indices(n) for n in one.layers], 1) for one in recorded]
    replayed = contrary()[0](**batch, dsa_indices=torch.cat(lists)[None]).logits
    torch.testing.assert_close(replayed, logits)


def test_a_sequence_that_was_cut_short_is_replayed():
    ids = torch.tensor([EXAMPLES[0]["input_ids"][:20]])
    logits = learner()[0](ids, dsa_indices=roll_out(EXAMPLES)).logits
    torch.testing.assert_close(logits, contrary()[0](ids).logits)


def test_what_cannot_be_replayed_or_recorded_is_refused():
    (model, training), recorded = learner(), roll_out(EXAMPLES[:1])
    ids = torch.tensor([EXAMPLES[0]["input_ids"]])
    for other in (ids.roll(1), torch.cat([ids, ids[:, :1]], 1)):
        with pytest.raises(ValueError, match="none of the 1 selections was made for the tokens"):
            model(other, dsa_indices=recorded)
    with pytest.raises(ValueError, match="another model's"):
        model(ids, dsa_indices=roll_out(EXAMPLES[:1], "glm_moe_dsa"))
    with pytest.raises(ValueError, match="need input_ids"):
        model(inputs_embeds=model.model.embed_tokens(ids), dsa_indices=recorded)
    with training.record(), pytest.raises(ValueError, match="cannot follow cached tokens"):
        model.generate(ids, max_new_tokens=2, min_new_tokens=2)
    with training.record(), pytest.raises(ValueError, match="as a tensor cannot be recorded"):
        model(ids, dsa_indices=torch.zeros(1, 33, 2, 1, dtype=torch.int32))
    with pytest.raises(TypeError, match="not NoneType"):
        finetune.ReplayCollator()([EXAMPLES[0] | {"dsa_indices": recorded[0]}, EXAMPLES[1]])


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "llama"])
def test_every_attention_call_is_batch_invariant_if_asked(family, tmp_path):
    if family == "llama":
        folder = tiny.save_converted(tmp_path / "model", dtype=torch.float32)
        model, name = AutoModelForCausalLM.from_pretrained(folder), "gqa_sparse_attention"
    else:
        model, name = tiny_model(family), "sparse_attention"
    for asked in (True, False):
        finetune.enable(model, indexer_loss_weight=0, batch_invariant=asked)
        with mock.patch.object(dsa_kernels, name, wraps=getattr(dsa_kernels, name)) as attend:
            model(**stock.padded(EXAMPLES[1:2]))
        flags = [call.kwargs["batch_invariant"] for call in attend.call_args_list]
        assert flags == [asked] * model.config.num_hidden_layers
    with pytest.raises(ValueError, match="batch_invariant needs the sparse stage"):
        finetune.enable(model, stage="warmup", batch_invariant=True)


def padding_collator(side):
    tokenizer = build_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    return DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)


@pytest.mark.parametrize("column", ["path", "Selections", "tensor"])
@pytest.mark.parametrize("side", [None, "left"])
def test_trainer_replays_a_column(side, column, dataset, expected, tmp_path):
    if column != "path":
        dataset = [e | {"dsa_indices": Selections.load(e["dsa_indices"])} for e in dataset]
    for example in dataset if column == "tensor" else ():
        one = example["dsa_indices"]
        lists = torch.stack([one.indices(layer) for layer in one.layers], 1)
        example["dsa_indices"] = torch.cat([lists, lists[-1:]])
    arguments = TrainingArguments(tmp_path, remove_unused_columns=False, **QUIET | ONE_STEP)
    collator = finetune.ReplayCollator(side and padding_collator(side))
    stock.assert_same(step_gradients(Trainer(learner()[0], arguments, collator, dataset)), expected)


def test_trainer_replays_an_iterable_dataset_from_a_loaders_worker(dataset, expected, tmp_path):
    stream = pytest.importorskip("datasets").Dataset.from_list(dataset).to_iterable_dataset()
    options = {"accelerator_config": {"dispatch_batches": False}, "dataloader_num_workers": 1}
    arguments = TrainingArguments(
        tmp_path, remove_unused_columns=False, **QUIET | ONE_STEP | options
    )
    trainer = Trainer(learner()[0], arguments, finetune.ReplayCollator(), stream)
    stock.assert_same(step_gradients(trainer), expected)


@pytest.mark.parametrize(
    "options", [{}, {"padding_free": True, "max_length": None}, {"packing": True, "max_length": 64}]
)
def test_trl_sft_replays(options, dataset, expected, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, training = learner()
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            tmp_path, bf16=False, remove_unused_columns=False, **QUIET | ONE_STEP | options
        ),
        train_dataset=datasets.Dataset.from_list(dataset),
        processing_class=build_tokenizer(),
    )
    if "packing" in options:  # which keeps no column but the tokens and labels
        training.replay(example["dsa_indices"] for example in dataset)
    else:
        trainer.data_collator = finetune.ReplayCollator(trainer.data_collator)
    stock.assert_same(step_gradients(trainer), expected)


def test_trl_grpo_replays_what_its_rollout_function_hands_over(tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    texts, recorded = [example["input_ids"] for example in EXAMPLES], roll_out(EXAMPLES)

    def gradients(model, training, selections):
        def rollout(prompts, trainer):
            training.replay(selections)
            ends = [len(text) // 3 for text in texts]
            return {
                "prompt_ids": [text[:end] for text, end in zip(texts, ends, strict=True)],
                "completion_ids": [text[end:] for text, end in zip(texts, ends, strict=True)],
                "logprobs": None,
            }

        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        trainer = trl.GRPOTrainer(
            model,
            lambda completion_ids, **_: [float(len(ids)) for ids in completion_ids],
            trl.GRPOConfig(tmp_path, bf16=False, num_generations=2, **QUIET | ONE_STEP | options),
            datasets.Dataset.from_list([{"prompt": "a"}, {"prompt": "b"}]),
            processing_class=build_tokenizer(),
            rollout_func=rollout,
        )
        return step_gradients(trainer)

    stock.assert_same(gradients(*learner(), recorded), gradients(*contrary(), None))
