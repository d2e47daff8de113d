"""Selections from an engine that records them, and their check against transformers."""

import contextlib

import torch

from dsa_backend.selections import Coding, Selections
from dsa_backend.vllm import selections, support

RECORDING = {"additional_config": {support.SELECTIONS: True}}


def generate(llm, inputs, sampling):
    """Each output, with the selections of its first sample if the engine records."""
    if not support.is_recording(llm.llm_engine.vllm_config):
        return [(output, None) for output in llm.generate(inputs, sampling, use_tqdm=False)]
    outputs = llm.generate(inputs, [selections.ask(llm, s) for s in sampling], use_tqdm=False)
    return [(output, as_plain(selections.take(llm, output)[0])) for output in outputs]


def interrupted(llm, cached_prompt, prompt, sampling):
    """The selections of a cached prompt and of preempted samples, and those that are errors."""
    once = sampling.clone()
    once.n = once.max_tokens = 1
    asking, careless = selections.ask(llm, once), selections.ask(llm, once)
    careless.skip_reading_prefix_cache = False
    inputs = [{"prompt_token_ids": cached_prompt}] * 3
    cached, *others = llm.generate(inputs, [asking, careless, once], use_tqdm=False)
    samples, errors = selections.take(llm, cached), []
    for other in (*others, cached):
        try:
            selections.take(llm, other)
        except RuntimeError as error:
            errors.append(str(error))

    llm.enqueue({"prompt_token_ids": prompt}, selections.ask(llm, sampling), use_tqdm=False)
    assert not any(output.finished for _ in range(3) for output in llm.llm_engine.step())
    assert llm.reset_prefix_cache(reset_running_requests=True)  # which preempts them
    (output,) = llm.wait_for_completion(use_tqdm=False)
    samples += selections.take(llm, output)
    return {"samples": [as_plain(one) for one in samples], "errors": errors}


def as_plain(one):
    return {"token_ids": one.token_ids, "indices": {n: one.indices(n) for n in one.layers}}


def from_plain(plain, top_k):
    coding = Coding(top_k, 1, len(plain["token_ids"]))
    codes = {n: coding.encode(x[coding.first_token :]) for n, x in plain["indices"].items()}
    return Selections(plain["token_ids"], coding, codes)


@torch.no_grad()
def wrong_tokens(model, plain):
    """Those whose recorded list differs from that of the model's indexer, in any layer."""
    outputs = {}
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                layer = int(name.split("layers.")[1].split(".")[0])
                stack.enter_context(
                    module.register_forward_hook(
                        lambda *call, n=layer: outputs.update({n: call[2][0].clone()})
                    )
                )
        model.model(input_ids=plain["token_ids"][None].long())
    assert outputs.keys() == plain["indices"].keys()
    wrong = set()
    for layer, expected in outputs.items():
        pairs = zip(plain["indices"][layer].tolist(), expected.tolist(), strict=True)
        for token, (ours, theirs) in enumerate(pairs):
            # transformers fills a short list with later tokens, or with -1.
            if [i for i in ours if i >= 0] != sorted(i for i in theirs if 0 <= i <= token):
                wrong.add(token)
    return sorted(wrong)
