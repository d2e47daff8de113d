"""Conversations in OpenAI's format, and the form in which `vllm serve` gives them to a template."""

from typing import Any

from dsa_backend.offline.errors import InputError
from dsa_backend.offline.prompt_files import load_json

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Arguments of `apply_chat_template` that never reach the template.
_RESERVED = {
    "chat_template",
    "max_length",
    "padding",
    "return_dict",
    "return_tensors",
    "tokenize",
    "tools",
    "truncation",
}


def check(messages: Any) -> None:
    if not isinstance(messages, list) or set(map(type, messages)) != {dict}:
        raise InputError("messages must be a list of objects, and not empty")
    for message in messages:
        _standard_message(message)


def render(tokenizer: Any, messages: Messages, tools: Tools, arguments: dict[str, Any]) -> str:
    """Apply a transformers tokenizer's template."""
    messages, tools = [_standard_message(m) for m in messages], standard_tools(tools)
    takes_parts = _takes_parts(tokenizer)
    template = tokenizer.get_chat_template(tools=tools)
    knows_developer = '"developer"' in template or "'developer'" in template
    if not knows_developer and any(message["role"] == "developer" for message in messages):
        messages = _with_one_system_message(messages)
    conversation = [
        message if takes_parts and message["role"] != "tool" else message | {"content": text}
        for message, text in zip(messages, map(_text_of, messages), strict=True)
    ]
    return tokenizer.apply_chat_template(conversation, tools=tools, tokenize=False, **arguments)


def template_arguments(given: dict[str, Any] | None) -> dict[str, Any]:
    if reserved := sorted(_RESERVED.intersection(given or ())):
        raise InputError(f"chat_template_kwargs cannot set {', '.join(reserved)}")
    given = given or {}
    return {"add_generation_prompt": not given.get("continue_final_message")} | given


def standard_tools(tools: Tools) -> Tools:
    """Templates print the definitions as JSON, so the order and the absent fields matter."""
    if tools is None:
        return None
    standard = []
    for tool in _with_functions(tools, "tools"):
        given = tool["function"]
        function = {name: given.get(name) for name in ("name", "description", "parameters")}
        if given.get("strict") is not None:
            function["strict"] = given["strict"]
        standard.append({"type": "function", "function": function})
    return standard


def _standard_message(given: dict[str, Any]) -> dict[str, Any]:
    """Return a copy in which content is a list of text parts, and arguments are objects."""
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise InputError("a message needs a role and content")
    # Templates skip a message whose role they do not know, without a word.
    if message["role"] not in _ROLES:
        raise InputError(f"role must be one of {', '.join(_ROLES)}, not {message['role']!r}")
    content = message.get("content", [])
    parts = content if isinstance(content, list) else [content]
    message["content"] = [_standard_part(part) for part in parts]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_standard_call(c) for c in _with_functions(calls, "tool_calls")]
    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def _standard_part(part: Any) -> dict[str, str]:
    text = part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part
    if not isinstance(text, str):
        raise InputError('content must be a string, or a list of {"type": "text", "text": ...}')
    return {"type": "text", "text": text}


def _standard_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not isinstance(arguments, dict):
        reason = f": {arguments}" if isinstance(arguments, InputError) else ""
        raise InputError(f"the arguments of {function['name']} must be a JSON object{reason}")
    return call | {"function": function | {"arguments": arguments}}


def _with_functions(items: Any, field: str) -> list[dict[str, Any]]:
    for item in items if isinstance(items, list) else [None]:
        function = item.get("function") if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{field} must be a list of objects whose function has a name")
    return items


def _text_of(message: dict[str, Any]) -> str:
    return "\n".join(part["text"] for part in message["content"])


def _with_one_system_message(messages: Messages) -> Messages:
    instructions = [m for m in messages if m["role"] in ("system", "developer")]
    text = "\n\n".join(filter(None, map(_text_of, instructions)))
    others = [message for message in messages if message not in instructions]
    return [{"role": "system", "content": [_standard_part(text)]}, *others]


def _takes_parts(tokenizer: Any) -> bool:
    """A template made for strings fails on a list of parts, skips it, or prints its brackets."""
    probe = [{"role": "user", "content": [_standard_part("<1>"), _standard_part("<2>")]}]
    try:
        text = tokenizer.apply_chat_template(probe, tokenize=False)
    except Exception:  # a template is the checkpoint's code, and may raise anything
        return False
    return "<2>" in text and "<2>'}" not in text and '<2>"}' not in text
