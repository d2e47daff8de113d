"""Whole requests on the embedded runner in FP32: options, OpenAI's batch format and LoRA."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_backend.offline import Completion, Generator, InputError, Sampling, line_options
from dsa_backend.offline.small_model import build_model, save_checkpoint
from tests.backend.offline.batches import TOOL, chat, parsed, save, save_lora, text

SIZES = {"index_topk": 16, "index_n_heads": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
OPTIONS = {"engine": "embedded", "dtype": "float32", "max_model_len": 48, "fp8_indexer": False}
PROMPT = "A prompt beyond top-k"
IDS = [256, *PROMPT.encode()]
TEMPLATE = (
    "{{ tools[0].function.name if tools }}{{ mood }}{{ enable_thinking }}:"
    "{{ messages[-1].content }}{{ '>' if add_generation_prompt }}"
)


@pytest.fixture(autouse=True)
def _reference(monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("model"), **SIZES)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    saved = json.loads((folder / "generation_config.json").read_text())
    saved |= {"do_sample": True, "temperature": 1.5, "top_k": 5, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(saved))
    return folder


@pytest.fixture(scope="module")
def generate(folder):
    with Generator(folder, max_num_batched_tokens=13, **OPTIONS) as generator:
        yield lambda *arguments, **options: generator.generate(
            *arguments, progress=False, **options
        )


@pytest.fixture(scope="module")
def model():
    return build_model(dtype=torch.float32, **SIZES).requires_grad_(False)


def log_probabilities(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].double().log_softmax(-1).detach()


def test_log_probabilities_are_transformers_own_before_any_option(generate, model):
    sampling = Sampling(max_tokens=3, temperature=2, top_k=9, logprobs=2, prompt_logprobs=2)
    for result in generate([PROMPT, {"prompt_token_ids": [7]}, PROMPT[:12]], sampling):
        tokens = result.prompt_token_ids + result.token_ids
        expected = log_probabilities(model, tokens[:-1])
        assert (result.prompt_logprobs[0], result.prompt_top_logprobs[0]) == (None, None)
        chosen = expected[range(len(expected)), tokens[1:]].tolist()
        assert result.prompt_logprobs[1:] + result.logprobs == pytest.approx(chosen, abs=1e-4)
        tops = torch.tensor(result.prompt_top_logprobs[1:] + result.top_logprobs).double()
        best = torch.stack(expected.topk(2)[::-1], -1)
        torch.testing.assert_close(tops, best, atol=1e-4, rtol=0)


def test_each_line_has_its_own_penalties(generate, model):
    plain = log_probabilities(model, IDS)[-1].topk(2).indices.tolist()
    biased = {"logit_bias": {str(IDS[1]): 1.5, str(plain[1]): 1.5}}
    lines = [
        biased,
        biased | {"repetition_penalty": 3},
        biased | {"presence_penalty": 2},
        biased | {"frequency_penalty": 2},
    ]
    results = generate([{"prompt": PROMPT} | line for line in lines], Sampling(max_tokens=8))
    assert len({result.text for result in results}) == len(lines)
    for line, result in zip(lines, results, strict=True):
        logits = model(torch.tensor([IDS + result.token_ids])).logits[0, len(IDS) - 1 :].tolist()
        for step, token in enumerate(result.token_ids):
            row, output = logits[step], result.token_ids[:step]
            for t in range(len(row)):
                row[t] += line["logit_bias"].get(str(t), 0)
                if t in IDS + output:
                    row[t] *= line.get("repetition_penalty", 1) ** (-1 if row[t] > 0 else 1)
                row[t] -= line.get("presence_penalty", 0) * (t in output)
                row[t] -= line.get("frequency_penalty", 0) * output.count(t)
            assert row.index(max(row)) == token


def test_stops_end_a_sample_and_stay_out_of_its_text(generate):
    (free,) = generate([PROMPT], Sampling(max_tokens=6))
    word, token = free.text[2:4], free.token_ids[4]
    lines = [{"stop": ["never", word]}, {"stop": PROMPT[-1] + free.text[0]}]
    lines.append({"stop_token_ids": [token]})
    cut, whole, ended = generate([{"prompt": PROMPT} | x for x in lines], Sampling(max_tokens=6))
    at = free.text.index(word)
    assert (cut.text, cut.token_ids) == (free.text[:at], free.token_ids[: at + 2])
    assert (whole.text, whole.finish_reason) == (free.text, "length")
    at = free.token_ids.index(token)
    assert (ended.text, ended.token_ids) == (free.text[:at], free.token_ids[: at + 1])
    assert cut.finish_reason == ended.finish_reason == "stop"


def test_samples_resume_one_by_one(generate, tmp_path):
    lines = [{"prompt": "a", "id": 7, "n": 3}, {"prompt": "a", "custom_id": "x", "seed": 5}]
    lines.append({"prompt": "a", "seed": 4, "n": 2})
    sampling, output = Sampling(max_tokens=4, temperature=2, logprobs=1), tmp_path / "out.jsonl"
    results = generate(lines, sampling, output=output)
    keys = [(0, 7, 0), (0, 7, 1), (0, 7, 2), (1, "x", None), (2, None, 0), (2, None, 1)]
    assert [(result.index, result.id, result.sample) for result in results] == keys
    assert len({result.text for result in results}) == 5 and results[3].text == results[5].text
    saved = output.read_text().splitlines(keepends=True)
    assert [Completion(**json.loads(line)) for line in saved] == results
    output.write_text("".join(saved[1::2]))
    resumed = generate(lines, sampling, output=output)
    assert [r.token_ids for r in resumed] == [r.token_ids for r in results]
    assert resumed[1::2] == results[1::2] and output.read_text().count("\n") == 6
    for change, message in [({"id": 8}, "another prompt"), ({"top_k": 2}, "top_k was the default")]:
        with pytest.raises(InputError, match=message):
            generate([lines[0] | change, *lines[1:]], sampling, output=output)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({}, "glad:a>"),
        ({"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": 0}}, "addglad0:a>"),
        ({"chat_template_kwargs": {"mood": "sad"}, "reasoning_effort": "none"}, "sadFalse:a>"),
        ({"continue_final_message": True}, "glad:a"),
    ],
)
def test_tools_and_arguments_reach_the_template(generate, line, expected):
    sampling = {"max_tokens": 1, "logprobs": 0, "chat_template_kwargs": {"mood": "glad"}}
    own, row = generate(
        [chat("")["body"] | line, chat("", return_token_ids=True, **line)], sampling
    )
    assert bytes(own.prompt_token_ids).decode() == expected
    assert row.response["body"]["prompt_token_ids"] == own.prompt_token_ids


def test_a_table_carries_ids_and_options(generate, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,prompt,max_tokens,stop,ignore_eos\n007,a,2.0,1,TRUE\n,b,,,\n")
    first, second = generate(path, Sampling(max_tokens=1))
    assert [first.id, second.id, len(second.token_ids)] == ["007", None, 1]
    assert [first.settings[name] for name in ("max_tokens", "stop", "ignore_eos")] == [
        2,
        ["1"],
        True,
    ]


BAD_OPTIONS = [
    ({"n": 2, "temperature": 0}, "greedy samples"),
    ({"top_k": "5"}, "top_k must be"),
    ({"stop": [""]}, "stop must be"),
    ({"logprobs": 21}, "max_logprobs"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logit_bias": {"258": 1}}, "token id 258"),
    ({"response_format": {"type": "json_object"}}, "response_format needs vLLM"),
    ({"use_beam_search": True}, "use_beam_search is not supported"),
    ({"stream": True}, "stream is not supported"),
    ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
    ({"chat_template_kwargs": {"truncation": True}}, "cannot set truncation"),
    ({"messages": [{"role": "user", "content": "x" * 50}]}, "52 tokens"),
]


@pytest.mark.parametrize(("line", "message"), BAD_OPTIONS)
def test_an_option_that_cannot_be_honoured_is_refused(generate, line, message):
    with pytest.raises(InputError, match=rf"prompts\[1\]: .*{message}"):
        generate(["a", chat("")["body"] | line])
    good, bad = generate([text("good", max_tokens=1), chat("bad", **line)])
    assert good.error is None and message in parsed(bad.response, bad.error).message


def test_a_batch_line_has_the_checkpoints_defaults_unless_the_caller_sets_others(generate):
    def answers(lines, *sampling):
        return [r.response["body"]["choices"][0]["token_ids"] for r in generate(lines, *sampling)]

    lines = [kind(kind.__name__, seed=1, return_token_ids=True) for kind in (chat, text)]
    own = [line["body"] | {"return_token_ids": None} for line in lines]
    saved = {"temperature": 1.5, "top_k": 5}
    expected = generate([own[0] | {"max_tokens": 3}, own[1] | {"max_tokens": 16}], saved)
    assert answers(lines) == [result.token_ids for result in expected]
    for name, value in (("temperature", 0), ("top_k", 0)):
        changed = {"max_tokens": 6, name: value}
        other = [result.token_ids for result in generate(own, saved | changed)]
        assert answers(lines, changed) == other and other[1] != expected[1].token_ids[:6]


def test_responses_hold_what_our_own_lines_give(generate):
    options = {"seed": 3, "n": 2, "max_tokens": 2, "temperature": 1, "top_k": 0}
    asked = chat("chat", logprobs=True, top_logprobs=2, user="me", **options)
    rows = generate([asked, text("texts", ["ab", [9]], logprobs=1, **options)])
    answer, texts = (parsed(row.response) for row in rows)
    own = [asked["body"], *({name: p} for name, p in [("prompt", "ab"), ("prompt_token_ids", [9])])]
    expected = generate([line | options | {"user": None} for line in own], {"logprobs": 1})
    assert [choice.message.content for choice in answer.choices] == [r.text for r in expected[:2]]
    assert [(c.index, c.text) for c in texts.choices] == list(
        enumerate(r.text for r in expected[2:])
    )
    assert (texts.usage.prompt_tokens, texts.usage.completion_tokens) == (4, 8)
    for choice, result in zip(answer.choices, expected, strict=False):
        content = choice.logprobs.content
        assert [entry.logprob for entry in content] == pytest.approx(result.logprobs, abs=1e-4)
        assert bytes(byte for entry in content for byte in entry.bytes).decode() == result.text
        tops = [[ord(top.token) for top in entry.top_logprobs] for entry in content]
        assert tops == [[token for token, _ in position] for position in result.top_logprobs]
    assert texts.choices[3].logprobs.token_logprobs == pytest.approx(expected[5].logprobs, abs=1e-4)


def test_echo_scores_a_prompt(generate, model):
    (row,) = generate([text("x", PROMPT, echo=True, max_tokens=0, logprobs=1)])
    (choice,) = row.response["body"]["choices"]
    expected = log_probabilities(model, IDS)[range(len(PROMPT)), IDS[1:]].tolist()
    assert (choice["text"], choice["logprobs"]["tokens"]) == (PROMPT, ["<|begin|>", *PROMPT])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=1e-4)


def test_error_rows_are_tried_again_and_answers_are_kept(generate, folder, tmp_path):
    path, output = tmp_path / "batch.jsonl", tmp_path / "out.jsonl"
    good = [chat("a", model=str(folder)), text("b", max_tokens=2)]
    bad = [chat("c", model="other"), text("d") | {"url": "/v1/embeddings"}, text("e", suffix="x")]
    rows = generate(save(path, bad + good), output=output)
    assert [row.response["status_code"] for row in rows] == [404, 400, 400, 200, 200]
    whole = output.read_bytes()
    answers = whole[: whole.rindex(b"\n", 0, whole.index(b'"custom_id": "c"')) + 1]
    for size in (len(answers) - 1, len(answers) + 5, len(whole) - 9, len(whole)):
        output.write_bytes(whole[:size])
        assert generate(path, output=output) == rows and output.read_bytes() == whole

    mended = generate(save(path, [*good[::-1], chat("c")]), output=output)
    assert mended[:2] == rows[:2:-1] and mended[2].error is None
    assert output.read_bytes().startswith(answers) and output.read_bytes().count(b"\n") == 3
    before = output.read_bytes()
    for lines, sampling, message in [
        (good, None, "'c', which is no request's custom_id"),
        ([*good, chat("c", "changed")], None, "had another body"),
        ([*good, chat("c")], {"temperature": 0}, "temperature was the default, and is now 0"),
        ([*good, chat("a")], None, "line 3: custom_id 'a' is also that of .*line 1"),
        ([*good, chat(None)], None, "line 3: .*needs a custom_id"),
    ]:
        with pytest.raises(InputError, match=message):
            generate(save(path, lines), sampling, output=output)
        assert output.read_bytes() == before


def test_a_files_only_model_name_stands_for_ours(generate, folder, caplog):
    (row,) = generate([chat("a", model="gpt-4o-mini")])
    assert parsed(row.response).model == str(folder) and "name gpt-4o-mini" in caplog.text
    with Generator(folder, served_model_name="ours", **OPTIONS) as generator:
        assert generator.generate([chat("a", model="theirs")])[0].error["code"] == "model_not_found"


FIELDS = {*line_options.KNOWN, "prompt", "messages", "model", "documents", "add_special_tokens"}
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 2, 10**30, 1e-300, 0.5, float("nan"), "", "a", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("1²a"), inner),
    max_leaves=2,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(st.sampled_from([chat, text]), st.sampled_from(sorted(FIELDS)), VALUES)
def test_no_body_stops_the_other_lines(generate, kind, name, value):
    line = kind("odd", max_tokens=1)
    line["body"][name] = value
    (row,) = generate([line], {"max_tokens": 1})
    parsed(
        **json.loads(json.dumps({"response": row.response, "error": row.error}, allow_nan=False))
    )


def test_a_lora_folder_is_its_base_with_the_adapter(folder, model, tmp_path):
    def run():
        with Generator(adapter, **OPTIONS) as generator:
            return generator.generate([PROMPT], sampling, output=tmp_path / "out.jsonl")[0]

    adapter, sampling = tmp_path / "lora", Sampling(max_tokens=1, prompt_logprobs=0)
    base = shutil.copytree(folder, tmp_path / "base")
    expected, plain = (
        log_probabilities(m, IDS)[range(len(PROMPT)), IDS[1:]].tolist()
        for m in (save_lora(adapter, base), model)
    )
    assert run().prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert expected != pytest.approx(plain, abs=0.1)

    (base / "chat_template.jinja").write_text("another")
    with pytest.raises(InputError, match="model was"):
        run()
    (tmp_path / "out.jsonl").unlink()
    file = adapter / "adapter_model.safetensors"
    weights = safetensors.torch.load_file(file)
    name, weight = weights.popitem()
    for damaged in (weights, weights | {name: weight, name.replace(".0.", ".9."): weight.clone()}):
        safetensors.torch.save_file(damaged, file)
        with pytest.raises(InputError, match="1 weights are missing or unused"):
            run()
    shutil.rmtree(base)
    with pytest.raises(InputError, match="set base_model_name_or_path"):
        run()
