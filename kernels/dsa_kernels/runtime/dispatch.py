"""Picks the implementation of a call: the argument, else DSA_IMPLEMENTATION, else the device."""

import logging
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.runtime import driver

__all__ = ["IMPLEMENTATIONS", "Choice", "UnavailableError", "explain"]

IMPLEMENTATIONS = ("reference", "sm90")
ENVIRONMENT_VARIABLE = "DSA_IMPLEMENTATION"

_logger = logging.getLogger("dsa_kernels")
_logged: set[tuple[str, str]] = set()


class UnavailableError(RuntimeError):
    """The implementation that was asked for cannot run this call."""


class Choice(NamedTuple):
    implementation: str
    reason: str


def explain(device: torch.device | str, implementation: str | None = None) -> Choice:
    """Say what runs on `device` for arguments that the tuned kernels take, and why.

    Raises `UnavailableError` or `ValueError` where an operator would.
    """
    device = torch.device(device)
    asked = _asked(implementation)
    if asked is not None:
        choose("the operators", device, implementation, lambda: None)
        return Choice(asked, f"{_source(implementation)} asks for it")
    if device.type != "cuda":
        return Choice("reference", f"the tuned kernels need a Hopper GPU, not {device.type}")
    if (obstacle := driver.obstacle(device)) is not None:
        return Choice("reference", obstacle)
    return Choice("sm90", f"{torch.cuda.get_device_name(device)} is a Hopper GPU")


def choose(
    operator: str,
    device: torch.device,
    implementation: str | None,
    argument_obstacle: Callable[[], str | None],
) -> str:
    """Name the implementation to run. `argument_obstacle` says why sm90 cannot take the call."""
    asked = _asked(implementation)
    if asked == "reference" or (asked is None and device.type != "cuda"):
        return "reference"
    obstacle = driver.obstacle(device) or argument_obstacle()
    if obstacle is None:
        return "sm90"
    if asked is not None:
        raise UnavailableError(
            f"{_source(implementation)} asks for {asked}, which cannot run {operator}: {obstacle}"
        )
    warn_of_reference(operator, device, obstacle)
    return "reference"


def warn_of_reference(operator: str, device: torch.device, obstacle: str) -> None:
    if (operator, obstacle) not in _logged:
        _logged.add((operator, obstacle))
        _logger.warning("%s runs its slow PyTorch reference on %s: %s", operator, device, obstacle)


def is_traced(tensor: Tensor) -> bool:
    """Whether to go through `torch.library`, which costs an eager call tens of microseconds."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor


def _asked(implementation: str | None) -> str | None:
    asked = implementation
    if asked is None:
        asked = os.environ.get(ENVIRONMENT_VARIABLE) or None
    if asked is not None and asked not in IMPLEMENTATIONS:
        raise ValueError(
            f"{_source(implementation)} is {asked!r}; choose one of {', '.join(IMPLEMENTATIONS)}"
        )
    return asked


def _source(implementation: str | None) -> str:
    return ENVIRONMENT_VARIABLE if implementation is None else "the implementation argument"
