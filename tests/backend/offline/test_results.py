import pytest

from dsa_backend.offline import Completion, InputError
from dsa_backend.offline.prompts import as_prompts
from dsa_backend.offline.results import open_results

PROMPTS = as_prompts(["é\u2028\n", {"prompt_token_ids": [1]}])
COMPLETIONS = [Completion(1, [1], "🙂", [3], "stop"), Completion(0, "é\u2028\n", "", [4], "length")]


def complete(path):
    """Add the results that are missing, and return how many were there."""
    with open_results(path, PROMPTS) as results:
        found = len(results.finished)
        for completion in COMPLETIONS:
            if completion.index not in results.finished:
                results.add(completion)
        assert list(results.finished.values()) == COMPLETIONS
    return found


def test_a_file_cut_at_any_byte_resumes_to_the_same_file(tmp_path):
    path = tmp_path / "out.jsonl"
    complete(path)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert complete(path) == whole[: size + 1].count(b"\n")
        assert path.read_bytes() == whole


def test_each_result_is_on_disk_at_once(tmp_path):
    with open_results(tmp_path / "out.jsonl", PROMPTS) as results:
        results.add(COMPLETIONS[0])
        assert (tmp_path / "out.jsonl").read_text(encoding="utf-8") == (
            '{"index": 1, "prompt": [1], "text": "🙂", "token_ids": [3], "finish_reason": "stop"}\n'
        )


REST = '"text": "", "token_ids": [], "finish_reason": "stop"}\n{"index": 0, "pro'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "line 1 is not a result"),
        ('\n{"prompt": "a"}\n', "line 2 is not a result"),
        ('{"index": 0, "prompt": "a prompt file without its last newline"}', "is not a result"),
        ('{"index": 1, "prompt": [2], ' + REST, r"answers another prompt than prompts\[1\]"),
        ('{"index": 2, "prompt": [1], ' + REST, "has index 2, but there are 2 prompts"),
    ],
)
def test_any_other_file_is_refused_and_left_alone(tmp_path, content, message):
    path = tmp_path / "out.jsonl"
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        complete(path)
    assert path.read_text() == content


def test_two_runs_cannot_share_a_file(tmp_path):
    path = tmp_path / "out.jsonl"
    with open_results(path, PROMPTS), pytest.raises(InputError, match="another run"):
        complete(path)


def test_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(InputError, match="cannot write results"):
        complete(tmp_path / "missing" / "out.jsonl")
