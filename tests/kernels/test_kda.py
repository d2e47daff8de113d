"""Kimi Delta Attention against the recurrence in FP64."""

import contextlib
import math

import pytest
import torch
from hypothesis import strategies as st

from dsa_kernels import KimiDeltaAttention, kda, kda_decode
from dsa_kernels.runtime.dispatch import UnavailableError
from tests.kernels.compare import assert_same, assert_within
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

every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
without_hopper_kernels = pytest.mark.only("reference", "interpreted", "portable")


@pytest.fixture
def scan(target):
    with contextlib.ExitStack() as stack:
        if target.name == "interpreted":
            from tests.kernels.fla_host import fla_on_hopper

            stack.enter_context(fla_on_hopper())
        yield lambda inputs: target.call(kda, **inputs)


@pytest.mark.parametrize(
    ("name", "where", "factor"),
    [("out", 300, 1.04), ("out", (0, 1), 1.08), ("state", 2, 1.02), ("q", 300, 1.2)],
    ids=str,
)
def test_a_fault_in_one_short_sequence_or_row_is_noticed(seeded, name, where, factor):
    inputs = make_inputs([300, 0, 1], heads=(4, 4), decay="weak", dtype=torch.bfloat16)
    inputs["initial_state"][1] *= 4
    found, exact = check_both_directions(lambda inputs: kda(**inputs), inputs, 2**-7, 2**-5)
    found[name].detach()[where] *= factor
    with pytest.raises(AssertionError, match=f"{name}.*, sequence"):  # the whole tensor passes
        assert_all_near(inputs, found, exact, 2**-7, 2**-5)


@without_hopper_kernels
@pytest.mark.parametrize(
    ("options", "decay"),
    [
        pytest.param(options, decay, id=f"{name}-{decay}", marks=[pytest.mark.interpreted] * both)
        for name, options in OPTIONS.items()
        for decay in DECAYS
        for both in [decay == "strong" or (decay == "weak" and name in ("plain", "fused"))]
    ],
)
def test_results_and_every_gradient(target, scan, options, decay):
    lengths = [70, 0, 9] if options in ({}, FUSED) else [40]
    sizes = target.sized(
        gpu={"lengths": [700, 0, 1, 64, 129], "heads": (4, 4), "widths": (128, 128)},
        cpu={"lengths": [70, 0, 1, 16], "heads": (2, 2), "widths": (32, 16)},
        interpreted={"lengths": lengths, "heads": (1, 1), "widths": (32, 16)},
    )
    inputs = make_inputs(**sizes | options, decay=decay, dtype=torch.bfloat16)
    check_both_directions(scan, inputs, 2**-7, 2**-5)


@without_hopper_kernels
@pytest.mark.interpreted
@pytest.mark.parametrize("options", [{}, FUSED], ids=["plain", "fused"])
def test_a_sequence_does_not_depend_on_what_its_neighbours_hold(target, scan, options):
    sizes = target.sized(gpu={"heads": (4, 4), "widths": (128, 128)}, cpu={"heads": (1, 1)})
    inputs = make_inputs([5, 21, 3], **sizes, dtype=torch.bfloat16, **options)
    per_token, dout = ("q", "k", "v", "gate", "beta"), torch.randn_like(inputs["v"])

    def both_directions():
        leaves = tracked(inputs)
        out, state = scan(inputs | leaves)
        torch.autograd.backward((out, state), (dout, torch.ones_like(state)))
        own = [out[5:26], state[1], leaves["initial_state"].grad[1]]
        return own + [leaves[name].grad[5:26] for name in per_token]

    clean = both_directions()
    for tensor in *(inputs[name] for name in per_token), dout:
        tensor[:5] = tensor[26:] = math.nan
    inputs["initial_state"][::2] = math.nan
    names = "out", "state", "initial_state", *per_token
    for name, before, after in zip(names, clean, both_directions(), strict=True):
        assert_same(name, after, before)


