"""The split-KV combine. Latency is the limit, so a thread issues all its loads at once."""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.gqa.sm90.parameters import COMBINE_THREADS, Combine
from dsa_kernels.sm90 import memory, ptx, softmax, sync


class Kernel:
    """A thread takes four channels of one head."""

    threads = COMBINE_THREADS

    def __init__(self, splits: int) -> None:
        self.splits = splits

    @cute.kernel
    def run(self, p: Combine) -> None:
        first = (ptx.block_index() * COMBINE_THREADS + ptx.thread()) * 4
        row = first >> p.width_shift
        channel = first - (row << p.width_shift)
        sync.griddepcontrol_wait()
        if row < p.rows:
            lse, values = normalised(*self.load(p, row, channel))
            out = p.out + Int64(row << p.width_shift + 1)
            store(out, p.lse + Int64(row * 4), channel, lse, values)

    def load(
        self, p: Combine, row: Int32, channel: Int32
    ) -> tuple[list[Float32], list[list[Float32]]]:
        lses, parts = [], []
        for split in range(self.splits):
            part, used = row * p.partials.splits + split, split < p.partials.splits
            lse_at = p.partials.lse + Int64(part * 4)
            lses.append(memory.load(lse_at, "f", when=used, otherwise=-ptx.INF))
            part_at = p.partials.out + Int64(((part << p.width_shift) + channel) * 4)
            parts.append(memory.load_vector(part_at, "ffff", when=used))
        return lses, parts


def normalised(
    lses: Sequence[Float32], parts: Sequence[Sequence[Float32]]
) -> tuple[Float32, list[Float32]]:
    maximum, total, values = softmax.combine(lses, parts)
    factor = softmax.normaliser(total)
    return maximum + ptx.log2(total), [value * factor for value in values]


def store(out: Int64, lse_at: Int64, channel: Int32, lse: Float32, values: list[Float32]) -> None:
    memory.store(out + Int64(channel * 2), *ptx.pack_pairs(values))
    memory.store(lse_at, lse * ptx.LN_2, when=channel == 0)
