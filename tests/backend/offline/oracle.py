"""transformers' own model as the judge of the embedded runner."""

import contextlib
import inspect
import sys

import pytest
import torch

from dsa_backend.offline.embedded.batch import build_batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.model import PagedModel, page_size
from dsa_backend.offline.embedded.scheduler import Scheduler, Sequence

# The modules that give latents, index keys and index queries, in V3.2's names and then in V4's.
_ROUNDED = ("kv_a_layernorm", "indexer.k_norm", "indexer.wq_b", "kv_norm", "indexer.q_b_proj")


def random_tokens(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


@contextlib.contextmanager
def plain_pytorch(model):
    """With fla-core installed, transformers' KDA would run the kernels that ours does."""
    source = sys.modules[type(model).__module__]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"):
            if hasattr(source, name):
                patch.setattr(source, name, inspect.unwrap(getattr(source, name)))
        yield


def transformers_log_probabilities(model, texts):
    """[tokens of all texts, vocabulary], one text at a time and without a cache."""
    inputs = (torch.tensor([text], device=model.device) for text in texts)
    with plain_pytorch(model):
        logits = torch.cat([model(ids, use_cache=False).logits[0] for ids in inputs])
    return logits.float().log_softmax(-1).cpu()


def runner_log_probabilities(model, texts, cache_dtype, *, decoded, step_tokens):
    """The same from the runner, which decodes the last `decoded` tokens of each text.

    The pages start poisoned. They and the state slots are too few for all texts at once, so later
    texts reuse them.
    """
    size, slots = page_size(model.config, None), max(len(texts) - 1, 1)
    pages_needed = [-(-len(text) // size) for text in texts]
    cache = Cache(
        max(sum(pages_needed) - 1, *pages_needed),
        size,
        dtype=cache_dtype,
        device=model.device,
        max_sequences=slots,
        max_step_tokens=step_tokens,
    )
    paged = PagedModel(model, cache)
    windows = [attention.window_pages for attention in getattr(paged.layers, "attentions", [])]
    for pages in cache.paged + windows:
        pages.view(torch.uint8).fill_(0xFF)

    sequences = [Sequence(i, text[:-decoded], len(text)) for i, text in enumerate(texts)]
    scheduler = Scheduler(sequences, cache, len(texts), step_tokens)
    logits = [[] for _ in texts]
    while chunks := scheduler.next_chunks():
        batch = build_batch(chunks, cache)
        step = paged.logits(batch, list(range(len(batch.token_ids))))
        for sequence, _, stop in chunks:
            logits[sequence.id].append(step[list(batch.rows[sequence.id])])
            if stop == sequence.max_length:
                scheduler.finish(sequence)
            elif stop == len(sequence.token_ids):
                sequence.token_ids.append(texts[sequence.id][stop])
    return torch.cat([part for parts in logits for part in parts]).log_softmax(-1).cpu()


@contextlib.contextmanager
def fp8_rounding(model):
    """Give transformers' model the rounding noise of FP8 latents, index keys and index queries."""

    def to_fp8_and_back(module, inputs, output):
        return output.to(torch.float8_e4m3fn).to(output.dtype)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(_ROUNDED):
                hooks.enter_context(module.register_forward_hook(to_fp8_and_back))
        yield


def select_the_lowest_scores(model):
    for name, weight in model.named_parameters():
        if name.endswith("weights_proj.weight"):
            weight.neg_()
