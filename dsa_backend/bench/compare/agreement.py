"""How far two engines' scores are apart, and whether rounding explains it."""

import math
from dataclasses import dataclass

import numpy as np

from dsa_backend.bench.compare.measurement import ALONE, NUDGED, Measurement

# A difference may be this many times the baseline's own.
_RATIO = 3
# The least that its own counts for. In FP32 a near tie breaks too rarely to show every time.
_FLOOR = 0.002


@dataclass(frozen=True)
class Agreement:
    """The tokens of one phase, on one side of top-k. Differences are of log-probabilities."""

    phase: str
    beyond_top_k: bool
    tokens: int
    mean_difference: float
    max_difference: float
    same_top_token: float
    perplexity: float
    baseline_perplexity: float
    baseline_difference: float  # the baseline's mean, from itself
    limit: float
    exceeds_limit: bool


def agreements(ours: Measurement, baseline: Measurement, dense_context: float) -> list[Agreement]:
    """A context of up to `dense_context` tokens is attended to whole, whatever is selected."""
    found = []
    for phase in ("prefill", "decode"):
        our_scores, their_scores = getattr(ours, phase), getattr(baseline, phase)
        for beyond in (False, True):
            chosen = (their_scores["context"][ALONE] > dense_context) == beyond
            if not chosen.any():
                continue
            mine, theirs = our_scores[:NUDGED, chosen], their_scores[:NUDGED, chosen]
            differences = _differences(mine, theirs)
            own = float(_differences(their_scores[:, chosen], theirs[ALONE]).mean(1).max())
            limit = _RATIO * max(own, _FLOOR)
            # Two standard errors keep one changed expert among a few tokens from deciding.
            margin = 2 * differences.std() / math.sqrt(chosen.sum())
            found.append(
                Agreement(
                    phase=phase,
                    beyond_top_k=beyond,
                    tokens=int(chosen.sum()),
                    mean_difference=float(differences.mean()),
                    max_difference=float(differences.max()),
                    same_top_token=float((mine["top"] == theirs["top"]).mean()),
                    perplexity=float(np.exp(-mine["logprob"].mean())),
                    baseline_perplexity=float(np.exp(-theirs["logprob"].mean())),
                    baseline_difference=own,
                    limit=limit,
                    exceeds_limit=not differences.mean() - margin <= limit,  # NaN exceeds it
                )
            )
    return found


def _differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first["logprob"] - second["logprob"])
