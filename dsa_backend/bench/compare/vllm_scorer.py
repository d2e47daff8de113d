"""Log-probabilities from vLLM, with any attention backend."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.inputs import tokens_input

from dsa_backend.bench.compare.measurement import SCORE, Tokens, decode_start
from dsa_backend.offline.vllm_engine import VllmEngine

_OPTIONS = {
    "enable_prefix_caching": False,  # every prompt runs several times
    "enable_trace_replay": True,
    "logprobs_mode": "raw_logprobs",
    "worker_extension_cls": "dsa_backend.bench.compare.nudge.WorkerExtension",
}
# Only the given and the top token leave the GPU, and are kept in arrays.
_SAMPLING = {"temperature": 0, "detokenize": False, "flat_logprobs": True}


class VllmScorer(VllmEngine):
    can_batch = True

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        super().__init__(model, options | _OPTIONS)

    def nudge(self) -> None:
        self.llm.collective_rpc("nudge_embeddings")

    def prefill(self, texts: Sequence[Tokens]) -> list[np.ndarray]:
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=1, **_SAMPLING)
        outputs = self.llm.generate(list(map(tokens_input, texts)), sampling, use_tqdm=False)
        return [
            _scores(text, 1, output.prompt_logprobs[1:])
            for text, output in zip(texts, outputs, strict=True)
        ]

    def decode(self, texts: Sequence[Tokens], count: int) -> list[np.ndarray]:
        cuts = [(text, decode_start(text, count)) for text in texts]
        prompts = [tokens_input(text[:start]) for text, start in cuts]
        sampling = [
            SamplingParams(
                max_tokens=count, logprobs=1, trace_decode_token_ids=text[start:], **_SAMPLING
            )
            for text, start in cuts
        ]
        outputs = self.llm.generate(prompts, sampling, use_tqdm=False)
        if any(
            list(output.outputs[0].token_ids) != text[start:]
            for (text, start), output in zip(cuts, outputs, strict=True)
        ):
            raise RuntimeError("vLLM did not decode the tokens that it was given")
        return [
            _scores(text, start, output.outputs[0].logprobs)
            for (text, start), output in zip(cuts, outputs, strict=True)
        ]


def _scores(text: Tokens, start: int, steps: Iterable[dict[int, Any]]) -> np.ndarray:
    rows = [
        (context, step[text[context]].logprob, _top(step))
        for context, step in zip(range(start, len(text)), steps, strict=True)
    ]
    return np.array(rows, SCORE)


def _top(step: dict[int, Any]) -> int:
    return max(sorted(step), key=lambda token: step[token].logprob)
