"""Picks the implementation of a call: the argument, else DSA_IMPLEMENTATION, else the device."""

import functools
import importlib.util
import logging
import os
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.jit import driver

__all__ = ["IMPLEMENTATIONS", "Choice", "UnavailableError", "explain"]

IMPLEMENTATIONS = ("reference", "portable", "sm90")
ENVIRONMENT_VARIABLE = "DSA_IMPLEMENTATION"

Obstacle = Callable[[], str | None]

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
        choose("the operators", device, implementation, sm90=lambda: None, portable=lambda: None)
        return Choice(asked, f"{_source(implementation)} asks for it")
    if device.type != "cuda":
        return Choice("reference", f"the kernels need an NVIDIA GPU, not {device.type}")
    if (obstacle := driver.obstacle(device)) is None:
        return Choice("sm90", f"{torch.cuda.get_device_name(device)} is a Hopper GPU")
    if (second := _triton_obstacle(device)) is None:
        return Choice("portable", obstacle)
    return Choice("reference", f"{obstacle}; {second}")


def choose(
    operator: str, device: torch.device, implementation: str | None, **kernels: Obstacle
) -> str:
    """Name the implementation to run.

    `kernels` has the operator's GPU implementations by name, the fastest first. Each is a function
    that says why it cannot take these arguments, and is called only on a device that suits it.
    """
    asked = _asked(implementation)
    if asked == "reference" or (asked is None and device.type != "cuda"):
        return "reference"
    if asked is not None:
        obstacle = _obstacle(asked, device, kernels)
        if obstacle is None:
            return asked
        raise UnavailableError(
            f"{_source(implementation)} asks for {asked}, which cannot run {operator}: {obstacle}"
        )
    return first_able(operator, device, **kernels)


def first_able(operator: str, device: torch.device, **kernels: Obstacle) -> str:
    """Name the first of `kernels` that can run, or else the reference, with a warning."""
    obstacles = []
    for name in kernels:
        if (obstacle := _obstacle(name, device, kernels)) is None:
            return name
        obstacles.append(obstacle)
    warn_of_reference(operator, device, "; ".join(dict.fromkeys(obstacles)))
    return "reference"


@functools.cache
def portable(operator: str) -> ModuleType:
    """An operator's Triton kernels. Triton is slow to import, and exists only on Linux."""
    return importlib.import_module(f"dsa_kernels.{operator}.portable")


def warn_of_reference(operator: str, device: torch.device, obstacle: str) -> None:
    if (operator, obstacle) not in _logged:
        _logged.add((operator, obstacle))
        _logger.warning("%s runs its slow PyTorch reference on %s: %s", operator, device, obstacle)


def is_traced(tensor: Tensor) -> bool:
    """Whether to go through `torch.library`, which costs an eager call tens of microseconds."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor


def _obstacle(name: str, device: torch.device, kernels: dict[str, Obstacle]) -> str | None:
    if name not in kernels:
        return "the operator has no such kernels"
    unsuited = driver.obstacle if name == "sm90" else _triton_obstacle
    return unsuited(device) or kernels[name]()


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the portable kernels need an NVIDIA GPU, and the tensors are on {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the portable kernels need compute capability 8.0 or later"
    return None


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
