"""Records selections in a worker, for the requests that ask. `selections.py` is the other end.

Each indexer encodes its lists into a persistent buffer, within the CUDA graph if there is one.
After the forward pass, and before any draft model's, the buffer and the positions start on their
way to the host. They are filed a step later, so the runner does not wait for the step it launched.
Only the device knows the positions once draft tokens may have been rejected.
"""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_backend.selections import Coding, Log
from dsa_backend.vllm import internals, support
from dsa_backend.vllm.internals import patches, release

# The worker's method, which `collective_rpc` reaches by name.
TAKE = "dsa_take_selections"


def note(index_cache: Any, indices: Tensor, tokens: int) -> None:
    """An indexer calls this once the step's first `tokens` rows of `indices` hold its selection."""
    if (record := getattr(index_cache, "dsa_record", None)) is not None:
        record(indices[:tokens])


def coding_of(config: Any) -> Coding:
    model = config.model_config
    ratio = 4 if support.family_of(config).kind == "compressed" else 1
    return Coding(model.hf_text_config.index_topk, ratio, model.max_model_len)


class _Step(NamedTuple):
    owners: list[tuple[Log, int, int]]  # with their first and last rows
    positions: Tensor
    rows: Tensor
    copied: torch.cuda.Event | None


class Recorder:
    def __init__(self, worker: Any) -> None:
        release.verify("recorder")
        self._config, self._runner = worker.vllm_config, worker.model_runner
        # vLLM may yet shorten the context to fit its cache.
        self._coding = coding_of(self._config)
        self._layers: list[int] = []
        self._logs: dict[str, Log] = {}
        self._pending: _Step | None = None
        setattr(worker, TAKE, self._take)
        # Tensor-parallel ranks all select the same. Under a launcher, each has a caller of its own.
        executor = self._config.parallel_config.distributed_executor_backend
        if executor == "external_launcher" or internals.get_tp_group().rank_in_group == 0:
            patches.follow(worker, "load_model", self._attach)
            patches.follow(self._runner, "add_requests", self._add_requests)
            patches.follow(self._runner, "execute_model", self._end_step)

    def _attach(self, *_: Any, **__: Any) -> None:
        caches = {
            internals.extract_layer_index(name): module
            for name, module in self._runner.get_model().named_modules()
            if name.endswith("indexer.k_cache")
        }
        self._layers = list(caches)
        tokens = self._config.scheduler_config.max_num_batched_tokens
        shape = (tokens, len(caches), self._coding.row_bytes)
        self._buffer = torch.zeros(shape, dtype=torch.uint8, device=self._runner.device)
        for number, cache in enumerate(caches.values()):
            cache.dsa_record = functools.partial(self._encode, number)

    def _encode(self, number: int, indices: Tensor) -> None:
        self._coding.encode(indices, self._buffer[: len(indices), number])

    def _add_requests(self, scheduler_output: Any) -> None:
        """A preempted request is added again, with the tokens that it has so far."""
        for request in scheduler_output.scheduled_new_reqs:
            parameters = request.sampling_params
            if parameters is not None and (parameters.extra_args or {}).get(support.SELECTIONS):
                self._file_pending()
                log = self._logs.setdefault(request.req_id, Log(self._coding, len(self._layers)))
                is_resumed = len(request.prefill_token_ids) > request.prompt_len
                log.settle(len(request.prefill_token_ids) - 1 if is_resumed else 0)

    def _end_step(self, scheduler_output: Any, *_: Any, dummy_run: bool = False, **__: Any) -> None:
        state = self._runner.execute_model_state
        if dummy_run or state is None or not scheduler_output.total_num_scheduled_tokens:
            return
        batch = state.input_batch
        bounds = batch.query_start_loc_np.tolist()
        owners = [
            (self._logs[name], bounds[number], bounds[number + 1])
            for number, name in enumerate(batch.req_ids)
            if name in self._logs
        ]
        rows, step = self._buffer[: batch.num_tokens], None
        if owners:
            step = _Step(owners, _to_host(batch.positions), _to_host(rows), _event(rows.device))
        rows.zero_()  # an indexer that does not report then leaves a gap, and nothing stale
        self._file_pending()
        self._pending = step

    def _file_pending(self) -> None:
        step, self._pending = self._pending, None
        if step is None:
            return
        if step.copied is not None:
            step.copied.synchronize()
        positions, rows = step.positions.numpy(), step.rows.numpy()
        for log, start, stop in step.owners:
            log.write(int(positions[start]), rows[start:stop])

    def _take(self, request_id: str, sample: int | None, tokens: int) -> dict[str, Any]:
        """Hand over, and forget, a request's first `tokens` selections.

        An exception would stop some executors, so a failure is a part of the answer.
        """
        self._file_pending()
        # vLLM puts a sample's number before the caller's id, and random digits behind it.
        prefix = "" if sample is None else f"{sample}_"
        pattern = re.compile(re.escape(prefix + request_id) + r"(-\w{8})?")
        logs = [self._logs.pop(name) for name in list(self._logs) if pattern.fullmatch(name)]
        if not self._layers:
            return {}
        try:
            if not logs:
                raise LookupError("it did not ask for them, or they were taken before")
            codes = [rows.tobytes() for rows in logs[-1].read(tokens)]
        except LookupError as error:
            return {"error": str(error)}
        return {"layers": self._layers, "codes": codes, "coding": vars(self._coding)}


def _to_host(values: Tensor) -> Tensor:
    return values.to("cpu", non_blocking=True, copy=True)


def _event(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
