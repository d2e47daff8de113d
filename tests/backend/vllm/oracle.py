"""What transformers' own model gives, in FP32, for the tokens that an engine processed."""

import contextlib

import torch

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
