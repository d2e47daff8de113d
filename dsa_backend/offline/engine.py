"""What the generator asks of an engine. Requests reach an engine as token ids."""

# ruff: noqa: RUF009 (`_option` is `dataclasses.field`)

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dsa_backend.offline import chat
from dsa_backend.offline.errors import InputError

if TYPE_CHECKING:
    from dsa_backend.selections import Selections

# Colder sampling is greedy in effect, and dividing by it could overflow.
LOWEST_TEMPERATURE = 1e-5

# What a value must be, in words and as a test.
_Rule = tuple[str, Callable[[Any], bool]]


def _integer(low: int, high: int = 2**63 - 1) -> _Rule:
    return f"an integer in [{low}, {high}]", lambda v: type(v) is int and low <= v <= high


def _number(words: str, accepts: Callable[[Any], bool]) -> _Rule:
    def is_finite(value: Any) -> bool:  # in FP32
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return is_number and abs(value) < 1e38

    return words, lambda v: is_finite(v) and accepts(v)


def _list(words: str, accepts: Callable[[Any], bool]) -> _Rule:
    return words, lambda v: isinstance(v, list | tuple) and all(map(accepts, v))


def _is_bias(value: Any) -> bool:
    is_number = _number("", math.isfinite)[1]
    return isinstance(value, dict) and all(
        str(token).isdecimal() and is_number(bias) for token, bias in value.items()
    )


_COUNT = ("a positive integer", _integer(1)[1])
_SWITCH = ("true or false", lambda v: type(v) is bool)
_OBJECT = ("an object", lambda v: isinstance(v, dict))
_PENALTY = _number("in [-2, 2]", lambda v: -2 <= v <= 2)


def _option(default: Any, summary: str, rule: _Rule) -> Any:
    return field(default=default, metadata={"summary": summary, "rule": rule})


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A request's options, under vLLM's names and with its meanings."""

    max_tokens: int = _option(64, "new tokens a sample", _COUNT)
    temperature: float = _option(
        0.0, "0 is greedy", _number("finite and at least 0", lambda v: v >= 0)
    )
    top_p: float = _option(
        1.0, "nucleus mass", _number("above 0 and at most 1", lambda v: 0 < v <= 1)
    )
    seed: int = _option(0, "seed of the samples", _integer(0))
    ignore_eos: bool = _option(False, "continue past the end token", _SWITCH)
    n: int = _option(1, "samples a prompt", _integer(1, 16384))
    top_k: int = _option(0, "keep the likeliest tokens; 0 or -1 keeps all", _integer(-1))
    min_p: float = _option(
        0.0, "least share of the top probability", _number("in [0, 1]", lambda v: 0 <= v <= 1)
    )
    repetition_penalty: float = _option(
        1.0,
        "above 1, discourages the prompt's and the output's tokens",
        _number("finite and above 0", lambda v: v > 0),
    )
    presence_penalty: float = _option(0.0, "taken once from generated tokens' logits", _PENALTY)
    frequency_penalty: float = _option(0.0, "taken from them for each occurrence", _PENALTY)
    logit_bias: dict[Any, float] | None = _option(
        None, "added to logits, by token id", ("an object of token ids and numbers", _is_bias)
    )
    stop: Sequence[str] = _option(
        (),
        "text that ends a sample",
        _list("a string or a list of them, none empty", lambda v: isinstance(v, str) and v != ""),
    )
    stop_token_ids: Sequence[int] = _option(
        (), "token that ends a sample", _list("a list of token ids", _integer(0)[1])
    )
    skip_special_tokens: bool = _option(True, "leave special tokens out of the text", _SWITCH)
    logprobs: int | None = _option(
        None, "return the new tokens' log-probabilities, and the N likeliest", _integer(0)
    )
    prompt_logprobs: int | None = _option(None, "likewise for the prompt", _integer(0))
    selections: bool = _option(False, "return the keys that each token selected", _SWITCH)
    tools: chat.Tools = _option(
        None, "for the chat template", _list("a list of objects", _OBJECT[1])
    )
    chat_template_kwargs: dict[str, Any] | None = _option(None, "for the chat template", _OBJECT)
    extra_body: dict[str, Any] | None = _option(
        None, "options that only vLLM has, such as response_format", _OBJECT
    )

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        for option in fields(self):
            value, (words, accepts) = getattr(self, option.name), option.metadata["rule"]
            if value is not option.default and not accepts(value):
                raise InputError(f"{option.name} must be {words}, not {value!r:.80}")
            if option.default == ():
                object.__setattr__(self, option.name, tuple(value))
        chat.standard_tools(self.tools)
        if self.n > 1 and self.temperature < LOWEST_TEMPERATURE:
            raise InputError(f"n is {self.n}, but greedy samples are all alike; set a temperature")


class Request(NamedTuple):
    """One sample of one prompt. Engines read neither `n` nor `seed` from its `Sampling`."""

    id: int
    token_ids: list[int]
    seed: int


class Logprob(NamedTuple):
    """vLLM's own class has the same attributes."""

    logprob: float
    rank: int  # from 1
    decoded_token: str | None


# By token id: the token at one position, then the likeliest ones there.
Logprobs = dict[int, Logprob]


class Update(NamedTuple):
    """What one step added to one request."""

    id: int
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length", or "refused" with the reason in `text`
    text: str = ""  # may lag behind the tokens until the request finishes
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()  # from the prompt's second token on
    stop_reason: str | int | None = None  # which of `stop` or `stop_token_ids`
    selections: "Selections | None" = None  # in the last update


Steps = Generator[list[Update], None, None]


def with_samplings(
    requests: Sequence[Request], sampling: Sampling | Sequence[Sampling]
) -> list[tuple[Request, Sampling]]:
    each = [sampling] * len(requests) if isinstance(sampling, Sampling) else sampling
    return list(zip(requests, each, strict=True))


class Engine(Protocol):
    """Construction reads the configuration and tokenizer, so prompts are checked before weights."""

    tokenizer: Any  # None with `skip_tokenizer_init`
    vocab_size: int
    max_length: int  # of prompt and output together; `start` may lower it
    sampling_defaults: dict[str, Any]  # from the checkpoint's generation_config.json

    def check(self, sampling: Sampling) -> None:
        """Raise `InputError` for options that this engine cannot honour."""

    def chat_parser(self, body: dict[str, Any], sampling: Sampling, prompt: list[int]) -> Any:
        """Return a `ChatParser` for this request, or None if the options name no parser."""

    def start(self) -> None:
        """Load the weights and allocate the cache, unless that is done."""

    def run(self, requests: Sequence[Request], sampling: Sampling | Sequence[Sampling]) -> Steps:
        """Yield after every step. Closing the generator abandons the unfinished requests."""

    def close(self) -> None:
        """Free the weights and the cache."""
