"""What transformers' own model gives, in FP32, for the tokens that an engine processed."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

# Its indexer holds queries x heads x keys scores.
_CHUNK = 256


@torch.no_grad()
def hidden_states(model, tokens=None, embeddings=None):
    """The last layer's normalised output [T, hidden]."""
    if embeddings is None:
        embeddings = model.model.embed_tokens(torch.tensor(tokens, device=model.device))
    cache, parts = None, []
    for chunk in embeddings.split(_CHUNK):
        output = model.model(inputs_embeds=chunk[None], past_key_values=cache, use_cache=True)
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


@torch.no_grad()
def draft_regrets(model, draft, prompt, new_tokens, rounds, shares_selection, drafts=2):
    """How far below the drafter's best log-probability each drafted token is.

    The engine must have accepted every draft, so that after its first token the output is made of
    rounds of `drafts` drafted tokens and one of the target's. Only two can share a selection.
    """
    tokens = prompt + new_tokens
    embeddings = model.model.embed_tokens(torch.tensor(tokens[1:], device=model.device))
    target_states = hidden_states(model, tokens[:-1])
    regrets = []
    for known in range(len(prompt), len(prompt) + (drafts + 1) * rounds, drafts + 1):
        states = target_states[:known]
        with _repeating_selection(draft, known) if shares_selection else contextlib.nullcontext():
            for seen in range(known, known + drafts):
                joined = draft.join(embeddings[:seen], states)
                state = hidden_states(draft.model, embeddings=joined)[-1]
                logprobs = model.lm_head(state).log_softmax(-1)
                regrets.append(float(logprobs.max() - logprobs[tokens[seen + 1]]))
                states = torch.cat((states, state[None]))
    return torch.tensor(regrets)


def _repeating_selection(draft, position):
    """While this is entered, the query at `position` selects what the one before it did."""
    kept = []

    def repeat(module, arguments, indices):
        keys = arguments[3].shape[-1]  # the mask is [batch, queries, keys]
        if keys == position:
            kept[:] = [indices[0, -1].clone()]
        elif keys == position + 1:
            indices[0, -1] = kept[0][0]  # in a mask, a duplicate changes nothing
            indices[0, -1, : len(kept[0])] = kept[0]

    return draft.model.model.layers[0].self_attn.indexer.register_forward_hook(repeat)


@contextlib.contextmanager
def rounded_like_the_caches(model, fp8_latents=False):
    """Round the indexer's inputs, and optionally the latents, to what vLLM's pages hold."""
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                module.forward = _RoundFirstProduct().wrap(module.forward)
                stack.callback(delattr, module, "forward")
            if fp8_latents and name.endswith(".self_attn"):
                module.expand_kv = _round_latents(module.expand_kv)
                stack.callback(delattr, module, "expand_kv")
        yield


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
