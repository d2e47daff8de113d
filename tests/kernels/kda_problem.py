"""Random KDA inputs, and the recurrence token by token in FP64."""

import itertools

import torch
from torch.nn.functional import normalize

from tests.kernels.compare import assert_within

DECAYS = {"weak": 1e-3, "medium": 0.2, "strong": 5.0}  # the largest -log(alpha)
FUSED = {
    "safe_gate": True,
    "use_beta_sigmoid_in_kernel": True,
    "allow_neg_eigval": True,
    "use_qk_l2norm_in_kernel": True,
}
OPTIONS = {
    "plain": {},
    "fused": FUSED,
    "linear": {"gate_domain": "linear", "scale": 0.3},
    "more_key_heads": {"safe_gate": True, "gate_lower_bound": -2.0, "heads": (2, 1)},
    "deep_bound": {"safe_gate": True, "gate_lower_bound": -12.0, "a_log": None},
    "more_value_heads": {"safe_gate": True, "dt_bias": None, "heads": (1, 2)},
    "beta_sigmoid": FUSED | {"allow_neg_eigval": False, "a_log": None, "dt_bias": None},
}


def make_inputs(lengths, *, heads=(2, 2), widths=(32, 16), decay="medium", dtype, **options):
    """Return the keyword arguments of `kda`, with whatever tensors `options` call for."""
    tokens, most, (dk, dv) = sum(lengths), max(heads), widths
    q, k = torch.randn(2, tokens, heads[0], dk)
    if not options.get("use_qk_l2norm_in_kernel"):
        q, k = normalize(q, dim=2), normalize(k, dim=2)
    gate = -DECAYS[decay] * (0.5 + torch.rand(tokens, most, dk) / 2)
    if options.get("gate_domain") == "linear":
        gate = gate.exp()
    if options.get("safe_gate"):
        gate = torch.randn_like(gate) + {"weak": -8, "medium": -2, "strong": 4}[decay]
        options = {"a_log": torch.randn(most) / 4, "dt_bias": torch.randn(most, dk) / 2} | options
    beta = torch.randn(tokens, most)
    return {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": torch.randn(tokens, heads[1], dv).to(dtype),
        "gate": gate,
        "beta": beta if options.get("use_beta_sigmoid_in_kernel") else beta.sigmoid(),
        "cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        "initial_state": torch.randn(len(lengths), most, dk, dv),
    } | options


