"""KDA's Hopper kernels against the recurrence in FP64."""

import math

import pytest
import torch
from hypothesis import strategies as st

from dsa_kernels import kda
from dsa_kernels.jit import driver
from dsa_kernels.kda.sm90 import backward
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.dispatch import UnavailableError
from tests.kernels.compare import assert_same
from tests.kernels.kda_problem import (
    DECAYS,
    FUSED,
    OPTIONS,
    assert_all_near,
    assert_near,
    check_both_directions,
    make_inputs,
    oracle,
    tracked,
)
from tests.kernels.pools import BEYOND_32_BITS, every_other, int32
from tests.kernels.target import guarded
from tests.properties import for_all, one_of

pytestmark = pytest.mark.only("emulated", "sm90")
TOLERANCE = 2**-7
PER_TOKEN = "q", "k", "v", "gate", "beta"


def hopper_inputs(lengths, *, narrow=False, **options):
    """`narrow` gives the gate and beta as a model's projections do, in BF16."""
    inputs = make_inputs(lengths, widths=(128, 128), dtype=torch.bfloat16, **options)
    return inputs | {name: inputs[name].bfloat16() for name in ("gate", "beta") if narrow}


@pytest.fixture
def scan(target, monkeypatch):
    """Runs on poisoned results and scratch. `scan.launches` counts the last call's kernels."""
    launch = driver.run

    def counted(*arguments):
        run.launches += 1
        launch(*arguments)

    def run(inputs):
        run.launches = 0
        with guarded() as new, monkeypatch.context() as patch:

            def allocate(shape, dtype, device):
                with torch.device(device):
                    return new(shape, dtype)

            patch.setattr(workspace, "allocate", allocate)
            patch.setattr(driver, "run", counted)
            patch.setattr(driver, "multiprocessors", lambda device: 132)
            return target.call(kda, **inputs)

    return run


def exact_results(inputs):
    """The reference, which other tests hold to the oracle, is quicker for long sequences."""
    if len(inputs["q"]) < 500:
        return oracle(**inputs)
    wide = {name: inputs[name].double() for name in ("q", "k", "v")}
    return kda(**inputs | wide, implementation="reference")


def check(scan, inputs, tolerance=TOLERANCE):
    found, exact = (
        dict(zip(("out", "state"), results, strict=True))
        for results in (scan(inputs), exact_results(inputs))
    )
    assert_all_near(inputs, found, exact, tolerance, None)


