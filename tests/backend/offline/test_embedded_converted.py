"""Converted models in the embedded runner, against transformers, token by token."""

import functools
import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from dsa_backend import finetune, serving
from dsa_backend.offline import Generator, InputError
from dsa_kv_cache import slot_mapping
from tests.backend.models import tiny
from tests.backend.offline import oracle
from tests.backend.vllm import replay

TOP_K, TOLERANCE, FP8 = 24, 2e-4, torch.float8_e4m3fn
# The first stays within top-k, and the second outgrows it while it decodes. Steps cut the third,
# beside decodes, and it crosses a page boundary.
TEXTS = oracle.random_tokens([9, 27, 80])
STEPS = {"decoded": 6, "step_tokens": 30}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 40,
    "short_factor": [1.0] * 32,
    "long_factor": [4.0] * 32,
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        return tiny.save_converted(tmp_path_factory.mktemp(family) / "model", family, top_k=TOP_K)

    return save


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def traced_run(model, cache_dtype):
    """The runner's log-probabilities, and what its attention read, as `replay` takes it."""
    records, attend = [], serving.attend_grouped

    def noting(segments, q, k_pages, v_pages, indices, *arguments, **options):
        for segment in segments:
            rows, positions = segment.rows, segment.ends.long() - 1
            slots = slot_mapping(segment.block_table, segment.requests, positions, k_pages.shape[1])
            cached = (pages.flatten(0, 1).float()[slots] for pages in (k_pages, v_pages))
            records.append((positions, q[rows, 0], indices[rows].clone(), *cached))
        attend(segments, q, k_pages, v_pages, indices, *arguments, **options)

    with mock.patch.object(serving, "attend_grouped", noting):
        ours = oracle.runner_log_probabilities(model, TEXTS, cache_dtype, **STEPS)
    return ours, [torch.cat(field) for field in zip(*records, strict=True)]


@pytest.mark.parametrize("cache", [torch.float32, FP8], ids=["unquantised", "fp8"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.stock_comparison
def test_every_token_matches_transformers(reference, folder_of, family, cache):
    model = load(folder_of(family))
    ours, trace = traced_run(model, cache)
    with replay.replaying(trace, cache == FP8) as wrong:
        expected = oracle.transformers_log_probabilities(model, TEXTS)
    assert wrong == []
    torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)


def test_a_wrong_selection_is_noticed(reference, folder_of):
    model = load(folder_of("llama"))
    oracle.select_the_lowest_scores(model)
    _, trace = traced_run(model, torch.float32)
    with replay.replaying(trace) as wrong:
        oracle.transformers_log_probabilities(load(folder_of("llama")), TEXTS)
    assert set(wrong) == {(layer, token) for layer in range(3) for token in range(TOP_K, 80)}


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "longrope"])
def test_a_context_within_top_k_gives_the_originals_results(reference, folder_of, family, tmp_path):
    if family == "longrope":  # texts on both sides of its threshold share steps
        folder = tiny.save_converted(tmp_path / "model", rope_parameters=LONGROPE)
    else:
        folder = folder_of(family)
    model = load(folder)
    model.config.index_topk = 80
    ours = oracle.runner_log_probabilities(model, TEXTS, torch.float32, **STEPS)
    expected = oracle.transformers_log_probabilities(load(f"{folder}-dense"), TEXTS)
    torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)


def test_unquantised_index_keys_select_as_training_does_without_fp8(reference, folder_of):
    model = load(folder_of("qwen3"))
    run = functools.partial(oracle.runner_log_probabilities, model, TEXTS, torch.float32, **STEPS)
    ours, rounded = run(fp8_indexer=False), run()
    finetune.enable(model, fp8_indexer=False)
    expected = oracle.transformers_log_probabilities(model, TEXTS)
    torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)
    assert (rounded - expected).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    "cache", [torch.bfloat16, pytest.param(FP8, marks=pytest.mark.small)], ids=["bf16", "fp8"]
)
def test_bf16_is_as_close_as_transformers(target, monkeypatch, folder_of, cache):
    top_k, lengths, step_tokens, decoded = target.sized(
        gpu=(512, [30, 520, 700, 2500], 1024, 24), cpu=(32, [12, 36, 100], 64, 4)
    )
    with target.as_a_user():
        texts = oracle.random_tokens(lengths)
        exact, model = (
            load(folder_of("qwen3"), t).to(target.device) for t in (torch.float32, torch.bfloat16)
        )
        exact.config.index_topk = model.config.index_topk = top_k
        rounded = ("attn.k_norm", "v_proj") if cache == FP8 else ()
        with tiny.reference_operators(), oracle.rounding_outputs(model, rounded):
            truth = oracle.transformers_log_probabilities(exact, texts)
            theirs = (oracle.transformers_log_probabilities(model, texts) - truth).abs().mean(1)

        def errors():
            ours = oracle.runner_log_probabilities(
                model, texts, cache, decoded=decoded, step_tokens=step_tokens
            )
            return (ours - truth).abs().mean(1)

        monkeypatch.setenv("DSA_IMPLEMENTATION", target.implementation)
        ours = errors()
        decodes = torch.tensor(lengths).cumsum(0)[:, None] - torch.arange(1, decoded + 1)
        assert ours.mean() <= 1.5 * theirs.mean()
        assert ours[decodes].mean() <= 2 * max(theirs[decodes].mean(), theirs.mean())
        oracle.select_the_lowest_scores(model)
        assert errors().mean() > 1.5 * theirs.mean(), "a wrong selection must fail this test"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"index_n_heads": 4}, "wrong shape for 2 indexer weights"),
        ({"intermediate_size": 64}, "wrong shape for 9 of the model's weights"),
        ({"indexer_types": ["full"] * 3}, "lacks 3 indexer weights"),
        ({"attention_bias": True}, "lacks 12 of the model's weights"),
        ({"dsa_format_version": 2}, "upgrade dsa-backend"),
    ],
)
@pytest.mark.stock_comparison
def test_a_configuration_that_does_not_fit_the_weights_is_refused(tmp_path, fields, message):
    path = tiny.save_converted(tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(InputError, match=message):
        Generator(path.parent, engine="embedded").generate(["a"])


def test_a_dense_model_is_sent_to_convert(folder_of):
    with pytest.raises(InputError, match=r"not llama.*dsa-backend convert"):
        Generator(f"{folder_of('llama')}-dense", engine="embedded").generate(["a"])
