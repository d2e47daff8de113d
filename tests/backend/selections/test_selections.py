"""The code, the file and the log that selections pass through."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import strategies as st

from dsa_backend.selections import Coding, Log, Selections
from tests.properties import for_all, one_of, sizes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_lists(rows, k, keys, seed=0):
    """Some are short, some crowd at either end of the keys."""
    rng, lists = random.Random(seed), []
    for row in range(rows):
        pool = [range(keys), range(min(k, keys)), range(max(keys - k, 0), keys)][row % 3]
        count = min(k, len(pool)) if row % 4 else rng.randint(0, min(k, len(pool)))
        lists.append(sorted(rng.sample(pool, count)) + [-1] * (k - count))
    return torch.tensor(lists, dtype=torch.int32).reshape(rows, k)


def sample(tokens=30, k=4, ratio=1, max_tokens=5000):
    """Two layers, in which a token selects every second or every third of the latest keys."""
    coding, lists = Coding(k, ratio, max_tokens), {}
    for layer, step in ((0, 2), (3, 3)):
        rows = []
        for token in range(tokens):
            seen = (token + 1) // ratio
            keys = range(seen) if seen <= k else sorted(range(seen - 1, -1, -step)[:k])
            rows.append([*keys] + [-1] * (k - len(keys)))
        lists[layer] = torch.tensor(rows, dtype=torch.int32)
    codes = {layer: coding.encode(rows[coding.first_token :]) for layer, rows in lists.items()}
    return Selections(torch.arange(tokens), coding, codes), lists


@for_all(60, k=sizes(2048), keys=sizes(1 << 30), rows=st.integers(0, 12), seed=st.integers(0, 99))
def test_lists_come_back_exactly(k, keys, rows, seed):
    coding, lists = Coding(k, 1, keys), random_lists(rows, k, keys, seed)
    assert coding.decode(coding.encode(lists)).equal(lists)


@pytest.mark.parametrize("device", DEVICES)
def test_many_rows_go_into_a_strided_buffer_beside_garbage(device):
    coding, lists = Coding(16, 4, 1 << 20), random_lists(4500, 16, 1 << 18).to(device)
    mixed = lists.clone()
    mixed[::2] = torch.randint_like(mixed[::2], -(2**31), 2**31 - 1)
    buffer = torch.full((4500, 3, coding.row_bytes), 255, dtype=torch.uint8, device=device)
    coding.encode(mixed, buffer[:, 1])
    assert coding.decode(buffer[1::2, 1]).equal(lists[1::2])
    assert (buffer[:, ::2] == 255).all()


@for_all(200, k=sizes(2048), keys_an_index=sizes(16384), ratio=one_of(1, 4))
def test_an_index_takes_at_most_two_bytes(k, keys_an_index, ratio):
    assert Coding(k, ratio, k * keys_an_index * ratio).row_bytes <= 2 * k


def test_the_released_sizes_take_what_the_docs_say():
    sizes = [Coding(2048, 1, tokens).row_bytes for tokens in (1 << 17, 1 << 20, 1 << 25)]
    assert sizes == [2368, 2816, 4096]


@pytest.mark.parametrize("ratio", [1, 4])
@pytest.mark.parametrize("tokens", [1, 4, 5, 19, 20, 60])
def test_a_file_gives_every_tokens_list(tokens, ratio, tmp_path):
    selections, lists = sample(tokens, ratio=ratio)
    selections.save(tmp_path / "a")
    loaded = Selections.load(tmp_path / "a")
    assert loaded.layers == [0, 3]
    assert loaded.token_ids.tolist() == list(range(tokens))
    assert all(loaded.indices(layer).equal(rows) for layer, rows in lists.items())
    assert os.listdir(tmp_path) == ["a"]


def test_a_file_of_version_1_opens():
    loaded = Selections.load(Path(__file__).with_name("data") / "version_1.safetensors")
    assert all(loaded.indices(layer).equal(rows) for layer, rows in sample(600)[1].items())


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path, monkeypatch):
    sample(10)[0].save(tmp_path / "a")

    def full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        sample(20)[0].save(tmp_path / "a")
    assert len(Selections.load(tmp_path / "a").token_ids) == 10
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cannot read the selections in .*a"),
        (lambda data: data.replace(b'version":"1', b'version":"2'), "version 2.*upgrade"),
        (lambda data: data.replace(b": 5000", b": 1000"), "layer 0 needs uint8"),
        (lambda data: safetensors.torch.save({"x": torch.ones(1)}), "does not hold selections"),
    ],
)
def test_another_file_is_refused(damage, message, tmp_path):
    path = tmp_path / "a"
    sample()[0].save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        Selections.load(path)


def test_a_log_keeps_the_rows_that_tokens_were_sampled_with():
    coding = Coding(2, 1, 64)
    log = Log(coding, layers=2)

    def write(start, stop, mark):
        log.write(start, np.full((stop - start, 2, coding.row_bytes), mark, np.uint8))

    write(0, 5, 1)
    write(5, 8, 2)  # two drafts, of which the second is rejected
    write(7, 10, 3)  # both rejected, and the request is preempted
    log.settle(8)
    write(0, 9, 4)
    assert [codes[:, 0].tolist() for codes in log.read(9)] == [[1, 1, 1, 2, 2, 3, 4]] * 2
    write(12, 14, 5)
    with pytest.raises(LookupError, match="2 tokens between 10 and 11 have none"):
        log.read(14)
    write(10, 12, 0)  # as an indexer that did not report leaves them
    with pytest.raises(LookupError):
        log.read(14)
