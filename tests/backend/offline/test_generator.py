"""The Python API, on the embedded runner in FP32, where batching changes no token."""

import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tokenizers import processors

from dsa_backend.cli import main
from dsa_backend.offline import Completion, Generator, InputError, Sampling
from dsa_backend.offline.encoding import encode_prompts
from dsa_backend.offline.generator import choose_engine, engine_class
from dsa_backend.offline.prompts import as_prompts
from dsa_backend.offline.small_model import build_model, build_tokenizer, save_checkpoint

DATA = Path(__file__).with_name("data")
SIZES = {"index_topk": 16, "index_n_heads": 16, "num_attention_heads": 2}
PROMPTS = ["The first prompt is longer than top-k", "short", "é" * 40, "short"]
SAMPLED = Sampling(max_tokens=5, temperature=1.0, seed=7)


@pytest.fixture(autouse=True)
def _reference(monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), **SIZES)


def generate(folder, prompts=PROMPTS, sampling=SAMPLED, output=None, **options):
    options = {"dtype": "float32", "max_model_len": 128} | options
    with Generator(folder, engine="embedded", **options) as generator:
        return generator.generate(prompts, sampling, output=output, progress=False)


def edited_copy(folder, tmp_path, name, **changes):
    copy = shutil.copytree(folder, tmp_path / "edited")
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    return copy


def test_every_kind_of_prompt_gives_transformers_greedy_tokens(folder):
    messages = [{"role": "user", "content": "Say something."}]
    prompts = [PROMPTS[0], {"messages": messages}, {"prompt_token_ids": [9, 8, 7]}]
    inputs = [[256, *PROMPTS[0].encode()], [256, *b"user: Say something.\nassistant:"], [9, 8, 7]]
    results = generate(folder, prompts, Sampling(max_tokens=6), fp8_indexer=False)
    model = build_model(dtype=torch.float32, **SIZES)
    for index, (result, ids) in enumerate(zip(results, inputs, strict=True)):
        expected = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, -6:]
        assert (result.index, result.token_ids) == (index, expected.tolist())
        assert (result.text, result.finish_reason) == (bytes(result.token_ids).decode(), "length")
    assert [result.prompt for result in results] == [PROMPTS[0], messages, [9, 8, 7]]


def test_samples_depend_on_the_seed_and_index_but_not_on_scheduling(folder):
    results = generate(folder)
    page_bytes = 16 * 2 * (576 + 128) * 4
    cramped = {"block_size": 16, "kv_cache_memory_bytes": 6 * page_bytes}
    assert generate(folder, max_num_batched_tokens=19, **cramped) == results
    assert results[1].token_ids != results[3].token_ids
    assert generate(folder, sampling=Sampling(max_tokens=5, temperature=1.0)) != results


def test_an_end_token_stops_a_request_unless_ignored(folder, tmp_path):
    (free,) = generate(folder, PROMPTS[:1])
    stopping = edited_copy(
        folder, tmp_path, "generation_config.json", eos_token_id=[257, free.token_ids[2]]
    )
    (stopped,) = generate(stopping, PROMPTS[:1])
    assert stopped.token_ids == free.token_ids[: free.token_ids.index(free.token_ids[2]) + 1]
    assert stopped.finish_reason == "stop"
    assert generate(stopping, PROMPTS[:1], Sampling(**vars(SAMPLED) | {"ignore_eos": True})) == [
        free
    ]


def test_the_context_limit_ends_a_request(folder):
    (result,) = generate(folder, ["123456"], max_model_len=8)
    assert (len(result.token_ids), result.finish_reason) == (1, "length")


def test_resuming_generates_only_the_rest(folder, tmp_path):
    output = tmp_path / "out.jsonl"
    results = generate(folder, output=output, max_num_seqs=1)
    lines = output.read_text(encoding="utf-8").split("\n")
    kept = json.dumps(json.loads(lines[2]) | {"text": "kept"})
    output.write_text(kept + "\n" + lines[0][:30])
    resumed = generate(folder, output=output)
    assert [result.token_ids for result in resumed] == [result.token_ids for result in results]
    assert resumed[2].text == "kept"
    assert output.read_bytes().count(b"\n") == 4
    assert [Completion(**json.loads(line)) for line in lines[:4]] == results


@pytest.fixture(scope="module")
def finished(folder):
    """The lines of a run on two prompts."""
    stream = io.StringIO()
    generate(folder, PROMPTS[:2], output=stream)
    return stream.getvalue()


def refusal(model, lines, tmp_path, sampling=SAMPLED, **options):
    """Why a run may neither add to these lines nor take them as its own."""
    output, messages = tmp_path / "out.jsonl", set()
    output.write_text(lines + '{"index": 2, "pro')
    for prompts in (PROMPTS[:2], PROMPTS):
        with pytest.raises(InputError) as caught:
            generate(model, prompts, sampling, output, **options)
        messages.add(str(caught.value))
        assert output.read_text() == lines + '{"index": 2, "pro'
    (message,) = messages
    return message


