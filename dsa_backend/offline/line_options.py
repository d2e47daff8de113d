"""The options that a line of a prompt file may carry, under OpenAI's and vLLM's names."""

from dataclasses import fields
from typing import Any

from dsa_backend.offline.engine import Sampling
from dsa_backend.offline.errors import InputError

Options = dict[str, Any]  # some of the fields of `Sampling`

NAMES = [field.name for field in fields(Sampling)]
# What `extra_body` may hold, each with the value that asks for nothing.
VLLM_ONLY: dict[str, Any] = {
    "allowed_token_ids": None,
    "bad_words": [],
    "include_stop_str_in_output": False,
    "min_tokens": 0,
    "response_format": {"type": "text"},
    "spaces_between_special_tokens": True,
    "structured_outputs": None,
    "thinking_token_budget": None,
}
# Likewise, but these are refused unless a batch line takes them out first.
_UNSUPPORTED = {
    "best_of": 1,
    "echo": False,
    "stream": False,
    "tool_choice": "auto",
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
}
_TEMPLATE_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "reasoning_effort")
_CHAT_ONLY = ("tools", "chat_template_kwargs", *_TEMPLATE_ARGUMENTS)
_SPELLINGS = ("max_completion_tokens", "top_logprobs")
KNOWN = {*NAMES, *VLLM_ONLY, *_UNSUPPORTED, *_TEMPLATE_ARGUMENTS, *_SPELLINGS}


def read_options(record: dict[str, Any], *, is_chat: bool) -> Options:
    """Pick the options out of a line. Null means that it does not set one."""
    # pandas writes a column of integers that has gaps as floats.
    given = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in record.items()
        if value is not None
    }
    if not is_chat and (misplaced := [name for name in _CHAT_ONLY if given.get(name)]):
        raise InputError(f"{', '.join(misplaced)} needs messages")
    if refused := [n for n, neutral in _UNSUPPORTED.items() if given.get(n, neutral) != neutral]:
        raise InputError(f"{', '.join(refused)} is not supported")
    options = {name: given[name] for name in NAMES if name in given}
    if "max_completion_tokens" in given:
        options["max_tokens"] = given["max_completion_tokens"]
    if given.get("logprobs") is True:
        options["logprobs"] = given.get("top_logprobs", 0)
    elif given.get("top_logprobs"):
        raise InputError("top_logprobs needs logprobs to be true")
    elif given.get("logprobs") is False:
        options["logprobs"] = None

    arguments = {name: given[name] for name in _TEMPLATE_ARGUMENTS if name in given}
    if "reasoning_effort" in given:  # as in vLLM
        arguments["enable_thinking"] = given["reasoning_effort"] != "none"
    extra = {n: given[n] for n, neutral in VLLM_ONLY.items() if given.get(n, neutral) != neutral}
    return _merged({"chat_template_kwargs": arguments, "extra_body": extra}, options)


def sampling_of(*layers: Options) -> Sampling:
    """Later layers win."""
    options = _merged(*layers)
    if unknown := options.keys() - NAMES:
        raise InputError(f"there is no sampling option {', '.join(sorted(unknown))}")
    sampling = Sampling(**options)
    if unknown := (sampling.extra_body or {}).keys() - VLLM_ONLY:
        raise InputError(f"extra_body takes {', '.join(VLLM_ONLY)}, not {min(unknown)}")
    return sampling


def _merged(*layers: Options) -> Options:
    """An object adds to an earlier one, and any other value replaces."""
    options: Options = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(options.get(name), dict):
                options[name] = options[name] | value
            elif value != {} or name not in ("chat_template_kwargs", "extra_body"):
                options[name] = value
    return options
