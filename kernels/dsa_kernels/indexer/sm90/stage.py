"""Copy a caller's scores into pyramids, for `top_k` alone. Limited by memory bandwidth."""

from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.indexer.sm90.parameters import GROUP, SPAN, Stage
from dsa_kernels.indexer.sm90.rows import store_group, view_of
from dsa_kernels.sm90 import memory, ptx, sync


class Kernel:
    """The grid is (rows, stretches of 2,048 columns)."""

    threads = 256
    resident_blocks = 4

    def __init__(self, element: str) -> None:
        """`element` is f32, bf16 or f16."""
        self.element = element

    @cute.kernel(preprocess=False)
    def run(self, p: Stage) -> None:
        sync.griddepcontrol_wait()
        row, stretch = ptx.block_index(), ptx.block_index(1)
        view, column = view_of(p.rows, row), (stretch * self.threads + ptx.thread()) * GROUP
        source = p.scores.at(row) + Int64(column) * p.column_stride
        scores = [
            self.read(source + i * p.column_stride, column + i < view.end) for i in range(GROUP)
        ]
        store_group(p.rows, p.rows.pyramids.at(row), column, scores, column < view.spans * SPAN)

    def read(self, address: Int64, visible: Int32) -> Float32:
        if self.element == "f32":
            return memory.load(address, "f", when=visible, otherwise=ptx.NAN)
        text = "ld.global.u16 $0, [$1];"
        (word,) = ptx.emit(text, "r", "l", address, when=visible, initial=[0x7FFF])  # NaN in both
        if self.element == "bf16":
            return ptx.from_bits(word << 16)
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low; }"
        return ptx.emit(text, "f", "r", word, pure=True)[0]