@pytest.mark.small
@pytest.mark.parametrize("narrow", [False, True], ids=["fp32_gate", "bf16_gate"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_option(target, scan, options, narrow):
    lengths = target.sized(gpu=[300, 0, 1, 64, 129], cpu=[19, 0, 1])
    for decay in "weak", "strong":
        check(
            scan, hopper_inputs(lengths, **{"heads": (1, 1)} | options, decay=decay, narrow=narrow)
        )


@pytest.mark.small
@for_all(
    6,
    lengths=st.tuples(st.integers(1, 420), *[one_of(0, 1, 15, 16, 17, 192, 193)] * 2),
    options=one_of(*OPTIONS.values()),
    sizes=st.fixed_dictionaries({"decay": one_of(*DECAYS), "narrow": st.booleans()}),
)
def test_random_lengths(scan, lengths, options, sizes):
    check(scan, hopper_inputs(lengths, **{"heads": (1, 1)} | options | sizes))


@pytest.mark.small
@pytest.mark.parametrize(
    ("domain", "closed"), [("log", -math.inf), ("log", -1e4), ("log", -30), ("linear", 0.0)]
)
def test_nothing_passes_a_closed_gate(scan, domain, closed):
    inputs = hopper_inputs([40], heads=(1, 1), decay="weak", gate_domain=domain)
    inputs["gate"][torch.rand_like(inputs["gate"]) < 0.2] = closed
    inputs["gate"][21] = closed
    inputs["v"][:21] *= 1e5
    out, state = scan(inputs)
    expected, expected_state = oracle(**inputs)
    assert_near("before", out[:21], expected[:21], TOLERANCE)
    assert_near("after", out[21:], expected[21:], TOLERANCE)
    assert_near("state", state, expected_state, TOLERANCE)


@pytest.mark.small
@pytest.mark.parametrize("size", [1e-3, 1e12])
def test_gates_at_their_bound_with_keys_of_any_size(scan, size):
    """Each chunk ends on open gates, so its most decayed keys still count."""
    inputs = hopper_inputs([48], heads=(1, 1), **FUSED)
    inputs["gate"].fill_(100)
    inputs["gate"][[15, 30, 31, 47]] = -100
    for name in "q", "k":
        inputs[name] = (inputs[name] + 1) * size
    check(scan, inputs)


@pytest.mark.small
@pytest.mark.parametrize(
    ("distinct", "beta", "tolerance"),
    [(1, 0.01, TOLERANCE), (1, 1.0, 0.015), (1, 1.5, 0.018), (3, 1.0, 0.011), (3, 1.5, 0.015)],
)
@pytest.mark.parametrize("safe_gate", [False, True])
def test_repeated_keys_without_decay(target, scan, distinct, beta, tolerance, safe_gate):
    """An output sums a chunk's rounded updates, which cancel. The limits are fla-core's errors."""
    length = target.sized(gpu=3000, cpu=100)
    inputs = hopper_inputs([length], heads=(1, 1), use_qk_l2norm_in_kernel=True)
    inputs["k"] = inputs["k"][torch.randint(distinct, (length,))]
    inputs["q"] = inputs["k"].roll(1, 0)
    inputs["gate"].fill_(-100 * safe_gate)
    inputs["safe_gate"] = safe_gate
    inputs["initial_state"].zero_()  # or its rounding would swamp the mean of many values
    inputs["beta"].fill_(beta)
    check(scan, inputs, tolerance)


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("lengths", "options"),
    [([1000], FUSED | {"narrow": True}), ([3, 205, 0, 1029, 30], {})],
    ids=["alone", "packed"],
)
def test_a_long_sequence_is_cut_and_keeps_its_history(scan, lengths, options):
    """Of the packed sequences, two start at a cut and the last lies across one."""
    check(scan, hopper_inputs(lengths, heads=(1, 1), decay="weak", **options))
    assert scan.launches == 3


@pytest.mark.large
@pytest.mark.parametrize("heads", [1, 8, 32, 64])
@pytest.mark.parametrize("decay", ["weak", "strong"])
def test_long_prompts_are_right_and_repeat_their_bits(scan, heads, decay):
    inputs = hopper_inputs([4001, 77], heads=(heads, heads), decay=decay, narrow=True, **FUSED)
    check(scan, inputs)
    first = scan(inputs)
    for _ in range(10):
        for name, before, after in zip(("out", "state"), first, scan(inputs), strict=True):
            assert_same(name, after, before)


@pytest.mark.parametrize(
    ("length", "options"),
    [pytest.param(21, FUSED, id="whole", marks=pytest.mark.small), pytest.param(900, {}, id="cut")],
)
def test_a_sequence_does_not_depend_on_what_its_neighbours_hold(scan, length, options):
    inputs = hopper_inputs([125, length, 3], heads=(1, 1), decay="weak", **options)
    out, state = scan(inputs)
    for name in PER_TOKEN:
        inputs[name][:125] = inputs[name][-3:] = math.nan
    inputs["initial_state"][::2] = math.nan
    spoiled_out, spoiled_state = scan(inputs)
    assert_same("out", spoiled_out[125:-3], out[125:-3])
    assert_same("state", spoiled_state[1], state[1])


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.parametrize("narrow", [False, True], ids=["fp32_gate", "bf16_gate"])
@pytest.mark.parametrize("options", [{}, FUSED], ids=["plain", "fused"])
def test_views_and_other_types_give_the_same_bits(target, options, narrow):
    """On PyTorch's own allocations, whose ends the sanitizer knows."""
    inputs = hopper_inputs([17, 3], narrow=narrow, **options)
    inputs["initial_state"].zero_()
    expected, _ = target.call(kda, **inputs)
    q, k, _ = torch.stack([inputs[name] for name in ("q", "k", "v")], 2).unbind(2)
    views = {"q": q, "k": k, "cu_seqlens": every_other(inputs["cu_seqlens"].long())}
    views |= {name: every_other(inputs[name]) for name in ("v", "beta")}
    views |= {name: inputs[name].double() for name in ("a_log", "dt_bias") if name in inputs}
    views |= {"initial_state": None, "output_final_state": False}
    out, state = target.call(kda, **inputs | views)
    assert state is None
    assert_same("out", out, expected)


@pytest.mark.small
def test_tokens_beyond_32_bits(scan):
    inputs = hopper_inputs([1, 2], heads=(1, 1))
    memory = torch.empty(3, BEYOND_32_BITS // 4 + 512, dtype=torch.bfloat16)
    for at, name in enumerate(("q", "k", "v")):
        inputs[name] = memory[:, None, 128 * at : 128 * at + 128].copy_(inputs[name])
    check(scan, inputs)


@pytest.mark.small
def test_boundaries_are_checked_again_once_they_change(scan):
    inputs = hopper_inputs([4, 5], heads=(1, 1))
    scan(inputs)
    inputs["cu_seqlens"][1] = 11
    with pytest.raises(ValueError, match="must not decrease"):
        scan(inputs)


@pytest.mark.small
def test_a_callers_buffer_and_boundaries_change_no_bit(scan):
    inputs = hopper_inputs([4, 0, 19], heads=(1, 1))
    out, state = scan(inputs)
    extra = {"out": torch.full_like(out, math.nan), "cu_seqlens_cpu": inputs["cu_seqlens"].cpu()}
    again = scan(inputs | extra)
    assert again[0] is extra["out"]
    assert_same("out", again[0], out)
    assert_same("state", again[1], state)
    with pytest.raises(ValueError, match="must not decrease"):
        scan(inputs | {"cu_seqlens_cpu": torch.tensor([0, 5, 4, 23], device="cpu")})
    with pytest.raises(ValueError, match="out"):
        scan(inputs | {"out": inputs["v"]})


@pytest.fixture
def cudnn_options():
    if (verdict := backward._has_libraries()) is not True:
        pytest.skip(verdict.reason)
    return FUSED | {"allow_neg_eigval": False}


@pytest.mark.only("sm90")
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("bare", [False, True], ids=["every_tensor", "bare"])
def test_every_gradient_and_the_same_bits_as_without_them(scan, cudnn_options, decay, bare):
    options = cudnn_options
    if bare:
        options |= {"use_qk_l2norm_in_kernel": False, "a_log": None, "dt_bias": None}
    inputs = hopper_inputs([700, 0, 1, 64, 129], heads=(4, 4), decay=decay, **options)
    if bare:
        del inputs["initial_state"]
    found, _ = check_both_directions(scan, inputs, TOLERANCE, 2**-5)
    assert_same("out", found["out"].detach(), scan(inputs)[0])


@pytest.mark.only("sm90")
def test_gradients_repeat_whatever_the_neighbours_hold(scan, cudnn_options):
    inputs = hopper_inputs([5, 210, 3], heads=(4, 4), narrow=True, **cudnn_options)
    out_grad = torch.randn_like(inputs["v"])

    def gradients():
        leaves = tracked(inputs)
        scan(inputs | leaves)[0].backward(out_grad)
        return [leaves[name].grad[5:-3] for name in PER_TOKEN]

    clean = gradients()
    for tensor in *(inputs[name] for name in PER_TOKEN), out_grad:
        tensor[:5] = tensor[-3:] = math.nan
    for name, before, after in zip(PER_TOKEN, clean, gradients(), strict=True):
        assert_same(name, after, before)


@pytest.mark.only("sm90")
def test_a_cuda_graph_replays_with_other_boundaries(target):
    captured, graph = hopper_inputs([1500, 20], decay="weak"), torch.cuda.CUDAGraph()
    target.call(kda, **captured)
    with torch.cuda.graph(graph):
        results = target.call(kda, **captured)
    captured["cu_seqlens"].copy_(int32([0, 601, 1520]))
    graph.replay()
    for name, actual, exact in zip(("out", "state"), results, exact_results(captured), strict=True):
        assert_near(name, actual, exact, TOLERANCE)


@pytest.mark.small
def test_the_kernels_say_what_they_cannot_take(scan):
    with pytest.raises(UnavailableError, match="takes BF16"):
        scan(make_inputs([4], widths=(128, 128), dtype=torch.float16))
    with pytest.raises(UnavailableError, match="128 wide"):
        scan(make_inputs([4], widths=(128, 64), dtype=torch.bfloat16))
    inputs = hopper_inputs([4])
    inputs["initial_state"].requires_grad_()
    with pytest.raises(UnavailableError, match="backward pass needs a safe gate"):
        scan(inputs)
