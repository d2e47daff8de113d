"""Tiny models, batches, and unchanged transformers as the judge of losses and gradients."""

import contextlib
import sys

import torch

from dsa_backend import finetune
from dsa_backend.offline.small_model import build_model

FAMILIES = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"]
TOP_K = 8
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "q_lora_rank": 32,
    "num_attention_heads": 4,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    # With few heads, ReLU leaves scores of exactly zero, and transformers breaks ties its own way.
    "index_n_heads": 16,
    "index_topk": TOP_K,
}
LORA_TARGETS = ["q_b_proj", "kv_b_proj", "o_proj", "wq_b", "wk", "weights_proj"]
# Short texts then outgrow the window, and have more entries of each kind than are selected.
TINY_V4 = {
    name: TINY[name]
    for name in ("hidden_size", "moe_intermediate_size", "q_lora_rank", "index_n_heads")
} | {
    "num_attention_heads": 4,
    "o_lora_rank": 16,
    "hc_sinkhorn_iters": 2,
    "index_topk": 3,
    "sliding_window": 5,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
}
LORA_TARGETS_V4 = ["q_b_proj", "kv_proj", "gate_proj", "o_b_proj", "weights_proj"]


def tiny_model(family="deepseek_v32", dtype=torch.float32, **overrides):
    sizes = TINY_V4 if family == "deepseek_v4" else TINY
    return build_model(family, dtype=dtype, **sizes | overrides).train().requires_grad_()


def enable_unrounded(model, **options):
    """transformers selects without rounding to FP8."""
    return finetune.enable(model, fp8_indexer=False, **options)


def judge(family, stage, dtype=torch.float32, **overrides):
    """The stock model that attends as `stage` does: the warm-up selects everything."""
    return tiny_model(
        family, dtype, **overrides | ({"index_topk": 4096} if stage == "warmup" else {})
    )


