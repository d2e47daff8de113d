"""Fresh prompts, and the marks for their answers. Use `pytest -s` to see the figures."""

import os
import random
import re
from pathlib import Path

from serving_examples.pass_key.model import TOP_K
from serving_examples.pass_key.task import draw_problem

BUNDLED = Path(__file__).parents[3] / "serving_examples" / "prompts.txt"
COUNT = int(os.environ.get("DSA_TEST_PROMPTS", 0))


def fresh(count):
    """Four to five times top-k long, from a stream that training never used."""
    rng = random.Random("tests")
    return [draw_problem(rng, rng.randint(4 * TOP_K, 5 * TOP_K)) for _ in range(COUNT or count)]


def share_right(name, problems, texts):
    right = sum(text == problem.answer for problem, text in zip(problems, texts, strict=True))
    print(f"\n{name}: {right} of {len(problems)} right")
    return right / len(problems)


def assert_bundled_keys_recalled(results):
    results = sorted(results, key=lambda result: result["index"])
    assert [result["prompt"] for result in results] == BUNDLED.read_text().splitlines()
    for result in results:
        (key,) = re.findall(r"The pass key is( \d{5}\.)", result["prompt"])
        assert len(result["prompt"]) > 3 * TOP_K
        assert (result["text"], result["finish_reason"]) == (key, "stop")
