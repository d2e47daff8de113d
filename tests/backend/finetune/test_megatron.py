"""Megatron-Core's own `DSAttention` on our hooks, against its unfused path, on the CPU."""

import contextlib
import itertools
import sys
import typing
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import typing_extensions

from dsa_backend.finetune import megatron
from dsa_kv_cache import quantize_index_queries
from tests.kernels.compare import assert_within
from tests.ranks import run_ranks

pytest.importorskip("megatron")
if sys.version_info < (3, 12):  # all that Megatron-Core needs of that release, for CI
    typing.override = typing_extensions.override

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.transformer_config import MLATransformerConfig

HEADS = 4
# Megatron's unfused selection, loss and attention.
UNFUSED = ("_compute_index_scores", "_unfused_absorbed_dsa_fn")


class GivenIndexer(torch.nn.Module):
    """Stands for the indexer's projections, whose RoPE runs only on CUDA."""

    def __init__(self, config, pg_collection):
        super().__init__()
        self._kpool_gate_score = None

    def forward_before_topk(self, *_):
        return self.results


@dataclass
class Case:
    lengths: tuple = (24,)  # more than one makes a packed batch
    batch: int = 1
    config: dict = field(default_factory=dict)
    padded: bool = False
    training: bool = True
    custom_mask: bool = False
    tp: int = 1
    cp: int = 1

    def build_config(self, backend):
        options = {
            "num_layers": 2,
            "hidden_size": 32,
            "num_attention_heads": HEADS,
            "add_bias_linear": False,
            "experimental_attention_variant": "dsa",
            "dsa_kernel_backend": backend,
            "dsa_indexer_n_heads": 32,
            "dsa_indexer_head_dim": 128,
            "dsa_indexer_topk": 6,
            "dsa_indexer_loss_coeff": 0.25,
            "dsa_indexer_use_sparse_loss": True,
        }
        # Megatron accepts no fused backend without CUDA.
        with mock.patch("torch.cuda.is_available", return_value=True):
            return MLATransformerConfig(**options | self.config)

    def inputs(self, config):
        generator = torch.Generator().manual_seed(sum(self.lengths))
        width, index = config.kv_lora_rank + config.qk_pos_emb_head_dim, config.dsa_indexer_head_dim
        shapes = {"query": (HEADS, width), "key": (1, width), "upstream": (HEADS, 8)}
        shapes |= {"index_q": (32, index), "index_k": (index,), "weights": (32,)}
        inputs = {
            name: torch.randn(sum(self.lengths), self.batch, *shape, generator=generator)
            for name, shape in shapes.items()
        }
        inputs["weights"] /= 64
        inputs["up_v_weight"] = torch.randn(HEADS, 8, config.kv_lora_rank, generator=generator)
        return inputs

    def shard(self, name, tensor):
        """This rank's part of a whole input, result or gradient."""
        if self.tp > 1 and name in ("query", "upstream", "out", "up_v_weight"):
            return tensor.chunk(self.tp, 0 if name == "up_v_weight" else 2)[dist.get_rank()]
        if self.cp > 1 and name not in ("up_v_weight", "loss"):
            zigzag = (dist.get_rank(), 2 * self.cp - 1 - dist.get_rank())
            sequences = [part.chunk(2 * self.cp) for part in tensor.split(self.lengths)]
            return torch.cat([chunks[number] for chunks in sequences for number in zigzag])
        return tensor

    def packing(self):
        if len(self.lengths) == 1:
            return None
        bounds = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32)
        longest = max(self.lengths)
        packing = PackedSeqParams("thd", bounds, bounds, None, None, longest, longest)
        if self.padded:
            real = torch.cat([torch.arange(length) < length - 3 for length in self.lengths])
            packing.real_token_mask_q = self.shard("mask", real)
        return packing

    def run(self, backend, alone):
        """Run a layer, and the next if it shares the indices. Return results and gradients."""
        config, world = self.build_config(backend), dist.group.WORLD
        groups = ProcessGroupCollection()
        groups.tp, groups.cp = (world if size > 1 else alone for size in (self.tp, self.cp))
        inputs = {name: self.shard(name, x).clone() for name, x in self.inputs(config).items()}
        upstream = inputs.pop("upstream")
        for tensor in inputs.values():
            tensor.requires_grad_()
        hidden = torch.zeros(*upstream.shape[:2], 32)
        options = {"attn_mask_type": AttnMaskType.causal, "packed_seq_params": self.packing()}
        mask = None
        if self.custom_mask:
            keys = torch.arange(len(hidden))
            mask = ((keys[:, None] - keys) % 3 != 0).expand(self.batch, 1, -1, -1)
            options["attn_mask_type"] = None

        dsa.DSAIndexerLossLoggingHelper.tracker.clear()
        out = 0
        # Megatron allocates its gathered keys and its log of losses on the current CUDA device.
        with mock.patch("torch.cuda.current_device", return_value="cpu"):
            for number in range(1, config.dsa_indexer_topk_freq + 1):
                layer = dsa.DSAttention(
                    config,
                    dsa.DSAttentionSubmodules(indexer=GivenIndexer),
                    number,
                    AttnMaskType.causal,
                    "self",
                    softmax_scale=0.07 * number,
                    cp_comm_type="allgather",
                    pg_collection=groups,
                ).train(self.training)
                if layer.indexer is not None:
                    layer.indexer.results = [inputs[n] for n in ("index_q", "index_k", "weights")]
                arguments = (inputs["query"], inputs["key"], None, mask, hidden, hidden)
                out = out + layer(*arguments, up_v_weight=inputs["up_v_weight"], **options)
            out.backward(upstream.flatten(2))
        results = {name: x.grad for name, x in inputs.items() if x.grad is not None}
        if self.training:
            results["loss"] = dsa.DSAIndexerLossLoggingHelper.tracker["values"][:1].clone()
        return results | {"out": out.detach().view_as(upstream)}

    def run_fused(self, alone):
        """Run on our hooks, with Megatron's fallbacks turned into errors."""
        with contextlib.ExitStack() as stack:
            for name in UNFUSED:
                stack.enter_context(mock.patch.object(dsa, name, side_effect=AssertionError(name)))
            return self.run(megatron.register(fp8_indexer=False), alone)