def with_lora(model, **options):
    """Add adapters that are not zero, and are the same for every model of one shape."""
    from peft import LoraConfig, get_peft_model

    targets = LORA_TARGETS
    if model.config.model_type == "deepseek_v4":  # PEFT takes a bare "gate_proj" for the experts'
        targets = f".*self_attn.*({'|'.join(LORA_TARGETS_V4)})"
    options = {"r": 4, "target_modules": targets, "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(model, LoraConfig(**options))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_A" in name or "lora_B" in name:
                parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


def examples(lengths=(21, 5, 14), seed=0):
    """Random texts, of which the first third is a prompt without labels."""
    generator = torch.Generator().manual_seed(seed)
    texts = [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]
    prompts = [max(1, length // 3) for length in lengths]
    return [
        {"input_ids": text, "labels": [-100] * prompt + text[prompt:]}
        for text, prompt in zip(texts, prompts, strict=True)
    ]


def padded(examples, side="right"):
    def pad(rows, value):
        rows = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side)

    return {
        "input_ids": pad([example["input_ids"] for example in examples], 0),
        "labels": pad([example["labels"] for example in examples], -100),
        "attention_mask": pad([[1] * len(example["labels"]) for example in examples], 0),
    }


def losses(model, examples):
    """Return the language loss and the indexer's loss, from one unpadded text at a time."""
    language = indexer = count = 0
    model.set_attn_implementation("eager")
    for example in examples:
        ids, labels = (
            torch.tensor(example[k], device=model.device) for k in ("input_ids", "labels")
        )
        with _recorded_divergences(model) as divergences:
            logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
        counted = labels[1:] != -100
        language += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
        indexer += torch.stack(divergences).mean(0)[:-1][counted].sum()
        count += counted.sum()
    return language / count, indexer / count


def expected_gradients(family, stage, examples, adapt=lambda model: model):
    """Those of one batch of all `examples`."""
    model = adapt(judge(family, stage))
    language, indexer = losses(model, examples)
    return gradients(model, indexer if stage == "warmup" else language + indexer)


@contextlib.contextmanager
def recorded_selections(model):
    """Yield a list that gains the [batch, length, K] result of each call of an indexer."""
    selections = []
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                hook = module.register_forward_hook(lambda _, __, out: selections.append(out))
                hooks.enter_context(hook)
        yield selections


@contextlib.contextmanager
def _recorded_divergences(model):
    divergences, calls = [], []

    def record(module, args, kwargs, output):
        scores = _index_scores(module, kwargs["hidden_states"], *kwargs["position_embeddings"])
        target = output[1][0].detach().float().mean(0)
        # Short rows are filled with later tokens or with -1, depending on the version.
        indices = selections[-1][0].long()
        indices = indices.where(indices >= 0, indices.amax(1, keepdim=True))
        selected = torch.zeros_like(target, dtype=torch.bool).scatter(1, indices, True).tril()
        log_p = scores.masked_fill(~selected, -torch.inf).log_softmax(1).masked_fill(~selected, 0)
        divergences.append((target.xlogy(target) - target * log_p).sum(1))

    def record_v4(module, args, kwargs, output):
        indices, tokens = selections[-1][0], output[0].shape[1]
        # transformers' weights are normalised over the window, the entries and the sink.
        summed = output[1][0].detach().float().sum(0)[:, tokens:]
        target = summed / summed.sum(1, keepdim=True).clamp(min=1e-30)
        entries = torch.arange(summed.shape[1], device=indices.device)
        selected = (indices[:, :, None] == entries).any(1)
        scores = _v4_index_scores(module.compressor.indexer, *calls[-1])
        log_p = scores.masked_fill(~selected, -1e30).log_softmax(1).masked_fill(~selected, 0)
        divergences.append((target.xlogy(target) - target * log_p).sum(1))

    with recorded_selections(model) as selections, contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not name.endswith(".self_attn"):
                continue
            if getattr(module, "indexer", None) is not None:
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
            elif indexer := getattr(getattr(module, "compressor", None), "indexer", None):
                keep = indexer.register_forward_pre_hook(
                    lambda _, *call: calls.append(call), with_kwargs=True
                )
                hooks.enter_context(keep)
                hooks.enter_context(module.register_forward_hook(record_v4, with_kwargs=True))
        yield divergences


def _v4_index_scores(indexer, args, kwargs):
    """Run transformers' indexer again, on detached inputs, and take the scores that it ranks."""
    args, scores = [x.detach() if torch.is_tensor(x) else x for x in args], []
    with indexer.scorer.register_forward_hook(lambda _, __, out: scores.append(out[0])):
        indexer.forward(*args, **kwargs)
    return scores[0]


def _index_scores(attention, hidden, cos, sin):
    """The scores that transformers computes without a gradient, with its own rotations."""
    source, indexer = sys.modules[type(attention).__module__], attention.indexer
    is_glm = attention.config.model_type == "glm_moe_dsa"
    rotate = source.apply_rotary_pos_emb_interleave if is_glm else source.apply_rotary_pos_emb
    hidden = hidden.detach()
    q_residual = attention.q_a_layernorm(attention.q_a_proj(hidden)).detach()
    q = indexer.wq_b(q_residual).unflatten(2, (-1, 128))
    keys = indexer.k_norm(indexer.wk(hidden))[:, :, None]
    q_rope, key_rope = rotate(q[..., :64], keys[..., :64], cos, sin, unsqueeze_dim=2)
    q = torch.cat([q_rope, q[..., 64:]], 3)[0].float()
    keys = torch.cat([key_rope, keys[..., 64:]], 3)[0, :, 0].float()
    weights = indexer.weights_proj(hidden)[0].float() * (128 * q.shape[1]) ** -0.5
    return torch.einsum("th,thj->tj", weights, (q @ keys.T).relu())


def gradients(model, loss=None):
    if loss is not None:
        model.zero_grad()
        loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def of_indexers(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".indexer." in name}


def assert_same(actual, expected):
    """The same parameters have gradients, equal to FP32 rounding at the scale of each tensor."""
    assert actual.keys() == expected.keys()
    assert expected
    for name, gradient in expected.items():
        assert gradient.norm() > 0, name
        assert (actual[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
