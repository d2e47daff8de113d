"""From files as people save them to training and held-out sequences."""

import gzip
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_backend.convert.corpus import build_corpus
from dsa_backend.convert.texts import sample_documents
from dsa_backend.offline import InputError
from dsa_backend.offline.small_model import build_tokenizer

DOCUMENTS = ["naïve café\nsecond line\n", "日本語\u2028 and 😀\n"]
QUICK = settings(max_examples=25, derandomize=True, database=None, deadline=None)
TOKENIZER = build_tokenizer()


def read(texts):
    return sample_documents(texts, characters=10**6, longest=1000)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_documents(tmp_path, encoding, line_end):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    (tmp_path / "files" / "deeper").mkdir(parents=True)
    (tmp_path / "files" / "a.txt").write_bytes(saved(DOCUMENTS[0]))
    (tmp_path / "files" / "deeper" / "README").write_bytes(saved(DOCUMENTS[1]))
    (tmp_path / "files" / "empty.txt").touch()
    (tmp_path / "files" / ".DS_Store").write_bytes(b"\0\xff")
    records = [{"id": 1, "text": text} for text in [*DOCUMENTS, None, DOCUMENTS[0]]]
    lines = saved("\n\n".join(json.dumps(record, ensure_ascii=False) for record in records))
    (tmp_path / "rows.JSONL").write_bytes(lines)
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards" / "rows.jsonl.gz").write_bytes(gzip.compress(lines))
    assert sorted(read(DOCUMENTS)) == DOCUMENTS
    for name in ("files", "rows.JSONL", "shards"):
        assert read(tmp_path / name) == read(DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), r"a\.txt is not text in UTF-8"),
        ("a.bin", b"text\0\0\0\1", r"a\.bin is not a text file"),
        ("a.jsonl", b'{"text": "a"}\n{"text"\n', r"a\.jsonl, line 2: not valid JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1: not valid JSON"),
        ("a.jsonl", b'{"content": "a"}', 'line 1: expected an object with a "text" field'),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: the text must be a string, not list"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: the text holds half of a surrogate pair"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], r"cannot read text from .*a\.txt\.gz"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@QUICK
@given(st.lists(st.text("abc", min_size=1, max_size=9), min_size=1), st.integers(1, 60))
def test_a_sample_is_the_shortest_start_of_the_whole_order(documents, characters):
    sample, whole = sample_documents(documents, characters, 9), read(documents[::-1])
    assert sorted(whole) == sorted(set(documents))
    assert sample == whole[: len(sample)]
    assert len("".join(sample[:-1])) < characters
    assert len("".join(sample)) >= characters or sample == whole


@QUICK
@given(st.lists(st.integers(60, 300), min_size=1, max_size=6))
def test_held_out_text_is_never_trained_on(sizes):
    # Every word is a different number, and each document comes twice.
    words = iter(range(1000, 10000))
    documents = [" ".join(str(next(words)) for _ in range(size)) for size in sizes]
    corpus = build_corpus(documents * 2, TOKENIZER, 128, 1000)

    def words_of(rows):
        text = " ".join(TOKENIZER.batch_decode(rows)).replace("<", " ").replace(">", " ")
        return {word for word in text.split() if len(word) == 4 and word.isdigit()}

    rows = torch.stack([corpus.sequence(number) for number in range(100)])
    trained, held_out = words_of(rows), words_of(corpus.held_out)
    assert held_out and not held_out & trained
    assert len(trained) > 0.3 * sum(sizes)
    assert rows.shape[1] == corpus.held_out.shape[1] == 128
    assert (torch.cat([rows, corpus.held_out])[:, 0] == TOKENIZER.bos_token_id).all()
    assert sum("\nassistant:" in text for text in TOKENIZER.batch_decode(rows)) == 25
