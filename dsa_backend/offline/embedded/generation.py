"""One request on the embedded runner: its tokens, text and log-probabilities, and its end."""

import os
from collections import abc
from random import Random
from typing import Any

from torch import Tensor

from dsa_backend.offline.embedded.sampler import penalize, sample
from dsa_backend.offline.embedded.scheduler import Sequence
from dsa_backend.offline.engine import Logprob, Logprobs, Request, Sampling, Update

# Tokens decoded ahead of new ones, whose leading space or first bytes may depend on them.
_CONTEXT = 8


class Generation(Sequence):
    def __init__(self, request: Request, sampling: Sampling, limit: int, tokenizer: Any) -> None:
        id, prompt, self._seed = request
        first_scored = len(prompt) - 1 if sampling.prompt_logprobs is None else 0
        length = min(len(prompt) + sampling.max_tokens, limit)
        super().__init__(id, list(prompt), length, first_scored)
        self.sampling, self._tokenizer, self._prompt_length = sampling, tokenizer, len(prompt)

    def advance(self, logits: Tensor, first: int, end_tokens: set[int]) -> Update:
        """Take a step's logits, which begin at the position `first`."""
        sampling, start = self.sampling, self._prompt_length
        pairs = zip(logits, range(first + 1, start), strict=False)
        prompt = [self._score(row, at, sampling.prompt_logprobs or 0) for row, at in pairs]
        if self.cached < len(self.token_ids):
            return Update(self.id, [], None, prompt_logprobs=prompt)
        draw = Random(f"{self._seed} {len(self.token_ids)}").random()
        token = int(sample(penalize(logits[-1], sampling, self.token_ids, start), sampling, draw))
        self.token_ids.append(token)
        length = len(self.token_ids)
        scores = []
        if sampling.logprobs is not None:
            scores.append(self._score(logits[-1], length - 1, sampling.logprobs))
        cause: str | int | None = token if token in sampling.stop_token_ids else None
        is_end = cause is not None or (token in end_tokens and not sampling.ignore_eos)
        reason = "stop" if is_end else "length" if length == self.max_length else None
        text = ""
        if reason or sampling.stop:
            output = self.token_ids[start : length - is_end]
            text = self._decode(start, output, sampling.skip_special_tokens) or ""
        if found := [stop for stop in sampling.stop if stop in text]:
            cause = min(found, key=lambda stop: text.index(stop) + len(stop))
            reason, text = "stop", text[: text.index(cause)]
        return Update(self.id, [token], reason, text if reason else "", scores, prompt, cause)

    def _score(self, logits: Tensor, position: int, count: int) -> Logprobs:
        logprobs, token = logits.log_softmax(-1), self.token_ids[position]
        ranks = {token: int((logprobs >= logprobs[token]).sum())}
        ranks |= {t: rank for rank, t in enumerate(logprobs.topk(count).indices.tolist(), 1)}
        pairs = zip(ranks.items(), logprobs[list(ranks)].tolist(), strict=True)
        return {t: Logprob(value, rank, self._decode(position, [t])) for (t, rank), value in pairs}

    def _decode(
        self, position: int, token_ids: abc.Sequence[int], skip: bool = False
    ) -> str | None:
        """The text that `token_ids` add at a position, without an unfinished last character."""
        if self._tokenizer is None:
            return None
        context = self.token_ids[max(position - _CONTEXT, 0) : position]
        before, after = (
            self._tokenizer.decode(ids, skip, clean_up_tokenization_spaces=False).rstrip("\ufffd")
            for ids in (context, [*context, *token_ids])
        )
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071
