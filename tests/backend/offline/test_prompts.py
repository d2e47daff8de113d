import bz2
import codecs
import csv
import gzip
import io
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_backend.offline import InputError
from dsa_backend.offline.job import Job
from dsa_backend.offline.prompts import as_prompts, read_prompts

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=60)

TEXTS = ["first", "  café 稀疏 🙂 ", "one\u2028prompt\x0cstill", "{braces} are text", "[1] last"]
CELLS = ['a, "b"; c', "two\nlines\tand a tab", "é"]
MESSAGES = [{"role": "user", "content": "héllo\nthere"}]
RECORDS = [{"prompt": "a\nb\u2028c"}, {"messages": MESSAGES}, {"prompt_token_ids": [5, 0]}]
CONTENTS = ["a\nb\u2028c", MESSAGES, [5, 0]]


def table(cells, delimiter=",", header=("id", "prompt")):
    text = io.StringIO()
    rows = [header, *([n, cell][-len(header) :] for n, cell in enumerate(cells))]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def contents(path, data, *prompt_format):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return [prompt.content for prompt in read_prompts(path, *prompt_format)]


JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(["text", *RECORDS], indent=2) + "\n"
CLEAN = {
    "prompts.txt": ("\n".join(TEXTS) + "\n", TEXTS),
    **dict.fromkeys(["a.jsonl", "lines.json", "lines.txt", "lines"], (JSON_LINES, CONTENTS)),
    **dict.fromkeys(["array.json", "stdin"], (ARRAY, ["text", *CONTENTS])),
    "prompts.csv": (table(CELLS), CELLS),
    "one_column.csv": (table(CELLS, header=["prompt"]), CELLS),
    "SEMICOLONS.CSV": (table(CELLS, ";", ["Id", "Prompt"]), CELLS),
    "padded.csv": ('id, prompt\n1, "a, b"\n2, c\n', ["a, b", "c"]),
    "joined.csv": (table(CELLS) + ",\n" + table(CELLS), 2 * CELLS),
    "prompts.tsv": (table(CELLS, "\t"), CELLS),
}
WAYS_TO_SAVE = {
    "clean": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "marks of joined files": lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("}\n", "}\n \t\n\n") + " \n").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("name", CLEAN)
def test_however_it_is_saved_a_file_gives_the_same_prompts(tmp_path, name):
    text, expected = CLEAN[name]
    for way, save in WAYS_TO_SAVE.items():
        assert contents(tmp_path / name, save(text)) == expected, way


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_unless_damaged(tmp_path, suffix):
    for name, (text, expected) in CLEAN.items():
        data = COMPRESSORS[suffix](text.encode())
        assert contents(tmp_path / (name + suffix), data) == expected
    for damaged in (data[:-9], data[:12] + bytes(9) + data[21:], b"not compressed"):
        with pytest.raises(InputError, match=f"cannot read prompts from .*a.tsv{suffix}"):
            contents(tmp_path / f"a.tsv{suffix}", damaged)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


# Line ends and byte order marks belong to the file, not to a cell.
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\x1a\r\ufeff")
ANY_TEXT = st.text(st.sampled_from(' \n\t,;"\\[{') | CHARACTERS, min_size=1).filter(str.strip)


@QUICK
@given(st.lists(ANY_TEXT, min_size=1, max_size=4), st.sampled_from(list(WAYS_TO_SAVE)[:5]))
def test_any_prompts_survive_every_format(folder, texts, way):
    files = {
        "a.json": json.dumps(texts, ensure_ascii=False),
        "a.jsonl": "\n".join(json.dumps({"prompt": text}) for text in texts),
        "a.csv": table(texts),
        "b.csv": table(texts, header=["prompt"]),
        "c.csv": table(texts, ";"),
        "a.tsv": table(texts, "\t"),
    }
    for name, text in files.items():
        assert contents(folder / name, WAYS_TO_SAVE[way](text)) == texts, name


@QUICK
@given(st.sampled_from(list(CLEAN)), st.integers(0, 200), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_gives_prompts_or_a_message_with_its_name(folder, name, at, cut, junk):
    data = CLEAN[name][0].encode()
    try:
        found = contents(folder / name, data[:at] + junk + data[at + cut :])
    except InputError as error:
        assert name in str(error)
    else:
        assert found and all(found)


NAMES = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments"]
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["user", "text", "{}", "{", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=6,
)


@QUICK
@given(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2), VALUES)
def test_any_message_is_kept_as_given_or_refused(changes, tools):
    messages = [MESSAGES[0] | changes]
    try:
        (prompt,) = as_prompts([{"messages": messages, "tools": tools}])
        Job([prompt], {}, {})
    except InputError as error:
        assert str(error).startswith("prompts[0]: ")
    else:
        assert (prompt.content, prompt.options.get("tools")) == (messages, tools)


