"""Converted models, against the stock model with a mask in each layer."""

import contextlib
import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from dsa_backend import finetune
from tests.backend.finetune import stock
from tests.backend.finetune.stock import assert_same, gradients, of_indexers
from tests.backend.models import tiny

TOP_K = 6
EXAMPLES = stock.examples()
FULL_LAYERS = (0, 2)  # layer 1 shares


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        return tiny.save_converted(tmp_path_factory.mktemp(family) / "model", family, top_k=TOP_K)

    return save


def _load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()


class Judge:
    """The dense original, beside indexers that follow the format's description."""

    def __init__(self, folder, choose):
        self.model, self._choose = _load(f"{folder}-dense"), choose
        self.model.set_attn_implementation("eager")
        weights = load_file(folder / "indexers.safetensors")
        self.indexers = {name: weight.float().requires_grad_() for name, weight in weights.items()}
        for layer in self.model.model.layers:
            layer.self_attn.register_forward_pre_hook(self._mask, with_kwargs=True)
            layer.self_attn.register_forward_hook(self._diverge)

    def run(self, stage):
        """Return the loss of `EXAMPLES` and its gradients."""
        total = count = 0
        for example in EXAMPLES:
            ids, labels = (torch.tensor(example[name]) for name in ("input_ids", "labels"))
            self._divergences = []
            logits = self.model(ids[None], use_cache=False).logits[0, :-1]
            losses = torch.stack(self._divergences).mean(0)[:-1]
            if stage == "sparse":
                losses += torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")
            total += losses[labels[1:] != -100].sum()
            count += (labels[1:] != -100).sum()
        own = gradients(self.model, total / count)
        return (total / count).detach(), own | {n: w.grad for n, w in self.indexers.items()}

    def _mask(self, module, args, kwargs):
        if module.layer_idx in FULL_LAYERS:
            self._scores = self._score(module.layer_idx, **kwargs)
            self._kept = self._choose(self._scores.detach()).tril()
        return args, kwargs | {"attention_mask": torch.where(self._kept, 0, -torch.inf)[None, None]}

    def _diverge(self, module, args, output):
        if module.layer_idx in FULL_LAYERS:
            target, hidden = output[1][0].detach().mean(0), ~self._kept
            log_p = self._scores.masked_fill(hidden, -torch.inf).log_softmax(1)
            self._divergences.append(
                (target.xlogy(target) - target * log_p.masked_fill(hidden, 0)).sum(1)
            )

    def _score(self, layer, hidden_states, position_embeddings, **_):
        matrix, gain, bias = (
            self.indexers[f"model.layers.{layer}.self_attn.indexer.{name}"]
            for name in ("proj.weight", "k_norm.weight", "k_norm.bias")
        )
        q, key, weights = (hidden_states[0].detach() @ matrix.T).split([1024, 128, 8], 1)
        x = torch.cat([q, torch.layer_norm(key, (128,), gain, bias, 1e-6)], 1).view(-1, 9, 128)
        cos, sin = (a[0, :, None, :: a.shape[2] // 64] for a in position_embeddings)
        turned = x[..., :64] * cos + torch.cat([-x[..., 32:64], x[..., :32]], 2) * sin
        x = torch.cat([turned, x[..., 64:]], 2)
        return torch.einsum("th,ths->ts", weights / 32, (x[:, :8] @ x[:, 8].T).relu())


def _everything(scores):
    return torch.ones_like(scores, dtype=torch.bool)


def _best(scores):
    scores = scores.masked_fill(~_everything(scores).tril(), -torch.inf)
    return scores.argsort(dim=1, descending=True, stable=True).argsort(1) < TOP_K


def _assert_matches(model, batch, expected):
    loss = model(**batch).loss
    torch.testing.assert_close(loss.detach(), expected[0])
    assert_same(gradients(model, loss), expected[1])


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.stock_comparison
def test_loss_and_gradients_match(folder_of, family, stage):
    folder = folder_of(family)
    expected = Judge(folder, _everything if stage == "warmup" else _best).run(stage)
    model = _load(folder)
    stock.enable_unrounded(model, stage=stage)
    _assert_matches(model, stock.padded(EXAMPLES, "left"), expected)
    model.gradient_checkpointing_enable({"use_reentrant": family.startswith("qwen3")})
    _assert_matches(model, DataCollatorWithFlattening()(EXAMPLES), expected)


def test_indices_replace_the_selection(folder_of):
    def latest(scores):
        return _everything(scores).triu(-2)

    examples = [
        e | {"dsa_indices": [[[t, -1, t - 2, t + 1, t - 1]] * 2 for t in range(len(e["labels"]))]}
        for e in EXAMPLES
    ]
    model = _load(folder_of("llama"))
    finetune.enable(model)
    expected = Judge(folder_of("llama"), latest).run("sparse")
    _assert_matches(model, finetune.ReplayCollator()(examples), expected)


@pytest.mark.stock_comparison
def test_tuning_with_lora_saves_a_model_that_loads_as_it_trained(folder_of, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(_load(folder_of("qwen3")), LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    batch = stock.padded(EXAMPLES[:1])
    for stage in ("warmup", "sparse"):
        finetune.enable(model, stage=stage)
        history = []
        for _ in range(8):
            history.append(model(**batch).loss)
            trained = gradients(model, history[-1])
            optimizer.step()
        assert history[-1] < 0.9 * history[0]
        assert len(of_indexers(trained)) == 4 and (len(trained) == 4) == (stage == "warmup")

    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    prompts = {name: x for name, x in stock.padded(EXAMPLES, "left").items() if name != "labels"}
    expected = model.eval().generate(**prompts, **options)
    model.merge_and_unload().save_pretrained(tmp_path)
    actual = _load(tmp_path).eval().generate(**prompts, **options)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_bf16_is_as_close_as_transformers(runner, folder_of, stage, autocast):
    """Top-k covers these texts, so rounding swaps no keys."""
    folder, device = folder_of("qwen3"), runner.device
    exact = Judge(folder, _everything).run(stage)[1]
    rounded = Judge(folder, _everything)
    with torch.autocast("cpu", torch.bfloat16):
        theirs = rounded.run(stage)[1]
    model = _load(folder, torch.float32 if autocast else torch.bfloat16).to(device)
    model.config.index_topk = 64
    finetune.enable(model, stage=stage)
    batch = {name: value.to(device) for name, value in stock.padded(EXAMPLES).items()}
    with torch.autocast(device.type, torch.bfloat16) if autocast else contextlib.nullcontext():
        loss = model(**batch).loss
    ours = gradients(model, loss)
    assert ours.keys() == exact.keys()
    for names in filter(None, (of_indexers(exact).keys(), exact.keys() - of_indexers(exact))):
        truth, actual, stocks = (
            torch.cat([g[name].float().flatten().cpu() for name in names])
            for g in (exact, ours, theirs)
        )
        assert (actual - truth).norm() <= 2 * (stocks - truth).norm() < 0.2 * truth.norm()
