"""Parameters and sizes that the indexer kernels and their launcher share. Strides are bytes.

Scores pass from kernel to kernel in the workspace, as a *pyramid* for each row: `width` FP32
scores, then the maximum of every 8 scores, then room for two more such levels. Column 0 is the
row's first key rounded down to a span; keys that the row does not see hold NaN.
"""

from typing import NamedTuple

from dsa_kernels.jit.parameters import Int, Long, Pointer
from dsa_kernels.sm90.strided import ByHead, ByRow

DEPTH = 128  # channels of a key
SPAN = 256  # keys that are scored together
GROUP = 8  # entries of a pyramid's level under one maximum: a 32-byte memory sector
LEVELS = 4
WIDTH_STEP = GROUP**LEVELS  # keeps every level a whole number of groups
MAX_K = 2048
PER_THREAD = 32  # values that a thread of the selector holds in registers


class Rows(NamedTuple):
    """Which keys each row sees, and where its pyramid is."""

    starts: Pointer  # null for zeros
    ends: Pointer
    requests: Pointer  # null for contiguous keys
    table_rows: Int
    keys: Int  # that exist
    max_keys: Int
    pyramids: ByRow
    width: Int


class Score(NamedTuple):
    rows: Rows
    count: Int
    tile_rows: Int
    q: ByHead
    heads: Int
    weights: ByRow
    keys: Pointer
    key_scales: Pointer  # null for ones; with pages, the scales of page 0
    page_stride: Long
    page_shift: Int
    pages: Int
    block_table: Pointer
    table_stride: Long
    key_policy: Long


class Stage(NamedTuple):
    rows: Rows
    scores: ByRow
    column_stride: Long


class Select(NamedTuple):
    rows: Rows
    k: Int
    indices: ByRow


class Summarise(NamedTuple):
    rows: Rows
    k: Int
    indices: ByRow
    scores: Pointer  # these three may be null
    softmax: Pointer
    lse: Pointer
