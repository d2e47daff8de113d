"""A model with latent attention in transformers, made to round and select as an engine did.

It is `replay` for the models that vLLM builds: whatever `cpu_trace` noted must be something that
rounding allows, and the oracle then goes on with it.
"""

import collections
import contextlib
import functools
import pickle
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from tests.backend.vllm.replay import is_top_k, nudged, score_bounds


def read_trace(*paths):
    records = collections.defaultdict(list)
    for path in paths:
        with path.open("rb") as trace, contextlib.suppress(EOFError):
            while True:
                kind, fields = pickle.load(trace)
                records[kind].append(map(torch.from_numpy, fields))
    return {kind: [*map(torch.cat, zip(*parts, strict=True))] for kind, parts in records.items()}


@contextlib.contextmanager
def replaying(model, trace, fp8_cache=False):
    """Yield a list that gains the kind of each row or selection that the trace lacks."""
    replay = _Replay(trace)
    family = next(x.config for x in model.modules() if hasattr(x, "embed_tokens")).model_type
    with contextlib.ExitStack() as stack:

        def wrap(owner, name, wrapper):
            wrapped = functools.partial(wrapper, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, wrapped))

        if family == "deepseek_v4":
            wrap(modeling_deepseek_v4, "eager_attention_forward", replay.attend_v4)
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                wrap(module, "forward", functools.partial(replay.select, module))
            if family == "mistral_large4_text" and name.endswith(("indexer.wk", "indexer.wq_b")):
                wrap(module, "forward", replay.project_to_bf16)
            if fp8_cache and hasattr(module, "expand_kv"):
                wrap(module, "expand_kv", replay.expand)
        yield replay.faults


class _Replay:
    def __init__(self, trace):
        self.trace, self.faults = trace, []

    def select(self, indexer, forward, *arguments, **options):
        scorer, weights = getattr(indexer, "scorer", indexer), []
        with (
            scorer.weights_proj.register_forward_hook(lambda *call: weights.append(call[2][0])),
            _IndexProduct() as product,
        ):
            indices = forward(*arguments, **options)
        q, keys = product.q[0], product.keys[0, 0].T
        if scorer is indexer:
            ends, round_keys = torch.arange(len(keys) - len(q), len(keys)) + 1, torch.clone
        else:
            ends, round_keys = (arguments[2][0] + 1) // indexer.compress_rate, _bf16
        (choosing,) = (ends > indexer.index_topk).nonzero(as_tuple=True)
        if not len(choosing):
            return indices
        low, high = score_bounds(q, keys, weights[0], round_keys)
        queries, selections = self.trace["selections"]
        # A token at the same position of another text has the same query in the first layer.
        ours, theirs = _near(_signature(_fp8(q[choosing])), _signature(queries))
        rows, columns = choosing[ours], torch.arange(len(keys))
        seen = (selections[theirs, :, None] == columns).sum(1)
        visible = columns < ends[rows, None]
        is_right = is_top_k(seen, visible, low[rows], high[rows], indexer.index_topk)
        found, latest = self._latest("selections", len(choosing), ours[is_right], theirs[is_right])
        indices[0, choosing[found]] = selections[latest].topk(indices.shape[2]).values.to(indices)
        return indices

    def project_to_bf16(self, forward, hidden):
        """Mistral's kernels take BF16."""
        exact = forward(hidden)
        kind = f"inputs of width {exact.shape[2]}"
        return self._stored(kind, exact[0], _bf16, *self.trace[kind])[None]

    def expand(self, expand_kv, latents, rope):
        (rows,) = self.trace["rows"]
        # transformers parts the rotated pairs, and vLLM leaves them in place.
        parted = torch.cat((rows[:, :512], rows[:, 512::2], rows[:, 513::2]), dim=1)
        rows = torch.stack((rows, parted), dim=1).flatten(0, 1)
        exact = torch.cat((latents, rope), dim=3)[0, 0]
        stored = self._stored("rows", exact, _fp8_row, rows[:, : exact.shape[1]])  # RoPE or none
        return expand_kv(*stored[None, None].tensor_split([512], dim=3))

    def attend_v4(self, attend, module, q, keys, _, mask, **options):
        keys, is_seen = keys.clone(), (mask[0, 0] == 0).any(0)  # an unfinished block has a row too
        exact = keys[0, 0, is_seen]
        keys[0, 0, is_seen] = self._stored("rows", exact, _planar_row, *self.trace["rows"])
        return attend(module, q, keys, keys, mask, **options)

    def _stored(self, kind, exact, rounded, candidates):
        own, (low, high) = rounded(exact), map(rounded, nudged(exact))
        ours, theirs = _near(own, candidates)
        is_right = ((low[ours] <= candidates[theirs]) & (candidates[theirs] <= high[ours])).all(1)
        found, latest = self._latest(kind, len(own), ours[is_right], theirs[is_right])
        own[found] = candidates[latest]
        return own

    def _latest(self, kind, count, ours, theirs):
        """Which rows have a record, and their last: the engine may compute a token again."""
        latest = torch.full((count,), -1).scatter_reduce(0, ours, theirs, "amax")
        self.faults += [kind] * int((latest < 0).sum())
        return latest >= 0, latest[latest >= 0]


class _IndexProduct(TorchFunctionMode):
    """Finds the indexer's queries and keys."""

    q = keys = None

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.matmul and self.q is None:
            self.q, self.keys = arguments
        return function(*arguments, **(options or {}))


def _near(ours, theirs):
    """The pairs of rows that differ by no more than a few codes."""
    is_near = torch.cdist(ours, theirs) <= 0.03 * ours.norm(dim=1, keepdim=True)
    return is_near.nonzero(as_tuple=True)


def _signature(q):
    """Tells index queries apart, whatever their heads' scales and their channels' order."""
    return functional.normalize(q, dim=2).sort(dim=2).values.flatten(1)


def _bf16(values):
    return values.bfloat16().float()


def _fp8(values, group=128, least_scale=1e-4 / 448):
    groups = values.unflatten(-1, (values.shape[-1] // group, group))
    scale = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=least_scale).log2().ceil().exp2()
    return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def _fp8_row(rows):
    return torch.cat((_fp8(rows[:, :512], least_scale=1e-4), _bf16(rows[:, 512:])), dim=1)


def _planar_row(rows):
    rows = _bf16(rows)
    return torch.cat((_fp8(rows[:, :448], group=64), rows[:, 448:]), dim=1)
