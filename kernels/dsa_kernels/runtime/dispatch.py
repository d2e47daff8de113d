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
from dsa_kernels.verdict import Unsupported, Verdict

__all__ = ["IMPLEMENTATIONS", "Choice", "UnavailableError", "explain"]

IMPLEMENTATIONS = ("reference", "portable", "sm90")
ENVIRONMENT_VARIABLE = "DSA_IMPLEMENTATION"
LAUNCHERS = {"sm90": "sm90.launch", "portable": "portable.launch"}  # where most operators have them

CanImplement = Callable[..., Verdict]

_logger = logging.getLogger("dsa_kernels")


class UnavailableError(RuntimeError):
    """The implementation that was asked for cannot run this call."""


class Choice(NamedTuple):
    implementation: str
    reason: str


class Implementations:
    """An operator's `reference.py`, and its modules of kernels by name, the fastest first.

    Each of those has a function called `check`, which says whether it can take a call.
    """

    def __init__(
        self, operator: str, folder: str, check: str = "can_implement", **kernels: str
    ) -> None:
        self._operator, self._folder, self._check = operator, folder, check
        self._files = {"reference": "reference", **kernels}
        self.verdicts = {name: functools.partial(self._ask, file) for name, file in kernels.items()}

    def __getitem__(self, name: str) -> ModuleType:
        return module(self._folder, self._files[name])

    def choose(self, device: torch.device, implementation: str | None, *call: object) -> ModuleType:
        return self[choose(self._operator, device, implementation, *call, **self.verdicts)]

    def _ask(self, file: str, *call: object) -> Verdict:
        return getattr(module(self._folder, file), self._check)(*call)


def explain(device: torch.device | str, implementation: str | None = None) -> Choice:
    """Say what runs on `device` for arguments that the tuned kernels take, and why.

    Raises `UnavailableError` or `ValueError` where an operator would.
    """
    device = torch.device(device)
    asked = _asked(implementation)
    if asked is not None:
        choose("the operators", device, implementation, sm90=lambda: True, portable=lambda: True)
        return Choice(asked, f"{_source(implementation)} asks for it")
    if device.type != "cuda":
        return Choice("reference", f"the kernels need an NVIDIA GPU, not {device.type}")
    if (hopper := driver.can_implement(device)) is True:
        return Choice("sm90", f"{torch.cuda.get_device_name(device)} is a Hopper GPU")
    if (triton := _triton_can_implement(device)) is True:
        return Choice("portable", hopper.reason)
    return Choice("reference", f"{hopper.reason}; {triton.reason}")


def choose(
    operator: str,
    device: torch.device,
    implementation: str | None,
    *call: object,
    **kernels: CanImplement,
) -> str:
    """Name the implementation to run.

    `kernels` has the operator's GPU implementations by name, the fastest first. Each is a function
    that says whether it can take `call`, and is called only on a device that suits it.
    """
    asked = _asked(implementation)
    if asked == "reference" or (asked is None and device.type != "cuda"):
        return "reference"
    if asked is not None:
        if (verdict := _can_implement(asked, device, kernels, call)) is True:
            return asked
        raise UnavailableError(
            f"{_source(implementation)} asks for {asked}, which cannot run {operator}: "
            f"{verdict.reason}"
        )
    return first_able(operator, device, *call, **kernels)


def first_able(operator: str, device: torch.device, *call: object, **kernels: CanImplement) -> str:
    """Name the first of `kernels` that can run, or else the reference, with a warning."""
    reasons = []
    for name in kernels:
        if (verdict := _can_implement(name, device, kernels, call)) is True:
            return name
        reasons.append(verdict.reason)
    _warn_of_reference(operator, device, "; ".join(dict.fromkeys(reasons)))
    return "reference"


@functools.cache
def module(folder: str, file: str) -> ModuleType:
    """Imported on first use, as Triton is slow to import and exists only on Linux."""
    return importlib.import_module(f"dsa_kernels.{folder}.{file}")


def is_traced(tensor: Tensor | None) -> bool:
    """Whether to go through `torch.library`, which costs an eager call tens of microseconds."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor


@functools.cache  # once for each reason
def _warn_of_reference(operator: str, device: torch.device, reason: str) -> None:
    _logger.warning("%s runs its slow PyTorch reference on %s: %s", operator, device, reason)


def _can_implement(
    name: str, device: torch.device, kernels: dict[str, CanImplement], call: tuple[object, ...]
) -> Verdict:
    if name not in kernels:
        return Unsupported("the operator has no such kernels")
    suits = driver.can_implement if name == "sm90" else _triton_can_implement
    return suits(device) and kernels[name](*call)


@functools.cache
def _triton_can_implement(device: torch.device) -> Verdict:
    if importlib.util.find_spec("triton") is None:
        return Unsupported("the triton package is not installed")
    if device.type != "cuda" or torch.version.cuda is None:
        return Unsupported(
            f"the portable kernels need an NVIDIA GPU, and the tensors are on {device}"
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        return Unsupported("the portable kernels need compute capability 8.0 or later")
    return True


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
