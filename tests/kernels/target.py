"""Calls the operators on one implementation, with poisoned outputs between guard bands."""

import contextlib
import math

import torch

import dsa_kernels
from dsa_kernels import Selection
from dsa_kernels.runtime.dispatch import UnavailableError

_GUARD_BYTES = 4096
_POISON = 0xFE  # an index of -16843010, and about -1.7e38 as FP32 or BF16


class Target:
    def __init__(self, name):
        self.name = name
        self.implementation = {"emulated": "sm90", "interpreted": "portable"}.get(name, name)
        self.on_gpu = name in ("sm90", "portable")
        self.device = torch.device("cuda" if self.on_gpu else "cpu")

    def __enter__(self):
        torch.set_default_device(self.device if self.on_gpu else None)
        return self

    def __exit__(self, *_):
        torch.set_default_device(None)

    @contextlib.contextmanager
    def as_a_user(self):
        """Lift the tests' default device, which the operators must not come to rely on."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def sized(self, *, gpu, cpu, emulated=None, interpreted=None):
        """Pick a size that this target can afford. The interpreter's defaults to the emulator's."""
        if self.name == "interpreted" and interpreted is not None:
            return interpreted
        if self.name in ("emulated", "interpreted") and emulated is not None:
            return emulated
        return gpu if self.on_gpu else cpu

    def may_refuse(self):
        """For arguments that the tuned kernels may decline, but must not get wrong."""
        return contextlib.suppress(*([] if self.name == "reference" else [UnavailableError]))

    def call(self, operator, *arguments, **options):
        with self.as_a_user():
            return operator(*arguments, **options, implementation=self.implementation)

    def top_k(self, scores, lengths, k):
        with guarded() as new:
            out = new((len(scores), k), torch.int32)
            assert self.call(dsa_kernels.top_k, scores, lengths, k, out=out) is out
        return out

    def select(self, layout, k, *, statistics=False, **options):
        """Run an `indexer_problem.Layout`. The indices come back as positions in the request."""
        q = layout.arguments["q"]
        dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
        with guarded() as new:
            shapes = [(len(q), k), (len(q), k), (len(q),)] if statistics else []
            out = Selection(new((len(q), k), torch.int32), *(new(s, dtype) for s in shapes))
            self.call(layout.operator, **layout.arguments | options, k=k, out=out)
        return layout.as_positions(out)

    def attend(self, layout, **options):
        """Run an `attention_problem.Layout`."""
        arguments = layout.arguments | options
        q = arguments["q"][0] if isinstance(arguments["q"], tuple) else arguments["q"]
        with guarded() as new:
            out = new((*q.shape[:2], 512), q.dtype)
            lse = new(q.shape[:2], torch.float64 if q.dtype == torch.float64 else torch.float32)
            self.call(layout.operator, **arguments, out=out, lse=lse)
        return out, lse


@contextlib.contextmanager
def guarded():
    """Yield an allocator of poisoned buffers; afterwards, check that nothing wrote around them."""
    allocations = []

    def new(shape, dtype):
        size = math.prod(shape) * dtype.itemsize + 2 * _GUARD_BYTES
        allocations.append(torch.full((size,), _POISON, dtype=torch.uint8))
        return allocations[-1][_GUARD_BYTES:-_GUARD_BYTES].view(dtype).view(shape)

    yield new
    for number, memory in enumerate(allocations):
        guards = torch.stack([memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:]])
        hit = (guards != _POISON).sum(1).tolist()
        assert hit == [0, 0], f"output {number}: wrote {hit[0]} bytes before and {hit[1]} after it"