def chat(**message):
    return json.dumps({"messages": [{"role": "assistant"} | message]}).encode()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "unfinished', "not valid JSON at column"),
        (b"plain text", "not valid JSON"),
        (b"[" * 100_000, "nested more than 64 deep"),
        (b'{"messages": ' + b"[" * 65 + b"]" * 65 + b"}", "nested more than 64 deep"),
        (b'{"prompt": "' + b"word " * 4_000_000 + b'"}', "20,000,002 bytes, but the limit is"),
        (b'"a string"', "expected an object"),
        (b'{"text": "a"}', "exactly one of prompt, messages, prompt_token_ids"),
        (b'{"prompt": "a", "prompt_token_ids": [1]}', "it has prompt and prompt_token_ids"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": ["a"]}', "must be a string"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt_token_ids": []}', "not empty"),
        (b'{"prompt_token_ids": [1, 2.0]}', "list of integers"),
        (b'{"prompt_token_ids": [true]}', "list of integers"),
        (b'{"messages": "hi"}', "messages must be a list"),
        (b'{"messages": [{"content": "hi"}]}', "role and content"),
        (chat(role="User", content="hi"), "role must be one of"),
        (chat(content=[{"type": "image_url", "image_url": "a.png"}]), "content must be a string"),
        (chat(tool_calls=[{"name": "f"}]), "whose function has a name"),
        (chat(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "arguments of f"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "control character"),
        (b"\x1a", "control character"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_line_is_named(tmp_path, line, message):
    data = b'{"prompt": "fine"}\r\n\r\n' + line + b'\r\n{"prompt": "fine"}\r\n'
    with pytest.raises(InputError, match=f"prompts.jsonl, line 3: .*{message}"):
        contents(tmp_path / "prompts.jsonl", data)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "\n \n", "no prompts"),
        ("a.json", "[]", "no prompts"),
        ("a.json", '["a", 7]', "element 2: expected an object"),
        ("stdin", '[\n"a",\n"cut sh', "line 3: not valid JSON"),
        ("a.jsonl", "{}\n" * 13, r"(?s)line 1:.*line 10:.*and 3 more"),
        ("a.txt", "fine\n" + "x" * 20_000_000, "line 2: prompt takes 20,000,002 bytes"),
        ("stdin", "id,prompt\n1,a\n", "starts like a table; give --prompt-format"),
        ("a.csv", "question\na\n", "must name exactly one column prompt"),
        ("a.csv", "prompt,prompt\na,b\n", "must name exactly one column prompt"),
        ("a.csv", 'prompt\n"a\nb"\nc, d\n', "line 4: has 2 cells, but the header has 1"),
        ("a.csv", "id,prompt\n1,\n", "line 2: prompt must be a string, and not empty"),
        ("a.tsv", 'prompt\nfine\n"open\nrest\n', "line 3: bad quoting"),
    ],
    ids=lambda value: value[:12],
)
def test_an_unusable_file_is_named(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        contents(tmp_path / name, text)


def test_the_option_overrides_the_name(tmp_path):
    assert contents(tmp_path / "a.csv", "prompt\na,b\n", "text") == ["prompt", "a,b"]
    assert contents(tmp_path / "stdin", '["b", "a"] sorted', "text") == ['["b", "a"] sorted']
    assert contents(tmp_path / "stdin", table(CELLS), "csv") == CELLS
    with pytest.raises(InputError, match="prompt_format must be one of text, json"):
        contents(tmp_path / "a.csv", "", "xlsx")


def test_the_size_limit_is_on_a_prompt_and_not_on_its_file(tmp_path):
    texts = ["x" * 6_000_000] * 3
    assert contents(tmp_path / "a.json", json.dumps(texts)) == texts
    assert contents(tmp_path / "a.csv", "\n".join(["prompt", *texts])) == texts


def test_other_fields_are_ignored_aloud(caplog):
    (prompt,) = as_prompts([{"prompt": "a", "messages": None, "label": 3, "max_tokens": 3}])
    assert (prompt.content, prompt.options) == ("a", {"max_tokens": 3})
    assert "Ignoring these fields of the prompts: label\n" in caplog.text


def test_python_values_are_checked_too():
    with pytest.raises(InputError, match=r"prompts\[1\]: expected an object"):
        as_prompts(["a", 7])
    with pytest.raises(InputError, match="must be a list"):
        as_prompts("prompts.txt")
