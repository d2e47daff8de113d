"""Lines of OpenAI batch files, and a LoRA folder, for the tests of both engines."""

import json
from pathlib import Path

import torch
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion

from dsa_backend.offline.generator import engine_class
from dsa_backend.offline.openai_batch import BatchLine
from dsa_backend.offline.prompts import as_prompts

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def chat(custom_id, content="a", **body):
    body = {"messages": [{"role": "user", "content": content}]} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def text(custom_id, prompt="Hi", **body):
    body = {"prompt": prompt} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def save(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def parsed(response, error=None):
    """A row's body or error, as the `openai` package's type."""
    if error is not None:
        assert response["status_code"] in (400, 404)
        return BatchError.model_validate(error)
    assert response["status_code"] == 200
    kind = ChatCompletion if response["body"]["object"] == "chat.completion" else Completion
    return kind.model_validate(response["body"])


def save_lora(folder, base):
    """Return the adapted model, unmerged. vLLM's own LoRA cannot reach the last two targets."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(str(base), dtype=torch.float32)
    config = LoraConfig(r=2, target_modules=["o_proj", "kv_b_proj", "wk"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = get_peft_model(model, config)
    model.save_pretrained(folder)
    return model.eval()


_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
VARIED = [
    text("defaults", seed=-5),
    text("echo", echo=True, logprobs=2, max_tokens=0, temperature=0),
    text("own", seed=1, top_k=-1, min_p=0.1, stop="a", min_tokens=2, bad_words=["b"]),
    chat("tokens", seed=2, max_tokens=9, max_completion_tokens=4, logit_bias={"3": 500}),
    chat("schema", seed=3, max_tokens=5, response_format=_SCHEMA, logprobs=True, top_p=None),
]


def save_vllms_readings(folder):
    """What the vLLM engine makes of some lines. No weights are loaded."""
    from vllm.entrypoints.launchers.run_batch import BatchRequestInput
    from vllm.sampling_params import RequestOutputKind

    options = {"dtype": "float32", "tokenizer_mode": "hf", "tool_call_parser": "hermes"}
    engine = engine_class("vllm")(f"{folder}/model", options)

    def read(line):
        batch_line = BatchLine(engine, 0, *as_prompts([line]), {})
        (sample,) = batch_line.samples
        return batch_line, engine._parameters(
            sample.sampling, sample.sampling.max_tokens, sample.seed
        )

    parameters, calls = [], []
    for line in VARIED:
        body = BatchRequestInput(**line).body
        limit = line["body"].get("max_completion_tokens", body.max_tokens)
        theirs = body.to_sampling_params(limit, engine.sampling_defaults)
        ours = read(line)[1]
        ours.output_kind = RequestOutputKind.FINAL_ONLY
        parameters.append([f"{p} {p.logit_bias or None}" for p in (ours, theirs)])
    named = {"type": "function", "function": {"name": "add"}}
    for choice in ("auto", named):
        batch_line, own = read(chat("call", tools=[TOOL], tool_choice=choice))
        (sample,) = batch_line.samples
        sample.text = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
        sample.finish_reason = "stop"
        calls.append([own.structured_outputs is not None, batch_line.response("1", "m")])
    Path(folder, "readings.json").write_text(json.dumps({"parameters": parameters, "calls": calls}))
