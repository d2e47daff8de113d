"""Prompts to token ids, checked against the model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from dsa_backend.offline import chat
from dsa_backend.offline.engine import Engine, Sampling
from dsa_backend.offline.errors import InputError, noting, raise_if_any
from dsa_backend.offline.line_options import sampling_of
from dsa_backend.offline.prompts import Prompt

# A tokenizer takes hundreds of bytes for each character, so longer texts are first counted in
# pieces of this many.
_PIECE = 1 << 18


def encode_prompts(engine: Engine, prompts: Sequence[Prompt]) -> list[list[int]]:
    """Return each prompt's tokens, or raise with every prompt that the model cannot take."""
    encoded, problems = [], list[str]()
    for prompt in prompts:
        with noting(problems, prompt.origin):
            if prompt.url is not None:
                raise InputError("only `generate` takes OpenAI's batch format")
            encoded.append(encode(engine, prompt.content, sampling_of(prompt.options)))
    raise_if_any(problems)
    return encoded


def check_lengths(engine: Engine, encoded: Mapping[str, list[int]]) -> None:
    """Check tokens, by origin, once the engine has started: a small cache lowers its limit."""
    problems: list[str] = []
    for origin, token_ids in encoded.items():
        with noting(problems, origin):
            check_length(engine, len(token_ids))
    raise_if_any(problems)


def check_sampling(engine: Engine, sampling: Sampling) -> None:
    _check_ids(engine, [*sampling.stop_token_ids, *map(int, sampling.logit_bias or ())])
    if sampling.stop and engine.tokenizer is None:
        raise InputError("with skip_tokenizer_init, stop cannot be used")
    engine.check(sampling)


def check_length(engine: Engine, count: int) -> None:
    if count >= engine.max_length:
        raise _too_long(engine, count)


def encode(
    engine: Engine, content: Any, sampling: Sampling, add_special_tokens: bool | None = None
) -> list[int]:
    """By default only text gets the tokenizer's first tokens, and only if it lacks them."""
    if isinstance(content, list) and isinstance(content[0], int):
        token_ids = content
    elif engine.tokenizer is None:
        raise InputError("with skip_tokenizer_init, only prompt_token_ids can be used")
    elif isinstance(content, str):
        token_ids = _tokenize(engine, content, add_special_tokens is not False)
        if add_special_tokens is None:
            token_ids = _without_second_start(engine.tokenizer, token_ids)
    else:
        token_ids = _render_chat(engine, content, sampling)
        if isinstance(token_ids, str):
            token_ids = _tokenize(engine, token_ids, bool(add_special_tokens))
    if not token_ids:
        raise InputError("the model's tokenizer turns this prompt into no tokens")
    _check_ids(engine, token_ids)
    check_length(engine, len(token_ids))
    return token_ids


def _check_ids(engine: Engine, token_ids: list[int]) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < engine.vocab_size:
            raise InputError(f"token id {extreme} is outside [0, {engine.vocab_size})")


def _render_chat(engine: Engine, messages: chat.Messages, sampling: Sampling) -> Any:
    arguments = chat.template_arguments(sampling.chat_template_kwargs)
    try:
        if hasattr(engine, "render_chat"):  # vLLM has encoders for models that ship no template
            return engine.render_chat(messages, sampling, arguments)
        return chat.render(engine.tokenizer, messages, sampling.tools or None, arguments)
    except Exception as error:  # a template is the checkpoint's code, and may raise anything
        raise InputError(f"cannot apply the model's chat template: {error}") from error


def _tokenize(engine: Engine, text: str, add_special_tokens: bool) -> list[int]:
    encode = partial(engine.tokenizer.encode, add_special_tokens=add_special_tokens)
    count = 0
    for start in range(0, len(text) - _PIECE, _PIECE):
        count += len(encode(text[start : start + _PIECE]))
        if count > 2 * engine.max_length:  # cuts add a few tokens
            raise _too_long(engine, f"more than {engine.max_length}")
    return encode(text)


def _without_second_start(tokenizer: Any, token_ids: list[int]) -> list[int]:
    """Drop the tokens that the tokenizer puts first, if the text began with them already."""
    probe, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = probe[: probe.index(bare[0])] if bare else []
    return token_ids[len(start) :] if token_ids[: 2 * len(start)] == 2 * start else token_ids


def _too_long(engine: Engine, count: int | str) -> InputError:
    return InputError(
        f"the prompt has {count} tokens, but the model and its cache allow {engine.max_length}, "
        "including at least one new token"
    )
