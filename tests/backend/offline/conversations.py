"""Conversations as OpenAI's clients save them, and the text that each engine makes of them."""

import json
import os
from pathlib import Path

from dsa_backend.offline.encoding import encode_prompts
from dsa_backend.offline.generator import engine_class
from dsa_backend.offline.prompts import as_prompts
from dsa_backend.offline.small_model import build_tokenizer

_TEMPLATE = """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages if message.role in ROLES %}[{{ message.role }}]
{{- message.reasoning_content }}
{%- if message.role == "tool" %}{{ message.tool_call_id + message.content }}
{%- else %}CONTENT{% endif %}
{%- if "tool_calls" in message %}!{% for call in message.tool_calls %}{{ call.function.name }}
{%- for name, value in call.function.arguments.items() %} {{ name }}={{ value }}{% endfor %}
{%- endfor %}{% endif %}
{%- endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""
_ROLES = '["system", "user", "assistant", "tool"]'
_PARTS = "{% for part in message.content %}({{ part.text }}){% endfor %}"
TEMPLATES = {
    "strings": _TEMPLATE.replace("ROLES", _ROLES).replace("CONTENT", "{{ message.content }}"),
    "parts": _TEMPLATE.replace("ROLES", _ROLES + ' + ["developer"]').replace("CONTENT", _PARTS),
}


def _parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def _calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


_ASK = {"role": "user", "content": "Weather?"}
_REPLY = {"role": "tool", "tool_call_id": "c1", "content": _parts("9", "C")}
_ANSWER = {"role": "assistant", "content": "Cold", "reasoning_content": "Hm", "tool_calls": []}
_TOOL = {"function": {"parameters": {"type": "object"}, "name": "f"}, "type": "function"}
RECORDS = [
    {"messages": [{"role": "user", "content": _parts("one", "two")}]},
    {"messages": [_ASK, _calling('{"city": "Z\\u00fcrich"}'), _REPLY], "tools": [_TOOL]},
    {"messages": [_ASK, _calling({"days": 2}), _REPLY, _calling(""), _REPLY, _ANSWER, _ASK]},
    {
        "messages": [
            {"role": "system", "content": "S"},
            {"role": "developer", "content": "Be brief"},
        ]
    },
]


def texts(folder, template, engine_name):
    model = Path(folder, f"{template}-{engine_name}")
    tokenizer = build_tokenizer()
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(model)
    (model / "config.json").symlink_to(Path(folder, "model", "config.json"))
    options = {"dtype": "float32", "max_model_len": 512}
    if engine_name == "vllm":
        options["tokenizer_mode"] = "hf"  # or vLLM would use its own encoder for this family
    engine = engine_class(engine_name)(str(model), options)
    return [tokenizer.decode(ids) for ids in encode_prompts(engine, as_prompts(RECORDS))]


def save_vllms_texts(folder):
    os.dup2(2, 1)  # vLLM logs there
    served = {template: texts(folder, template, "vllm") for template in TEMPLATES}
    Path(folder, "texts.json").write_text(json.dumps(served))
