"""What transformers' own model gives, in FP32, for the tokens that an engine processed."""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

# Its indexer holds queries x heads x keys scores.
_CHUNK = 256


@torch.no_grad()
def hidden_states(model, tokens=None, embeddings=None):
    """The last layer's normalised output [T, hidden]."""
    name, inputs = "inputs_embeds", embeddings
    if embeddings is None:
        name, inputs = "input_ids", torch.tensor(tokens, device=model.device)
    cache, parts = None, []
    for chunk in inputs.split(_CHUNK):
        output = model.model(**{name: chunk[None]}, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        parts.append(output.last_hidden_state[0])
    return torch.cat(parts)


@torch.no_grad()
def expected(model, prompt, new_tokens):
    """The figures of `engine.Engine.fresh`."""
    logprobs = model.lm_head(hidden_states(model, prompt + new_tokens[:-1])).log_softmax(-1).cpu()
    return {
        "prompt": logprobs[torch.arange(len(prompt) - 1), prompt[1:]],
        "decode": logprobs[len(prompt) - 1 :],
    }


def nudged(model, seed):
    """While this is entered, embeddings are off by about one FP32 rounding; seed 0 leaves them."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(module, arguments, output):
        return output * (1 + 2e-7 * bool(seed) * torch.randn(output.shape, generator=generator))

    return model.model.embed_tokens.register_forward_hook(nudge)


@torch.no_grad()
def draft_regrets(model, draft, prompt, new_tokens, rounds, shares_selection, drafts=2):
    """How far below the drafter's best log-probability each drafted token is.

    The engine must have accepted every draft, so that after its first token the output is made of
    rounds of `drafts` drafted tokens and one of the target's. Only two can share a selection.
    """
    tokens = prompt + new_tokens
    embeddings = model.model.embed_tokens(torch.tensor(tokens[1:], device=model.device))
    target_states = draft.read(model, tokens[:-1])
    regrets = []
    for known in range(len(prompt), len(prompt) + (drafts + 1) * rounds, drafts + 1):
        states = target_states[:known]
        with _repeating_selection(draft, known) if shares_selection else contextlib.nullcontext():
            for seen in range(known, known + drafts):
                state, output = draft.advance(embeddings[:seen], states)
                logprobs = model.lm_head(output).log_softmax(-1)
                regrets.append(float(logprobs.max() - logprobs[tokens[seen + 1]]))
                states = torch.cat((states, state[None]))
    return torch.tensor(regrets)


@contextlib.contextmanager
def _repeating_selection(draft, position):
    """The query at `position` selects what the one before it did."""
    kept, chunks = [], []

    def repeat(module, arguments, indices):
        chunks.append(indices.shape[1])
        if sum(chunks) == position:
            kept[:] = [indices[0, -1].clone()]
        elif sum(chunks) == position + 1:
            indices[0, -1] = kept[0][0]  # in a mask, a duplicate changes nothing
            indices[0, -1, : len(kept[0])] = kept[0]

    with (
        draft.eh_proj.register_forward_pre_hook(lambda *_: chunks.clear()),
        draft.model.model.layers[0].self_attn.indexer.register_forward_hook(repeat),
    ):
        yield


@contextlib.contextmanager
def rounded_like_the_caches(model, fp8_latents=False):
    """Round the indexer's inputs, and optionally the latents, to what vLLM's pages hold."""
    with contextlib.ExitStack() as stack:
        family = model.model.config.model_type
        if family == "deepseek_v4":
            _round_v4(model, stack)
            yield
            return
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                module.forward = _RoundFirstProduct().wrap(module.forward)
                stack.callback(delattr, module, "forward")
            if family == "mistral_large4_text" and name.endswith(("indexer.wk", "indexer.wq_b")):
                stack.enter_context(module.register_forward_hook(_round_to_bf16))
            if fp8_latents and name.endswith(".self_attn"):
                module.expand_kv = _round_latents(module.expand_kv)
                stack.callback(delattr, module, "expand_kv")
        yield


def _round_to_bf16(module, arguments, output):
    return output.bfloat16().float()


def _round_v4(model, stack):
    """Its pages are always FP8, and vLLM rounds their values to BF16 first."""

    def round_index_inputs(module, arguments):
        q, keys, states = arguments
        return (
            _through_fp8(q, 1e-4 / 448),
            _through_fp8(keys.bfloat16().float(), 1e-4 / 448),
            states,
        )

    def rounded_attention(module, q, rows, _, *arguments, **options):
        rows = rows.bfloat16().float()
        values = _through_fp8(rows[..., :448].unflatten(-1, (7, 64)), 1e-4 / 448).flatten(-2)
        rows = torch.cat((values, rows[..., 448:]), dim=-1)
        return attention(module, q, rows, rows, *arguments, **options)

    source = sys.modules["transformers.models.deepseek_v4.modeling_deepseek_v4"]
    if (attention := source.eager_attention_forward).__name__ != rounded_attention.__name__:
        stack.enter_context(mock.patch.object(source, "eager_attention_forward", rounded_attention))
    for name, module in model.named_modules():
        if name.endswith(".indexer.scorer"):
            stack.enter_context(module.register_forward_pre_hook(round_index_inputs))


class _RoundFirstProduct(TorchFunctionMode):
    def wrap(self, forward):
        def rounded_forward(*arguments, **options):
            self.is_first = True
            with self:
                return forward(*arguments, **options)

        return rounded_forward

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.matmul and self.is_first:
            self.is_first = False
            q, keys = arguments
            arguments = (_through_fp8(q, 1e-4 / 448), _through_fp8(keys.mT, 1e-4 / 448).mT)
        return function(*arguments, **(options or {}))


def _round_latents(expand):
    def rounded_expand(latents, rope):
        latents = _through_fp8(latents.unflatten(-1, (4, 128)), 1e-4).flatten(-2)
        return expand(latents, rope.bfloat16().float())

    return rounded_expand


def _through_fp8(values, least_scale):
    scale = (values.abs().amax(-1, keepdim=True) / 448).clamp(min=least_scale).log2().ceil().exp2()
    return (values / scale).to(torch.float8_e4m3fn).float() * scale
