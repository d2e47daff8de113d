"""Megatron's layouts through each implementation's real kernels. Needs no Megatron."""

import importlib.metadata
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import dsa_kernels
import dsa_kv_cache
from dsa_backend.finetune import megatron
from tests.kernels.attention_problem import AttentionProblem
from tests.kernels.compare import assert_same, assert_within
from tests.kernels.loss_problem import STUDENT, LossProblem
from tests.kernels.pools import int32

LOSS_COEFF = 0.25
PLAIN = SimpleNamespace(dsa_indexer_rotate_activation=False)


@pytest.fixture(autouse=True)
def fresh_warnings():
    megatron._decline.cache_clear()


def layout(name, unit):
    """Return `(batch, keys, starts, ends)`. Context parallelism is rank 1 of 2, in zigzag order."""
    lengths = [4 * unit, 8 * unit] if "packed" in name else [12 * unit]
    starts, ends, first = [], [], 0
    for length in lengths:
        chunks = torch.arange(first, first + length).view(4, -1)
        ends.append((chunks[1:3] if "parallel" in name else chunks).flatten() + 1)
        starts.append(torch.full_like(ends[-1], first))
        first += length
    return 1 if "packed" in name else 2, first, torch.cat(starts), torch.cat(ends)


def sequence_first(entries, name):
    return torch.stack([getattr(entry, name) for entry in entries], 1).requires_grad_()


