"""What a trainer relies on: autocast, checkpointing, compiling, determinism, memory and ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from dsa_kernels import indexer_loss, indexer_topk, sparse_attention
from dsa_kernels.loss import divergence
from dsa_kernels.loss.call import Student, Support, Teacher
from tests.kernels.compare import assert_same
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.loss_problem import STUDENT, LossProblem
from tests.kernels.pools import int32
from tests.kernels.test_references import MIB, PeakMemory
from tests.ranks import run_ranks

LEAVES = (*STUDENT, "q", "kv", "sink")
both_forms = pytest.mark.parametrize("form", ["sparse", "dense"])


class Step:
    """One layer of a training step: selection, attention, and both losses."""

    def __init__(self, target, counts=(0, 1, 65, 200, 200)):
        self.target, self.problem = target, LossProblem.random("dense", counts)
        self.inputs = vars(self.problem) | {"sink": torch.randn(8)}
        self.upstream = [torch.randn(len(counts), 8, 512).bfloat16(), *torch.randn(2, len(counts))]

    def layer(self, index_q, index_keys, weights, q, kv, sink):
        student, options = (index_q, index_keys, weights), {"starts": self.problem.starts}
        options["ends"] = self.problem.ends
        chosen = {"implementation": self.target.implementation}
        selection = indexer_topk(*student, **options, k=128, return_softmax=True, **chosen)
        out, lse = sparse_attention(q, kv, selection.indices, 0.07, sink=sink, **chosen)
        reused = {"indices": selection.indices, "lse": lse, "softmax": selection.softmax}
        loss = partial(indexer_loss, *student, q, kv, 0.07, **chosen)
        return out, loss(**reused), loss(**options)

    def run(self, layer=None):
        leaves = [self.inputs[name].clone().requires_grad_() for name in LEAVES]
        with self.target.as_a_user():
            results = (layer or self.layer)(*leaves)
            grads = torch.autograd.grad(results, leaves, self.upstream)
        names = ("out", "sparse loss", "dense loss", *(f"gradient of {name}" for name in LEAVES))
        return dict(zip(names, (*(result.detach() for result in results), *grads), strict=True))


def assert_same_results(actual, expected):
    __tracebackhide__ = True
    for name, wanted in expected.items():
        assert wanted.isfinite().all() and wanted.any() and actual[name].dtype == wanted.dtype
        assert_same(name, actual[name], wanted)


@pytest.fixture
def deterministic():
    with deterministic_algorithms():
        yield


@pytest.mark.small
def test_deterministic_mode_repeats_every_bit(target, deterministic):
    step = Step(target, [200] * target.sized(gpu=1000, cpu=20))
    first = step.run()
    for _ in range(target.sized(gpu=8, cpu=2)):
        assert_same_results(step.run(), first)


def test_autocast_changes_nothing_even_around_the_backward_pass(target, deterministic):
    step = Step(target)
    with torch.autocast(target.device.type, torch.bfloat16):
        cast = step.run()
    assert_same_results(cast, step.run())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, deterministic, reentrant):
    step = Step(target)
    expected = step.run()
    leaves = {name: step.inputs[name].clone().requires_grad_() for name in LEAVES}
    with target.as_a_user():
        results = checkpoint(step.layer, *leaves.values(), use_reentrant=reentrant)
        torch.autograd.backward(results, step.upstream)
    for name, leaf in leaves.items():
        assert_same(f"gradient of {name}", leaf.grad, expected[f"gradient of {name}"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_a_training_step_whole(target, deterministic, dynamic):
    step = Step(target)
    torch.compiler.reset()
    compiled = torch.compile(step.layer, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same_results(step.run(compiled), step.run())


@pytest.mark.large
def test_a_training_step_does_not_wait_for_the_gpu(target):
    step = Step(target)
    step.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results.values())


def causal_inputs(form, queries, keys, k, heads, index_heads):
    """The last `queries` tokens of a sequence of `keys`."""
    shapes = [(queries, index_heads, 128), (keys, 128), (queries, index_heads)]
    student = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    teacher = [torch.randn(s, dtype=torch.bfloat16) for s in [(queries, heads, 512), (keys, 512)]]
    ends = int32(torch.arange(keys - queries, keys) + 1)
    support = {"starts": ends * 0, "ends": ends}
    if form == "sparse":
        support = {"indices": ends[:, None] - 1 - int32(torch.arange(k))}
    return [*student, *teacher, 0.07], support


@both_forms
def test_the_loss_never_reads_a_value_off_the_cpu(form):
    with torch.device("meta"):
        inputs, support = causal_inputs(form, 5, 600, 8, 2, 2)
    indexer_loss(*inputs, **support).sum().backward()
    assert inputs[1].grad.shape == (600, 128)


@pytest.mark.parametrize(
    ("form", "queries", "keys", "k", "heads"),
    [("sparse", 200, 1024, 1024, 2), ("sparse", 1, 9, 80000, 2), ("dense", 3500, 3500, 0, 1)],
)
def test_the_memory_of_the_loss_is_bounded(form, queries, keys, k, heads):
    """Gathering every list would take 160 MB or more, and one FP32 length x length matrix 49."""
    inputs, support = causal_inputs(form, queries, keys, k, heads, heads)
    with PeakMemory() as memory:
        # The operators hide their insides from a dispatch mode, so call what they call.
        student = Student(*(tensor.detach() for tensor in inputs[:3]))
        teacher = Teacher(inputs[3], None, *inputs[4:])
        keys = Support(keys, *map(support.get, ("indices", "starts", "ends")))
        loss, kept = divergence.forward(student, teacher, keys, None, "reference", None, None)
        teacher = teacher if form == "dense" else None
        divergence.backward(student, teacher, keys, None, "reference", kept, loss)
    assert MIB < memory.peak < 40 * MIB


@pytest.mark.large
@both_forms
def test_the_loss_of_32k_tokens_holds_no_square(target, form):
    inputs, support = causal_inputs(form, 32768, 32768, 2048, 4, 4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    target.call(indexer_loss, *inputs, **support).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1024 * MIB  # a byte for each pair
    assert all(tensor.grad.isfinite().all() for tensor in inputs[:3])


def losses_with_half_of_the_heads():
    divergence._CPU_CHUNK_SCORES = 2 * 32 * 32  # two queries, so several collectives
    torch.manual_seed(0)
    for form in ("sparse", "dense"):
        problem = LossProblem.random(form, [0, 1, 65, 200, 200])
        q = problem.q.chunk(2, 1)[dist.get_rank()]
        loss = partial(indexer_loss, group=dist.group.WORLD)
        problem.check(problem.run(loss, q=q))
        problem.check(problem.run(torch.compile(loss, backend="aot_eager", fullgraph=True), q=q))
        with pytest.raises(AssertionError, match="wrong"):
            problem.check(problem.run(q=q))
    return dist.get_rank()


def test_a_second_derivative_is_refused():
    q, kv = torch.randn(2, 4, 512, requires_grad=True), torch.randn(3, 512)
    out, _ = sparse_attention(q, kv, int32([[0, 1], [1, 2]]), 0.1)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dq.sum().backward()


def test_heads_are_summed_over_two_ranks(tmp_path):
    assert run_ranks(losses_with_half_of_the_heads, tmp_path) == [0, 1]
