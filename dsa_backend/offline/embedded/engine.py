"""The embedded runner's step loop: continuous batching with chunked prefill, on one device."""

import logging
from collections import abc
from random import Random
from typing import Any

from dsa_backend.offline.embedded import loading
from dsa_backend.offline.embedded.batch import build_batch
from dsa_backend.offline.embedded.memory import build_cache
from dsa_backend.offline.embedded.model import Logits, PagedModel, check_config, page_size
from dsa_backend.offline.embedded.options import Options
from dsa_backend.offline.embedded.sampler import sample
from dsa_backend.offline.embedded.scheduler import Sequence
from dsa_backend.offline.engine import Request, Sampling, Steps, Update
from dsa_backend.offline.errors import InputError
from dsa_kernels.runtime import dispatch

logger = logging.getLogger(__name__)


class EmbeddedEngine:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._name = model
        self._options = Options.of(options)
        self._device = loading.default_device()
        try:
            self._choice = dispatch.explain(self._device)
        except (dispatch.UnavailableError, ValueError) as error:
            raise InputError(str(error)) from error
        self.config = config = loading.load_config(model, self._options)
        check_config(config)
        self._page_size = page_size(config, self._options.block_size)
        self.tokenizer = loading.load_tokenizer(model, self._options)
        self.vocab_size: int = config.vocab_size
        self.max_length: int = self._options.max_model_len or config.max_position_embeddings
        if self.max_length > config.max_position_embeddings:
            raise InputError(
                f"max_model_len is {self.max_length}, but the model has "
                f"{config.max_position_embeddings} positions"
            )
        self._model: PagedModel | None = None
        self._end_tokens: set[int] = set()

    def start(self) -> None:
        if self._model is not None:
            return
        options = self._options
        model = loading.load_model(self._name, options, self._device)
        cache = build_cache(model, options, self._page_size, self.max_length)
        capacity = cache.num_pages * cache.page_size
        self.max_length = min(self.max_length, capacity)
        self._model = PagedModel(model, cache)
        for ids in (
            model.generation_config.eos_token_id,
            getattr(self.tokenizer, "eos_token_id", None),
        ):
            self._end_tokens.update([ids] if isinstance(ids, int) else ids or [])
        logger.info("Operators: %s, because %s", *self._choice)
        logger.info("Cache: %d tokens of %s on %s", capacity, cache.dtype, self._device)

    def run(self, requests: abc.Sequence[Request], sampling: Sampling) -> Steps:
        assert self._model is not None, "start() comes first"
        sequences = [
            Sequence(id, list(prompt), min(len(prompt) + sampling.max_tokens, self.max_length))
            for id, prompt, _ in requests
        ]
        scheduler = self._model.schedule(sequences)
        seeds = {request.id: request.seed for request in requests}
        while chunks := scheduler.next_chunks():
            batch = build_batch(chunks, self._model.cache)
            ready = [sequence for sequence, _, stop in chunks if stop == len(sequence.token_ids)]
            logits = self._model.logits(batch, [batch.rows[sequence.id][-1] for sequence in ready])
            draws = [Random(f"{seeds[s.id]} {len(s.token_ids)}").random() for s in ready]
            updates = []
            for sequence, token in zip(ready, sample(logits, sampling, draws), strict=True):
                sequence.token_ids.append(token)
                reason = self._finish_reason(sequence, sampling)
                if reason is not None:
                    scheduler.finish(sequence)
                updates.append(Update(sequence.id, [token], reason))
            yield updates

    def replay(self, texts: abc.Sequence[list[int]], prompt_lengths: abc.Sequence[int]) -> Logits:
        """Yield the logits after every token: each text's prompt is prefilled, the rest decoded."""
        assert self._model is not None, "start() comes first"
        return self._model.replay(texts, prompt_lengths)

    def close(self) -> None:
        self._model = None

    def _finish_reason(self, sequence: Sequence, sampling: Sampling) -> str | None:
        if sequence.token_ids[-1] in self._end_tokens and not sampling.ignore_eos:
            return "stop"
        return "length" if len(sequence.token_ids) == sequence.max_length else None
