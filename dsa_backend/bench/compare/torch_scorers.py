"""Log-probabilities from the embedded runner, and from transformers' own model."""

from collections.abc import Iterator, Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_backend.bench.compare.measurement import SCORE, Tokens, decode_start
from dsa_backend.bench.compare.nudge import nudge_embeddings
from dsa_backend.offline.embedded import loading
from dsa_backend.offline.embedded.engine import EmbeddedEngine
from dsa_backend.offline.embedded.options import Options
from dsa_backend.offline.engine import Request, Sampling, Steps, Update

_ROWS = 1024  # of FP32 log-probabilities at a time


class EmbeddedScorer(EmbeddedEngine):
    can_batch = True

    def prefill(self, texts: Sequence[Tokens]) -> list[np.ndarray]:
        return self._score(texts, [len(text) - 1 for text in texts])

    def decode(self, texts: Sequence[Tokens], count: int) -> list[np.ndarray]:
        starts = [decode_start(text, count) for text in texts]
        scores = self._score(texts, starts)
        return [score[start - 1 :] for score, start in zip(scores, starts, strict=True)]

    def _score(self, texts: Sequence[Tokens], prefilled: Sequence[int]) -> list[np.ndarray]:
        scores: list[list[np.ndarray]] = [[] for _ in texts]
        for index, start, logits in self.replay([text[:-1] for text in texts], prefilled):
            scores[index].append(_scores(texts[index], start + 1, logits))
        return [np.concatenate(parts) for parts in scores]


class TransformersScorer:
    """Runs one text at a time: padding a batch would not be the same computation."""

    can_batch = False
    tokenizer = None

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._name, self._options = model, Options.of(options)
        self._model: Any = None
        self.config: Any = None
        self.vocab_size = self.max_length = 0

    def start(self) -> None:
        self._model = loading.load_model(self._name, self._options, loading.default_device())
        self.config = self._model.config
        self.vocab_size = self.config.vocab_size
        self.max_length = self._options.max_model_len or self.config.max_position_embeddings

    def close(self) -> None:
        self._model = None

    def nudge(self) -> None:
        nudge_embeddings(self._model)

    def run(self, requests: Sequence[Request], sampling: Sampling) -> Steps:
        """Greedy only."""
        ends = np.ravel(self._model.generation_config.eos_token_id)
        for index, prompt, _ in requests:
            text = list(prompt)
            for logits in self._steps(text, len(text)):
                text.append(int(logits.argmax()))
                reason = "stop" if text[-1] in ends and not sampling.ignore_eos else None
                if len(text) == min(len(prompt) + sampling.max_tokens, self.max_length):
                    reason = reason or "length"
                yield [Update(index, text[-1:], reason)]
                if reason:
                    break

    def prefill(self, texts: Sequence[Tokens]) -> list[np.ndarray]:
        return [_scores(t, 1, self._forward(t[:-1], use_cache=False).logits[0]) for t in texts]

    def decode(self, texts: Sequence[Tokens], count: int) -> list[np.ndarray]:
        scores = []
        for text in texts:
            start = decode_start(text, count)
            scores.append(_scores(text, start, torch.stack(list(self._steps(text[:-1], start)))))
        return scores

    def _steps(self, text: Tokens, start: int) -> Iterator[Tensor]:
        """Yield the logits after `text[:start]` and after each further token; `text` may grow."""
        # transformers has renamed this argument.
        name = (
            "cache" if "cache" in signature(self._model.forward).parameters else "past_key_values"
        )
        cache, cached = {name: None}, 0
        while start <= len(text):
            output = self._forward(text[cached:start], use_cache=True, logits_to_keep=1, **cache)
            yield output.logits[0, -1]
            cache, cached, start = {name: output[name]}, start, start + 1

    def _forward(self, tokens: Tokens, **options: Any) -> Any:
        return self._model(torch.tensor([tokens], device=self._model.device), **options)


def _scores(text: Tokens, start: int, logits: Tensor) -> np.ndarray:
    """The rows of `logits` predict `text[start]` and the tokens after it."""
    scores = np.empty(len(logits), SCORE)
    scores["context"] = start + np.arange(len(logits))
    given = torch.tensor(text[start : start + len(logits)], device=logits.device)
    parts = zip(logits.split(_ROWS), given[:, None].split(_ROWS), strict=True)
    chosen = [rows.float().log_softmax(-1).gather(1, tokens)[:, 0] for rows, tokens in parts]
    scores["logprob"] = torch.cat(chosen).cpu().numpy()
    scores["top"] = logits.argmax(-1).cpu().numpy()
    return scores
