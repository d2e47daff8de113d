"""The same prompts alone and among others, for the tests of batch invariance."""

import torch
from vllm import SamplingParams

from tests.backend.vllm import recorded


def run(llm, prompts, others, new_tokens):
    """Each way's results for `prompts`."""

    def generate(texts, **options):
        options = {"max_tokens": new_tokens, "logprobs": 0, "prompt_logprobs": 0} | options
        sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
        inputs = [{"prompt_token_ids": text} for text in texts]
        if options["prompt_logprobs"] is None:  # recording would skip the cache
            return [_figures(x, None) for x in llm.generate(inputs, sampling, use_tqdm=False)]
        return [_figures(*pair) for pair in recorded.generate(llm, inputs, [sampling] * len(texts))]

    alone = [generate([prompt])[0] for prompt in prompts]
    half = len(others) // 2
    among = generate([*others[:half], *prompts, *others[half:]])[half : half + len(prompts)]
    cached = generate(prompts, prompt_logprobs=None)
    whole = [prompt + result["tokens"] for prompt, result in zip(prompts, alone, strict=True)]
    prefilled = generate(whole, max_tokens=1)
    return {"alone": alone, "among": among, "cached": cached, "prefilled": prefilled}


def _figures(output, selections):
    (sample,) = output.outputs
    prompt = zip((output.prompt_logprobs or [])[1:], output.prompt_token_ids[1:], strict=False)
    decoded = zip(sample.logprobs, sample.token_ids, strict=True)
    return {
        "tokens": list(sample.token_ids),
        "prompt": torch.tensor([step[token].logprob for step, token in prompt]),
        "decode": torch.tensor([step[token].logprob for step, token in decoded]),
        "cached_tokens": output.num_cached_tokens,
        "selections": selections and torch.stack(list(selections["indices"].values())).short(),
    }
