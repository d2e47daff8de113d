"""The embedded runner's step loop: continuous batching with chunked prefill, on one device."""

import logging
from collections.abc import Sequence
from typing import Any

from dsa_backend.models import support
from dsa_backend.offline.embedded import loading
from dsa_backend.offline.embedded.generation import Generation
from dsa_backend.offline.embedded.memory import build_cache
from dsa_backend.offline.embedded.model import STACKS, Logits, PagedModel, by_chunk, page_size
from dsa_backend.offline.embedded.options import Options, parse_flags
from dsa_backend.offline.embedded.recorder import Recorder
from dsa_backend.offline.embedded.scheduler import Scheduler
from dsa_backend.offline.engine import Request, Sampling, Steps, with_samplings
from dsa_backend.offline.errors import InputError
from dsa_kernels.runtime import dispatch

logger = logging.getLogger(__name__)


class EmbeddedEngine:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._name = model
        self._options = Options.of(options)
        self._device = loading.default_device()
        self.config = config = loading.load_config(model, self._options)
        try:
            self._choice = dispatch.explain(self._device)
            self._layers = support.describe(config, "the embedded runner", STACKS)
        except (dispatch.UnavailableError, ValueError) as error:
            raise InputError(str(error)) from error
        self._page_size = page_size(config, self._options.block_size)
        self.tokenizer = loading.load_tokenizer(model, self._options)
        self.sampling_defaults = loading.load_sampling_defaults(model, self._options)
        self.vocab_size: int = config.vocab_size
        self.max_length: int = self._options.max_model_len or config.max_position_embeddings
        if self.max_length > config.max_position_embeddings:
            raise InputError(
                f"max_model_len is {self.max_length}, but the model has "
                f"{config.max_position_embeddings} positions"
            )
        self._model: PagedModel | None = None
        ends = self.sampling_defaults.get("eos_token_id", [])
        self._end_tokens = {ends} if isinstance(ends, int) else set(ends)
        self._end_tokens.add(getattr(self.tokenizer, "eos_token_id", -1))

    @staticmethod
    def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
        return parse_flags(flags)

    def start(self) -> None:
        if self._model is not None:
            return
        model = loading.load_model(self._name, self._options, self._device)
        cache = build_cache(model, self._options, self._page_size, self.max_length)
        capacity = cache.num_pages * cache.page_size
        self.max_length = min(self.max_length, capacity)
        self._model = PagedModel(model, cache)
        logger.info("Operators: %s, because %s", *self._choice)
        logger.info("Cache: %d tokens of %s on %s", capacity, cache.dtype, self._device)

    def check(self, sampling: Sampling) -> None:
        if sampling.extra_body:
            raise InputError(f"{', '.join(sampling.extra_body)} needs vLLM and a GPU")
        if sampling.selections and not any(layer.indexer for layer in self._layers):
            raise InputError("the model has no indexer, and so no selections")
        most = min(self._options.max_logprobs, self.vocab_size)
        if (count := max(sampling.logprobs or 0, sampling.prompt_logprobs or 0)) > most:
            raise InputError(
                f"{count} log-probabilities a token are more than max_logprobs, {most}"
            )

    def chat_parser(self, body: dict[str, Any], sampling: Sampling, prompt: list[int]) -> None:
        return None

    def run(self, requests: Sequence[Request], sampling: Sampling | Sequence[Sampling]) -> Steps:
        assert self._model is not None, "start() comes first"
        generations = {
            request.id: Generation(request, own, self.max_length, self.tokenizer)
            for request, own in with_samplings(requests, sampling)
        }
        asking = [id for id, generation in generations.items() if generation.sampling.selections]
        recorder = Recorder(self._layers, self.max_length, asking) if asking else None
        scheduler = Scheduler(generations.values(), self._model.cache)
        while chunks := scheduler.next_chunks():
            logits = self._model.step(chunks, recorder)
            if not logits.isfinite().all():
                raise RuntimeError("the model produced logits that are not finite")
            updates = []
            for chunk, own in by_chunk(chunks, logits):
                generation = generations[chunk.sequence.id]
                update = generation.advance(own, chunk.scored.start, self._end_tokens)
                if update.finish_reason is not None:
                    scheduler.finish(generation)
                    taken = recorder.take(generation.id, generation.token_ids) if recorder else None
                    update = update._replace(selections=taken)
                updates.append(update)
            yield updates

    def replay(self, texts: Sequence[list[int]], prompt_lengths: Sequence[int]) -> Logits:
        """Yield the logits after every token: each text's prompt is prefilled, the rest decoded."""
        assert self._model is not None, "start() comes first"
        return self._model.replay(texts, prompt_lengths)

    def close(self) -> None:
        self._model = None
