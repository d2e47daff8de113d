"""Compiles the kernels that a call launches, specialised exactly as they would be on a GPU."""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from dsa_kernels.portable.gpu import Gpu
from tests.triton_host.cards import CARDS, pretending

MAX_GRID = (2**31 - 1, 65535, 65535)


@dataclass
class Specialisation:
    card: Gpu
    source: ASTSource
    options: dict

    @property
    def name(self):
        return self.source.name

    @functools.cached_property
    def compiled(self):
        """Triton's result, with `asm["ttgir"]`, `asm["ptx"]` and `metadata.shared`."""
        return triton.compile(self.source, _target(self.card), self.options)

    @functools.cached_property
    def usage(self):
        """Registers and stack bytes per thread, and shared bytes per block."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            report = subprocess.check_output(command, text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
        return {"registers": registers, "spilled": stack, "shared": self.compiled.metadata.shared}

    def assert_fits(self, most_spilled=256):
        found = f"{self.name} on SM{self.card.capability}: {self.usage}"
        assert self.usage["shared"] <= self.card.shared_bytes, found
        assert self.usage["spilled"] <= most_spilled, found
        assert (self.compiled.metadata.tmem_size or 0) <= 512, f"{found}: out of tensor memory"


@contextlib.contextmanager
def recorded(capability):
    """Yield a list that gains an entry whenever that GPU would have to compile a kernel.

    Nothing runs, so tensors may be uninitialised, and nothing compiles until an entry is asked.
    """
    card, found, seen = CARDS[capability], [], set()
    backend = make_backend(_target(card))

    def launch(kernel, grid, arguments, options):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, rest = bind(*arguments, **options)
        grid = grid(bound) if callable(grid) else grid
        assert all(size <= most for size, most in zip(grid, MAX_GRID, strict=False)), grid
        if (key := (kernel.fn, str(specialisation), str(rest))) not in seen:
            seen.add(key)
            parsed, *source = kernel._pack_args(backend, options, bound, specialisation, rest)
            found.append(Specialisation(card, ASTSource(kernel, *source), vars(parsed)))

    with pretending(card, launch):
        yield found


def _target(card):
    return GPUTarget("cuda", card.capability, 32)
