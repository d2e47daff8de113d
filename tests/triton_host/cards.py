"""Makes the launchers take the CPU for a GPU."""

import contextlib
from unittest import mock

from triton.runtime.jit import JITFunction

from dsa_kernels.portable import gpu
from dsa_kernels.runtime import dispatch

CARDS = {
    80: gpu.Gpu(80, 108, 163 << 10),  # A100
    89: gpu.Gpu(89, 142, 99 << 10),  # L40S
    90: gpu.Gpu(90, 132, 227 << 10),  # H100
    100: gpu.Gpu(100, 148, 227 << 10),  # B200
    120: gpu.Gpu(120, 170, 99 << 10),  # RTX 5090
}
CAPABILITIES = tuple(CARDS)


@contextlib.contextmanager
def pretending(card, launch):
    """Send every Triton launch to `launch(kernel, grid, arguments, options)`."""

    def run(kernel, *arguments, grid, warmup, **options):
        if kernel.fn.__module__.startswith(("dsa_kernels", "dsa_kv_cache")):
            name = kernel.fn.__name__
            assert name.startswith("dsa_"), f"memcheck's filter would pass over {name}"
        return launch(kernel, grid, arguments, options)

    with (
        mock.patch.object(gpu, "describe", lambda device: card),
        mock.patch.object(dispatch, "_triton_can_implement", lambda device: True),
        mock.patch.object(JITFunction, "run", run),
    ):
        yield
