"""Tool calls and reasoning in one chat request's answers, read by vLLM's parsers."""

import copy
from dataclasses import replace
from typing import Any

from vllm.entrypoints.openai.chat_completion import message_assembly
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason

from dsa_backend.offline import chat
from dsa_backend.offline.engine import Sampling
from dsa_backend.offline.samples import Sample


class ChatParser:
    def __init__(
        self, kind: Any, context: dict[str, Any], body: Any, sampling: Sampling, prompt: list[int]
    ) -> None:
        self._kind, self._prompt = kind, prompt
        arguments = chat.template_arguments(sampling.chat_template_kwargs)
        self._context = context | {"chat_template_kwargs": arguments}
        self.reads_calls = kind.tool_parser_cls is not None
        extra = sampling.extra_body or {}
        given = {"tools": sampling.tools, "skip_special_tokens": sampling.skip_special_tokens}
        self._request = ChatCompletionRequest(**copy.deepcopy(body | given | extra))
        # A parser may need special tokens, or a grammar that forces a call.
        self._request = request = self._new_parser().adjust_request(self._request)
        extra = extra | {
            "response_format": None,
            "structured_outputs": request.extract_structured_outputs(),
            "spaces_between_special_tokens": request.spaces_between_special_tokens,
        }
        skip = request.skip_special_tokens
        self.sampling = replace(sampling, skip_special_tokens=skip, extra_body=extra)

    def parse(self, sample: Sample) -> dict[str, Any]:
        """Return the fields of the sample's choice that parsing changes."""
        request, tools = self._request, {"enable_auto_tools": self.reads_calls}
        parts = self._new_parser().parse(
            sample.text, request, model_output_token_ids=sample.token_ids, **tools
        )
        reasoning, content, calls = message_assembly.assemble_chat_message_fields(
            request, *parts, parser_cls=self._kind, **tools
        )
        message = {"role": "assistant", "content": content, "reasoning": reasoning}
        if calls:
            message["tool_calls"] = [call.model_dump() for call in calls]
        return {
            "message": message,
            "finish_reason": resolve_finish_reason(sample.finish_reason, request, bool(calls)),
            **({} if request.include_reasoning else {"logprobs": None, "token_ids": None}),
        }

    def _new_parser(self) -> Any:
        parser = self._kind(tools=self._request.tools, **self._context)
        parser.set_prompt_token_ids(self._prompt)
        return parser
