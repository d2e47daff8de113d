"""The fused operators of a latent layer's decode step."""

import dataclasses

import pytest
import torch

from dsa_kernels import Linear, attend_and_project, formats, paged_sparse_attention, project_latent
from dsa_kernels.projection import latent_reference
from dsa_kernels.projection.sm90 import linear
from dsa_kernels.projection.sm90.parameters import Activations
from tests.kernels import layer_problem
from tests.kernels.compare import assert_same, assert_within
from tests.kernels.layer_problem import GLM, POSITIONS, V32, Shape, random_weights
from tests.kernels.target import guarded
from tests.ptx_emulator import emulated_hopper

pytestmark = pytest.mark.only("reference", "emulated", "sm90")

SMALL_V32 = Shape(hidden=384, rank=256, heads=3, index_heads=8)
SMALL_GLM = Shape(256, 384, 2, 192, 256, 40, interleaved=True)
PAGE, POISON = 16, 0xFF  # which is NaN in every format


def shape_for(target, family):
    large, small = {"v32": (V32, SMALL_V32), "glm": (GLM, SMALL_GLM)}[family]
    return target.sized(gpu=large, cpu=small)


def poisoned_pages(count, width, dtype):
    """With a gap after each page."""
    memory = torch.full((count, PAGE * width * dtype.itemsize + 64), POISON, dtype=torch.uint8)
    return memory[:, :-64].view(dtype).unflatten(1, (PAGE, width))


@dataclasses.dataclass
class Step:
    x: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    index_slots: torch.Tensor
    fp8_cache: bool

    @classmethod
    def random(cls, tokens, hidden, fp8_cache):
        x = torch.randn(tokens, hidden) * torch.randn(
            tokens, hidden // 128
        ).exp().repeat_interleave(128, 1)
        slots = [torch.randperm(tokens + 2 * PAGE)[:tokens] for _ in range(2)]
        return cls(x.bfloat16(), torch.randint(POSITIONS, (tokens,)), *slots, fp8_cache)

    def run(self, call, weights):
        """Each result by name, dequantised, and the two caches."""
        count, layout = len(self.x) // PAGE + 3, (656, torch.uint8)
        pages = poisoned_pages(count, *(layout if self.fp8_cache else (576, torch.bfloat16)))
        index_pages = poisoned_pages(count, 132, torch.uint8)
        caches = pages, self.slots, index_pages, self.index_slots
        out = call(project_latent, self.x, weights, self.positions, *caches)
        found = {"absorbed": out.q[0], "rotated": out.q[1], "rows": read(pages, self.slots)}
        if out.indexer is not None:
            found["keys"] = read(index_pages, self.index_slots)
            found["weighted"] = out.indexer.q.float() * out.indexer.weights[..., None]
        return found, (pages, index_pages)


