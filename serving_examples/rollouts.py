"""One step of reinforcement learning on the bundled model: python rollouts.py

An engine samples and returns the keys that it selected. The trainer scores the same tokens, once
selecting for itself and once replaying, and updates the model with the replay. It needs no GPU.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from dsa_backend import finetune
from dsa_backend.offline import DEFAULT_MODEL, Completion, Generator, Sampling

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def roll_out(engine: Any, prompts: int, samples: int, tokens: int) -> list[Completion]:
    """Continue texts of three times top-k."""
    lines = Path(__file__).with_name("prompts.txt").read_text().splitlines()[-prompts:]
    sampling = Sampling(
        n=samples, temperature=1.0, max_tokens=tokens, ignore_eos=True, logprobs=0, selections=True
    )
    options: dict[str, Any] = {"max_model_len": 1024, "kv_cache_memory_bytes": 128 << 20}
    if engine == "vllm":
        options |= {"gpu_memory_utilization": 0.05, "max_num_seqs": 16}
    with Generator(DEFAULT_MODEL, engine=engine, **options) as generator:
        return generator.generate([line[:384] for line in lines], sampling, progress=False)


def log_probabilities(model: Any, rollouts: list[Completion], *, replay: bool) -> Tensor:
    """The trainer's, for the sampled tokens: [rollouts, tokens]."""
    examples: list[dict[str, Any]] = [
        {
            "input_ids": [*(rollout.prompt_token_ids or ()), *rollout.token_ids],
            "dsa_indices": rollout.selections if replay else None,
        }
        for rollout in rollouts
    ]
    batch = finetune.ReplayCollator()(examples)
    ids, positions = batch["input_ids"].to(DEVICE), batch["position_ids"].to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = model(ids, position_ids=positions, dsa_indices=batch.get("dsa_indices")).logits
    scores = logits[0].float().log_softmax(1).gather(1, ids[0].roll(-1)[:, None])[:, 0]
    texts = scores.split([len(example["input_ids"]) for example in examples])
    return torch.stack([text[-len(rollouts[0].token_ids) - 1 : -1] for text in texts])


def share_of_other_lists(engines: list[Any], trainers: list[finetune.Selections]) -> float:
    """Among the tokens that have more than top-k keys to choose from."""
    differs = [
        (theirs.indices(layer) != ours.indices(layer)[:-1])[theirs.coding.first_token :].any(1)
        for theirs, ours in zip(engines, trainers, strict=True)
        for layer in theirs.layers
    ]
    return torch.cat(differs).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["embedded", "vllm"], default="embedded")
    parser.add_argument("--prompts", type=int, choices=range(1, 5), default=4)
    parser.add_argument("--samples", type=int, default=4, help="for each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="in each sample")
    arguments = parser.parse_args()

    rollouts = roll_out(arguments.engine, arguments.prompts, arguments.samples, arguments.tokens)
    sampled = torch.tensor([rollout.logprobs for rollout in rollouts], device=DEVICE)

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).to(DEVICE)
    training = finetune.enable(model)
    with torch.no_grad(), training.record() as recorded:
        own = log_probabilities(model, rollouts, replay=False)
    replayed = log_probabilities(model, rollouts, replay=True)
    share = share_of_other_lists([rollout.selections for rollout in rollouts], recorded)
    print(f"Selecting for itself, the trainer has other keys in {share:.1%} of the lists.")
    print(f"Mismatch between the log-probabilities of {sampled.numel()} tokens, on {DEVICE}:")
    for name, scores in (("without replay", own), ("with replay", replayed.detach())):
        gaps = (scores - sampled).abs()
        print(f"  {name:<15} mean {gaps.mean():.5f}  largest {gaps.max():.5f}")

    # The reward is for vowels, and the baseline is the mean of a prompt's samples.
    rewards = torch.tensor([float(sum(map(rollout.text.count, "aeiou"))) for rollout in rollouts])
    groups = rewards.to(DEVICE).view(-1, arguments.samples)
    advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)

    def objective(scores: Tensor) -> Tensor:
        return (advantages * (scores - sampled).exp()).mean()

    (-objective(replayed)).backward()
    torch.optim.AdamW(model.parameters(), lr=1e-4).step()
    with torch.no_grad():
        updated = log_probabilities(model, rollouts, replay=True)
        print(
            f"Objective: {objective(replayed):.4f}, and {objective(updated):.4f} after the update"
        )


# vLLM's workers import this file, so the guard is needed.
if __name__ == "__main__":
    main()
