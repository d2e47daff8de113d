"""An output that shares memory with any other argument is an error; interleaved views are not."""

import itertools
import re

import pytest
import torch
from hypothesis import strategies as st

import dsa_kernels
import dsa_kv_cache
from dsa_kernels import Selection, Window
from dsa_kernels.runtime import checks
from tests.kernels.pools import int32
from tests.properties import for_all

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def calls():
    """Each operator's outputs and its other arguments. `a.b` is a field, and `a[0]` an item."""
    table = {"block_table": ints(2, 1), "requests": ints(2)}
    results = {"out": zeros(2, 1, 512), "lse": zeros(2, 1)}
    lists = {"indices": ints(2, 3), "scale": 1.0, "lengths": ints(2), "sink": zeros(1)}
    window = {"pages": zeros(1, 4, 576), "block_table": ints(2, 1), "ends": ints(2), "size": 2}
    window = {f"window.{name}": value for name, value in window.items()}
    pair = {"q[0]": zeros(2, 1, 512), "q[1]": zeros(2, 1, 64)}
    index = {"q": zeros(2, 1, 128, dtype=FP8), "weights": zeros(2, 1), "ends": ints(2)}
    keys = {"keys": zeros(3, 128, dtype=FP8), "starts": ints(2), "key_scales": zeros(3)}
    keys["block_scales[0]"] = zeros(2, 1, 4, dtype=torch.uint8)
    keys["block_scales[1]"] = zeros(3, 4, dtype=torch.uint8)
    selection = {"out.indices": ints(2, 3), "out.scores": zeros(2, 3), "out.softmax": zeros(2, 3)}
    selection["out.lse"] = zeros(2)
    index_pages = {"pages": zeros(1, 4, 132, dtype=torch.uint8)}
    qkv = {name: zeros(2, 1, 4) for name in "qkv"}
    mixed = {"out": zeros(2, 1, 4), "lse": zeros(2, 1)}
    mask_pages = {name: zeros(1, 2, 1, 4) for name in ("k_pages", "v_pages")}
    mask_pages |= {"importance_pages": zeros(1, 2, 1), "ends": ints(2), "keep": 1}
    gates = {"gate": zeros(2, 1, 4), "beta": zeros(2, 1), "a_log": zeros(1), "dt_bias": zeros(1, 4)}
    slots = {"slots": int32([0, 1])}
    return {
        "sparse_attention": (results, {"q": zeros(2, 1, 576), "kv": zeros(4, 576)} | lists),
        "paged_sparse_attention": (
            results,
            {"pages": zeros(1, 4, 576)} | pair | lists | table | window,
        ),
        "top_k": ({"out": ints(2, 3)}, {"scores": zeros(2, 5), "lengths": ints(2), "k": 3}),
        "indexer_topk": (selection, index | keys | {"k": 3}),
        "paged_indexer_topk": (selection, index | index_pages | table | {"k": 3}),
        "indexer_scores": ({"out": zeros(2, 3), "lse": zeros(2)}, index | keys),
        "kda_decode": (
            {"out": zeros(2, 1, 4), "states": zeros(2, 1, 4, 4)},
            qkv | gates | slots | {"safe_gate": True},
        ),
        "dynamic_mask_attention": (
            mixed,
            qkv | {"importance": zeros(2, 1), "keep": 1, "cu_seqlens": int32([0, 2])},
        ),
        "paged_dynamic_mask_attention": (mixed, {"q": qkv["q"]} | mask_pages | table),
        "write_latent": (
            {"pages": zeros(1, 4, 576)},
            {"latent": zeros(2, 512), "rope": zeros(2, 64)} | slots,
        ),
        "write_index_keys": (index_pages, {"keys": zeros(2, 128)} | slots),
        "write_states": ({"pool": zeros(3, 4)}, {"states": zeros(2, 4)} | slots),
    }


def run(name, flat):
    arguments, groups = {}, {}
    for key, value in flat.items():
        group, *field = re.split(r"[.[]", key)
        if field:
            groups.setdefault(group, []).append(value)
        else:
            arguments[key] = value
    for group, values in groups.items():
        arguments[group] = {"window": Window, "out": Selection}.get(group, lambda *x: x)(*values)
    return (getattr(dsa_kernels, name, None) or getattr(dsa_kv_cache, name))(**arguments)


def in_one_buffer(first, second, shared_bytes):
    """Copies of two tensors, of which the second starts `shared_bytes` before the first ends."""
    memory = torch.zeros(first.nbytes + second.nbytes, dtype=torch.uint8)
    return [
        memory[start:][: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
        for x, start in ((first, 0), (second, first.nbytes - shared_bytes))
    ]


@pytest.mark.parametrize("name", calls())
def test_every_output_may_touch_but_not_overlap_every_other_argument(name):
    outputs, inputs = calls()[name]
    flat = outputs | inputs
    for output, other in itertools.product(outputs, flat):
        if other == output or not torch.is_tensor(flat[other]):
            continue
        for pair in (output, other), (other, output):
            tensors = [flat[key] for key in pair]
            run(name, flat | dict(zip(pair, in_one_buffer(*tensors, 0), strict=True)))
            with pytest.raises(ValueError, match=" overlaps ") as error:
                run(name, flat | dict(zip(pair, in_one_buffer(*tensors, 4), strict=True)))
            for key in pair:
                assert re.sub(r"^q\[.]", "q", key) in str(error.value)


def test_pages_that_overlap_each_other_cannot_be_written():
    pages = zeros(1, 4, 128).expand(2, 4, 128)
    with pytest.raises(ValueError, match="pages overlaps itself"):
        dsa_kv_cache.write_index_keys(pages, zeros(1, 128), int32([0]))


def test_a_compiled_call_never_gives_wrong_rows():
    """The compiler may give the operator a buffer of its own, or else the caller's."""
    q, memory = torch.randn(4, 1, 512), torch.randn(12, 512)
    indices = int32([[0, 1], [2, 3], [3, 0], [1, 2]])
    expected = dsa_kernels.sparse_attention(q, memory[:4], indices, 0.1)[0]

    @torch.compile(fullgraph=True, backend="eager")
    def attend(kv, out):
        return dsa_kernels.sparse_attention(q, kv, indices, 0.1, out=out)[0]

    assert torch.equal(attend(memory[:4], memory[4:8, None]), expected)
    with pytest.raises(ValueError, match="out overlaps kv"):
        attend(memory[:4], memory[3:7, None])


@st.composite
def views(draw):
    """An element's size, an offset, and the sizes and strides of rows that do not overlap."""
    shape, strides = [draw(st.integers(0, 5))], [1]
    for _ in range(draw(st.integers(0, 2))):
        strides.insert(0, shape[0] * strides[0] + draw(st.integers(0, 9)))
        shape.insert(0, draw(st.integers(1, 4)))
    dtype = draw(st.sampled_from([torch.uint8, BF16, torch.float32]))
    return dtype, shape, strides, draw(st.integers(0, 24))


@for_all(300, written=views(), read=views())
def test_views_are_refused_exactly_when_writing_one_changes_the_other(written, read):
    memory = torch.zeros(2048, dtype=torch.uint8)
    out, source = (memory.view(dtype).as_strided(*layout) for dtype, *layout in (written, read))
    out.fill_(torch.ones(4, dtype=torch.uint8).view(out.dtype)[0])
    if source.any():
        with pytest.raises(ValueError, match="out overlaps source"):
            checks.disjoint({"out": out}, source=source)
    else:
        checks.disjoint({"out": out}, source=source)
