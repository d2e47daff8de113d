"""The switched model under Trainer, and on its way to serving."""

import pytest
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

QUIET = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def _trainer(model, examples, folder, trainer=Trainer, **options):
    arguments = TrainingArguments(folder, lr_scheduler_type="constant", **QUIET | options)
    return trainer(model, arguments, DataCollatorWithFlattening(), examples, examples)


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_accumulated_steps_equal_one_large_batch(stage, tmp_path):
    examples = stock.examples([21, 5, 14, 30])
    judge = stock.judge("deepseek_v32", stage)
    language, indexer = stock.losses(judge, examples)
    loss = indexer if stage == "warmup" else language + indexer

    model = tiny_model()
    finetune.enable(model, stage=stage)
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    trainer = _trainer(model, examples, tmp_path, **step, **batches)
    evaluated = trainer.evaluate()["eval_loss"]
    assert evaluated == pytest.approx((indexer if stage == "warmup" else language).item(), 1e-5)
    assert trainer.train().training_loss == pytest.approx(loss.item(), 1e-5)

    trained = dict(model.named_parameters())
    changes = {name: (before - trained[name]).detach() for name, before in judge.named_parameters()}
    changes = {name: change for name, change in changes.items() if change.any()}
    stock.assert_same(changes, stock.gradients(judge, loss))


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

    finetune.enable(model, stage="sparse", fp8_indexer=True)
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