def assert_equal_results(actual, expected):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert wanted.any()
        assert_within(name, actual[name], wanted.double(), 2e-5 * float(wanted.abs().max()))


@pytest.fixture(scope="module")
def alone():
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


LAYOUTS = {
    "batch": Case(batch=3),
    "packed": Case((4, 20, 8)),
    "padded": Case((4, 20, 8), padded=True),
}
MODES = {
    "sparse": {},
    "dense": {"dsa_indexer_use_sparse_loss": False},
    "shared indices": {"dsa_indexer_topk_freq": 2},
}


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training(alone, layout, mode, per_token):
    case = replace(LAYOUTS[layout], config=MODES[mode] | {"calculate_per_token_loss": per_token})
    results = case.run_fused(alone)
    assert {"loss", "index_q", "index_k", "weights", "query", "key"} <= results.keys()
    assert_equal_results(results, case.run("none", alone))


@pytest.mark.parametrize("mode", ["sparse", "shared indices"])
def test_evaluation_has_no_loss(alone, mode):
    case = Case(batch=2, config=MODES[mode], training=False)
    assert_equal_results(case.run_fused(alone), case.run("none", alone))


@pytest.mark.parametrize("config", [{"dsa_indexer_topk": 64}, {"qk_pos_emb_head_dim": 0}], ids=str)
def test_other_sizes(alone, config):
    case = Case(batch=2, config=config)
    assert_equal_results(case.run_fused(alone), case.run("none", alone))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(config={"dsa_indexer_head_dim": 64}), "dsa_indexer_head_dim is 64"),
        (Case(config={"dsa_indexer_scoring_relu": False}), "dsa_indexer_scoring_relu is off"),
        (Case(config={"kv_lora_rank": 256}), "kv_lora_rank is not 512"),
        (Case(config={"kv_lora_rank": 448}), "kv_lora_rank is not 512"),
        (Case(batch=2, custom_mask=True), "the mask is not causal"),
        (Case(config=MODES["dense"] | MODES["shared indices"]), None),
    ],
)
def test_what_the_hooks_cannot_take_falls_back(alone, case, reason, caplog):
    megatron._decline.cache_clear()
    assert_equal_results(
        case.run(megatron.register(fp8_indexer=False), alone), case.run("none", alone)
    )
    warnings = [record.getMessage() for record in caplog.records if record.name == "dsa_backend"]
    assert [reason in warning for warning in warnings] == ([] if reason is None else [True])


@pytest.mark.parametrize("mode", ["sparse", "shared indices"])
@pytest.mark.parametrize("training", [False, True])
def test_by_default_every_hook_selects_in_fp8(alone, mode, training):
    config = MODES[mode] | {"dsa_indexer_rotate_activation": False}
    case = Case((60,), config=config, training=training)
    actual, unrounded = case.run(megatron.register(), alone), case.run("none", alone)
    inputs = case.inputs(case.build_config("none"))
    for name in ("index_q", "index_k"):
        rounded, scales = quantize_index_queries(inputs[name].view(-1, 1, 128))
        inputs[name] = (rounded.float() * scales[..., None]).view_as(inputs[name])
    with mock.patch.object(case, "inputs", return_value=inputs):
        expected = case.run("none", alone)
    assert not torch.equal(expected["out"], unrounded["out"])
    assert_equal_results({"out": actual["out"]}, {"out": expected["out"]})


def compare_in_a_rank():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    compared = 0
    for whole, config, split in itertools.product(LAYOUTS.values(), MODES.values(), ("cp", "tp")):
        mean = replace(whole, config=config, **{split: 2})
        assert_equal_results(mean.run_fused(alone), mean.run("none", alone))

        # A summed loss does not depend on the split, so one unfused rank must agree too.
        summed = replace(mean, config=config | {"calculate_per_token_loss": True})
        results = summed.run_fused(alone)
        for name in ("loss", "up_v_weight") if split == "cp" else ("key",):
            dist.all_reduce(results[name])
        if split == "cp":
            results["loss"] /= 2  # Megatron's log expects to be averaged
        expected = replace(summed, cp=1, tp=1).run("none", alone)
        assert_equal_results(results, {name: summed.shard(name, x) for name, x in expected.items()})
        compared += 1
    return compared


def test_context_and_tensor_parallelism_on_two_ranks(tmp_path):
    assert run_ranks(compare_in_a_rank, tmp_path) == [18, 18]