@without_hopper_kernels
@pytest.mark.interpreted
def test_one_fp16_sequence_from_a_zero_state(target, scan):
    length = target.sized(gpu=2100, cpu=66)
    inputs = make_inputs([length], heads=(1, 1), widths=(128, 32), dtype=torch.float16, **FUSED)
    del inputs["initial_state"]
    check_both_directions(scan, inputs, 2**-9, 2**-7)
    out, state = scan(inputs | {"output_final_state": False})
    assert state is None
    assert out.dtype == torch.float16


@for_all(
    15,
    lengths=st.tuples(st.integers(1, 50), *[one_of(0, 1, 15, 16, 17, 33)] * 2),
    options=one_of(*OPTIONS.values()),
    sizes=st.fixed_dictionaries({
        "heads": one_of((1, 1), (3, 1), (2, 6), (4, 2)),
        "widths": st.tuples(st.integers(2, 9), st.integers(1, 9)),
        "decay": one_of(*DECAYS),
    }),
)  # fmt: skip
def test_the_reference_is_exact_for_random_shapes_and_options(seeded, lengths, options, sizes):
    inputs = make_inputs(lengths, dtype=torch.float64, **options | sizes)
    inputs |= tracked(inputs, torch.float64)
    check_both_directions(lambda inputs: kda(**inputs), inputs, 1e-12, 1e-11)


@pytest.mark.parametrize(
    ("domain", "closed"), [("log", -math.inf), ("log", -1e4), ("linear", 0.0), ("linear", 1e-9)]
)
def test_closed_gates_keep_the_reference_accurate_in_fp32(seeded, domain, closed):
    inputs = make_inputs([40], dtype=torch.float32, gate_domain=domain)
    inputs["gate"][torch.rand_like(inputs["gate"]) < 0.2] = closed
    check_both_directions(lambda inputs: kda(**inputs), inputs, 1e-5, 1e-5)


def test_the_reference_saves_no_state_per_token(seeded):
    inputs = make_inputs([256], heads=(1, 1), widths=(64, 64), dtype=torch.float32)
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = kda(**inputs | tracked(inputs))
    assert results[0].requires_grad
    assert 0 < sum(storages.values()) < 256 * 64 * 64 * 4 / 4


@without_hopper_kernels
@pytest.mark.interpreted
def test_no_tokens_leave_the_states_as_they_were(scan):
    inputs = make_inputs([0, 0], dtype=torch.bfloat16)
    out, state = scan(inputs)
    assert out.shape == (0, 2, 16)
    assert_same("state", state, inputs["initial_state"])


def decode_arguments(inputs, slots, pool_size, *, gap=0, dtype=torch.float32):
    """Move the initial states of one-token sequences into a pool whose other entries are NaN."""
    arguments = dict(inputs)
    initial, _ = arguments.pop("initial_state"), arguments.pop("cu_seqlens")
    memory = torch.empty(pool_size, initial[0].numel() + gap, dtype=dtype)
    pool = memory[:, : initial[0].numel()].unflatten(1, initial.shape[1:]).fill_(math.nan)
    for slot, state in zip(slots, initial, strict=True):
        if 0 <= slot < pool_size:
            pool[slot] = state
    return arguments | {"states": pool, "slots": int32(slots)}


@pytest.mark.memcheck
@without_hopper_kernels
@pytest.mark.interpreted
@every_option
def test_decode_advances_its_slots_and_no_others(target, options):
    sizes = {"widths": target.sized(gpu=(128, 128), cpu=(24, 40))}
    inputs = make_inputs([1] * 5, **sizes | options, dtype=torch.bfloat16)
    expected, expected_states = oracle(**inputs)
    arguments = decode_arguments(inputs, [-1, 3, 0, 6, 4], 6, gap=8)
    arguments |= {name: every_other(inputs[name]) for name in ("q", "v", "gate", "beta")}
    with guarded() as new:
        out = new(expected.shape, torch.bfloat16)
        assert target.call(kda_decode, **arguments, out=out) is out
    real, states = [1, 2, 4], arguments["states"]
    assert_within("out", out[real], expected[real], 2**-8 * expected[real].abs() + 1e-5)
    assert_within("states", states[[3, 0, 4]], expected_states[real], 1e-5)
    assert not out[[0, 3]].any()
    assert states[[1, 2, 5]].isnan().all()


