"""Generate through the Python API: python offline_generation.py [MODEL]

Without MODEL it uses the bundled tiny model, which only recalls pass keys, and needs no GPU.
"""

import argparse
import math

from dsa_backend.offline import Generator, Sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a checkpoint, LoRA folder or Hugging Face id")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    arguments = parser.parse_args()

    with Generator(
        arguments.model,
        kv_cache_dtype="fp8",
        max_model_len=4096,
        tensor_parallel_size=arguments.tensor_parallel_size,
    ) as generator:
        completions = generator.generate(
            [
                "The pass key is 40721. Room 93518 is cold. The pass key is",
                # A dictionary may carry an id, and options of its own.
                {"prompt": "The pass key is 86354. The pass key is", "id": "short", "stop": "."},
            ],
            Sampling(max_tokens=24, logprobs=0),
        )
    for completion in completions:
        print(f"{completion.prompt!r} -> {completion.text!r} ({completion.finish_reason})")
        print(f"  probability {math.exp(sum(completion.logprobs)):.3f}")


# vLLM's workers import this file, so the guard is needed.
if __name__ == "__main__":
    main()
