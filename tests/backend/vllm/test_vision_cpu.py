"""Hunyuan and Mistral Large 4 behind their vision towers, on the CPU, against transformers."""

import importlib.util

import pytest
import torch

from tests.backend.vllm import jobs, plugin, replay_latent, vision
from tests.backend.vllm.checkpoints import build_model, random_tokens, save_checkpoint
from tests.backend.vllm.test_engine_cpu import (
    ENGINE,
    MODELS,
    TOLERANCE,
    TRACED,
    pretending,
    trace_of,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

NAMES = ["hunyuan", "mistral"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("vision"), {}
    for name in NAMES:
        family, config = MODELS[name]
        model = save_checkpoint(folder / "models" / name, family, dtype=torch.float32, **config)
        runs[name] = jobs.Job(
            folder / name,
            phases=["pictured", "wrongly_pictured"],
            environment=TRACED,
            prompts=random_tokens([16], seed=0),
            options=ENGINE | vision.ENGINE | {"model": vision.wrap(model)},
            new_tokens=4,
        )
    older = runs["hunyuan"].settings | pretending(80)
    runs["hunyuan_sm80"] = jobs.Job(folder / "hunyuan_sm80", **older)
    process = jobs.launch(list(runs.values()), 600, plugin.environment(folder / "plugin"))
    yield runs
    process.stop()


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_with_a_picture_matches_transformers(runs, name):
    family, config = MODELS[name]
    model = build_model(family, dtype=torch.float32, **config)

    def replayed(phase):
        (result,) = runs[name].result(phase)
        is_word = (result["embeddings"][:, None] == model.model.embed_tokens.weight).all(2).any(1)
        assert (~is_word).sum() > 2 * config["index_topk"]
        with replay_latent.replaying(model, trace_of(runs[name], phase)) as wrong:
            return (result["decode"] - vision.expected(model, result)).abs().max(), wrong

    error, wrong = replayed("pictured")
    assert not wrong and error < TOLERANCE
    assert replayed("wrongly_pictured")[0] > 100 * TOLERANCE
    assert "DSA took over the indexer (16 heads) and sparse attention" in runs[name].log


def test_hunyuans_tower_is_refused_below_hopper(runs):
    assert "support HYV4VLForConditionalGeneration on SM80" in runs["hunyuan_sm80"].failure()
