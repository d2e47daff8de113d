"""Writers and readers through the public functions: the reference on the CPU, Triton on a GPU."""

import pytest
import torch

import dsa_kv_cache
from tests.kv_cache.pages import FORMATS, FP8, far_pages, hard_rows, make_problem, quantized

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("portable"))]


@pytest.fixture(autouse=True)
def _default_writers(monkeypatch):
    monkeypatch.delenv("DSA_IMPLEMENTATION", raising=False)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("device", DEVICES)
def test_bytes_follow_the_format(name, device):
    problem = make_problem(name, tokens=200, page_size=64, device=device)
    assert torch.equal(problem.write(dsa_kv_cache), problem.expected())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("seed", "page_size"), [(1, 1), (2, 7), (3, 256)])
def test_any_page_size_and_fp32_inputs(name, seed, page_size):
    problem = make_problem(name, seed=seed, page_size=page_size, dtype=torch.float32)
    assert torch.equal(problem.write(dsa_kv_cache), problem.expected())


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["latent-fp8", "latent-planar", "index-fp8"])
@pytest.mark.parametrize("device", DEVICES)
def test_pages_beyond_two_gibibytes(name, device):
    problem = far_pages(name, device)
    assert torch.equal(problem.write(dsa_kv_cache), problem.expected())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("device", DEVICES)
def test_reading_returns_what_was_written(name, device):
    problem = make_problem(name, tokens=200, page_size=64, device=device)
    problem.write(dsa_kv_cache)
    read = dsa_kv_cache.read_latent if problem.kind == "latent" else dsa_kv_cache.read_index_keys
    rows = read(problem.pages, problem.slots).cpu()
    assert rows.dtype == torch.bfloat16
    assert not rows[-3:].any(), "slots that do not exist read as zeros"

    values = problem.values[:-3].cpu()
    if name == "latent-planar":
        codes, scales = quantized(values[:, :448].contiguous(), 1e-4 / 448, group=64)
        decoded = (codes.float() * scales[:, None]).view(-1, 448).bfloat16()
        values = torch.cat([decoded, values[:, 448:]], 1)
    elif problem.pool.dtype == torch.uint8:
        codes, scales = quantized(values.contiguous(), 1e-4 / (448 if "index" in name else 1))
        values = (codes.float() * scales[:, None]).view(values.shape).bfloat16()
    assert torch.equal(rows[:-3, : values.shape[1]], values)
    if problem.rope is not None:
        assert torch.equal(rows[:-3, 512:], problem.rope[:-3].cpu())


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("device", DEVICES)
def test_a_value_that_is_not_finite_stays_so_and_spoils_no_other_row(value, device):
    problem = make_problem("latent-fp8", tokens=200, page_size=64, device=device)
    problem.values[7, 3] = value
    problem.write(dsa_kv_cache)
    finite = dsa_kv_cache.read_latent(problem.pages, problem.slots).isfinite().all(1)
    assert (~finite).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("device", DEVICES)
def test_query_quantisation(device):
    q = hard_rows(9, 512, torch.bfloat16, torch.Generator().manual_seed(0)).view(9, 4, 128)
    codes, scales = dsa_kv_cache.quantize_index_queries(q.to(device))
    expected_codes, expected_scales = quantized(q, 1e-4 / 448)
    assert codes.dtype == FP8
    assert torch.equal(codes.cpu().float().flatten(0, 1), expected_codes.float())
    assert torch.equal(scales.cpu().flatten(), expected_scales)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("name", ["latent-fp8", "latent-planar", "index-fp8"])
def test_writers_replay_in_a_cuda_graph(name):
    problem = make_problem(name, tokens=200, page_size=64, device="cuda")
    inputs = [problem.values, problem.rope] if problem.kind == "latent" else [problem.values]
    write = dsa_kv_cache.write_latent if len(inputs) == 2 else dsa_kv_cache.write_index_keys
    slots = torch.full_like(problem.slots, -1)
    write(problem.pages, *inputs, slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write(problem.pages, *inputs, slots)
    slots.copy_(problem.slots)
    graph.replay()
    assert torch.equal(problem.pool.cpu(), problem.expected())


def test_writers_trace_without_a_graph_break():
    latent, index = make_problem("latent-fp8"), make_problem("index-fp8")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def write(latent_pages, index_pages):
        dsa_kv_cache.write_latent(latent_pages, latent.values, latent.rope, latent.slots)
        dsa_kv_cache.write_index_keys(index_pages, index.values, index.slots)

    write(latent.pages, index.pages)
    assert torch.equal(latent.pool, latent.expected())
    assert torch.equal(index.pool, index.expected())


def test_no_tokens():
    problem = make_problem("latent-fp8")
    problem.values, problem.rope, problem.slots = problem.values[:0], None, problem.slots[:0]
    assert torch.equal(problem.write(dsa_kv_cache), problem.expected())
    assert dsa_kv_cache.read_latent(problem.pages, problem.slots).shape == (0, 576)


def test_new_pages_have_vllms_sizes():
    assert dsa_kv_cache.empty_latent_pages(3).nbytes == 3 * 64 * 1152
    assert dsa_kv_cache.empty_latent_pages(3, rope=False).nbytes == 3 * 64 * 1024
    assert dsa_kv_cache.empty_latent_pages(3, dtype=FP8).nbytes == 3 * 64 * 656
    assert dsa_kv_cache.empty_index_pages(3).nbytes == 3 * 8448
    for page_size, page_bytes in ((64, 37440), (2, 1728)):
        pages = dsa_kv_cache.empty_latent_pages(3, page_size, dtype=FP8, planar=True)
        assert (pages.shape, pages.stride()) == ((3, page_size, 584), (page_bytes, 584, 1))
    with pytest.raises(ValueError, match="planar pages are float8_e4m3fn"):
        dsa_kv_cache.empty_latent_pages(3, planar=True)
    with pytest.raises(ValueError, match="dtype must be"):
        dsa_kv_cache.empty_index_pages(3, dtype=torch.int8)


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        ("pages", lambda pages: pages[..., :132], "latent pages must be"),
        ("pages", lambda pages: pages[:, ::2], "must be contiguous"),
        ("latent", lambda latent: latent[1:], "one row per slot"),
        ("latent", lambda latent: latent.half(), "torch.bfloat16 or torch.float32"),
        ("latent", lambda latent: latent.T.contiguous().T, "must be contiguous"),
        ("rope", lambda rope: None, "need rope"),
        ("pages", lambda _: torch.empty(9, 8, 584, dtype=torch.uint8), "have no room for rope"),
        ("rope", lambda rope: rope.to("meta"), "rope .* is on meta"),
        ("slots", lambda slots: slots.float(), "slots must be torch.int32 or torch.int64"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(argument, spoil, message):
    problem = make_problem("latent-bf16")
    arguments = {"pages": problem.pages, "latent": problem.values, "rope": problem.rope}
    arguments["slots"] = problem.slots
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises((TypeError, ValueError), match=message):
        dsa_kv_cache.write_latent(**arguments)
    assert (problem.pool.view(torch.uint8) == 0xFF).all()