@pytest.mark.parametrize(
    ("sampling", "options", "message"),
    [
        ({"temperature": 0.5, "seed": 8}, {}, "temperature was 1.0, and is now 0.5; seed was 7,"),
        ({"top_p": 0.9}, {}, "top_p was 1.0, and is now 0.9"),
        ({"max_tokens": 6}, {}, "max_tokens was 5, and is now 6"),
        ({"ignore_eos": True}, {}, "ignore_eos was False, and is now True"),
        ({}, {"dtype": "auto"}, "dtype was float32, and is now the default"),
        ({}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype was the default, and is now fp8"),
        ({}, {"fp8_indexer": False}, "fp8_indexer was the default, and is now False"),
        ({}, {"max_model_len": 64}, "max_model_len was 128, and is now 64"),
    ],
)
def test_results_of_other_options_are_refused(
    folder, finished, tmp_path, sampling, options, message
):
    changed = Sampling(**vars(SAMPLED) | sampling)
    assert message in refusal(folder, finished, tmp_path, changed, **options)


def test_results_of_another_model_are_refused(folder, finished, tmp_path):
    assert "/no/such/model does not exist" in refusal("/no/such/model", finished, tmp_path)
    assert f"model was {folder} (" in refusal(None, finished, tmp_path)
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.layers.1.self_attn.indexer.k_norm.bias"] += 1
    safetensors.torch.save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    # As if it had been saved over the first.
    lines = finished.replace(str(folder), str(tuned))
    assert f"and is now {tuned} (" in refusal(tuned, lines, tmp_path)


def test_a_moved_model_and_other_batch_sizes_resume(folder, finished, tmp_path, monkeypatch):
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    (moved / "out.jsonl").write_text(finished)
    monkeypatch.setattr(Generator, "_open_engine", lambda self: pytest.fail("nothing is left"))
    options = {"max_num_seqs": 3, "kv_cache_dtype": "auto", "hf_token": "secret"}
    results = generate(moved, PROMPTS[:2], output=moved / "out.jsonl", **options)
    assert [result.settings["model"] for result in results] == [str(folder)] * 2


def test_results_with_other_tools_are_refused(folder, tmp_path):
    def ask(tool):
        record = {"messages": [{"role": "user", "content": "hi"}], "tools": [{"function": tool}]}
        return generate(folder, [record], output=tmp_path / "out.jsonl")

    assert ask({"name": "add"}) == ask({"name": "add"})
    with pytest.raises(InputError, match="had other tools"):
        ask({"name": "subtract"})


def test_a_file_of_the_first_release_resumes(tmp_path):
    """Release 0.1.0 wrote it: `generate --prompts prompts.jsonl --output ... --max-tokens 8`."""
    lines = (DATA / "results_0.1.0.jsonl").read_bytes().splitlines(keepends=True)
    expected = [Completion(**json.loads(line)) for line in lines]
    output = tmp_path / "out.jsonl"
    for kept in (lines, lines[1:]):
        output.write_bytes(b"".join(kept))
        assert generate(None, DATA / "prompts.jsonl", Sampling(max_tokens=8), output) == expected
        assert output.read_bytes().startswith(b"".join(kept))
    with pytest.raises(InputError, match="line 3 was made with other settings: max_tokens"):
        generate(None, DATA / "prompts.jsonl", Sampling(max_tokens=9), output)


def test_a_file_with_settings_but_no_ids_resumes_with_the_same_samples(tmp_path):
    """It was written when lines had no ids or options of their own, but for `tools`."""
    lines = (DATA / "results_with_settings.jsonl").read_bytes().splitlines(keepends=True)
    expected = [Completion(**json.loads(line)) for line in lines]
    chat = {"messages": expected[1].prompt, "tools": expected[1].settings["tools"]}
    output = tmp_path / "out.jsonl"
    output.write_bytes(b"".join(lines[:2]))
    prompts = [{"prompt": "Room", "id": "first"}, chat, "Room"]
    results = generate(None, prompts, Sampling(max_tokens=4, temperature=9.0, top_p=0.9), output)
    assert results[:2] == [replace(expected[0], id="first"), expected[1]]
    assert results[2].token_ids == expected[2].token_ids
    assert output.read_bytes().startswith(b"".join(lines[:2]))


def test_a_full_standard_output_is_named(folder, tmp_path, capfd):
    (tmp_path / "table").write_text("prompt\nhi\n")
    arguments = ["--prompts", str(tmp_path / "table"), "--prompt-format=csv", "--max-tokens=1"]
    captured = os.dup(1)
    with open("/dev/full", "w") as full:
        os.dup2(full.fileno(), 1)
        try:
            status = main(["generate", "--engine=embedded", f"--model={folder}", *arguments])
        finally:
            os.dup2(captured, 1)
            os.close(captured)
    assert status == 1 and "No space left on device: 'standard output'" in capfd.readouterr().err


@pytest.mark.parametrize("start", ["", "<|begin|>", "<|end|> <|begin|>"])
def test_text_gets_the_tokenizers_first_tokens_once(folder, tmp_path, start):
    copy, tokenizer = shutil.copytree(folder, tmp_path / "copy"), build_tokenizer()
    special = [("<|begin|>", 256), ("<|end|>", 257)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A".strip(), special_tokens=special
    )
    tokenizer.save_pretrained(copy)
    start = start.replace(" ", "")
    once, twice = (tokenizer.encode(n * start + "Hi", add_special_tokens=False) for n in (1, 2))
    prompts = as_prompts(n * start + "Hi" for n in range(3))
    assert encode_prompts(engine_class("embedded")(str(copy), {}), prompts) == [once, once, twice]


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_huge_prompt_is_refused_without_tokenising_it_whole(folder, monkeypatch, as_chat):
    kind = type(build_tokenizer())

    def encode(tokenizer, text, stock=kind.encode, **options):
        assert len(text) < 1_000_000
        return stock(tokenizer, text, **options)

    monkeypatch.setattr(kind, "encode", encode)
    text = "word " * 3_000_000
    prompt = {"messages": [{"role": "user", "content": text}]} if as_chat else text
    with pytest.raises(InputError, match=r"prompts\[0\]: the prompt has more than 128 tokens"):
        generate(folder, [prompt])


def test_a_generator_survives_an_interrupted_call(folder):
    class Interrupting(io.StringIO):
        def flush(self):
            raise KeyboardInterrupt

    with Generator(folder, engine="embedded", dtype="float32", max_model_len=128) as generator:
        with pytest.raises(KeyboardInterrupt):
            generator.generate(PROMPTS, SAMPLED, output=Interrupting(), progress=False)
        assert generator.generate(PROMPTS, SAMPLED, progress=False) == generate(folder)
        assert generator.generate([]) == []


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"prompt": "x" * 127}, {}, "128 tokens, but the model and its cache allow 128"),
        ({"prompt": "x" * 70}, {"kv_cache_memory_bytes": 400_000}, "71 tokens, .* allow 64"),
        ({"prompt_token_ids": [1, 258]}, {}, r"token id 258 is outside \[0, 258\)"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt": "x"}, {"skip_tokenizer_init": True}, "only prompt_token_ids"),
    ],
)
def test_an_unusable_prompt_is_named_and_loses_no_result(
    folder, tmp_path, record, options, message
):
    path, output = tmp_path / "prompts.jsonl", tmp_path / "out.jsonl"
    path.write_text('{"prompt_token_ids": [5]}\n')
    generate(folder, path, output=output, **options)
    before = output.read_bytes()
    path.write_text(f'{{"prompt_token_ids": [5]}}\n\n{json.dumps(record)}\n')
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        generate(folder, path, output=output, **options)
    assert output.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enforce_eager": True}, "does not take enforce_eager"),
        ({"tensor_parallel_size": 2}, "needs vLLM"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype must be one of"),
        ({"max_num_seqs": 0}, "max_num_seqs must be a positive integer"),
        ({"max_model_len": 10**6}, "the model has 65536 positions"),
        ({"kv_cache_memory_bytes": 10}, "one page takes"),
    ],
)
def test_bad_options_are_named(folder, options, message):
    with pytest.raises(InputError, match=message):
        generate(folder, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v3"}, "not deepseek_v3"),
        ({"hidden_size": "wide"}, "cannot load the configuration"),
        ({"kv_lora_rank": 256}, "kv_lora_rank is 256"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq weights, which need vLLM"),
    ],
)
def test_unsupported_models_are_named(folder, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        generate(edited_copy(folder, tmp_path, "config.json", **changes))


def test_damaged_checkpoints_are_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["model.layers.1.self_attn.indexer.wk.weight"]
    safetensors.torch.save_file(weights, copy / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 1 .*indexer\.wk"):
        generate(copy)
    (copy / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot load the weights"):
        generate(copy)
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"prompts\[0\]: cannot apply the model's chat template"):
        generate(copy, [{"messages": [{"role": "user", "content": "hi"}]}])
    with pytest.raises(InputError, match=r"no config\.json"):
        generate(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        generate(tmp_path / "missing")


def test_broken_logits_are_not_turned_into_tokens(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"][7, 0] = float("nan")
    safetensors.torch.save_file(weights, copy / "model.safetensors")
    with pytest.raises(RuntimeError, match="not finite"):
        generate(copy)


@pytest.mark.parametrize(
    ("gpus", "vllm", "engine"), [(0, True, "embedded"), (1, None, "embedded"), (8, True, "vllm")]
)
def test_vllm_is_chosen_where_there_is_a_gpu(monkeypatch, gpus, vllm, engine):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: vllm)
    assert choose_engine("auto")[0] == engine


def test_the_small_model_is_a_function_of_its_seed():
    state = torch.get_rng_state()
    first, again, other = (build_model(seed=seed, **SIZES).lm_head.weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)
    text = "".join(map(chr, range(600))) + "🙂"
    assert build_tokenizer().encode(text) == [256, *text.encode()]
