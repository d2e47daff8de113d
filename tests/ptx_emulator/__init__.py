"""Runs the Hopper kernels' PTX on CPU tensors. See docs/development/testing.md."""

from tests.ptx_emulator.device import EmulationError, emulated_hopper, load

__all__ = ["EmulationError", "emulated_hopper", "load"]
