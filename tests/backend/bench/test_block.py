"""The benchmark of a layer's whole attention block."""

import pytest
import torch

from dsa_backend.bench import cases
from dsa_backend.bench.workload import WrongResultError
from dsa_backend.bench.workloads.block import BlockInputs

V32, GLM = "block_decode/v32/h16/b16/32k", "block_decode/glm/h8/b16/32k"


@pytest.mark.parametrize("batch", [1, 16])
def test_the_floor_reads_54_mb_of_weights_and_each_requests_keys_and_rows(batch):
    shape = cases.SHAPES[f"block_decode/v32/h16/b{batch}/32k"]
    assert shape.floor_us() == pytest.approx(4 + (54.1 + batch * 5.67) / 4.2, rel=0.005)


@pytest.mark.parametrize("name", [V32, GLM])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda w: w._replace(value=w.value * 1.15), "the output has"),
        (lambda w: w._replace(key=w.key.roll(1, 0)), "the output has"),
        (lambda w: w._replace(angles=w.angles.roll(1, 0)), "the cached"),
        (lambda w: w._replace(kv_norm=w.kv_norm._replace(epsilon=0.5)), "the cached row"),
        (lambda w: w._replace(indexer=w.indexer._replace(query=_rolled(w))), "selects only"),
    ],
)
def test_the_check_rejects_a_wrong_stage(name, fault, message):
    inputs = BlockInputs(cases.SHAPES[name].shrunk(), torch.device("cpu"))
    right = inputs.weights
    inputs.weights = fault(right)
    result = inputs.ours(None)()
    inputs.weights = right
    with pytest.raises(WrongResultError, match=message):
        inputs.check(result)


def _rolled(weights):
    query = weights.indexer.query
    return query._replace(weight=query.weight.float().roll(128, 0).to(query.weight.dtype))
