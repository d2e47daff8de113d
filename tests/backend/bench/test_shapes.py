"""The engine cases of the models in `shapes`."""

import json
import os

import pytest
import torch

from dsa_backend.bench.engine import contents
from dsa_backend.bench.engine.cases import CASES
from dsa_backend.bench.engine.shapes import SHAPES
from tests.backend.vllm import jobs, plugin

slow = pytest.mark.skipif(not os.environ.get("DSA_TEST_SLOW"), reason="set DSA_TEST_SLOW=1")
each_shape = pytest.mark.parametrize("name", SHAPES)


def run(work, name, folder):
    environment = plugin.environment(folder) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    arguments = ["-m", "tests.backend.bench.shaped_runner", work, name]
    process = jobs.Process(arguments, folder / "log.txt", 600, environment)
    try:
        assert process.succeeds(), jobs.tail(process.log)
    finally:
        process.stop()
    (found,) = [json.loads(x) for x in process.log.read_text().splitlines() if x.startswith("{")]
    return found


@each_shape
def test_both_sides_fit_an_h100_together(name):
    assert 2 * CASES[f"engine_decode/{name}/b16/32k"].engine.gpu_bytes <= 78 << 30


def test_the_copies_that_only_a_loader_writes_are_filled_and_other_buffers_kept():
    layer = torch.nn.Module()
    shapes = {"decode_conv1d_weight": (3, 4, 128), "decode_norm_weight": (128,), "angles": (4, 4)}
    for name, shape in shapes.items():
        layer.register_buffer(name, torch.full(shape, torch.nan), persistent=False)
    contents.randomise_weights(torch.nn.Sequential(layer))
    assert layer.decode_conv1d_weight.std() > 0 and layer.decode_norm_weight.eq(1).all()
    assert layer.angles.isnan().all()


@slow
@each_shape
def test_the_whole_rank_has_the_stated_weights_and_room_for_its_batch(name, tmp_path):
    found = run("size", name, tmp_path)
    assert SHAPES[name].weights_gib - 2 < found["weight bytes"] / 2**30 <= SHAPES[name].weights_gib
    assert found["requests"] >= 20  # stock vLLM may pad its pages otherwise
    assert bool(found["FP8"]) == ("quantization_config" in SHAPES[name].config)
    assert not [weight for weight in found["FP8"] if "layers.0.self_attn" in weight]  # KDA


@slow
@each_shape
def test_the_shrunk_rank_decodes_finite_logits_from_spread_selections(name, tmp_path):
    found = run("decode", name, tmp_path)
    first, second = found["steps"]
    assert len(set(first)) == 2 and second == [token + 1 for token in first]
    assert 0.5 < found["spread of logits"] < 4
    # Positions are fractions of the prompt. Equal scores would select the same keys for both.
    assert any(set(one) != set(other) for one, other in found["lists"])
    assert all(len(set(listed)) == len(listed) for pair in found["lists"] for listed in pair)
    eighths = {int(8 * x) for pair in found["lists"] for listed in pair for x in listed if x < 1}
    assert len(eighths) >= 6
