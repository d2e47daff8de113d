"""The steps of `reference.py` on the Hopper kernels."""

import functools
import math

import torch
from torch import Tensor

from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.loss import reference
from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.loss.sm90.parameters import DEPTH, TILE, Backward, Columns, Recompute
from dsa_kernels.runtime.layout import ceil_div, chunked, dense_rows
from dsa_kernels.sm90.strided import ByHead, ByRow
from dsa_kernels.sm90.sums import FixedSums
from dsa_kernels.verdict import Unsupported, Verdict

CHUNK_GROWTH, kl_divergence = reference.CHUNK_GROWTH, reference.kl_divergence

MAX_COLUMNS = 1 << 26  # keeps the splits' arithmetic within 32 bits
_LEAST_SPLIT_TILES = 16  # with fewer, loading the queries outweighs the products
_RESIDENT_BACKWARD_BLOCKS = 3
_BACKWARD = {fixed: Variant.of("loss.sm90.backward", fixed=fixed) for fixed in (False, True)}


def variants() -> list[Variant]:
    kinds = [("index", DEPTH), *((r, width) for r in ("lse", "attention") for width in (512, 576))]
    return [*(_recomputer(*kind, n) for kind in kinds for n in (1, 2)), *_BACKWARD.values()]


def can_implement(student: Student, teacher: Teacher | None) -> Verdict:
    if not (verdict := student.can_implement(TILE, MAX_COLUMNS)):
        return verdict
    if teacher is None:
        return True
    if teacher.kv.dtype != torch.bfloat16:
        return Unsupported(f"attention's queries and rows are {teacher.kv.dtype}, not BF16")
    if teacher.q.shape[1] > 2 * TILE:
        return Unsupported(f"{teacher.q.shape[1]} attention heads; at most {2 * TILE} fit")
    if not teacher.scale > 0:
        return Unsupported(f"the scale, {teacher.scale}, is not positive")
    return True


def attention_lse(teacher: Teacher, support: Support) -> Tensor:
    parts = _recompute("lse", teacher, support, None)
    return parts[0] if len(parts) == 1 else parts.logsumexp(0)


def attention_scores(teacher: Teacher, support: Support, lse: Tensor) -> Tensor:
    return _recompute("attention", teacher, support, lse.contiguous())


def indexer_scores(student: Student, support: Support) -> Tensor:
    operands = Teacher(student.q, None, student.keys, 1.0)
    return _recompute("index", operands, support, student.weights.float().contiguous())


def indexer_backward(
    student: Student, support: Support, score_grad: Tensor, q_grad: Tensor, keys_grad: Tensor
) -> Tensor:
    q, keys, weights = student.q, ByRow.of(chunked(student.keys)), student.weights.float()
    (tokens, heads), device = weights.shape, q.device
    splits = _splits(tokens, _RESIDENT_BACKWARD_BLOCKS * driver.multiprocessors(device), support)
    q_parts = q_grad if splits == 1 else keys_grad.new_empty(splits, *q.shape)
    weights_grad = keys_grad.new_empty(splits, *weights.shape)
    fixed = None
    if torch.are_deterministic_algorithms_enabled():
        fixed = FixedSums.zeros(keys_grad.shape, student.keys_grad_scales(support, score_grad))
    parameters = Backward._make((
        _describe(support), ByHead.of(q), heads, keys,
        weights.contiguous(), score_grad.contiguous(), q_parts, weights_grad,
        *(fixed or (keys_grad, None)),
    ))  # fmt: skip
    driver.run(_BACKWARD[fixed is not None], device, (tokens, splits, 1), parameters)
    if fixed is not None:
        keys_grad += fixed.as_floats()
    if splits == 1:
        return weights_grad[0]
    q_grad.copy_(q_parts.sum(0))
    return weights_grad.sum(0)


def _recompute(result: str, operands: Teacher, support: Support, terms: Tensor | None) -> Tensor:
    q, keys, device = operands.q, chunked(operands.kv), operands.kv.device
    tokens, heads, _ = q.shape
    if support.indices is None:
        warpgroups, warps_shift = 2, (ceil_div(heads, 16) - 1).bit_length()
    else:  # lists differ, so a query has the block to itself
        warpgroups = ceil_div(heads, TILE)
        warps_shift = 1 + warpgroups
    blocks = ceil_div(tokens, 4 * warpgroups >> warps_shift)
    splits = _splits(blocks, driver.multiprocessors(device), support)
    shape = (splits, tokens, heads) if result == "lse" else (tokens, support.columns)
    # The kernel passes over tiles that hold no key.
    out = q.new_full(shape, 0 if result == "attention" else -math.inf, dtype=torch.float32)
    parameters = Recompute._make((
        _describe(support), ByHead.of(q), ByHead.of(operands.q_rope), heads, warps_shift,
        ByRow.of(keys), operands.scale * math.log2(math.e), terms, out,
    ))  # fmt: skip
    variant = _recomputer(result, keys.shape[1], warpgroups)
    driver.run(variant, device, (blocks, splits, 1), parameters)
    return out


def _describe(support: Support) -> Columns:
    sizes = support.columns, support.keys
    if support.indices is not None:
        indices = dense_rows(support.indices)
        return Columns(len(indices), *sizes, ByRow.of(indices), None, None)
    assert support.starts is not None and support.ends is not None
    starts, ends = support.starts.contiguous(), support.ends.contiguous()
    return Columns(len(starts), *sizes, ByRow(None, 0), starts, ends)


def _splits(blocks: int, resident: int, support: Support) -> int:
    """Enough for four waves of blocks, so that the last, partial wave costs little."""
    most = min(support.columns // (TILE * _LEAST_SPLIT_TILES), 1024)
    return max(1, min(4 * resident // blocks, most))


@functools.cache
def _recomputer(result: str, width: int, warpgroups: int) -> Variant:
    return Variant.of("loss.sm90.recompute", result=result, width=width, warpgroups=warpgroups)
