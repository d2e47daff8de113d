"""The tiny model, its batches, and how much of its attention the indexers find."""

import functools
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from dsa_backend.offline.small_model import build_tokenizer
from serving_examples.pass_key.task import Problem, draw_problem

TOP_K = 128

_TOKENIZER = build_tokenizer()
# The latent keeps its real width, 512 + 64, which is the default.
_DENSE = {
    "vocab_size": len(_TOKENIZER),
    "bos_token_id": _TOKENIZER.bos_token_id,
    "eos_token_id": _TOKENIZER.eos_token_id,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "q_lora_rank": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "initializer_range": 0.05,
    "max_position_embeddings": 65536,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": TOP_K}


class Batch(NamedTuple):
    tokens: Tensor  # padded on the right
    mask: Tensor
    answers: Tensor  # labels: the answer and the end token, and -100 elsewhere


def build(weights: dict[str, Tensor], *, dense: bool = False, **overrides: Any) -> Any:
    """Return a DeepSeek-V3.2, or a V3 if `dense`. Whatever `weights` lacks is random."""
    family, values = ("deepseek_v3", _DENSE) if dense else ("deepseek_v32", _DENSE | _INDEXER)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **values | overrides))
    model.load_state_dict(model.state_dict() | weights)
    return model


def encode(problems: list[Problem]) -> Batch:
    prompts = [_TOKENIZER.encode(problem.prompt) for problem in problems]
    answers = [[*problem.answer.encode(), _TOKENIZER.eos_token_id] for problem in problems]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    pairs = list(zip(prompts, answers, strict=True))
    rows = [torch.tensor(prompt + answer) for prompt, answer in pairs]
    labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in pairs]
    return Batch(
        pad(rows), pad([torch.ones_like(row) for row in rows]), pad(labels, padding_value=-100)
    )


@torch.no_grad()
def indexer_recall(model: Any, prompts: int = 4, length: int = 640) -> list[float]:
    """For each layer, the share of dense attention that falls on the indexer's best `TOP_K`.

    It is the mean over heads and over the queries that predict an answer.
    """
    # With room for every token, transformers attends densely and its indexers rank all tokens.
    probe = build(model.state_dict(), index_topk=2 * length).eval()
    probe.set_attn_implementation("eager")
    rankings: list[Tensor] = []
    for layer in probe.model.layers:
        layer.self_attn.indexer.register_forward_hook(lambda _, __, out: rankings.append(out))

    rng = random.Random("recall")
    shares = []
    for _ in range(prompts):
        rankings.clear()
        batch = encode([draw_problem(rng, length)])
        queries = batch.answers[0].roll(-1) >= 0
        attentions = probe(batch.tokens, output_attentions=True, use_cache=False).attentions
        for attention, ranking in zip(attentions, rankings, strict=True):
            selected = ranking[0, queries, :TOP_K].long()
            shares.append(attention[0, :, queries].mean(0).gather(1, selected).sum(1).mean())
    return torch.stack(shares).view(prompts, -1).mean(0).tolist()
