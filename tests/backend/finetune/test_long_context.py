"""One attention layer trains on 128K tokens, in memory that grows linearly and fits an H100."""

import itertools
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsa_backend import finetune
from dsa_backend.offline.small_model import build_model
from tests.backend.finetune import stock

LENGTHS = [32768, 65536, 131072]
H100_BYTES = 76 << 30  # of about 78 GiB
OPERATOR_BYTES = 6 << 30  # room for workspaces, and for copies inside the operators
FULL_SIZE = {
    "deepseek_v32": {"hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": 128},
    "deepseek_v4": {"hidden_size": 4096, "q_lora_rank": 1024, "num_attention_heads": 64}
    | {"o_groups": 8, "o_lora_rank": 1024},
}
HEAVILY = {"layer_types": ["heavily_compressed_attention"]}
CASES = pytest.mark.parametrize(
    ("family", "stage", "overrides"),
    [
        ("deepseek_v32", "sparse", {}),
        ("deepseek_v32", "warmup", {}),
        ("deepseek_v4", "sparse", {}),
        ("deepseek_v4", "warmup", {}),
        ("deepseek_v4", "sparse", HEAVILY),
    ],
    ids=["v32-sparse", "v32-warmup", "v4-sparse", "v4-warmup", "v4-ratio128"],
)


class Layer:
    """The first attention module of a switched model, without the norms and MLP around it."""

    def __init__(self, model, stage):
        self._decoder = model.train().requires_grad_().model
        self._training = finetune.enable(model, stage=stage)
        self.module = self._decoder.layers[0].self_attn

    def describe(self, length, device):
        inputs = {"input_ids": torch.zeros(1, length, dtype=torch.long, device=device)}
        return self._training._before_decoder(self._decoder, (), inputs)[1]["dsa_pass"]

    def train(self, hidden, step):
        """Run the forward and backward passes; return the output and the tokens' indexer losses."""
        self.module.zero_grad()
        out = self.module(hidden.detach().requires_grad_(), dsa_pass=step)[0]
        losses = step.losses.join(out[:, :1])[1]
        total = 0 if step.options.warmup else (out * hidden).sum(dtype=torch.float32)
        (total if losses is None else total + losses.sum()).backward()
        return out.detach()[0], None if losses is None else losses.detach()


def assert_linear(peaks):
    """Each length is twice the one before. A square of one byte a pair would be far outside."""
    print("peak GiB:", [round(peak / 2**30, 1) for peak in peaks])
    assert all(longer <= 2.2 * shorter for shorter, longer in itertools.pairwise(peaks)), peaks


@CASES
@pytest.mark.timeout(1200)
def test_trains_on_a_long_sequence(runner, family, stage, overrides):
    overrides = overrides | {"num_hidden_layers": 1}
    if runner.on_gpu:
        lengths, model = LENGTHS, build_model(family, **FULL_SIZE[family] | overrides)
    else:
        lengths, model = [24, 48], stock.tiny_model(family, torch.bfloat16, **overrides)
    layer, device = Layer(model.to(runner.device), stage), runner.device
    width, prefix = model.config.hidden_size, lengths[0]
    hidden = torch.randn(1, lengths[-1], width, dtype=torch.bfloat16, device=device)

    peaks, beginnings = [], []
    for length in lengths:
        if runner.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        out, losses = layer.train(hidden[:, :length], layer.describe(length, device))
        if runner.on_gpu:
            peaks.append(torch.cuda.max_memory_allocated())
        assert out.isfinite().all() and out.any(1).all()
        assert losses is None or (losses.isfinite().all() and losses[prefix // 2 :].mean() > 0)
        for name, parameter in layer.module.named_parameters():
            if stage == "sparse" or "indexer" in name:
                assert parameter.grad.isfinite().all() and parameter.grad.any(), name
        beginnings.append(out[:prefix].cpu().float())
        del out, losses

    # Later tokens change nothing but the rounding of products, which may swap a few selections.
    errors = (beginnings[-1] - beginnings[0]).norm(dim=1) / beginnings[0].norm(dim=1)
    assert errors.median() < 2**-5
    if runner.on_gpu:
        assert_linear(peaks)
        assert peaks[-1] <= H100_BYTES


class PeakMemory(TorchDispatchMode):
    """Adds up the storages that operators return, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor):
                self._sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return results


@CASES
def test_the_tensors_of_a_full_size_layer_grow_linearly(family, stage, overrides, monkeypatch):
    """Shapes without values, so that a CPU can count all but the operators' own temporaries."""
    # The GPU's fused norm keeps only its input, as this does. The CPU's keeps FP32 copies.
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_, **__: x * x[..., :1])
    with torch.device("meta"):
        model = build_model(family, num_hidden_layers=1, **FULL_SIZE[family] | overrides)
    layer, peaks = Layer(model.to_empty(device="cpu"), stage), []
    weights = sum(parameter.nbytes for parameter in layer.module.parameters())
    for length in LENGTHS[-2:]:
        step = layer.describe(length, "cpu")
        for size in (4, 128):  # found from the values of the layout, and then remembered
            step.layout.blocks(size)
        with FakeTensorMode(allow_non_fake_inputs=True), PeakMemory() as memory:
            layer.train(torch.empty(1, length, model.config.hidden_size).bfloat16(), step)
        peaks.append(weights + memory.peak)
    assert_linear(peaks)
    assert peaks[-1] + OPERATOR_BYTES <= H100_BYTES
