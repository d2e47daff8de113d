"""`indexer_scores`, and MXFP8 inputs for it and for `indexer_topk`, against the FP64 oracle."""

import contextlib
import math
from dataclasses import replace

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from dsa_kernels import indexer_scores, indexer_topk, mxfp8
from dsa_kernels.runtime.dispatch import UnavailableError
from tests.kernels.compare import assert_same, assert_within
from tests.kernels.indexer_problem import BF16, DTYPE_NAMES, FP8, IndexerProblem
from tests.kernels.pools import as_bytes, every_other, int32
from tests.kernels.target import guarded
from tests.triton_host import interpreted

ENDS, REQUESTS = [0, 1, 130, 131, 300, 77], [0, 0, 0, 0, 1, 2]
without_sm90 = pytest.mark.only("reference", "interpreted", "portable")


def block_scaled(problem, q_exponents=(0, 2), key_exponents=(-1, 1)):
    """Give an FP8 problem random block scales. Return it multiplied out, and its MXFP8 layout."""

    def scale(values, exponents):
        powers = torch.randint(*exponents, (*values.shape[:-1], 4))
        real = values.double() * 2 ** powers.double().repeat_interleave(32, -1)
        return real.float(), (powers + 127).byte().view(torch.float8_e8m0fnu)

    (q, q_scales), (keys, scales) = (
        scale(problem.q, q_exponents),
        scale(problem.keys, key_exponents),
    )
    layout = problem.contiguous()
    layout.arguments["block_scales"] = (q_scales, scales.flatten(0, 1))
    return replace(problem, q=q, keys=keys), layout


def check_scores(target, problem, layout, **options):
    """The problem must be exact."""
    __tracebackhide__ = True
    arguments = layout.arguments | options
    columns = arguments["max_keys"]
    with guarded() as new:
        out, lse = (new(s, torch.float32) for s in [(len(problem.q), columns), (len(problem.q),)])
        results = target.call(indexer_scores, **arguments, out=out, lse=lse)
    assert results[0] is out and results[1] is lse
    expected = torch.nn.functional.pad(problem.oracle()[0], (0, columns - problem.keys.shape[1]))
    expected = expected.where(torch.arange(columns) < problem.ends[:, None], -math.inf)
    assert_same("scores", out.double(), expected)
    expected = expected.where(~expected.isnan(), -math.inf).logsumexp(1)
    assert_within("lse", lse, expected, 2**-16 + 2**-21 * expected.nan_to_num(0, 0, 0).abs())


@without_sm90
@pytest.mark.interpreted
@pytest.mark.memcheck
@pytest.mark.parametrize(("dtype", "columns"), [(FP8, 131), (BF16, 1001)], ids=DTYPE_NAMES.get)
def test_dense_scores_with_fewer_or_more_columns_than_keys(target, dtype, columns):
    problem = IndexerProblem.random(ENDS, REQUESTS, heads=24, dtype=dtype)
    problem.keys.view(torch.uint8)[0, 5] = 0xFF
    check_scores(target, problem, problem.contiguous(), max_keys=columns)


@pytest.mark.parametrize(("queries", "keys", "columns"), [(0, 9, None), (3, 0, 5), (3, 9, 0)])
def test_nothing_to_score(queries, keys, columns):
    q, ends = torch.ones(queries, 2, 128), int32([9] * queries)
    arguments = (q, torch.ones(keys, 128), torch.ones(queries, 2), ends * 0, ends)
    scores, lse = indexer_scores(*arguments, max_keys=columns)
    assert scores.shape == (queries, keys if columns is None else columns)
    assert (scores == -math.inf).all() and lse.tolist() == [-math.inf] * queries


@without_sm90
@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [pytest.param(5, marks=pytest.mark.interpreted), 32, 64])
def test_mxfp8_selection_and_scores(target, heads):
    problem, layout = block_scaled(IndexerProblem.random(ENDS, REQUESTS, heads=heads))
    problem.check(target.select(layout, 64, statistics=True), target)
    check_scores(target, problem, layout)
    strided = tuple(every_other(as_bytes(scales)) for scales in layout.arguments["block_scales"])
    check_scores(target, problem, layout, block_scales=strided)


