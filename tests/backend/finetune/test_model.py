"""A switched model against the same model as transformers wrote it."""

import copy
import functools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening

import dsa_kernels
from dsa_backend import finetune
from dsa_backend.finetune import compressed_attention, step
from tests.backend.finetune import stock
from tests.backend.finetune.stock import FAMILIES, assert_same, gradients, tiny_model
from tests.backend.offline import oracle

STAGES = ["warmup", "sparse"]
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def _packed_and_padded(examples):
    rows = [DataCollatorWithFlattening()(part) for part in (examples[:1], examples[1:])]
    batch = stock.padded([{name: value[0].tolist() for name, value in r.items()} for r in rows])
    positions = [row["position_ids"][0] for row in rows]
    return batch | {"position_ids": torch.nn.utils.rnn.pad_sequence(positions, True)}


def _numbered(examples):
    batch = _packed_and_padded(examples)
    batch["attention_mask"] *= (batch.pop("position_ids") == 0).cumsum(1)
    return batch


COLLATORS = {
    "right": stock.padded,
    "left": lambda examples: stock.padded(examples, "left"),
    "packed": DataCollatorWithFlattening(),
    "cu_seqlens": DataCollatorWithFlattening(
        return_position_ids=False, return_flash_attn_kwargs=True
    ),
    "packed_and_padded": _packed_and_padded,
    "numbered": _numbered,
}


def _expected(family, stage, examples, weight=1.0, adapt=lambda model: model, **overrides):
    model = adapt(stock.judge(family, stage, **overrides))
    language, indexer = stock.losses(model, examples)
    loss = weight * indexer + (language if stage == "sparse" else 0)
    return loss.detach(), gradients(model, loss)


def _assert_matches(model, batch, expected):
    loss = model(**batch).loss
    torch.testing.assert_close(loss.detach(), expected[0])
    assert_same(gradients(model, loss), expected[1])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.stock_comparison
def test_loss_and_gradients_match_in_every_layout(family, stage):
    examples, overrides = stock.examples(), {"first_k_dense_replace": 1, "rope_parameters": YARN}
    expected = _expected(family, stage, examples, 0.5, **overrides)
    model = tiny_model(family, **overrides)
    stock.enable_unrounded(model, stage=stage, indexer_loss_weight=0.5)
    for name, collate in COLLATORS.items():
        try:
            _assert_matches(model, collate(examples), expected)
        except AssertionError as error:
            raise AssertionError(f"in the layout {name!r}") from error


@pytest.mark.parametrize(
    ("family", "stage"),
    [("glm_moe_dsa", "sparse"), ("deepseek_v4", "sparse"), ("deepseek_v4", "warmup")],
)
def test_long_batches_run_in_parts_with_the_same_result(family, stage, monkeypatch):
    monkeypatch.setattr(step, "_PART_TOKENS", 17)
    monkeypatch.setattr(compressed_attention, "_KEPT_SLOTS", 16)
    examples, model, widths = stock.examples(), tiny_model(family), [0]
    stock.enable_unrounded(model, stage=stage)

    def keep(tensor):
        if tensor.dtype == torch.int32 and tensor.ndim == 2:
            widths.append(tensor.shape[1])
        return tensor

    expected = _expected(family, stage, examples)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        _assert_matches(model, COLLATORS["packed"](examples), expected)
    assert max(widths) <= 16, "the lists of all visible entries were kept"


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("rival", ["window", "sink"])
def test_a_v4_head_that_reads_no_entries_does_not_teach_the_indexer(rival, stage):
    def with_deaf_head(model):
        attention = model.model.layers[0].self_attn
        with torch.no_grad():
            if rival == "sink":
                attention.sinks[0] = 60
            else:  # each token's query is its own key, which then outweighs every other
                attention.q_a_norm.weight.fill_(1)
                shared = torch.randn(512, 32, generator=torch.Generator().manual_seed(0)) / 32**0.5
                attention.kv_proj.weight.copy_(shared @ attention.q_a_proj.weight)
                attention.q_b_proj.weight[:512] = shared
        return model

    examples = stock.examples([30])
    expected = _expected("deepseek_v4", stage, examples, adapt=with_deaf_head, num_hidden_layers=1)
    model = with_deaf_head(tiny_model("deepseek_v4", num_hidden_layers=1))
    training = stock.enable_unrounded(model, stage=stage)
    _assert_matches(model, stock.padded(examples), expected)

    before = training.indexer_loss
    with torch.no_grad():  # this removes the head altogether
        model.model.layers[0].self_attn.sinks[0] = 1000
    model(**stock.padded(examples))
    torch.testing.assert_close(training.indexer_loss, before)


