"""What the generator asks of an engine. Requests reach an engine as token ids."""

# ruff: noqa: RUF009 (`option` is `dataclasses.field`)

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dsa_backend.offline import chat
from dsa_backend.offline.errors import InputError
from dsa_backend.offline.options import (
    COUNT,
    POSITIVE,
    SWITCH,
    Declared,
    Rule,
    at_least,
    at_most,
    is_finite,
    number,
    option,
)

if TYPE_CHECKING:
    from dsa_backend.selections import Selections

# Colder sampling is greedy in effect, and dividing by it could overflow.
LOWEST_TEMPERATURE = 1e-5


def _list(words: str, accepts: Callable[[Any], bool]) -> Rule:
    return words, lambda v: isinstance(v, list | tuple) and all(map(accepts, v))


def _is_bias(value: Any) -> bool:
    return isinstance(value, dict) and all(
        str(token).isdecimal() and is_finite(bias) for token, bias in value.items()
    )


_INT64 = at_most(2**63 - 1)
_OBJECT = ("an object", lambda v: isinstance(v, dict))
_PENALTY = number("in [-2, 2]", lambda v: -2 <= v <= 2)
_TEXTS = _list("a string or a list of them, none empty", lambda v: isinstance(v, str) and v != "")
_TOKENS = _list("a list of token ids", lambda v: type(v) is int and 0 <= v < 2**63)


@dataclass(frozen=True, kw_only=True)
class Sampling(Declared):
    """A request's options, under vLLM's names and with its meanings."""

    max_tokens: int = option(64, "new tokens a sample", COUNT, _INT64)
    temperature: float = option(
        0.0, "0 is greedy", number("finite and at least 0", lambda v: v >= 0)
    )
    top_p: float = option(
        1.0, "nucleus mass", number("above 0 and at most 1", lambda v: 0 < v <= 1)
    )
    seed: int = option(0, "seed of the samples", at_least(0), _INT64)
    ignore_eos: bool = option(False, "continue past the end token", SWITCH)
    n: int = option(1, "samples a prompt", COUNT, at_most(16384))
    top_k: int = option(0, "keep the likeliest tokens; 0 or -1 keeps all", at_least(-1), _INT64)
    min_p: float = option(
        0.0, "least share of the top probability", number("in [0, 1]", lambda v: 0 <= v <= 1)
    )
    repetition_penalty: float = option(
        1.0, "above 1, discourages the prompt's and the output's tokens", POSITIVE
    )
    presence_penalty: float = option(0.0, "taken once from generated tokens' logits", _PENALTY)
    frequency_penalty: float = option(0.0, "taken from them for each occurrence", _PENALTY)
    logit_bias: dict[Any, float] | None = option(
        None, "added to logits, by token id", ("an object of token ids and numbers", _is_bias)
    )
    stop: Sequence[str] = option((), "text that ends a sample", _TEXTS)
    stop_token_ids: Sequence[int] = option((), "token that ends a sample", _TOKENS)
    skip_special_tokens: bool = option(True, "leave special tokens out of the text", SWITCH)
    logprobs: int | None = option(
        None, "return the new tokens' log-probabilities, and the N likeliest", at_least(0), _INT64
    )
    prompt_logprobs: int | None = option(None, "likewise for the prompt", at_least(0), _INT64)
    selections: bool = option(False, "return the keys that each token selected", SWITCH)
    tools: chat.Tools = option(
        None, "for the chat template", _list("a list of objects", _OBJECT[1])
    )
    chat_template_kwargs: dict[str, Any] | None = option(None, "for the chat template", _OBJECT)
    extra_body: dict[str, Any] | None = option(
        None, "options that only vLLM has, such as response_format", _OBJECT
    )

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        super().__post_init__()
        for name in ("stop", "stop_token_ids"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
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
    tokenizer: Any  # None with `skip_tokenizer_init`
    vocab_size: int
    max_length: int  # of prompt and output together; `start` may lower it
    sampling_defaults: dict[str, Any]  # from the checkpoint's generation_config.json

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        """Read the configuration and tokenizer, so that prompts are checked before weights."""

    @staticmethod
    def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
        """Turn the command line's other flags into `options`."""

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