@without_hopper_kernels
@pytest.mark.interpreted
def test_a_step_of_only_padding_changes_nothing(target):
    arguments = decode_arguments(make_inputs([1, 1], dtype=torch.bfloat16), [0, 1], 2)
    before = arguments["states"].clone()
    assert not target.call(kda_decode, **arguments | {"slots": int32([-1, 2])}).any()
    assert_same("states", arguments["states"], before)


@without_hopper_kernels
@pytest.mark.interpreted
def test_decode_reaches_bf16_states_beyond_32_bits(target):
    inputs = make_inputs([1], dtype=torch.bfloat16)
    inputs["initial_state"] = inputs["initial_state"].bfloat16()
    arguments = decode_arguments(inputs, [2], 3, gap=BEYOND_32_BITS // 4, dtype=torch.bfloat16)
    target.call(kda_decode, **arguments)
    assert_near("state", arguments["states"][2:], oracle(**inputs)[1], 2**-8)


@without_hopper_kernels
def test_the_module_prefills_in_two_calls_and_then_decodes(target):
    inputs = make_inputs([40], dtype=torch.bfloat16, decay="weak", **FUSED)
    module = KimiDeltaAttention(2, 32, **FUSED, implementation=target.implementation)
    module.load_state_dict({name: inputs[name] for name in ("a_log", "dt_bias")})
    tokens = [inputs[name] for name in ("q", "k", "v", "gate", "beta")]
    state, outs = inputs["initial_state"], []
    for first, last in (0, 19), (19, 36):
        part = (x[first:last] for x in tokens)
        out, state = module(*part, int32([0, last - first]), initial_state=state)
        outs.append(out)
    torch.cat(outs).sum().backward()
    assert module.a_log.grad.all()
    assert module.dt_bias.grad.any()
    pool = state.detach().clone()
    outs += [
        module.decode(*(x[t : t + 1] for x in tokens), pool, int32([0])) for t in range(36, 40)
    ]
    expected, expected_state = oracle(**inputs)
    assert_near("out", torch.cat(outs), expected, 2**-7)
    assert_near("state", pool, expected_state, 2**-7)


def test_decode_reads_no_value_on_the_host():
    with torch.device("meta"):
        inputs = make_inputs([1, 1], dtype=torch.bfloat16, **FUSED)
        assert kda_decode(**decode_arguments(inputs, [1, -1], 3)).shape == (2, 2, 16)


@pytest.mark.only("reference", "portable")
def test_both_operators_work_under_torch_compile(target):
    inputs = make_inputs([1, 1], dtype=torch.bfloat16, **FUSED)
    expected, expected_states = oracle(**inputs)
    arguments = decode_arguments(inputs, [1, 0], 2)
    step = torch.compile(kda_decode, fullgraph=True, backend="aot_eager")
    assert_near("decoded", target.call(step, **arguments), expected, 2**-7)
    assert_near("states", arguments["states"].flip(0), expected_states, 2**-7)
    out, _ = target.call(torch.compile(kda, backend="eager"), **inputs)
    assert_near("scanned", out, expected, 2**-7)


@pytest.mark.only("portable")
def test_decode_replays_in_a_cuda_graph_with_other_slots(target):
    def fresh(slots):
        inputs = make_inputs([1] * 4, widths=(128, 128), dtype=torch.bfloat16, **FUSED)
        return decode_arguments(inputs, slots, 6), oracle(**inputs)

    (captured, _), graph = fresh([0, 1, 2, 3]), torch.cuda.CUDAGraph()
    target.call(kda_decode, **captured)
    with torch.cuda.graph(graph):
        out = target.call(kda_decode, **captured)
    arguments, (expected, expected_states) = fresh([5, 2, -1, -1])
    for name, value in arguments.items():
        if torch.is_tensor(value):
            captured[name].copy_(value)
    graph.replay()
    assert_near("out", out[:2], expected[:2], 2**-7)
    assert_near("states", captured["states"][[5, 2]], expected_states[:2], 1e-5)
    assert not out[2:].any()


def test_decode_compiles_once_for_every_batch_and_pool():
    from tests.triton_host import recorded

    with recorded(90) as kernels:
        for rows in 1, 3, 16:
            inputs = make_inputs([1] * rows, widths=(128, 128), dtype=torch.bfloat16, **FUSED)
            kda_decode(**decode_arguments(inputs, range(rows), rows), implementation="portable")
    (kernel,) = kernels
    kernel.assert_fits(most_spilled=0)
    assert "ld.global.v4" in kernel.compiled.asm["ptx"]


BAD_OPTIONS = [
    ({"allow_neg_eigval": True}, "allow_neg_eigval needs use_beta_sigmoid_in_kernel"),
    ({"gate_domain": "exp"}, "gate_domain must be"),
    ({"gate_lower_bound": -3.0}, "gate_lower_bound needs safe_gate"),
    ({"safe_gate": True, "gate_domain": "linear"}, "needs gate_domain='log'"),
    ({"safe_gate": True, "gate_lower_bound": 0.0}, "negative and finite"),
    ({"safe_gate": True, "gate_lower_bound": math.nan}, "negative and finite"),
]
BAD_TENSORS = [
    ({"a_log": torch.zeros(2)}, "a_log needs safe_gate"),
    ({"dt_bias": torch.zeros(2, 32)}, "dt_bias needs safe_gate"),
    ({"safe_gate": True, "dt_bias": torch.zeros(64)}, r"dt_bias must have shape \[2, 32\]"),
    ({"v": torch.zeros(3, 3, 16)}, "one head count must divide the other"),
    ({"gate": torch.zeros(3, 2, 16)}, r"gate must have shape \[3, 2, 32\]"),
    ({"beta": torch.zeros(3, 2, 1)}, r"beta must have shape \[3, 2\]"),
]


@pytest.mark.parametrize(("change", "message"), BAD_OPTIONS + BAD_TENSORS)
def test_invalid_combinations_are_refused_before_any_state_changes(change, message):
    inputs = make_inputs([1, 1, 1], dtype=torch.float32)
    with pytest.raises(ValueError, match=message):
        kda(**inputs | change)
    arguments = decode_arguments(inputs, [0, 1, 2], 3)
    with pytest.raises(ValueError, match=message):
        kda_decode(**arguments | change)
    assert_same("states", arguments["states"], inputs["initial_state"])


@pytest.mark.parametrize(("change", "message"), BAD_OPTIONS)
def test_the_module_refuses_invalid_options_when_it_is_made(change, message):
    with pytest.raises(ValueError, match=message):
        KimiDeltaAttention(2, 32, **change)


@without_hopper_kernels
@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("boundaries", "message"),
    [
        ([0, 9], "2 states for 1 sequences"),
        ([0, 4, 12], "from 0 to the number of tokens, 9"),
        ([0, 4, 8], "from 0 to the number of tokens, 9"),
        ([1, 4, 9], "from 0 to the number of tokens, 9"),
        ([0, 11, 9], "must not decrease"),
    ],
)
def test_sequences_must_cover_the_tokens_and_match_the_states(scan, boundaries, message):
    with pytest.raises(ValueError, match=message):
        scan(make_inputs([4, 5], dtype=torch.bfloat16) | {"cu_seqlens": int32(boundaries)})


def test_decode_refuses_gradients_and_transposed_states():
    arguments = decode_arguments(make_inputs([1], widths=(8, 8), dtype=torch.float32), [0], 1)
    with pytest.raises(ValueError, match="no gradient"):
        kda_decode(**arguments | {"q": arguments["q"].clone().requires_grad_()})
    with pytest.raises(ValueError, match="each state must be contiguous"):
        kda_decode(**arguments | {"states": arguments["states"].mT})


@pytest.mark.only("interpreted", "portable")
@pytest.mark.interpreted
def test_the_kernels_say_what_they_cannot_take(target):
    with pytest.raises(UnavailableError, match="BF16 or FP16"):
        target.call(kda, **make_inputs([4], dtype=torch.float32))
    with pytest.raises(UnavailableError, match="up to 256 wide"):
        target.call(kda, **make_inputs([4], widths=(264, 8), dtype=torch.bfloat16))
