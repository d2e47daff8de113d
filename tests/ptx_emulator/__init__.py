"""Runs the PTX of the Hopper kernels on CPU tensors. docs/testing.md says what that proves."""

from tests.ptx_emulator.device import EmulationError, emulated_hopper, load

__all__ = ["EmulationError", "emulated_hopper", "load"]
