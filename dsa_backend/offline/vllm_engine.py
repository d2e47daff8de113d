"""Generation on vLLM, with the `DSA` attention backend."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.parser import ParserManager
from vllm.renderers import ChatParams, renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.mistral import is_mistral_tokenizer

from dsa_backend.offline import lora, watchdog
from dsa_backend.offline.chat import Messages
from dsa_backend.offline.embedded import loading
from dsa_backend.offline.embedded.options import Options
from dsa_backend.offline.engine import Request, Sampling, Steps, Update, with_samplings
from dsa_backend.offline.errors import InputError
from dsa_backend.vllm import selections, support

_PARSER_OPTIONS = {"tool_call_parser", "enable_auto_tool_choice"}
_OPTIONS = {field.name for field in dataclasses.fields(EngineArgs)} - {"model"} | _PARSER_OPTIONS

logger = logging.getLogger(__name__)


class VllmEngine:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise InputError(f"vLLM has no engine argument {', '.join(unknown)}")
        self._name = model
        self._arguments: dict[str, Any] = {
            "tokenizer": lora.tokenizer_of(model),
            "attention_backend": "DSA",
            "disable_log_stats": True,
            **{name: value for name, value in options.items() if name not in _PARSER_OPTIONS},
        }
        base, revision = lora.base_of(model, options.get("revision"))
        self._arguments |= {"model": base, "revision": revision}
        self.llm: Any = None
        self._watchdog = contextlib.ExitStack()
        try:
            config = EngineArgs(**copy.deepcopy(self._arguments)).create_model_config()
            self.tokenizer = cached_tokenizer_from_config(config)
            self._parser = ParserManager.get_parser(
                tool_parser_name=options.get("tool_call_parser"),
                reasoning_parser_name=options.get("reasoning_parser"),
                enable_auto_tools="tool_call_parser" in options,
                model_name=base,
                tokenizer=self.tokenizer,
            )
        except (OSError, TypeError, ValueError, VLLMClientError) as error:
            raise InputError(f"vLLM cannot load {model}: {error}") from error
        self._parser_context = {"tokenizer": self.tokenizer, "model_config": config}
        self.sampling_defaults = config.get_diff_sampling_param()
        self.config = config.hf_text_config
        self.vocab_size: int = config.get_vocab_size()
        self.max_length: int = config.max_model_len

    @staticmethod
    def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
        parser = FlexibleArgumentParser(prog="dsa-backend", usage="%(prog)s COMMAND --help")
        EngineArgs.add_cli_args(parser)
        parser.add_argument("--tool-call-parser")
        parser.add_argument("--enable-auto-tool-choice", action="store_true")  # implied by a parser
        defaults, given = vars(parser.parse_args([])), vars(parser.parse_args(list(flags)))
        return {n: value for n, value in given.items() if n in _OPTIONS and value != defaults[n]}

    def render_chat(
        self, messages: Messages, sampling: Sampling, arguments: dict[str, Any]
    ) -> str | list[int]:
        """Return the text or tokens that `vllm serve` makes of a conversation."""
        # As the server's request class does, which would refuse transformers' tool calls.
        messages = copy.deepcopy(messages)
        for message in messages:
            if "reasoning_content" in message:
                message.setdefault("reasoning", message.pop("reasoning_content"))
        answer_format = (sampling.extra_body or {}).get("response_format")
        request = ChatCompletionRequest(
            messages=[], tools=sampling.tools, response_format=answer_format
        )
        options = arguments | {
            "tools": request.tools and [tool.model_dump() for tool in request.tools],
            "tokenize": is_mistral_tokenizer(self.tokenizer),
        }
        parameters = ChatParams(
            chat_template_kwargs=options, response_format=request.response_format
        )
        _, prompt = self._renderer.render_messages(messages, parameters)
        return prompt.get("prompt_token_ids") or prompt["prompt"]

    @functools.cached_property
    def _renderer(self) -> Any:
        arguments = EngineArgs(**copy.deepcopy(self._arguments))
        return renderer_from_config(arguments.create_engine_config())

    def start(self) -> None:
        if self.llm is not None:
            return
        # As in `vllm serve`: a fork of a process that has used PyTorch can hang, or lose the GPU.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        self._watchdog.enter_context(watchdog.watching())
        with self._checkpoint() as model, _refusals("vLLM refused to start: "):
            self.llm = LLM(**self._arguments | {"model": model})
        self.max_length = self.llm.model_config.max_model_len

    def check(self, sampling: Sampling) -> None:
        if sampling.selections and self.llm is None:  # recording has a cost, and a graph holds it
            extra = self._arguments.get("additional_config", {})
            self._arguments["additional_config"] = extra | {support.SELECTIONS: True}
        with _refusals():
            parameters = self._parameters(sampling, sampling.max_tokens, 0)
        # Outside its server, vLLM cannot tell a grammar whether the template turned reasoning on.
        is_parsed = self._arguments.get("reasoning_parser")
        if is_parsed and parameters.structured_outputs and sampling.chat_template_kwargs:
            raise InputError(
                "a grammar with both --reasoning-parser and template arguments needs vllm run-batch"
            )

    def chat_parser(self, body: dict[str, Any], sampling: Sampling, prompt: list[int]) -> Any:
        if self._parser is None:
            return None
        from dsa_backend.offline.vllm_parser import ChatParser

        with _refusals():
            return ChatParser(self._parser, self._parser_context, body, sampling, prompt)

    def run(self, requests: Sequence[Request], sampling: Sampling | Sequence[Sampling]) -> Steps:
        engine = self.llm.llm_engine
        unfinished = set()
        recorded: dict[int, list[int]] = {}  # the tokens of the requests that ask for selections
        try:
            for (id, prompt, seed), own in with_samplings(requests, sampling):
                try:
                    room = min(own.max_tokens, self.max_length - len(prompt))
                    engine.add_request(
                        str(id), tokens_input(prompt), self._parameters(own, room, seed)
                    )
                    unfinished.add(str(id))
                    if own.selections:
                        recorded[id] = list(prompt)
                except (ValueError, VLLMClientError) as error:
                    yield [Update(id, [], "refused", str(error))]
            while unfinished:
                updates = list(map(_update, engine.step()))
                unfinished.difference_update(str(u.id) for u in updates if u.finish_reason)
                # A failed request must not be recorded as finished, or a rerun would skip it.
                failed = [u for u in updates if u.finish_reason not in (None, "stop", "length")]
                yield [self._with_selections(u, recorded) for u in updates if u not in failed]
                if failed:
                    raise RuntimeError(f"vLLM gave up on a request: {failed[0].finish_reason}")
        finally:
            if unfinished:
                engine.abort_request(list(unfinished))
            for id in recorded:
                selections.discard(self.llm, str(id))

    def close(self) -> None:
        if self.llm is not None:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = None
        self._watchdog.close()

    @contextlib.contextmanager
    def _checkpoint(self) -> Iterator[str]:
        """vLLM's own LoRA layers reach neither the indexers nor absorbed projections."""
        if not lora.is_adapter(self._name):
            yield self._name
            return
        dtype = "float32" if self._arguments.get("dtype") in ("float32", torch.float32) else "auto"
        options = Options(dtype=dtype, revision=self._arguments["revision"])
        with tempfile.TemporaryDirectory(prefix="dsa-merged-") as folder:
            logger.info("Merging %s into %s", self._name, folder)
            loading.load_model(self._name, options, torch.device("cpu")).save_pretrained(folder)
            yield folder

    def _parameters(self, sampling: Sampling, max_tokens: int, seed: int) -> SamplingParams:
        """The server's request class knows what each option means."""
        body = {n: v for n, v in vars(sampling).items() if n in CompletionRequest.model_fields}
        body |= sampling.extra_body or {}
        body["logit_bias"] = {str(t): bias for t, bias in (sampling.logit_bias or {}).items()}
        body |= {"prompt": [0], "n": 1, "seed": seed if sampling.temperature else None}
        parameters = CompletionRequest(**body).to_sampling_params(max_tokens)
        parameters.output_kind = RequestOutputKind.DELTA
        parameters.detokenize = self.tokenizer is not None
        if sampling.selections and self.llm is not None:
            return selections.ask(self.llm, parameters)
        return parameters

    def _with_selections(self, update: Update, recorded: dict[int, list[int]]) -> Update:
        if update.id not in recorded:
            return update
        recorded[update.id] += update.token_ids
        if update.finish_reason is None:
            return update
        taken = selections.take_sample(self.llm, str(update.id), None, recorded.pop(update.id))
        return update._replace(selections=taken)


@contextlib.contextmanager
def _refusals(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, VLLMClientError) as error:
        raise InputError(f"{prefix}{error}") from error


def _update(output: Any) -> Update:
    (sample,) = output.outputs
    return Update(
        id=int(output.request_id),
        token_ids=list(sample.token_ids),
        finish_reason=sample.finish_reason,
        text=sample.text,
        logprobs=sample.logprobs or (),
        prompt_logprobs=[position for position in output.prompt_logprobs or () if position],
        stop_reason=sample.stop_reason,
    )
