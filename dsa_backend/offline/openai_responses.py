"""Finished samples as the body of OpenAI's response, with the fields that vLLM adds."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from dsa_backend.offline.engine import Logprobs
from dsa_backend.offline.samples import Sample, finite, likeliest

Json = dict[str, Any]


def chat(id: str, model: str, request: Json, samples: list[Sample], parser: Any) -> Json:
    choices = []
    for sample in samples:
        choice = _choice(request, sample)
        choice["message"] = {"role": "assistant", "content": sample.text}
        if sample.sampling.logprobs is not None:
            choice["logprobs"] = {"content": _chat_logprobs(sample, sample.sampling.logprobs)}
        if parser is not None:
            choice |= parser.parse(sample)
        choices.append(choice)
    response = _response(f"chatcmpl-{id}", "chat.completion", model, choices, samples)
    return response | _prompt_fields(request, samples[0])


def text(
    id: str, model: str, request: Json, samples: list[Sample], prompts: list[Any], tokenizer: Any
) -> Json:
    choices, is_echo = [], request.get("echo")
    for sample in samples:
        if is_echo and request.get("max_tokens") == 0:
            sample.token_ids, sample.text, sample.logprobs = [], "", []
        choice = _choice(request, sample) | _prompt_fields(request, sample) | {"text": sample.text}
        first, token_ids, positions = [], sample.token_ids, sample.logprobs
        if is_echo and not request.get("return_token_ids"):
            prompt = prompts[sample.number // sample.sampling.n]
            echoed = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            choice["text"] = echoed + sample.text
            first = [tokenizer.decode(sample.prompt_ids[:1])]
            token_ids = sample.prompt_ids[1:] + token_ids
            positions = sample.prompt_logprobs + positions
        if sample.sampling.logprobs is not None:
            choice["logprobs"] = _text_logprobs(first, token_ids, positions)
        choices.append(choice)
    return _response(f"cmpl-{id}", "text_completion", model, choices, samples)


def _response(id: str, kind: str, model: str, choices: list[Json], samples: list[Sample]) -> Json:
    read = sum(len(sample.prompt_ids) for sample in samples[:: samples[0].sampling.n])
    made = sum(len(sample.token_ids) for sample in samples)
    return {
        "id": id,
        "object": kind,
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made},
    }


def _choice(request: Json, sample: Sample) -> Json:
    return {
        "index": sample.number,
        "finish_reason": sample.finish_reason,
        "stop_reason": sample.stop_reason,
        "logprobs": None,
        "token_ids": sample.token_ids if request.get("return_token_ids") else None,
    }


def _prompt_fields(request: Json, sample: Sample) -> Json:
    positions = [
        {
            str(token): {
                "logprob": finite(e.logprob),
                "rank": e.rank,
                "decoded_token": e.decoded_token,
            }
            for token, e in position.items()
        }
        for position in sample.prompt_logprobs
    ]
    return {
        "prompt_token_ids": sample.prompt_ids if request.get("return_token_ids") else None,
        "prompt_logprobs": None if sample.sampling.prompt_logprobs is None else [None, *positions],
    }


def _chat_logprobs(sample: Sample, count: int) -> list[Json]:
    def entry(position: Logprobs, token: int) -> Json:
        word = _word(position, token)
        logprob = finite(position[token].logprob)
        return {"token": word, "logprob": logprob, "bytes": list(word.encode())}

    return [
        entry(p, token) | {"top_logprobs": [entry(p, top) for top, _ in likeliest(p, count)]}
        for token, p in zip(sample.token_ids, sample.logprobs, strict=True)
    ]


def _text_logprobs(first: list[str], token_ids: list[int], positions: Sequence[Logprobs]) -> Json:
    """`first` is an echoed prompt's first token, which has no probability."""
    pairs, unscored = list(zip(positions, token_ids, strict=True)), [None] * len(first)
    words = first + [_word(*pair) for pair in pairs]
    # Of the tokens that are spelt alike, the likeliest comes last and stays.
    tops = [{_word(p, t): value for t, value in likeliest(p, len(p))[::-1]} for p in positions]
    return {
        "tokens": words,
        "text_offset": list(itertools.accumulate(map(len, words), initial=0))[:-1],
        "token_logprobs": [*unscored, *(finite(p[token].logprob) for p, token in pairs)],
        "top_logprobs": [*unscored, *(dict(reversed(top.items())) for top in tops)],
    }


def _word(position: Logprobs, token: int) -> str:
    word = position[token].decoded_token
    return f"token_id:{token}" if word is None else word
