"""Dynamic mask attention over packed sequences and dense masks, against its FP64 definition."""

import functools
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsa_kernels import dense_dynamic_mask_attention, dynamic_mask_attention
from dsa_kernels.runtime.dispatch import UnavailableError
from tests.kernels.compare import assert_same
from tests.kernels.dynamic_mask_problem import (
    IMPORTANCE,
    assert_results,
    check_both_directions,
    kept_keys,
    make_inputs,
    masked_attention,
    oracle,
)
from tests.kernels.pools import BEYOND_32_BITS, every_other, int32, misaligned
from tests.kernels.target import guarded
from tests.properties import for_all, one_of

pytestmark = [pytest.mark.only("reference", "interpreted", "portable"), pytest.mark.interpreted]


@pytest.fixture
def attend(target):
    return functools.partial(target.call, dynamic_mask_attention)


def poison_what_is_dropped(inputs):
    kept = kept_keys(**inputs)
    for name in "k", "v":
        inputs[name][~kept.any(1).T] = math.nan
    inputs["q"][int(inputs["cu_seqlens"][-1]) :] = math.nan
    return inputs


@pytest.mark.parametrize(
    ("kind", "keep", "causal"),
    [
        ("random", 140, True),
        ("rising", 70, True),
        ("falling", 129, True),
        ("drifting", 5, True),
        ("tied", 128, True),
        ("special", 40, True),
        ("special", 250, True),
        ("tied", 70, False),
        ("special", 200, False),
    ],
)
def test_results_and_gradients_never_depend_on_dropped_keys(target, attend, kind, keep, causal):
    lengths, heads = target.sized(gpu=([3, 1500, 0, 257], (8, 2)), cpu=([3, 270, 0, 20], (2, 1)))
    inputs = make_inputs(lengths, keep, heads=heads, kind=kind, padding=5, dtype=torch.bfloat16)
    check_both_directions(attend, oracle, poison_what_is_dropped(inputs | {"causal": causal}))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("heads", "width", "dtype", "options"),
    [
        ((6, 2), 72, torch.float16, {"softcap": 1.5}),
        ((2, 2), 256, torch.bfloat16, {"scale": 0.1}),
        ((4, 1), 128, torch.float16, {"causal": False, "softcap": 30.0}),
        ((1, 1), 8, torch.bfloat16, {"keep": 10**10}),
    ],
)
def test_heads_widths_and_softcap(target, attend, heads, width, dtype, options):
    length, keep = target.sized(gpu=(900, 300), cpu=(50, 20))
    inputs = make_inputs([length], keep, heads=heads, width=width, dtype=dtype)
    check_both_directions(attend, oracle, inputs | options)


@for_all(7, data=st.data(), kind=one_of(*IMPORTANCE), keep=one_of(129, 1, 2, 63, 127, 128, 257))
def test_selection_is_exact(target, attend, data, kind, keep):
    """With equal logits and one-hot values, the output spells out the mask."""
    short = one_of(0, 1, keep - 1, keep, keep + 1, 128)
    lengths = data.draw(st.tuples(st.integers(380, 520), short, short).flatmap(st.permutations))
    inputs = make_inputs(lengths, keep, heads=(1, 1), width=256, kind=kind, dtype=torch.bfloat16)
    inputs["q"].zero_()
    channels = torch.nn.functional.one_hot(torch.arange(sum(lengths)) % 256, 256).double()
    inputs["v"] = channels[:, None].bfloat16()
    results = attend(**inputs)
    assert_same("mask", results[0][:, 0] > 0, kept_keys(**inputs)[0].double() @ channels > 0)
    assert_results(results, oracle(**inputs))


