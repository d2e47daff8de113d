"""Hunyuan and Mistral Large 4 behind their vision towers, on Hopper beside stock vLLM.

The engines are eager, since a hook must see what the tower gives the text model.
"""

import importlib.util

import pytest

from tests.backend.vllm import gpu_checks as checks
from tests.backend.vllm import jobs, vision
from tests.backend.vllm.checkpoints import save_checkpoint

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]


def start_fleet(stack, logs, models, needed):
    engines = {}
    for name in needed:
        family, config = checks.MODELS[name]
        options = checks.ENGINE | vision.ENGINE | {"kernel_config": jobs.NO_WARM_UP}
        options["model"] = vision.wrap(save_checkpoint(models / name, family, **config))
        for backend in ("DSA", None):
            engines[name, backend] = job = jobs.Job(
                logs / f"{name}-vision-{backend or 'stock'}",
                phases=["pictured", *["wrongly_pictured"] * bool(backend)],
                options=options | {"attention_backend": backend, "enable_trace_replay": True},
                prompts=checks.PROMPTS[5:6],
                continuations=checks.CONTINUATIONS[:1],
                new_tokens=checks.NEW_TOKENS,
            )
            stack.callback(jobs.launch([job], checks.SECONDS).stop)
    return engines


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    yield from checks.running(start_fleet, request, tmp_path_factory)


@pytest.mark.parametrize("name", ["hunyuan", "mistral"])
def test_a_prompt_with_a_picture_errs_no_more_than_stock_vllm(engines, name):
    def error(backend, phase):
        (result,) = engines[name, backend].result(phase)
        expected = vision.expected(checks.reference_model(name), result)
        return float((result["decode"] - expected).abs().mean())

    stock, ours = error(None, "pictured"), error("DSA", "pictured")
    wrong = error("DSA", "wrongly_pictured")
    print(f"{name}: stock {stock:.4f}, ours {ours:.4f}, with the lowest scores {wrong:.4f}")
    assert ours <= checks.ALLOWED_RATIO * stock < wrong
    assert "DSA took over" in engines[name, "DSA"].log