def read(pages, slots):
    slots = slots.clamp(0, len(pages) * PAGE - 1)
    return formats.dequantise(formats.gather(pages, slots // PAGE, slots % PAGE))


def on_reference(operator, *arguments, **options):
    return operator(*arguments, **options, implementation="reference")


def written_slots(pages):
    every = torch.arange(len(pages) * PAGE)
    rows = formats.gather(pages, every // PAGE, every % PAGE).view(torch.uint8)
    return every[(rows != POISON).any(1)]


def assert_as_good(name, actual, reference, exact, *, fp8_result, fp8_weights):
    """Within a step of the reference, but for the few inputs that rounding took the other way."""
    __tracebackhide__ = True
    reference = reference.double()
    spread = reference.square().mean(-1, keepdim=True).sqrt()
    step = 2**-3 if fp8_result else 2**-7
    assert_within(
        name, actual, reference, step * reference.abs() + 2**-5 * spread * (1 + fp8_weights)
    )
    error, own = ((x.double() - exact).norm() / exact.norm() for x in (actual, reference))
    assert error <= 1.1 * own, name
    assert error < (0.06 if fp8_weights else 0.03 if fp8_result else 0.005), name


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("family", "tokens", "fp8", "fp8_cache"),
    [
        ("v32", 1, True, True),
        ("v32", 13, False, False),
        ("v32", 70, True, True),
        ("glm", 8, False, True),
        ("glm", 27, True, False),
    ],
)
def test_queries_and_cached_rows(target, family, tokens, fp8, fp8_cache):
    shape = shape_for(target, family)
    weights = random_weights(shape, fp8, torch.float32 if fp8_cache else torch.bfloat16)
    step = Step.random(tokens, shape.hidden, fp8_cache)
    (found, caches), (expected, _) = step.run(target.call, weights), step.run(on_reference, weights)
    exact = layer_problem.unrounded(step.x, weights, step.positions)
    assert found.keys() == exact.keys()
    for name in exact:
        is_fp8 = name in ("keys", "weighted") or (name == "rows" and fp8_cache)
        results = found[name], expected[name], exact[name]
        assert_as_good(name, *results, fp8_result=is_fp8, fp8_weights=fp8)
    for pages, slots in zip(caches, (step.slots, step.index_slots), strict=True):
        assert_same("written slots", written_slots(pages), slots.sort().values)


def test_the_two_caches_may_overlap_only_as_views_of_one_pool():
    weights, step = random_weights(SMALL_V32), Step.random(2, SMALL_V32.hidden, True)
    step.slots, step.index_slots = torch.tensor([[3, PAGE - 1], [PAGE, PAGE + 5]])
    expected, _ = step.run(on_reference, weights)
    pages = poisoned_pages(2, 656, torch.uint8)
    inputs = step.x, weights, step.positions, pages, step.slots
    index_pages = pages.as_strided((2, PAGE, 132), (pages.stride(0), 132, 1))
    on_reference(project_latent, *inputs, index_pages, step.index_slots)
    assert_same("rows", read(pages, step.slots), expected["rows"])
    assert_same("keys", read(index_pages, step.index_slots), expected["keys"])
    packed = pages.as_strided((2, PAGE, 132), (PAGE * 132, 132, 1))
    with pytest.raises(ValueError, match="pages overlaps index_pages"):
        on_reference(project_latent, *inputs, packed, step.index_slots)


@pytest.mark.small
@pytest.mark.memcheck
def test_padding_and_non_finite_tokens_leave_the_others_alone(target):
    shape = shape_for(target, "v32")
    weights, step = random_weights(shape), Step.random(6, shape.hidden, True)
    clean, _ = step.run(target.call, weights)
    step.x[1], step.x[2, 5], step.x[4] = torch.nan, torch.inf, 0
    step.positions[1], step.positions[2] = -1, 2**40
    for slots in (step.slots, step.index_slots):
        slots[1], slots[2] = -1, 2**32 + 1
    found, caches = step.run(target.call, weights)
    for name, values in found.items():
        assert_same(name, values[[0, 3, 5]], clean[name][[0, 3, 5]])
        assert values[4].isfinite().all(), name
    for pages, slots in zip(caches, (step.slots, step.index_slots), strict=True):
        assert_same("written slots", written_slots(pages), slots[[0, 3, 4, 5]].sort().values)


@pytest.mark.small
@pytest.mark.memcheck
def test_a_layer_without_an_indexer_leaves_the_index_cache_alone(target):
    shape = shape_for(target, "glm")
    weights = random_weights(dataclasses.replace(shape, index_heads=0))
    step = Step.random(3, shape.hidden, True)
    step.positions, step.slots = step.positions.int(), step.slots.int()
    step.x = step.x.repeat(1, 2)[:, 1 : 1 + shape.hidden]
    (found, caches), (expected, _) = step.run(target.call, weights), step.run(on_reference, weights)
    exact = layer_problem.unrounded(step.x, weights, step.positions)
    assert found.keys() == exact.keys() == {"absorbed", "rotated", "rows"}
    for name in exact:
        results = found[name], expected[name], exact[name]
        assert_as_good(name, *results, fp8_result=name == "rows", fp8_weights=True)
    assert len(written_slots(caches[1])) == 0


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("family", "tokens", "keys", "fp8"),
    [
        ("v32", 1, 2048, True),
        ("v32", 7, 1024, False),
        ("glm", 13, 512, True),
        ("v32", 29, 512, True),
        ("glm", 40, 1024, False),
        ("v32", 70, 64, True),
    ],
)
def test_attention_and_output(target, family, tokens, keys, fp8):
    """The cases take each number of splits, on a card with an H200's multiprocessors."""
    shape = shape_for(target, family)
    weights, pages = random_weights(shape, fp8), torch.randn(8, 64, 576).bfloat16()
    q = torch.randn(tokens, shape.heads, 576).bfloat16()
    indices = torch.randint(512, (tokens, keys), dtype=torch.int32)
    lengths = torch.randint(1, target.sized(gpu=keys, cpu=min(keys, 130)), (tokens,)).int()
    lengths[0], lengths[1:2] = keys, 0
    table, requests = torch.randperm(8).int()[None], torch.zeros_like(lengths)
    inputs = q, pages, indices, 0.1, table, requests
    with emulated_hopper(132) if target.name == "emulated" else guarded():
        out = target.call(attend_and_project, *inputs, weights, lengths=lengths)
        attended, _ = target.call(paged_sparse_attention, *inputs, lengths=lengths)
    expected = latent_reference.project_output(attended, weights)
    exact, _ = on_reference(
        paged_sparse_attention, q.double(), pages.double(), *inputs[2:], lengths=lengths
    )
    exact = layer_problem.apply(
        weights.output, (exact[:, :, None] @ weights.value.double().mT).flatten(1)
    )
    assert_as_good("out", out, expected, exact, fp8_result=False, fp8_weights=fp8)


@pytest.mark.small
@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize("tokens", [5, 16, 19, 64])
@pytest.mark.parametrize("rows", [72, 64 * 133])
def test_the_gemm_is_exact_on_integers_in_rows_longer_than_its_rings(target, tokens, rows):
    rows, width = min(rows, target.sized(gpu=rows, cpu=64 * 5)), 128 * 21
    x, weight = (torch.randint(-2, 3, (count, width)).float() for count in (tokens, rows))
    x_scales = 2.0 ** torch.randint(-1, 2, (21, tokens))
    scales = torch.randint(1, 4, (-(-rows // 128), 21)).float()
    layers = [Linear(weight.to(torch.float8_e4m3fn), scales), Linear(weight[:40].bfloat16())]
    values = (x * x_scales.T.repeat_interleave(128, 1)).bfloat16()
    inputs = Activations(values, x.to(torch.float8_e4m3fn), x_scales, tokens, width)
    expected = torch.cat([layer_problem.apply(layer, values) for layer in layers], 1)
    assert_same("whole", linear.multiply(layers, inputs), expected.bfloat16())
    partials, splits = linear.multiply_split(layers, inputs)
    parts = zip(partials.split([rows, 40], 2), splits, strict=True)
    assert_same("split", torch.cat([x[:n].sum(0) for x, n in parts], 1).double(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w._replace(value=w.value[:1]), "weights.value must have shape"),
        (
            lambda w: w._replace(query=Linear(w.query.weight)),
            "weights.query.weight must be torch.bf",
        ),
        (lambda w: w._replace(down=w.down._replace(scales=w.down.scales.T)), "weights.down.scales"),
        (lambda w: w._replace(kv_norm=w.q_norm), "weights.kv_norm.weight must have shape"),
        (lambda w: w._replace(angles=w.angles[:0]), "positions in weights.angles"),
        (lambda w: w._replace(indexer=w.indexer._replace(key_norm=w.kv_norm)), "key_norm"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Step.random(2, SMALL_V32.hidden, True).run(on_reference, change(random_weights(SMALL_V32)))
