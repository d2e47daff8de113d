"""What one engine is asked to do. Both score the same tokens, so their errors do not compound."""

import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dsa_backend.offline.encoding import check_lengths
from dsa_backend.offline.engine import Engine, Request, Sampling

Tokens = list[int]
# For each token: how many precede it, its log-probability, and the likeliest token in its place.
SCORE = np.dtype([("context", np.int64), ("logprob", np.float64), ("top", np.int64)])
# The runs: one text at a time, all in one batch, and the baseline's alone again after its nudge.
ALONE, BATCHED, NUDGED = range(3)

logger = logging.getLogger(__name__)


class Scorer(Engine, Protocol):
    config: Any  # transformers' configuration of the model
    can_batch: bool

    def prefill(self, texts: Sequence[Tokens]) -> list[np.ndarray]:
        """Score all but the first token of each text, as a prompt."""

    def decode(self, texts: Sequence[Tokens], count: int) -> list[np.ndarray]:
        """Score each text from `decode_start` on, one token a step."""

    def nudge(self) -> None:
        """Call `nudge_embeddings` on the model. A baseline needs this."""


@dataclass(frozen=True)
class Speed:
    first_token_seconds: float  # the median of the prompts, each alone
    tokens_per_second: float | None  # likewise; None if no prompt leaves room for a second token
    batched_tokens_per_second: float | None


@dataclass(frozen=True)
class Measurement:
    texts: list[Tokens]
    prefill: np.ndarray  # of SCORE: [run, the tokens of all texts]
    decode: np.ndarray
    speed: Speed


def decode_start(text: Tokens, count: int) -> int:
    return max(len(text) - count, 1)


def measure(
    scorer: Scorer, prompts: dict[str, Tokens], texts: list[Tokens] | None, max_tokens: int
) -> Measurement:
    """Score `texts` and time the prompts. The baseline has none: it scores its own answers."""
    is_baseline = texts is None
    scorer.start()
    check_lengths(scorer, prompts)
    requests = [Request(index, prompt, 0) for index, prompt in enumerate(prompts.values())]
    texts = texts or _answered(scorer, requests, max_tokens)
    check_lengths(scorer, dict(zip(prompts, texts, strict=True)))
    is_batched = scorer.can_batch and len(texts) > 1

    logger.info("Scoring %d tokens", sum(map(len, texts)))
    alone = _score(scorer, [[text] for text in texts], max_tokens)
    runs = [alone, _score(scorer, [texts], max_tokens) if is_batched else alone]

    logger.info("Timing")  # now that every kernel has been compiled
    sampling = Sampling(max_tokens=max_tokens, ignore_eos=True)
    waits, rates = zip(*(_time(scorer, [request], sampling) for request in requests), strict=True)
    speed = Speed(
        statistics.median(waits),
        statistics.median(filter(None, rates)) if any(rates) else None,
        _time(scorer, requests, sampling)[1] if is_batched else None,
    )
    if is_baseline:
        scorer.nudge()
        runs.append(_score(scorer, [[text] for text in texts], max_tokens))
    prefill, decode = map(np.stack, zip(*runs, strict=True))
    return Measurement(texts, prefill, decode, speed)


def _score(
    scorer: Scorer, batches: list[list[Tokens]], max_tokens: int
) -> tuple[np.ndarray, np.ndarray]:
    prefill = [scores for batch in batches for scores in scorer.prefill(batch)]
    # A model is sure of its own answer, so the end of the prompt is decoded too.
    decode = [scores for batch in batches for scores in scorer.decode(batch, 2 * max_tokens)]
    return np.concatenate(prefill), np.concatenate(decode)


def _answered(engine: Engine, requests: Sequence[Request], max_tokens: int) -> list[Tokens]:
    texts = [list(request.token_ids) for request in requests]
    for updates in engine.run(requests, Sampling(max_tokens=max_tokens)):
        for update in updates:
            texts[update.id] += update.token_ids
    return [text[: engine.max_length - 1] for text in texts]  # a prompt needs room for one more


def _time(
    engine: Engine, requests: Sequence[Request], sampling: Sampling
) -> tuple[float, float | None]:
    """Return the seconds until every request has a token, and the tokens a second from then on."""
    waiting, decoded = {request.id for request in requests}, 0
    started = prefilled = ended = time.perf_counter()
    for updates in engine.run(requests, sampling):
        ended = time.perf_counter()
        if waiting:
            waiting -= {update.id for update in updates if update.token_ids}
            prefilled = ended
        else:
            decoded += sum(len(update.token_ids) for update in updates)
    return prefilled - started, decoded / (ended - prefilled) if decoded else None