def oracle(q, k, v, gate, beta, cu_seqlens, initial_state=None, **options):
    (tokens, heads, dk), dv, option = gate.shape, v.shape[2], options.get
    q, k, v, gate, beta = (x.double() for x in (q, k, v, gate, beta))
    q, k, v = (x[:, torch.arange(heads) * x.shape[1] // heads] for x in (q, k, v))
    if option("use_qk_l2norm_in_kernel"):
        q, k = (x / ((x * x).sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if option("safe_gate"):
        rate = 1 if option("a_log") is None else option("a_log").double().exp()[:, None]
        shift = 0 if option("dt_bias") is None else option("dt_bias").double()
        gate = option("gate_lower_bound", -5) * torch.sigmoid(rate * (gate + shift))
    alpha = gate.clamp(min=1e-10) if option("gate_domain") == "linear" else gate.exp()
    if option("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if option("allow_neg_eigval") else 1)

    steps = zip(*(x.unbind() for x in (q, k, v, alpha, beta)), strict=True)
    outs, states = [], []
    for sequence, length in enumerate(cu_seqlens.diff().tolist()):
        state = q.new_zeros(heads, dk, dv) if initial_state is None else initial_state[sequence]
        state = state.double()
        for q_t, k_t, v_t, alpha_t, beta_t in itertools.islice(steps, length):
            state = alpha_t[:, :, None] * state
            error = v_t[:, None] - k_t[:, None] @ state
            state = state + beta_t[:, None, None] * k_t[:, :, None] * error
            outs.append(option("scale", dk**-0.5) * q_t[:, None] @ state)
        states.append(state)
    return torch.stack(outs).view(tokens, heads, dv), torch.stack(states)


def tracked(inputs, dtype=None):
    """Fresh leaves for the floating-point tensors among the arguments."""
    return {
        name: value.detach().to(dtype or value.dtype).requires_grad_()
        for name, value in inputs.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }


def assert_near(name, actual, expected, tolerance, terms=None):
    """The error's size over the whole tensor, where chance averages out."""
    __tracebackhide__ = True
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    error, size = (actual.detach() - expected.detach()).norm(), expected.detach().norm()
    if terms is not None:
        size = max(size, terms.detach().norm())
    assert error <= tolerance * size, f"{name}: relative error {error / size:.3g} > {tolerance:.3g}"


def assert_each_near(name, actual, expected, tolerance, lengths=None, terms=0):
    """Judge each sequence and each row: of tokens with `lengths`, and otherwise of states.

    Errors pass from token to token and a row may cancel, so a row is judged against a typical one
    if that is larger, or against its `terms`. The RMS of n errors stays under 1 + 3 / sqrt(n) times
    their standard deviation, which is under `tolerance`; a half more allows for long sequences.
    """
    __tracebackhide__ = True
    errors, sizes = (x.detach().norm(dim=-1) for x in (actual - expected, expected))
    sizes = sizes.maximum(torch.as_tensor(terms, dtype=sizes.dtype))
    if lengths is not None:
        sizes = sizes.maximum(_rms(sizes))
    parts = (x.split(lengths or 1) for x in (errors, sizes))
    for number, (error, size) in enumerate(zip(*parts, strict=True)):
        if count := error.numel():
            label, limit = f"{name}, sequence {number}", tolerance * size.maximum(_rms(size))
            assert_within(f"{label}: rows", error, torch.zeros_like(limit), 4.5 * limit)
            whole = (1.5 + 3 / count**0.5) * _rms(limit)
            assert _rms(error) <= whole, f"{label}: {_rms(error) / whole:.3g} tolerances off"


def _rms(values):
    return values.square().mean().sqrt()


def assert_all_near(inputs, results, expected, forward_tolerance, backward_tolerance):
    """Compare dictionaries that hold `out`, `state`, and each input's gradient by its name."""
    __tracebackhide__ = True
    lengths, v = inputs["cu_seqlens"].diff().tolist(), inputs["v"].double()
    for name, exact in expected.items():
        is_result, actual = name in ("out", "state"), results[name]
        label = name if is_result else f"{name}'s gradient"
        # a_log has one sum per head, whose terms may cancel.
        terms = expected["gate"] * inputs["gate"] if name == "a_log" else None
        tolerance = forward_tolerance if is_result else backward_tolerance
        assert_near(label, actual, exact, tolerance, terms)
        if name == "beta":  # one product, of v's gradient over beta with about v
            terms = expected["v"].norm(dim=2) * v.norm(dim=2) / v.shape[2] ** 0.5
            terms = terms.repeat_interleave(exact.shape[1] // v.shape[1], 1)
            terms /= 1 if inputs.get("use_beta_sigmoid_in_kernel") else inputs["beta"]
            assert_each_near(label, actual[..., None], exact[..., None], tolerance, lengths, terms)
        elif name not in ("a_log", "dt_bias"):
            assert_each_near(label, actual, exact, tolerance, None if "state" in name else lengths)


def check_both_directions(run, inputs, forward_tolerance, backward_tolerance):
    leaves, exact_leaves = tracked(inputs), tracked(inputs, torch.float64)
    results, expected = run(inputs | leaves), oracle(**inputs | exact_leaves)
    upstream = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, upstream)
    torch.autograd.backward(expected, [part.double() for part in upstream])
    found, exact = (
        {"out": out, "state": state} | {name: leaf.grad for name, leaf in tensors.items()}
        for (out, state), tensors in ((results, leaves), (expected, exact_leaves))
    )
    assert_all_near(inputs, found, exact, forward_tolerance, backward_tolerance)
    return found, exact
