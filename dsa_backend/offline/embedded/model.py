"""A transformers model whose attention runs on our paged cache and operators.

The model's own modules do every projection, norm and MLP. They are called, never patched, so the
same object still runs as transformers wrote it.
"""

import math
from collections import abc
from typing import Any

from torch import Tensor

from dsa_backend import models
from dsa_backend.offline.embedded.batch import build_batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.compressed import CompressedLayers
from dsa_backend.offline.embedded.layers import ATTENTIONS, PlainLayers
from dsa_backend.offline.embedded.recorder import Recorder
from dsa_backend.offline.embedded.scheduler import Chunk, Scheduler, Sequence
from dsa_backend.offline.errors import InputError

STACKS: dict[str, Any] = dict.fromkeys(ATTENTIONS, PlainLayers) | {"compressed": CompressedLayers}
_PAGE_ROWS = 64

# For each chunk: its text's number, its first position, and the logits that follow its tokens.
Logits = abc.Iterator[tuple[int, int, Tensor]]


def page_size(config: Any, asked: int | None) -> int:
    """The tokens of a page. It holds whole blocks, and by default 64 rows where there are most."""
    ratios = {layer.compression for layer in models.describe(config) if layer.compression} or {1}
    block = math.lcm(*ratios)
    if asked is not None and asked % block:
        raise InputError(f"block_size must be a multiple of {block} for this model, not {asked}")
    return asked or math.lcm(block, _PAGE_ROWS * min(ratios))


def by_chunk(chunks: list[Chunk], logits: Tensor) -> abc.Iterator[tuple[Chunk, Tensor]]:
    return zip(chunks, logits.split([len(chunk.scored) for chunk in chunks]), strict=True)


class PagedModel:
    def __init__(self, model: Any, cache: Cache) -> None:
        self.cache = cache
        layers = models.describe(model.config)
        self._layers = STACKS[layers[0].kind](model.model, layers, cache)
        self._decoder, self._head = model.model, model.lm_head

    def step(self, chunks: list[Chunk], recorder: Recorder | None = None) -> Tensor:
        """Cache the chunks' tokens, and return the FP32 logits at their `scored` positions."""
        batch = build_batch(chunks, self.cache, None if recorder is None else recorder.add_layer)
        rows = [batch.rows[c.sequence.id][at - c.start] for c in chunks for at in c.scored]
        hidden = self._layers(self._decoder.embed_tokens(batch.token_ids), batch, rows)
        if recorder is not None:
            recorder.end_step(batch)
        return self._head(self._decoder.norm(hidden).to(hidden.dtype)).float()

    def replay(self, texts: abc.Sequence[list[int]], prompt_lengths: abc.Sequence[int]) -> Logits:
        """Run as if the tokens that follow each text's prompt had been sampled."""
        pairs = enumerate(zip(texts, prompt_lengths, strict=True))
        sequences = [Sequence(n, text[:end], len(text)) for n, (text, end) in pairs]
        scheduler = Scheduler(sequences, self.cache)
        while chunks := scheduler.next_chunks():
            for (sequence, start, stop), logits in by_chunk(chunks, self.step(chunks)):
                yield sequence.id, start, logits
                if stop == sequence.max_length:
                    scheduler.finish(sequence)
                elif stop == len(sequence.token_ids):
                    sequence.token_ids.append(texts[sequence.id][stop])
