"""`replay_latent` for an indexer of pools. transformers itself turns the pools into tokens."""

import contextlib
import functools
from unittest import mock

import torch

from tests.backend.vllm.cpu_math import hadamard
from tests.backend.vllm.replay import is_top_k, score_bounds
from tests.backend.vllm.replay_latent import _fp8, _IndexProduct, _near, _Replay, _signature


@contextlib.contextmanager
def replaying(model, trace, fp8_cache=False):
    """Yield a list that gains the kind of each row or selection that the trace lacks."""
    replay = _PoolReplay(trace)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if (indexer := getattr(module, "indexer", None)) is None:
                continue
            select = functools.partial(replay.select, indexer, indexer.forward)
            stack.enter_context(mock.patch.object(indexer, "forward", select))
            if fp8_cache:
                expand = functools.partial(replay.expand, module.expand_kv)
                stack.enter_context(mock.patch.object(module, "expand_kv", expand))
        yield replay.faults


class _PoolReplay(_Replay):
    def select(self, indexer, forward, **options):
        from transformers.models.glm5_next import modeling_glm5_next as modeling

        stock, weights = modeling.select_topk_indices, []

        def choose(scores, k):
            pools, visible = stock(scores, k), scores[0] > -torch.inf
            (choosing,) = (visible.sum(1) > k).nonzero(as_tuple=True)
            if not len(choosing):
                return pools
            q, keys = hadamard(product.q[0]), hadamard(product.keys[0, 0].T)
            low, high = score_bounds(q, keys, weights[0])
            queries, selections = self.trace["selections"]
            ours, theirs = _near(_signature(_fp8(q[choosing])), _signature(queries))
            rows = choosing[ours]
            seen = (selections[theirs, :, None] == torch.arange(len(keys))).sum(1)
            right = is_top_k(seen, visible[rows], low[rows], high[rows], k)
            found, latest = self._latest("selections", len(choosing), ours[right], theirs[right])
            pools[0, choosing[found]] = selections[latest].to(pools)
            return pools

        with (
            indexer.weights_proj.register_forward_hook(lambda *call: weights.append(call[2][0])),
            mock.patch.object(modeling, "select_topk_indices", choose),
            _IndexProduct() as product,
        ):
            return forward(**options)
