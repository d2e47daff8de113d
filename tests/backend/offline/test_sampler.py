import pytest
import torch

from dsa_backend.offline import InputError, Sampling
from dsa_backend.offline.embedded.sampler import sample

PROBABILITIES = torch.tensor([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(temperature=1e-40), [0, 1, 0, 0]),
        (Sampling(temperature=1), [1, 4, 2, 3]),
        (Sampling(temperature=0.5), [1, 16, 4, 9]),
        (Sampling(temperature=1, top_p=0.6), [0, 4, 0, 3]),
        (Sampling(temperature=1, top_p=1e-9), [0, 1, 0, 0]),
        (Sampling(temperature=1, top_k=3), [0, 4, 2, 3]),
        (Sampling(temperature=1, top_k=2, top_p=0.55), [0, 1, 0, 0]),
        (Sampling(temperature=0.5, min_p=0.3), [0, 16, 0, 9]),
    ],
)
def test_evenly_spaced_draws_give_the_distribution(sampling, weights):
    tokens = [sample(PROBABILITIES.log(), sampling, i / 1000) for i in range(1000)]
    shares = torch.tensor(tokens).bincount(minlength=4) / 1000
    torch.testing.assert_close(shares, torch.tensor(weights) / sum(weights), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("seed", -1),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(InputError, match=name):
        Sampling(**{name: value})
