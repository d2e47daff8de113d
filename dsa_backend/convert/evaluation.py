"""Perplexity and needle retrieval, dense against sparse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from dsa_backend import models
from dsa_backend.convert import passes, ranks, source
from dsa_backend.convert.corpus import build_sequences
from dsa_backend.convert.needles import hide_needle
from dsa_backend.convert.options import choose_length
from dsa_backend.convert.progress import track
from dsa_backend.convert.texts import Texts
from dsa_backend.models.converted.attention import SparsePass
from dsa_backend.models.layout import one_sequence
from dsa_backend.offline.embedded.loading import reading
from dsa_backend.offline.errors import InputError
from dsa_backend.offline.options import at_least, check

_CHUNK_LOGITS = 1 << 26


@dataclass(frozen=True)
class Score:
    perplexity: float  # of each sequence's second half
    needles_found: int


@dataclass(frozen=True)
class Evaluation:
    length: int
    sequences: int
    needles: int
    dense: Score
    sparse: dict[int, Score]  # by top-k


def evaluate(
    model: str | Path,
    texts: Texts,
    *,
    length: int | None = None,
    top_k: Sequence[int] | None = None,
    sequences: int = 16,
    needles: int = 32,
    progress: bool = True,
) -> Evaluation:
    """Compare a converted model with its original, selecting with FP8 index keys as serving does.

    Args:
        texts: a path as `convert` takes it, or strings. They should not have been trained on.
        length: tokens in a sequence: 8,192, or the model's context if shorter.
        top_k: the numbers of keys to try; by default the model's own.
        sequences: the most that the perplexity covers. The needles hide in the same ones.
    """
    with reading("configuration", model):
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    family = models.find_family(config.model_type)
    if family is None or family.converted_from is None:
        raise InputError(f"{model} is not a converted model: its type is {config.model_type}")
    top_k = [config.index_topk] if top_k is None else top_k
    for keys in top_k:
        check("top_k", keys, at_least(1))
    check("sequences", sequences, at_least(1))
    check("needles", needles, at_least(0))
    tokenizer = source.load_tokenizer(model)
    rows = build_sequences(texts, tokenizer, choose_length(length, config), sequences)
    loaded = source.load_model(model, ranks.state().device)
    return measure(loaded, tokenizer, rows, top_k, needles, progress=progress)


@torch.no_grad()
def measure(
    model: Any, tokenizer: Any, rows: Tensor, top_k: Sequence[int], needles: int, *, progress: bool
) -> Evaluation:
    """`evaluate` for a loaded model and sequences of tokens. The ranks share the work."""
    (count, length), state = rows.shape, ranks.state()
    layout = one_sequence(length, model.device)
    # For dense attention and then each top-k, the sum of the losses and the needles found.
    totals = torch.zeros(1 + len(top_k), 2, dtype=torch.float64, device=model.device)
    own = range(state.process_index, count + needles, state.num_processes)
    for job in track(own, "Evaluating", visible=progress):
        needle = None if job < count else hide_needle(tokenizer, rows, job - count, needles)
        tokens = (rows[job] if needle is None else needle.tokens).to(model.device, torch.long)
        for total, keys in zip(totals, [None, *top_k], strict=True):
            how = passes.DensePass(layout) if keys is None else SparsePass(layout, top_k=keys)
            hidden = passes.run(model.model, tokens, how)[:-1]
            if needle is None:
                half = length // 2
                total[0] += _mean_loss(model.lm_head, hidden[-half:], tokens[-half:])
            else:  # greedy decoding gives the answer exactly if each token is the likeliest
                guesses = model.lm_head(hidden[-needle.answer :]).argmax(1)
                total[1] += (guesses == tokens[-needle.answer :]).all()
    sums = ranks.total(totals).tolist()
    dense, *sparse = (Score(math.exp(loss / count), round(found)) for loss, found in sums)
    return Evaluation(length, count, needles, dense, dict(zip(top_k, sparse, strict=True)))


def _mean_loss(head: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    size = max(1, _CHUNK_LOGITS // head.out_features)
    losses = [
        nn.functional.cross_entropy(head(part).float(), wanted, reduction="none")
        for part, wanted in zip(hidden.split(size), targets.split(size), strict=True)
    ]
    return torch.cat(losses).mean()
