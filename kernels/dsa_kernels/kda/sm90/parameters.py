"""Parameters and sizes that the kernels and their launcher share. Strides are bytes.

Long sequences are *cut* at every multiple of `span` packed tokens. A *segment* runs from the start
of a sequence, or from a cut, to the next of either.
"""

from typing import NamedTuple

from dsa_kernels.jit.parameters import Float, Int, Long, Pointer

WIDTH = 128  # of keys and of values
CHUNK = 16  # tokens in one step of the recurrence
STATE_BYTES = WIDTH * WIDTH * 4
COMBINE_COLUMNS = 8  # of a state, in one block


class Rows(NamedTuple):
    """A tensor of [tokens, heads, ...]."""

    base: Pointer
    token_stride: Long
    head_stride: Long
    group: Int  # heads of the result that share one of this tensor


class Cuts(NamedTuple):
    count: Int
    span: Int
    states: Pointer  # [count, heads, dk, dv], at each cut
    transitions: Pointer  # [count, heads, dk, dk], over the segment before each cut
    continues: Pointer  # int32 [count]: whether that segment begins at a cut


class Prefill(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    gate: Rows
    beta: Rows
    beta_is_fp32: Int
    beta_range: Float  # of its sigmoid; 0 without one
    a_log: Pointer  # null for zeros, like dt_bias and the initial states
    dt_bias: Pointer
    bound_log2: Float
    linear_gate: Int
    normalise: Int
    scale: Float
    tokens: Int
    heads: Int
    sequences: Int
    cu_seqlens: Pointer
    cu_seqlens_stride: Long
    cuts: Cuts
    initial_states: Pointer
    final_states: Pointer  # may be null
    out: Pointer  # null in the pass that fills `cuts`


class Combine(NamedTuple):
    cuts: Cuts
    heads: Int
