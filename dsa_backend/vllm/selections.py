"""Selections from an `LLM` that started with `additional_config={"dsa_selections": True}`.

    for output in llm.generate(prompts, selections.ask(llm, parameters)):
        recorded = selections.take(llm, output)

A worker keeps a request's selections in host memory until they are taken.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dsa_backend.selections import Coding, Selections
from dsa_backend.vllm import support
from dsa_backend.vllm.recorder import TAKE

__all__ = ["ask", "take"]


def ask(llm: Any, parameters: Any) -> Any:
    """Return a copy of the `SamplingParams` whose requests have their selections recorded."""
    if not support.is_recording(llm.llm_engine.vllm_config):
        raise ValueError(
            f"selections need an engine with the {support.NAME} attention backend that started "
            f'with additional_config={{"{support.SELECTIONS}": True}}'
        )
    parameters = parameters.clone()
    parameters.extra_args = (parameters.extra_args or {}) | {support.SELECTIONS: True}
    parameters.skip_reading_prefix_cache = True  # cached tokens select nothing
    return parameters


def take(llm: Any, output: Any) -> list[Selections]:
    """Return the selections of each sample of a finished `RequestOutput`."""
    return [
        take_sample(
            llm,
            output.request_id,
            sample.index if len(output.outputs) > 1 else None,
            [*output.prompt_token_ids, *sample.token_ids],
        )
        for sample in output.outputs
    ]


def take_sample(
    llm: Any, request_id: str, sample: int | None, token_ids: Sequence[int]
) -> Selections:
    """`sample` is None unless `n` is above 1. `token_ids` has the prompt and all of the output."""
    fed = torch.tensor(token_ids[:-1], dtype=torch.int32)
    codes = {}
    # Each pipeline stage answers for its own layers.
    for answer in filter(None, llm.collective_rpc(TAKE, args=(request_id, sample, len(fed)))):
        if "error" in answer:
            raise RuntimeError(f"request {request_id} lacks selections: {answer['error']}")
        coding = Coding(**answer["coding"])
        for layer, data in zip(answer["layers"], answer["codes"], strict=True):
            rows = np.frombuffer(data, np.uint8).reshape(-1, coding.row_bytes)
            codes[layer] = torch.from_numpy(rows.copy())
    return Selections(fed, coding, codes)


def discard(llm: Any, request_id: str, sample: int | None = None) -> None:
    """Free what an aborted request has recorded."""
    llm.collective_rpc(TAKE, args=(request_id, sample, 0))
