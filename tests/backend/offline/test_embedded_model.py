"""The embedded runner's arithmetic, against transformers' own model."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

import dsa_kernels
from dsa_backend.offline import Generator, Sampling
from dsa_backend.offline.embedded.engine import EmbeddedEngine
from dsa_backend.offline.embedded.loading import load_model
from dsa_backend.offline.embedded.options import Options, parse_flags
from dsa_backend.offline.engine import Request
from dsa_backend.offline.errors import InputError
from dsa_backend.offline.small_model import build_model, save_checkpoint, save_model
from tests.backend.finetune.stock import tiny_model
from tests.backend.offline import oracle

FAMILIES = ["deepseek_v32", "glm_moe_dsa"]
CACHES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# Ours may err this many times as much as transformers does at the same precision.
ALLOWED_RATIO = 1.5


@pytest.fixture
def runner(target, monkeypatch):
    """A target whose implementation the runner must use; falling back is then an error."""
    monkeypatch.setenv("DSA_IMPLEMENTATION", target.implementation)
    if target.implementation == "sm90":  # KDA's decode has no kernel for Hopper alone
        instead = "portable" if target.on_gpu else "reference"
        forced = functools.partial(dsa_kernels.kda_decode, implementation=instead)
        monkeypatch.setattr(dsa_kernels, "kda_decode", forced)
    with target.as_a_user():
        yield target


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "overrides", [{}, {"first_k_dense_replace": 1, "rope_parameters": YARN}], ids=["plain", "real"]
)
@pytest.mark.stock_comparison
def test_fp32_matches_transformers(family, overrides, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    model = build_model(family, dtype=torch.float32, index_topk=24, **overrides)
    texts = oracle.random_tokens([5, 26, 100, 66])
    ours = oracle.runner_log_probabilities(
        model, texts, torch.float32, decoded=4, step_tokens=48, fp8_indexer=False
    )
    expected = oracle.transformers_log_probabilities(model, texts)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v4", {"index_topk": 12, "rope_parameters": YARN}),
        ("kimi_linear", {"first_k_dense_replace": 2}),
    ],
)
@pytest.mark.stock_comparison
def test_fp32_matches_transformers_with_states(family, overrides, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    model = build_model(family, dtype=torch.float32, hidden_size=128, **overrides)
    # Chunks end inside blocks, and blocks of both sizes are completed by decode steps.
    texts = oracle.random_tokens([7, 26, 258, 131])
    ours = oracle.runner_log_probabilities(
        model, texts, torch.float32, decoded=6, step_tokens=47, fp8_indexer=False
    )
    expected = oracle.transformers_log_probabilities(model, texts)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    "family",
    [*(pytest.param(family, marks=pytest.mark.small) for family in FAMILIES), "deepseek_v4"],
)
def test_low_precision_is_as_close_as_transformers(runner, family, cache):
    top_k, lengths, step_tokens, decoded = runner.sized(
        gpu=(2048, [30, 2060, 700, 4500], 2048, 24), cpu=(32, [12, 36, 130], 64, 8)
    )
    texts, sizes = oracle.random_tokens(lengths), {"index_topk": top_k}
    if family == "deepseek_v4":
        sizes = runner.sized(gpu={}, cpu={"index_topk": 8, "sliding_window": 8, "hidden_size": 128})
    exact = build_model(family, dtype=torch.float32, **sizes).to(runner.device)
    truth = oracle.transformers_log_probabilities(exact, texts)
    model = build_model(family, **sizes).to(runner.device)
    with oracle.fp8_rounding(model, latents=cache == "fp8"):
        theirs = (oracle.transformers_log_probabilities(model, texts) - truth).abs().mean(1)
    stops = torch.tensor(lengths).cumsum(0)
    decode_rows = (stops[:, None] - torch.arange(1, decoded + 1)).flatten()

    def errors():
        ours = oracle.runner_log_probabilities(
            model, texts, CACHES[cache], decoded=decoded, step_tokens=step_tokens
        )
        return (ours - truth).abs().mean(1)

    ours = errors()
    assert ours.mean() <= ALLOWED_RATIO * theirs.mean()
    # A few decode rows would vanish in that mean, and their own is noisy: take the larger bound.
    assert ours[decode_rows].mean() <= 2 * max(theirs[decode_rows].mean(), theirs.mean())
    oracle.select_the_lowest_scores(model)
    assert errors().mean() > ALLOWED_RATIO * theirs.mean(), "a wrong selection must fail this test"


@pytest.mark.parametrize(("family", "cache"), [("deepseek_v32", "fp8"), ("glm_moe_dsa", "auto")])
def test_generates_the_tokens_that_transformers_prefers(runner, family, cache, tmp_path):
    top_k, lengths = runner.sized(gpu=(2048, [5, 2040, 3000]), cpu=(256, [5, 248, 400]))
    prompts = oracle.random_tokens(lengths)
    folder = save_checkpoint(tmp_path, family, index_topk=top_k)
    with Generator(
        folder, engine="embedded", kv_cache_dtype=cache, max_model_len=4096
    ) as generator:
        results = generator.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            Sampling(max_tokens=16, ignore_eos=True),
            progress=False,
        )
    exact = build_model(family, dtype=torch.float32, index_topk=top_k).to(runner.device)
    regrets = []
    for prompt, result in zip(prompts, results, strict=True):
        text = prompt + result.token_ids[:-1]
        steps = oracle.transformers_log_probabilities(exact, [text])[-16:]
        regrets.append(steps.amax(1) - steps[range(16), result.token_ids])
    # Rounding swaps some near ties. Tokens chosen with a wrong selection cost about 2.
    assert torch.cat(regrets).mean() < 0.25


@pytest.mark.parametrize("cache", CACHES)
def test_low_precision_kda_is_as_close_as_transformers(runner, cache):
    lengths, step_tokens = runner.sized(gpu=([30, 2060, 700], 1024), cpu=([12, 70], 40))
    texts = oracle.random_tokens(lengths)
    exact, model = (
        build_model("kimi_linear", dtype=t).to(runner.device)
        for t in (torch.float32, torch.bfloat16)
    )
    truth = oracle.transformers_log_probabilities(exact, texts)
    with oracle.fp8_rounding(model) if cache == "fp8" else contextlib.nullcontext():
        theirs = oracle.transformers_log_probabilities(model, texts)
    with contextlib.ExitStack() as stack:
        if runner.name == "interpreted":
            from tests.kernels.fla_host import fla_on_hopper

            stack.enter_context(fla_on_hopper())
        ours = oracle.runner_log_probabilities(
            model, texts, CACHES[cache], decoded=8, step_tokens=step_tokens
        )
    assert (ours - truth).abs().mean() <= ALLOWED_RATIO * (theirs - truth).abs().mean()


@pytest.mark.parametrize("family", ["deepseek_v4", "kimi_linear"])
def test_generates_what_transformers_does_after_an_interrupted_run(family, tmp_path, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    sizes = {"dtype": torch.float32, "hidden_size": 128, "index_topk": 12}
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 50, "max_model_len": 256}
    folder = save_checkpoint(tmp_path, family, **sizes)
    engine = EmbeddedEngine(str(folder), {"dtype": "float32", "fp8_indexer": False} | limits)
    engine.start()
    prompts, sampling = oracle.random_tokens([2, 125, 30]), Sampling(max_tokens=6, ignore_eos=True)
    requests = [Request(number, prompt, 0) for number, prompt in enumerate(prompts)]
    next(engine.run(requests, sampling))
    generated = [[] for _ in prompts]
    for updates in engine.run(requests, sampling):
        for number, token_ids, *_ in updates:
            generated[number] += token_ids

    model, options = build_model(family, **sizes), {"do_sample": False, "max_new_tokens": 6}
    with oracle.plain_pytorch(model):
        expected = [model.generate(torch.tensor([prompt]), **options)[0, -6:] for prompt in prompts]
    assert generated == torch.stack(expected).tolist()


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v4"])
@pytest.mark.stock_comparison
def test_an_fp8_checkpoint_gives_its_dequantised_weights(family, tmp_path):
    model = tiny_model(family, torch.bfloat16, first_k_dense_replace=1)
    before = model.model.layers[0].self_attn.q_b_proj.weight.clone()
    folder = oracle.save_in_fp8(model, tmp_path)
    assert not torch.equal(model.model.layers[0].self_attn.q_b_proj.weight, before)
    loaded = load_model(str(folder), Options(dtype="float32"), torch.device("cpu"))
    torch.testing.assert_close(loaded.state_dict(), model.float().state_dict(), atol=0, rtol=0)
    with Generator(folder, engine="embedded", max_model_len=64) as generator:
        sampling = Sampling(max_tokens=2, ignore_eos=True)
        assert len(generator.generate(["a"], sampling, progress=False)[0].token_ids) == 2


@pytest.mark.parametrize("flags", [[], ["--kv-cache-dtype=bfloat16"], ["--no-fp8-indexer"]])
def test_index_keys_are_fp8_as_in_vllm(flags):
    with mock.patch("dsa_kernels.paged_indexer_topk", wraps=dsa_kernels.paged_indexer_topk) as top:
        with Generator(engine="embedded", max_model_len=64, **parse_flags(flags)) as generator:
            generator.generate(["a"], Sampling(max_tokens=1), progress=False)
        rounded = "--no-fp8-indexer" not in flags
        expected = (torch.float8_e4m3fn, torch.uint8) if rounded else (torch.bfloat16,) * 2
        assert {(call.args[0].dtype, call.args[1].dtype) for call in top.mock_calls} == {expected}


@pytest.fixture(scope="module")
def long_v4(tmp_path_factory):
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 4096}
    model = tiny_model("deepseek_v4", max_position_embeddings=1 << 30, compress_rates=rates)
    return str(save_model(model, tmp_path_factory.mktemp("v4")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seqs": 10**9}, "max_num_seqs must be at most"),
        ({"max_num_seqs": 60000}, "lower max_num_seqs"),
        ({"block_size": 2**70}, "block_size must be at most"),
        ({"block_size": 2**16, "kv_cache_memory_bytes": 10**5}, "lower block_size"),
        ({"kv_cache_memory_bytes": 10**30}, "kv_cache_memory_bytes is"),
        ({"max_model_len": 10**30}, "max_model_len is"),
    ],
)
def test_a_size_that_no_machine_holds_is_named(long_v4, options, message):
    with pytest.raises(InputError, match=message):
        EmbeddedEngine(long_v4, options).start()


def test_a_step_may_be_unlimited(long_v4):
    limits = {"max_num_batched_tokens": 10**30, "max_num_seqs": 1, "max_model_len": 256}
    engine = EmbeddedEngine(long_v4, limits)
    engine.start()
    assert engine.max_length == 256


def test_a_page_must_hold_whole_blocks(tmp_path):
    build_model("deepseek_v4", hidden_size=32).config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="multiple of 128 for this model, not 64"):
        EmbeddedEngine(str(tmp_path), {"block_size": 64})


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v4", "kimi_linear"])
def test_no_layer_is_replaced_by_code_from_the_hub(family, tmp_path):
    folder = save_checkpoint(tmp_path, family, hidden_size=32)
    assert not load_model(str(folder), Options(), torch.device("cpu")).use_kernels