@pytest.mark.parametrize("stage", STAGES)
def test_v4_takes_texts_that_complete_no_block(stage):
    batch, model = stock.padded(stock.examples([3, 2])), tiny_model("deepseek_v4")
    logits = model(**batch).logits
    training = stock.enable_unrounded(model, stage=stage)
    output = model(**batch)
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(output.logits[real], logits[real], atol=1e-4, rtol=0)
    assert training.indexer_loss == 0
    assert all(gradient.isfinite().all() for gradient in gradients(model, output.loss).values())


@pytest.mark.parametrize("family", FAMILIES)
def test_without_the_indexer_loss_it_is_the_stock_model(family):
    batch, model = stock.padded(stock.examples()), tiny_model(family)
    loss = model(**batch).loss
    expected = loss.detach(), gradients(model, loss)
    before = copy.deepcopy(model.state_dict()), model.config.to_dict()
    training = stock.enable_unrounded(model, indexer_loss_weight=0)
    _assert_matches(model, batch, expected)
    assert training.indexer_loss is None
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert model.config.to_dict() == before[1]

    stock.enable_unrounded(model)
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).loss, expected[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_checkpointing_changes_nothing(family, stage, reentrant):
    examples, model = stock.examples(), tiny_model(family)
    stock.enable_unrounded(model, stage=stage)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    _assert_matches(model, stock.padded(examples), _expected(family, stage, examples))
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("family", "stage", "options"),
    [
        ("deepseek_v32", "sparse", {}),
        ("deepseek_v32", "warmup", {}),
        ("deepseek_v4", "sparse", {}),
        ("glm_moe_dsa", "sparse", {"use_dora": True}),
        ("glm_moe_dsa", "sparse", {"lora_bias": True, "target_modules": ["kv_b_proj", "wk"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_adapters_get_their_gradients(family, stage, options):
    examples = stock.examples()
    expected = _expected(family, stage, examples, adapt=lambda m: stock.with_lora(m, **options))
    v4 = family == "deepseek_v4"
    index_keys, keys = ("indexer.kv_proj", "compressor.kv_proj") if v4 else ("wk", "kv_b_proj")
    assert any(f"{index_keys}.lora_A" in name for name in expected[1])
    assert any(f"{keys}.lora_A" in name for name in expected[1]) == (stage == "sparse")

    adapted_first = stock.with_lora(tiny_model(family), **options)
    stock.enable_unrounded(adapted_first, stage=stage)
    _assert_matches(adapted_first, stock.padded(examples), expected)

    switched_first = tiny_model(family)
    stock.enable_unrounded(switched_first, stage=stage)
    _assert_matches(stock.with_lora(switched_first, **options), stock.padded(examples), expected)


def test_stages_follow_each_other_and_copies_are_independent():
    examples, model = stock.examples(), tiny_model()
    batch = stock.padded(examples)
    training = stock.enable_unrounded(model, stage="warmup")
    model(**batch)
    duplicate = copy.deepcopy(model)
    assert stock.enable_unrounded(model, stage="sparse") is training
    _assert_matches(model, batch, _expected("deepseek_v32", "sparse", examples))
    _assert_matches(duplicate, batch, _expected("deepseek_v32", "warmup", examples))


@pytest.mark.parametrize("family", FAMILIES)
def test_indices_from_a_rollout_replace_the_selection(family):
    examples, rollout = stock.examples([20, 20], seed=1), tiny_model(family)
    batch = stock.padded(examples)
    with torch.no_grad():
        oracle.select_the_lowest_scores(rollout)
    with stock.recorded_selections(rollout) as selections:
        loss = rollout(**batch).loss
    expected = loss.detach(), gradients(rollout, loss)
    # Short rows hold future positions, and the lists start with a gap.
    indices = torch.nn.functional.pad(torch.stack(selections, 2), (3, 0), value=-1)

    model, packed = tiny_model(family), COLLATORS["packed"](examples)
    stock.enable_unrounded(model, indexer_loss_weight=0)
    assert (model(**batch).loss - expected[0]).abs() > 1e-2
    _assert_matches(model, batch | {"dsa_indices": indices}, expected)
    _assert_matches(model, packed | {"dsa_indices": indices.flatten(0, 1)[None].long()}, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_by_default_it_selects_what_the_embedded_runner_does(family, monkeypatch):
    results = []

    def record(name):
        operator = getattr(dsa_kernels, name)

        def recording(*args, **kwargs):
            results.append(operator(*args, **kwargs))
            return results[-1]

        monkeypatch.setattr(dsa_kernels, name, recording)

    record("indexer_topk")
    record("paged_indexer_topk")
    model, (text,) = tiny_model(family, num_hidden_layers=1), oracle.random_tokens([100])
    with torch.no_grad():
        oracle.runner_log_probabilities(model, [text], torch.float32, decoded=2, step_tokens=64)
    served = torch.cat([selection.indices for selection in results])
    finetune.enable(model)
    model(torch.tensor([text]))
    assert torch.equal(results[-1].indices, served)
    # FP8 would round the keys differently if positions counted the padding.
    model(torch.tensor([[0] * 7 + text]), torch.tensor([[0] * 7 + [1] * 100]))
    assert torch.equal(results[-1].indices, served)
    stock.enable_unrounded(model)
    model(torch.tensor([text]))
    assert not torch.equal(results[-1].indices, served)


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(FAMILIES),
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 20)), min_size=2, max_size=4),
)
@torch.no_grad()
def test_each_numbered_sample_is_as_it_is_alone(family, gaps_and_lengths):
    model, mask = _switched(family), []
    for number, (gap, length) in enumerate(gaps_and_lengths, 1):
        mask += [0] * gap + [number] * length
    ids, mask = torch.tensor(oracle.random_tokens([len(mask)])), torch.tensor([mask])
    logits = model(ids, mask).logits
    for number in range(1, len(gaps_and_lengths) + 1):
        alone = model(ids[mask == number][None]).logits[0]
        torch.testing.assert_close(logits[mask == number], alone, atol=1e-4, rtol=0)


@functools.cache
def _switched(family):
    model = tiny_model(family)
    finetune.enable(model)
    return model


@pytest.mark.parametrize("interleave", [None, False])
def test_glm_is_saved_with_the_rotary_layout_that_it_trained_with(interleave, tmp_path):
    """transformers always interleaves, so the judge of the other layout has permuted channels."""
    model, judge = tiny_model("glm_moe_dsa"), tiny_model("glm_moe_dsa")
    del model.config.indexer_rope_interleave
    if interleave is False:
        model.config.indexer_rope_interleave = False
        order = torch.cat([torch.arange(64).view(2, 32).T.flatten(), torch.arange(64, 128)])
        for name, weight in stock.of_indexers(dict(judge.named_parameters())).items():
            if "weights_proj" not in name:
                weight.data = weight.data.unflatten(0, (-1, 128))[:, order].flatten(0, 1)
    texts = oracle.random_tokens([40])
    with torch.no_grad():
        expected = oracle.transformers_log_probabilities(judge, texts)
        served = oracle.runner_log_probabilities(
            model, texts, torch.float32, decoded=2, step_tokens=64, fp8_indexer=False
        )
        stock.enable_unrounded(model)
        trained = oracle.transformers_log_probabilities(model, texts)
    for actual in (served, trained):
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["indexer_rope_interleave"] is (interleave is None)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.stock_comparison
def test_generates_with_a_cache(family, beams):
    examples = stock.examples([6, 19])
    batch = stock.padded(examples, "left")
    del batch["labels"]
    options = {"max_new_tokens": 5, "num_beams": beams, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    model = tiny_model(family).eval()
    # One text at a time: transformers' V4 takes padding on the left into its blocks.
    texts = [torch.tensor([example["input_ids"]]) for example in examples]
    expected = [model.generate(text, **options, use_cache=False) for text in texts]
    stock.enable_unrounded(model)
    actual = model.generate(**batch, **options)
    assert torch.equal(actual.sequences[:, -5:], torch.cat([e.sequences[:, -5:] for e in expected]))
    logits = torch.cat([torch.stack(e.logits) for e in expected], 1)
    torch.testing.assert_close(torch.stack(actual.logits), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_nothing_grows_with_the_square_of_the_length(family, stage):
    length = 331  # a prime that is no other axis's size
    model = tiny_model(family, num_hidden_layers=1, num_attention_heads=2, index_n_heads=2)
    ids = torch.tensor(oracle.random_tokens([length]))

    class Squares(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.count += isinstance(result, torch.Tensor) and result.shape.count(length) > 1
            return result

    with Squares() as theirs:
        model(ids, labels=ids)
    stock.enable_unrounded(model, stage=stage)
    only_flash = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)
    with Squares() as ours, only_flash:
        model(ids, labels=ids)
    assert theirs.count > 0
    assert ours.count == 0


@pytest.mark.parametrize(
    ("family", "stage", "autocast"),
    [
        pytest.param("deepseek_v32", "sparse", False, marks=pytest.mark.small),
        pytest.param("deepseek_v4", "sparse", False, marks=pytest.mark.small),
        ("deepseek_v4", "warmup", True),
        ("glm_moe_dsa", "sparse", True),
        ("deepseek_v32", "warmup", True),
    ],
)
def test_bf16_is_as_close_as_transformers(runner, family, stage, autocast):
    top_k, lengths = runner.sized(gpu=(128, [700, 40, 300]), cpu=(16, [50, 9]))
    sizes = {"num_attention_heads": 16, "index_n_heads": 32, "index_topk": top_k}
    if family == "deepseek_v4":
        sizes["index_topk"] = top_k // 4
        real = {"sliding_window": 128, "compress_rates": None}
        sizes |= runner.sized(gpu=real, cpu={"num_hidden_layers": 2})
    dtype = torch.float32 if autocast else torch.bfloat16
    examples, device = stock.examples(lengths), runner.device

    def precision():
        return torch.autocast(device.type, torch.bfloat16, enabled=autocast)

    def flatten(gradients, of_indexer):
        chosen = (g for name, g in gradients.items() if ("indexer" in name) == of_indexer)
        return torch.cat([gradient.float().flatten() for gradient in chosen])

    def judged(dtype, context):
        model = stock.judge(family, stage, dtype, **sizes).to(device)
        with context:
            language, indexer = stock.losses(model, examples)
        loss = indexer if stage == "warmup" else language + indexer
        return loss.item(), gradients(model, loss)

    true_loss, truth = judged(torch.float32, torch.enable_grad())
    their_loss, theirs = judged(dtype, precision())
    model = tiny_model(family, dtype, **sizes).to(device)
    stock.enable_unrounded(model, stage=stage)
    batch = {name: value.to(device) for name, value in stock.padded(examples).items()}
    with precision():
        loss = model(**batch).loss
    ours = gradients(model, loss)

    # One number may be close by chance, so theirs counts as at least one step of BF16 off.
    assert abs(loss.item() - true_loss) <= 1.5 * max(abs(their_loss - true_loss), true_loss / 128)
    assert ours.keys() == truth.keys()
    for of_indexer in [True] if stage == "warmup" else [True, False]:
        exact = flatten(truth, of_indexer)
        allowed = 1.5 * (flatten(theirs, of_indexer) - exact).norm()
        assert (flatten(ours, of_indexer) - exact).norm() <= allowed < 0.75 * exact.norm()
