"""A line of an OpenAI batch file, read as `vllm run-batch` reads it."""

from dataclasses import replace
from typing import Any

from dsa_backend.offline import chat, line_options, openai_responses
from dsa_backend.offline.encoding import check_sampling, encode
from dsa_backend.offline.engine import Engine, Sampling
from dsa_backend.offline.errors import InputError
from dsa_backend.offline.line_options import Options
from dsa_backend.offline.prompts import Prompt
from dsa_backend.offline.samples import Sample, seeds

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_SHARED_FIELDS = ("add_special_tokens", "model", "return_token_ids")
_FIELDS = {
    _CHAT: ("messages", "documents", "include_reasoning", "parallel_tool_calls", "tool_choice"),
    _TEXT: ("prompt", "echo"),
}
# These concern billing, caching and queueing, and never the answer.
_IGNORED = {
    *("cache_salt", "metadata", "priority", "prompt_cache_key", "prompt_cache_retention"),
    *("request_id", "safety_identifier", "service_tier", "session_id", "store", "user"),
}
CHECKPOINT_OPTIONS = {
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
_TEXT_TOKENS, _WHOLE_CONTEXT = 16, 1 << 62
_MOST_TEMPERATURE = 2


class BatchLine:
    """Raises `InputError` if the line cannot run."""

    def __init__(self, engine: Engine, index: int, prompt: Prompt, defaults: Options) -> None:
        body: Any = prompt.content
        if prompt.url not in (_CHAT, _TEXT):
            raise InputError(f"url must be {_CHAT} or {_TEXT}, not {prompt.url!r}")
        if not isinstance(body, dict):
            raise body if isinstance(body, InputError) else InputError("body must be an object")
        self._engine, self._is_chat = engine, prompt.url == _CHAT
        self._body = body = {name: value for name, value in body.items() if value is not None}
        self._parser: Any = None
        self.leaves_calls = False  # in the text, for want of a parser
        options = self._options(prompt.url)
        sampling = self._sampling(defaults, options)
        special = body.get("add_special_tokens", not self._is_chat)
        self._contents = self._read_contents()
        encoded = [encode(engine, content, sampling, special) for content in self._contents]
        if self._is_chat:
            sampling = self._prepare_parser(sampling, encoded[0])
        check_sampling(engine, sampling)
        own_seeds = seeds(sampling, None if "seed" in options else prompt.id)
        if (seed := body.get("seed", 0)) < -1:  # to vLLM, -1 is no seed
            own_seeds = [int(seed) + number for number in range(sampling.n)]
        pairs = [(token_ids, seed) for token_ids in encoded for seed in own_seeds]
        self.samples = [
            Sample(index, n, ids, sampling, seed) for n, (ids, seed) in enumerate(pairs)
        ]
        self.unfinished = len(self.samples)

    def response(self, id: str, model: str) -> dict[str, Any]:
        body, tokenizer = self._body, self._engine.tokenizer
        if self._is_chat:
            return openai_responses.chat(id, model, body, self.samples, self._parser)
        return openai_responses.text(id, model, body, self.samples, self._contents, tokenizer)

    def _options(self, url: str) -> Options:
        own = {*_SHARED_FIELDS, *_FIELDS[url], *_IGNORED}
        body = {name: value for name, value in self._body.items() if name not in own}
        if unknown := sorted(body.keys() - line_options.KNOWN):
            raise InputError(f"{', '.join(unknown)} is not supported by {url}")
        for name in ("add_special_tokens", "echo", "return_token_ids"):
            if type(self._body.get(name, False)) is not bool:
                raise InputError(f"{name} must be true or false")
        if type(body.get("seed")) is int and -(2**63) <= body["seed"] < 0:
            del body["seed"]  # `Sampling` takes none of these
        if self._body.get("echo") and body.get("max_tokens") == 0:  # only scores the prompt
            body["max_tokens"] = 1
        return line_options.read_options(body, is_chat=self._is_chat)

    def _sampling(self, defaults: Options, options: Options) -> Sampling:
        saved = self._engine.sampling_defaults.items()
        layers = [
            {"temperature": 1.0, "max_tokens": _WHOLE_CONTEXT},
            {name: value for name, value in saved if name in CHECKPOINT_OPTIONS},
            {} if self._is_chat else {"max_tokens": _TEXT_TOKENS},
            defaults,
            options,
        ]
        if "documents" in self._body:
            layers.append({"chat_template_kwargs": {"documents": self._body["documents"]}})
        sampling = line_options.sampling_of(*layers)
        if sampling.selections:
            raise InputError("OpenAI's format has no place for selections; use a line of our own")
        if sampling.temperature > _MOST_TEMPERATURE:
            raise InputError(f"temperature must be at most 2, not {sampling.temperature}")
        if self._body.get("echo") and sampling.prompt_logprobs is None:
            return replace(sampling, prompt_logprobs=sampling.logprobs)
        return sampling

    def _read_contents(self) -> list[Any]:
        if self._is_chat:
            chat.check(self._body.get("messages"))
            return [self._body["messages"]]
        prompt = self._body.get("prompt")
        contents = prompt if isinstance(prompt, list) and not _is_token_ids(prompt) else [prompt]
        if not contents or not all(isinstance(c, str) or _is_token_ids(c) for c in contents):
            raise InputError("prompt must be a string, token ids, or a list of either")
        if self._body.get("echo") and self._engine.tokenizer is None:
            raise InputError("with skip_tokenizer_init, echo cannot be used")
        return contents

    def _prepare_parser(self, sampling: Sampling, prompt_ids: list[int]) -> Sampling:
        """Only vLLM's parsers can take tool calls and reasoning out of the text."""
        self._parser = self._engine.chat_parser(self._body, sampling, prompt_ids)
        choice = self._body.get("tool_choice", "auto")
        if self._parser is None or not self._parser.reads_calls:
            if choice not in ("auto", "none"):
                raise InputError("this tool_choice needs vLLM and --tool-call-parser")
            self.leaves_calls = choice == "auto" and bool(sampling.tools)
        return sampling if self._parser is None else self._parser.sampling


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}