@pytest.mark.only("interpreted", "portable")
@pytest.mark.parametrize("kind", ["random", "rising", "drifting"])
def test_the_work_of_both_directions_grows_with_length_times_keep(target, kind):
    from dsa_kernels.dynamic_mask.call import MaskCall
    from dsa_kernels.dynamic_mask.portable.plan import SPAN, keys_by_run, make_plan

    (tokens, keep), tile = target.sized(gpu=(32768, 2048), cpu=(2560, 256)), 32
    q, k, v, importance, _, bounds = make_inputs(
        [tokens], keep, kind=kind, dtype=torch.bfloat16
    ).values()
    bias = importance.T.contiguous()
    call = MaskCall(q, k, v, bias, bounds.long(), None, keep, True, 1.0, 0.0, 0.0)
    plan = make_plan(call)
    assert plan.walks[:, :, 2].max() <= keep + SPAN
    assert (plan.run_ends - plan.run_starts).sum() == tokens * keep - keep * (keep - 1) // 2
    order, query = keys_by_run(call, plan)[0][0].view(-1, tile, 1), torch.arange(tokens)
    walked = sum(
        ((plan.run_starts[0, keys] <= query) & (query < plan.run_ends[0, keys])).any(0).sum()
        for keys in order
    )
    assert walked * tile <= 2.5 * tokens * keep


