import json
import resource

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_backend.offline import Completion, InputError
from dsa_backend.offline.prompts import as_prompts
from dsa_backend.offline.results import open_results

PROMPTS = as_prompts(["é\u2028\n", {"prompt_token_ids": [1]}])
SETTINGS = {"model": "m", "checkpoint": "0f", "seed": 0}
COMPLETIONS = [
    Completion(1, [1], "🙂", [3], "stop", SETTINGS),
    Completion(0, "é\u2028\n", "", [4], "length", SETTINGS),
]
QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def complete(path):
    """Add the results that are missing, and return how many were there."""
    with open_results(path, PROMPTS, 2 * [SETTINGS]) as results:
        found = len(results.finished)
        for completion in COMPLETIONS:
            if (completion.index, 0) not in results.finished:
                results.add(completion.index, completion)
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
    with open_results(tmp_path / "out.jsonl", PROMPTS, 2 * [SETTINGS]) as results:
        results.add(1, COMPLETIONS[0])
        assert (tmp_path / "out.jsonl").read_text(encoding="utf-8") == (
            '{"index": 1, "prompt": [1], "text": "🙂", "token_ids": [3], "finish_reason": "stop", '
            '"settings": {"model": "m", "checkpoint": "0f", "seed": 0}}\n'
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
        ('{"index": 1, "prompt": [1], ' + REST.replace("[]", '"3"'), "line 1 is not a result"),
        ('{"index": 1, "prompt": [1], ' + REST.replace("stop", "abort"), "line 1 is not a result"),
        ("[" * 100_000 + "\n", "out.jsonl, line 1 is not a result"),
        ('{"index": ' + "[" * 100_000, "out.jsonl, line 1 is not a result"),
    ],
    ids=lambda value: value[:20],
)
def test_any_other_file_is_refused_and_left_alone(tmp_path, content, message):
    path = tmp_path / "out.jsonl"
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        complete(path)
    assert path.read_text() == content


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("results") / "out.jsonl"


TEXT = st.text(st.sampled_from('\n\r"\\\u2028\x85') | st.characters(codec="utf-8"), min_size=1)


@QUICK
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3), st.floats(0, 1))
def test_any_results_survive_a_cut(path, pairs, share):
    prompts = as_prompts(prompt for prompt, _ in pairs)
    written = [Completion(n, *pair, [n], "stop", SETTINGS) for n, pair in enumerate(pairs)]
    path.unlink(missing_ok=True)
    with open_results(path, prompts, 3 * [SETTINGS]) as results:
        for completion in written:
            results.add(completion.index, completion)
    whole = path.read_bytes()
    size = int(share * len(whole))
    path.write_bytes(whole[:size])
    with open_results(path, prompts, 3 * [SETTINGS]) as results:
        assert list(results.finished.values()) == written[: whole[: size + 1].count(b"\n")]


@QUICK
@given(st.integers(0, 350), st.integers(0, 20), st.binary(max_size=3))
def test_a_damaged_file_is_left_alone_or_keeps_its_whole_lines(path, at, cut, junk):
    path.unlink(missing_ok=True)
    complete(path)
    whole = path.read_bytes()
    damaged = whole[:at] + junk + whole[at + cut :]
    path.write_bytes(damaged)
    try:
        with open_results(path, PROMPTS, 2 * [SETTINGS]) as results:
            lines = [line for line in path.read_bytes().split(b"\n") if line.strip()]
    except InputError as error:
        assert "out.jsonl, line" in str(error) and path.read_bytes() == damaged
    else:
        assert path.read_bytes().startswith(damaged[: damaged.rfind(b"\n") + 1])
        assert list(results.finished) == [(json.loads(line)["index"], 0) for line in lines]


def test_a_full_disk_names_the_file_and_the_run_resumes(tmp_path):
    path = tmp_path / "out.jsonl"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: .*out\.jsonl"):
            complete(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert complete(path) == 1


def test_two_runs_cannot_share_a_file(tmp_path):
    path = tmp_path / "out.jsonl"
    with (
        open_results(path, PROMPTS, 2 * [SETTINGS]),
        pytest.raises(InputError, match="another run"),
    ):
        complete(path)


def test_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(InputError, match="cannot write results"):
        complete(tmp_path / "missing" / "out.jsonl")
