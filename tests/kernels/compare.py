"""Comparisons whose failures say where and by how much, so that one GPU run is enough."""

import math

import torch


def assert_same(name, actual, expected):
    __tracebackhide__ = True
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if wrong.any():
        first = _position(wrong.flatten().to(torch.uint8).argmax(), wrong.shape)
        near = (*first[:-1], slice(max(0, first[-1] - 2), first[-1] + 6))
        raise AssertionError(
            f"{name}: {_spread(wrong)}; first at {list(first)}, around which it is "
            f"{actual[near].tolist()}, not {expected[near].tolist()}"
        )


def assert_within(name, actual, expected, tolerance):
    """Infinities must match exactly, and NaN is always wrong."""
    __tracebackhide__ = True
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    actual = actual.double()
    tolerance = torch.as_tensor(tolerance, dtype=torch.float64).expand_as(expected)
    error = (actual - expected).abs()
    wrong = ~((actual == expected) | ((error <= tolerance) & error.isfinite()))
    if wrong.any():
        excess = (error / tolerance).nan_to_num(math.inf).where(wrong, -1)
        worst = _position(excess.argmax(), wrong.shape)
        raise AssertionError(
            f"{name}: {_spread(wrong)}; {int(actual.isnan().sum())} are NaN; worst at "
            f"{list(worst)}: {actual[worst]:.7g}, not {expected[worst]:.7g} "
            f"+- {tolerance[worst]:.3g} ({excess[worst]:.3g} tolerances off)"
        )


def _position(flat, shape):
    flat, position = int(flat), []
    for size in reversed(shape):
        flat, index = divmod(flat, size)
        position.insert(0, index)
    return tuple(position)


def _spread(wrong):
    parts = [f"{int(wrong.sum())} of {list(wrong.shape)} wrong"]
    for axis, size in enumerate(wrong.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        listed = hit if len(hit) <= 10 else f"{len(hit)} places, {hit[:8]} to {hit[-1]}"
        parts.append(f"axis {axis}: {listed}")
    return ", ".join(parts)