@pytest.mark.only("reference")
@pytest.mark.parametrize("capability", [90, 100])
def test_mxfp8_with_the_other_cards_instructions(target, capability):
    if capability >= 100 and not hasattr(InterpreterBuilder, "create_dot_scaled"):
        pytest.skip("this Triton cannot interpret block-scaled products")
    problem, layout = block_scaled(IndexerProblem.random([130, 3], [0, 0], heads=24))
    with interpreted(capability):
        selection = indexer_topk(
            **layout.arguments, k=64, return_scores=True, return_softmax=True, return_lse=True,
            implementation="portable",
        )  # fmt: skip
    problem.check(selection, target)


@without_sm90
@pytest.mark.interpreted
def test_real_valued_mxfp8_with_scales_far_outside_fp16(target):
    count, context = target.sized(gpu=(200, 20000), cpu=(3, 300))
    random = IndexerProblem.random([context] * count, [0] * count, exact=False)
    problem, layout = block_scaled(replace(random, scales=None), (-44, -38), (36, 42))
    problem.check(target.select(layout, 128, statistics=True), target)


@without_sm90
@pytest.mark.interpreted
def test_nan_scales_hide_their_key_or_query_alone(target):
    problem, layout = block_scaled(IndexerProblem.random([90, 90, 50], [0, 0, 0], heads=8))
    q_scales, key_scales = (scales.view(torch.uint8) for scales in layout.arguments["block_scales"])
    q_scales[1, 7, 2], key_scales[20, 3], key_scales[60:] = 255, 255, 255
    problem.q[1], problem.keys[0, 20], problem.keys[0, 60:] = math.nan, math.nan, math.nan
    problem.check(target.select(layout, 64, statistics=True), target)
    check_scores(target, problem, layout)


@pytest.mark.only("reference", "sm90", "portable")
def test_quantised_inputs_score_close_to_their_originals_by_default(target):
    problem = IndexerProblem.random([400] * 4, [0] * 4, dtype=BF16, exact=False)
    problem.q *= 2.0 ** torch.randint(-9, 9, (4, 64, 1))
    arguments = problem.contiguous().arguments
    (q, q_scales), (keys, key_scales) = (mxfp8.quantise(arguments[x]) for x in ("q", "keys"))
    arguments |= {"q": q, "keys": keys, "block_scales": (q_scales, key_scales)}
    expected = problem.oracle()[0][:, :400]
    with target.as_a_user():
        selection = indexer_topk(**arguments, k=400, return_scores=True)
    for scores in (selection.scores, indexer_scores(**arguments)[0][:, :400]):
        # E4M3 has three bits of mantissa, so each factor is off by 2**-4 at the very most.
        assert 0 < (scores - expected).norm() < 2**-4 * expected.norm()
    with pytest.raises(UnavailableError) if target.name == "sm90" else contextlib.nullcontext():
        target.call(indexer_topk, **arguments, k=8)


@without_sm90
def test_torch_compile_traces_mxfp8_whole(target):
    _, layout = block_scaled(IndexerProblem.random(ENDS, REQUESTS, heads=4))
    arguments = layout.arguments | {"implementation": target.implementation}

    def both():
        return *indexer_scores(**arguments), indexer_topk(**arguments, k=16).indices

    with target.as_a_user():
        compiled = torch.compile(both, backend="aot_eager", fullgraph=True)()
        for number, (left, right) in enumerate(zip(compiled, both(), strict=True)):
            assert_same(f"result {number}", left, right)


def scales(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize("operator", [indexer_scores, indexer_topk])
@pytest.mark.parametrize(
    ("dtype", "block_scales", "error", "message"),
    [
        (BF16, (scales(1, 2, 4), scales(8, 4)), TypeError, "go with E4M3"),
        (FP8, scales(2, 4), TypeError, "must be a pair"),
        (FP8, (scales(1, 2, 4), None), TypeError, r"block_scales\[1\] must be a tensor"),
        (FP8, (scales(1, 128, 4), scales(8, 4)), ValueError, r"\[0\] must have shape \[1, 2, 4\]"),
        (FP8, (scales(1, 2, 4), scales(8, 4, dtype=torch.float32)), TypeError, "e8m0fnu"),
    ],
)
def test_bad_block_scales_are_named(seeded, operator, dtype, block_scales, error, message):
    arguments = IndexerProblem.random([5], heads=2, dtype=dtype).contiguous().arguments
    arguments |= {"k": 2} if operator is indexer_topk else {}
    with pytest.raises(error, match=message):
        operator(**arguments, block_scales=block_scales)