@pytest.mark.parametrize(
    "name",
    [
        "batch",
        "packed",
        "context-parallel batch",
        pytest.param("context-parallel packed", marks=[pytest.mark.small, pytest.mark.interpreted]),
    ],
)
def test_every_hook(target, name, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", target.implementation)
    monkeypatch.setattr(megatron, "_fp8_indexer", False)  # the oracles do not round
    unit, k = target.sized(gpu=(25, 128), cpu=(3, 8), emulated=(1, 4))
    batch, keys, starts, ends = layout(name, unit)
    entries = []
    for _ in range(batch):
        entry = LossProblem.random("dense", [1] * len(ends), keys=keys)
        upstream = torch.full((len(ends),), LOSS_COEFF / (batch * len(ends)), dtype=torch.float64)
        entries.append(replace(entry, starts=starts, ends=ends, upstream=upstream))
    student = [sequence_first(entries, part) for part in STUDENT]
    query, key = sequence_first(entries, "q"), sequence_first(entries, "kv")[:, :, None]
    up_v_weight = torch.eye(512, dtype=torch.bfloat16).expand(8, -1, -1)
    indexer = dict(zip(("q", "k", "weights"), student, strict=True)) | {"use_relu": True}
    indexer |= {"config": PLAIN, "index_topk": k, "starts": int32(starts), "ends": int32(ends)}
    teacher = {"query": query, "key": key, "softmax_scale": 0.07, "loss_coeff": LOSS_COEFF}
    teacher |= {"pg_collection": None, "query_valid_rows": None, "calculate_per_token_loss": False}
    whole = dict(zip(("q_indexer", "k_indexer", "indexer_weights"), student, strict=True))
    whole |= {"config": PLAIN, "varlen_starts": starts, "varlen_ends": ends, "key_positions": None}
    whole |= {"indexer_topk": k, "up_v_weight": up_v_weight, "use_relu": True} | teacher

    with target.as_a_user():
        indices, lengths = megatron.run_fused_qk_topk(**indexer)
        again, _, loss = megatron.run_fused_qk_topk_with_loss(**indexer, **teacher)
        latent = megatron.run_fused_absorbed_sparse_attention(
            query, key, indices, 0.07, 512, lengths
        )
        sparse = megatron.run_fused_dsa_attention(**whole, sparse_loss=True)
        dense = megatron.run_fused_dsa_attention(**whole, sparse_loss=False)

    assert_same("indices", again, indices)
    assert_same("lengths", lengths, int32(ends - starts).clamp(max=k).expand(batch, -1))
    selected = [replace(e, indices=lists) for e, lists in zip(entries, indices, strict=True)]
    out_grad = torch.randn_like(sparse[0])
    query_grad, key_grad = torch.autograd.grad(sparse[0], (query, key), out_grad)
    for number, entry in enumerate(entries):
        check_selection(entry, indices[number])
        rows, requests = entry.kv[None], torch.zeros_like(ends)
        attention = AttentionProblem(entry.q, rows, rows, requests, indices[number])
        lse = attention.oracle()[1]  # the hooks return none to check
        for out in (latent, sparse[0].unflatten(2, (8, 512)), dense[0].unflatten(2, (8, 512))):
            attention.check((out[:, number].detach(), lse))
        upstream = out_grad[:, number].unflatten(1, (8, 512))
        check_gradients(attention, upstream, query_grad[:, number], key_grad[None, :, number, 0])
    for value, problems in [(loss, selected), (sparse[1], selected), (dense[1], entries)]:
        grads = torch.autograd.grad(value, student)
        exact = [problem.oracle()[0] for problem in problems]
        mean = LOSS_COEFF * torch.cat(exact).mean()
        assert_within("loss", value.detach()[None], mean[None], 1e-5 * mean)
        for number, problem in enumerate(problems):
            problem.check((exact[number], *(grad[:, number] for grad in grads)))


def check_gradients(attention, upstream, *grads):
    """With the tolerance of `test_attention_gradients.py`."""
    q, rows = (tensor.double().requires_grad_() for tensor in (attention.q, attention.rows))
    out = replace(attention, q=q, rows=rows).oracle()[0]
    exact = torch.autograd.grad(out, (q, rows), upstream.double())
    for name, grad, wanted in zip(("query", "key"), grads, exact, strict=True):
        tolerance = 2**-8 * (wanted.abs() + 4 * wanted.abs().max())
        assert_within(f"gradient of {name}", grad, wanted, tolerance)


def check_selection(entry, indices):
    """No key that was left out may beat, by more than rounding, one that was kept."""
    products = entry.index_q.double() @ entry.index_keys.double().T
    scores = (entry.weights.double()[:, :, None] * products.relu()).sum(1)
    visible, kept = entry.multiplicity(), replace(entry, indices=indices).multiplicity()
    assert (kept <= visible).all()
    best_dropped = scores.where(visible > kept, -torch.inf).amax(1)
    assert (best_dropped <= scores.where(kept > 0, torch.inf).amin(1) + 1e-5).all()


@pytest.mark.parametrize("rotates", [False, True])
def test_it_selects_what_serving_does(rotates, seeded, monkeypatch):
    monkeypatch.setattr(megatron, "_fp8_indexer", megatron.register.__kwdefaults__["fp8_indexer"])
    q, keys, weights = torch.randn(64, 32, 128), torch.randn(64, 128), torch.randn(64, 32)
    ends = int32(torch.arange(1, 65))
    pages, zeros = dsa_kv_cache.empty_index_pages(1, 64), torch.zeros_like(ends)
    dsa_kv_cache.write_index_keys(pages, keys, ends - 1)
    rounded, scales = dsa_kv_cache.quantize_index_queries(q)
    arguments = (zeros[:1, None], zeros, ends, 16)
    served = dsa_kernels.paged_indexer_topk(rounded, pages, weights * scales, *arguments).indices
    assert not torch.equal(served, dsa_kernels.indexer_topk(q, keys, weights, *arguments[1:])[0])

    if rotates:
        signs = [[(-1) ** (i & j).bit_count() for i in range(128)] for j in range(128)]
        q, keys = (x @ (torch.tensor(signs) / 128**0.5) for x in (q, keys))
    inputs = {"q": q[:, None], "k": keys[:, None], "weights": weights[:, None], "use_relu": True}
    config = SimpleNamespace(dsa_indexer_rotate_activation=rotates)
    indices, _ = megatron.run_fused_qk_topk(
        **inputs, index_topk=16, starts=zeros, ends=ends, config=config
    )
    assert_same("indices", indices[0], served)


def test_an_entry_cannot_read_the_keys_of_another(seeded):
    query, key = torch.randn(1, 2, 4, 576), torch.randn(3, 2, 1, 576)
    indices = torch.tensor([[[1, 3, 5]], [[-1, -3, 2]]])
    out = megatron.run_fused_absorbed_sparse_attention(query, key, indices, 0.07, 512)
    assert_same("out", out[0], key[[1, 2], [0, 1], :, :512].expand(-1, 4, -1))


def test_declining_warns_once(caplog):
    query, key = torch.zeros(2, 1, 4, 320), torch.zeros(2, 1, 1, 320)
    for _ in range(2):
        arguments = (query, key, torch.zeros(1, 2, 1), 0.07, 256)
        assert megatron.run_fused_absorbed_sparse_attention(*arguments) is None
    assert len(caplog.records) == 1 and "kv_lora_rank is not 512" in caplog.text


@pytest.mark.parametrize("version", [None, "0.16.1", "0.210.0"])
def test_registering_names_a_missing_or_wrong_megatron(version, monkeypatch):
    def installed(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(importlib.metadata, "version", installed)
    with pytest.raises(ImportError, match=f"megatron-core 0.21, but found {version or 'none'}"):
        megatron.register()
