import codecs
import json

import pytest

from dsa_backend.offline import InputError
from dsa_backend.offline.prompts import as_prompts, read_prompts

TEXTS = ["first", "  café 稀疏 🙂 ", "one\u2028prompt\x0cstill", "{braces} are text", "last"]
MESSAGES = [{"role": "user", "content": "héllo\nthere"}]
RECORDS = [{"prompt": "a\nb\u2028c"}, {"messages": MESSAGES}, {"prompt_token_ids": [5, 0]}]
CLEAN = {
    "prompts.txt": (TEXTS, TEXTS),
    "prompts.jsonl": (
        [json.dumps(record, ensure_ascii=False) for record in RECORDS],
        ["a\nb\u2028c", MESSAGES, [5, 0]],
    ),
}
CLEAN["json_lines.txt"] = CLEAN["no_suffix"] = CLEAN["prompts.jsonl"]
WAYS_TO_SAVE = {
    "clean": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "marks of joined files": lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_however_it_is_saved_a_file_gives_the_same_prompts(tmp_path, name, way):
    lines, expected = CLEAN[name]
    (tmp_path / name).write_bytes(WAYS_TO_SAVE[way]("\n".join(lines) + "\n"))
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "unfinished', "not valid JSON at column"),
        (b"plain text", "not valid JSON"),
        (b"[" * 100_000, "not usable JSON"),
        (b'"a string"', "expected an object"),
        (b'{"text": "a"}', "exactly one of prompt, messages, prompt_token_ids"),
        (b'{"prompt": "a", "prompt_token_ids": [1]}', "it has prompt and prompt_token_ids"),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": ["a"]}', "must be a string"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt_token_ids": []}', "not empty"),
        (b'{"prompt_token_ids": [1, 2.0]}', "list of integers"),
        (b'{"prompt_token_ids": [true]}', "list of integers"),
        (b'{"messages": "hi"}', "messages must be a list"),
        (b'{"messages": [{"content": "hi"}]}', "role and content"),
        (b'{"messages": [{"role": "User", "content": "hi"}]}', "role must be one of"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "UTF-16 without a byte order mark"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_line_is_named(tmp_path, line, message):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\r\n\r\n' + line + b'\r\n{"prompt": "fine"}\r\n')
    with pytest.raises(InputError, match=f"prompts.jsonl, line 3: .*{message}"):
        read_prompts(path)


def test_malformed_lines_are_reported_together(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("{}\n" * 13)
    with pytest.raises(InputError, match=r"(?s)line 1:.*line 10:.*and 3 more"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), ("\n \n", "no prompts"), ('[\n{"prompt": "a"}\n]', "JSON array")],
)
def test_files_without_usable_prompts(tmp_path, content, message):
    path = tmp_path / "prompts.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(InputError, match=message):
        read_prompts(path)


def test_other_fields_are_ignored_aloud(caplog):
    (prompt,) = as_prompts([{"prompt": "a", "messages": None, "max_tokens": 3}])
    assert prompt.content == "a"
    assert "Ignoring these fields of the prompts: max_tokens" in caplog.text


def test_python_values_are_checked_too():
    with pytest.raises(InputError, match=r"prompts\[1\]: expected an object"):
        as_prompts(["a", 7])
    with pytest.raises(InputError, match="must be a list"):
        as_prompts("prompts.txt")