@pytest.mark.only("reference")
def test_the_reference_makes_nothing_of_the_size_of_length_squared(target, attend):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes = (x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            self.size = max(self.size, *sizes, 0)
            return result

    with Largest() as largest:
        attend(**make_inputs([2048], 32, dtype=torch.float32))
    assert 2048 <= largest.size <= 2048 * 32


@pytest.mark.only("reference")
@for_all(
    15,
    lengths=st.tuples(st.integers(1, 200), *[one_of(0, 1, 63, 64, 65)] * 2),
    sizes=st.fixed_dictionaries({
        "keep": one_of(1, 2, 30, 64, 65, 500),
        "heads": one_of((1, 1), (3, 1), (4, 2)),
        "width": st.integers(1, 9),
        "kind": one_of(*IMPORTANCE),
        "padding": one_of(0, 7),
    }),
    options=st.fixed_dictionaries({"causal": one_of(True, False), "softcap": one_of(0.0, 2.0)}),
)  # fmt: skip
def test_the_reference_is_exact_for_random_shapes_and_options(attend, lengths, sizes, options):
    inputs = make_inputs(lengths, **sizes, dtype=torch.float64)
    check_both_directions(attend, oracle, inputs | options)


def test_an_error_in_the_output_excuses_none_in_the_gradients(seeded):
    class Inflated(torch.autograd.Function):
        """An output that is 1.2% too large, and a backward pass that trusts it."""

        @staticmethod
        def forward(ctx, out, lse):
            inflated = out * 1.012
            ctx.error = (inflated - out).float()
            return inflated, lse.clone()

        @staticmethod
        def backward(ctx, dout, dlse):
            return dout, dlse - (dout * ctx.error).sum(2)

    inputs = make_inputs([200], 1, width=128, kind="rising", dtype=torch.bfloat16)
    check_both_directions(dynamic_mask_attention, oracle, inputs)
    with pytest.raises(AssertionError, match="'s gradient"):
        check_both_directions(
            lambda **inputs: Inflated.apply(*dynamic_mask_attention(**inputs)), oracle, inputs
        )


def test_dropout_drops_the_same_fair_share_in_both_directions(target, attend):
    def seeded_run(seed=1, run=attend, **inputs):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return run(**inputs, dropout=0.25)

    inputs = make_inputs([64], 40, width=64, dtype=torch.float16) | {"softcap": 3.0}
    probe = inputs | {"v": torch.eye(64, dtype=torch.float16)[:, None]}
    survivors, others = (seeded_run(seed, **probe)[0].transpose(0, 1) > 0 for seed in (1, 2))
    kept = kept_keys(**inputs)[0]
    assert survivors[:, kept].float().mean().item() == pytest.approx(0.75, abs=0.04)
    for independent in survivors[1], others[0], survivors[0].roll(1, 0), survivors[0].roll(1, 1):
        pairs = kept & kept.roll(1, 0) & kept.roll(1, 1)
        agreement = (survivors[0] == independent)[pairs].float().mean().item()
        assert agreement == pytest.approx(0.75**2 + 0.25**2, abs=0.07)
    plain = functools.partial(dynamic_mask_attention, implementation="reference")
    assert_same("mask", seeded_run(run=plain, **probe)[0].transpose(0, 1) > 0, survivors)
    check_both_directions(seeded_run, functools.partial(oracle, retained=survivors / 0.75), inputs)


def test_strided_inputs_far_apart_fill_the_callers_buffers(attend):
    inputs = make_inputs([3], 2, heads=(4, 2), dtype=torch.bfloat16)
    expected = oracle(**inputs)
    distant = torch.empty(3, BEYOND_32_BITS // 4, dtype=torch.bfloat16)[:, :32].view(3, 2, 16)
    inputs |= {
        "q": every_other(inputs["q"]),
        "k": distant.copy_(inputs["k"]),
        "v": misaligned(inputs["v"]),
        "importance": every_other(inputs["importance"]),
        "cu_seqlens": every_other(inputs["cu_seqlens"].long()),
    }
    with guarded() as new:
        buffers = {"out": new((3, 4, 16), torch.bfloat16), "lse": new((3, 4), torch.float32)}
        attend(**inputs, **buffers)
    assert_results(buffers.values(), expected)


@pytest.mark.parametrize("padding", [0, 4])
def test_no_sequences_give_zeros_and_zero_gradients(attend, padding):
    inputs = make_inputs([], 4, padding=padding, dtype=torch.bfloat16)
    out, lse = attend(**inputs | {"k": inputs["k"].requires_grad_()})
    out.sum().backward()
    assert_same("out", out, torch.zeros(padding, 2, 16))
    assert_same("lse", lse, torch.full((padding, 2), -math.inf))
    assert_same("k's gradient", inputs["k"].grad, torch.zeros(padding, 1, 16))


def dense_oracle(q, k, v, zoh, active_mask, causal=False, **options):
    kept = (active_mask > 0).expand(len(q), k.shape[2], q.shape[1], k.shape[1])
    if causal:
        kept = kept & (torch.arange(-k.shape[1], 0) <= torch.arange(-q.shape[1], 0)[:, None])
    batch = zip(q, k, v, zoh.expand_as(kept), kept, strict=True)
    outs, lses = zip(*(masked_attention(*one, **options) for one in batch), strict=True)
    return torch.stack(outs), torch.stack(lses).mT


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("sizes", "bias_rows", "mask_type", "options"),
    [
        ((2, 1, 131, 150), 131, torch.bfloat16, {"causal": True}),
        ((1, 2, 40, 25), 1, torch.bool, {"causal": True, "softcap": 2.0}),
        ((3, 2, 1, 70), 1, torch.float32, {}),
    ],
)
def test_dense_bias_and_mask(target, sizes, bias_rows, mask_type, options):
    sequences, key_heads, queries, keys = sizes
    k, v = torch.randn(2, sequences, keys, key_heads, 16, dtype=torch.bfloat16)
    active = (torch.rand(sizes) < 0.4) & (torch.rand(sequences, key_heads, 1, keys) < 0.7)
    active[0, 0, 0] = False
    zoh = torch.randn(sequences, key_heads, bias_rows, keys, dtype=torch.bfloat16)
    unused = ~active.any(2)
    k[unused.mT] = v[unused.mT] = zoh.mT[unused] = math.nan
    inputs = {
        "q": torch.randn(sequences, queries, 2 * key_heads, 16, dtype=torch.bfloat16),
        "k": k,
        "v": v,
        "zoh": zoh,
        "active_mask": active if mask_type == torch.bool else (2.0 * active - 1).to(mask_type),
    }
    run = functools.partial(target.call, dense_dynamic_mask_attention)
    check_both_directions(run, dense_oracle, inputs | options)


@pytest.mark.only("reference", "portable")
def test_torch_compile_sees_one_graph(target):
    compiled = torch.compile(dynamic_mask_attention, fullgraph=True, backend="aot_eager")
    inputs = make_inputs([30, 9], 8, dtype=torch.bfloat16)
    check_both_directions(functools.partial(target.call, compiled), oracle, inputs)
    assert_results(target.call(compiled, **inputs), oracle(**inputs))


@pytest.mark.only("portable")
@pytest.mark.parametrize("causal", [True, False])
def test_a_cuda_graph_replays_with_other_sequences(attend, causal):
    captured = make_inputs([500, 500], 200, width=128, dtype=torch.bfloat16)
    attend(**captured, causal=causal)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = attend(**captured, causal=causal)
    inputs = make_inputs([1, 900], 200, width=128, padding=99, dtype=torch.bfloat16)
    for name in inputs.keys() - {"keep"}:
        captured[name].copy_(inputs[name])
    graph.replay()
    assert_results(results, oracle(**inputs, causal=causal))


@pytest.mark.only("portable")
def test_long_sequences_repeat_exactly_in_little_memory_and_match_the_reference(attend):
    inputs = make_inputs([32768], 2048, heads=(32, 8), width=128, dtype=torch.bfloat16)
    leaves = [inputs[name].requires_grad_() for name in ("q", "k", "v", "importance")]
    upstream = torch.randn_like(inputs["q"])

    def both_directions(run):
        out, _ = run(**inputs)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = both_directions(attend)
    assert torch.cuda.max_memory_allocated() - before < 3 * inputs["q"].nbytes
    expected = both_directions(
        functools.partial(dynamic_mask_attention, implementation="reference")
    )
    for result, again, exact in zip(first, both_directions(attend), expected, strict=True):
        assert torch.equal(result, again)
        assert (result.float() - exact).norm() < 2**-7 * exact.float().norm()


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"keep": 0}, ValueError, "keep must be at least 1"),
        ({"keep": 2.0}, TypeError, "keep must be an int"),
        ({"q": torch.zeros(9, 3, 16)}, ValueError, "3 heads are no multiple of k's 2"),
        ({"v": torch.zeros(9, 2, 16).half()}, TypeError, "v must be torch.float32"),
        ({"importance": torch.zeros(9, 4)}, ValueError, r"importance must have shape \[9, 2\]"),
        ({"cu_seqlens": int32([0, 10])}, ValueError, "end by 9"),
        ({"cu_seqlens": int32([0, 5, 4])}, ValueError, "never decrease"),
        ({"cu_seqlens": int32([4, 9])}, ValueError, "start at 0"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"dropout": 1.0}, ValueError, "dropout must be at least 0 and below 1"),
        (
            {"q": torch.zeros(9, 4, 16, requires_grad=True), "lse": torch.zeros(9, 4)},
            ValueError,
            "cannot be given when an input requires a gradient",
        ),
    ],
)
def test_bad_arguments_are_named(attend, change, error, message):
    with pytest.raises(error, match=message):
        attend(**make_inputs([9], 4, heads=(4, 2), dtype=torch.float32) | change)


def test_a_dense_mask_needs_a_row_per_key_head():
    q, k, pairs = torch.zeros(1, 3, 4, 8), torch.zeros(1, 5, 2, 8), torch.zeros(1, 2, 3, 5)
    with pytest.raises(ValueError, match=r"active_mask must broadcast to \[1, 2, 3, 5\]"):
        dense_dynamic_mask_attention(q, k, k, pairs, torch.ones(1, 4, 3, 5))


@pytest.mark.only("interpreted", "portable")
def test_the_kernels_say_what_they_cannot_take(attend):
    with pytest.raises(UnavailableError, match="BF16 or FP16"):
        attend(**make_inputs([4], 2, dtype=torch.float32))
    with pytest.raises(UnavailableError, match="up to 256 wide"):
        attend(**make_inputs([4], 2, width=264, dtype=torch.bfloat16))
