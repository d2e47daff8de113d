"""The shipped model in the embedded runner, on the GPU if there is one."""

import pytest
import torch
from safetensors.torch import load_file

from dsa_backend.offline import DEFAULT_MODEL, Generator, Sampling
from dsa_backend.offline.small_model import save_model
from serving_examples.pass_key.model import build
from tests.backend.pass_key import problems


def _share_right(name, model, asked, **options):
    with Generator(model, engine="embedded", max_model_len=1024, **options) as generator:
        prompts = [problem.prompt for problem in asked]
        results = generator.generate(prompts, Sampling(max_tokens=10), progress=False)
    return problems.share_right(name, asked, [result.text for result in results])


def test_it_recalls_fresh_keys():
    assert _share_right("embedded", None, problems.fresh(8)) >= 0.95


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_it_recalls_many_fresh_keys(cache):
    assert _share_right(cache, None, problems.fresh(400), kv_cache_dtype=cache) >= 0.95


def test_it_fails_with_a_random_indexer(tmp_path):
    weights = load_file(DEFAULT_MODEL / "model.safetensors")
    torch.manual_seed(0)
    model = build({name: weight for name, weight in weights.items() if ".indexer." not in name})
    save_model(model.bfloat16(), tmp_path)
    asked = problems.fresh(8)
    assert _share_right("embedded, random indexer", tmp_path, asked[: len(asked) // 4]) <= 0.05
