"""Send concurrent requests to a server started with: vllm serve MODEL --attention-backend DSA

It needs the openai package, which vLLM installs.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.txt"))
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--concurrency", type=int, default=16)
    arguments = parser.parse_args()

    lines = arguments.prompts.read_text(encoding="utf-8-sig").splitlines()
    prompts = [line for line in lines if line.strip()]
    client = openai.OpenAI(
        base_url=arguments.base_url, api_key=os.environ.get("VLLM_API_KEY", "unused")
    )
    try:
        model = client.models.list().data[0].id
    except openai.APIConnectionError:
        sys.exit(
            f"No server at {arguments.base_url}. Run: vllm serve MODEL --attention-backend DSA"
        )

    def complete(prompt: str) -> Any:
        return client.completions.create(
            model=model, prompt=prompt, max_tokens=arguments.max_tokens, temperature=0
        )

    started = time.perf_counter()
    tokens = 0
    with ThreadPoolExecutor(arguments.concurrency) as pool:
        for prompt, answer in zip(prompts, pool.map(complete, prompts), strict=True):
            print(f"{prompt[:60]!r} -> {answer.choices[0].text!r}")
            tokens += answer.usage.completion_tokens
    print(f"{len(prompts)} requests, {tokens / (time.perf_counter() - started):.1f} tokens/s")


if __name__ == "__main__":
    main()
