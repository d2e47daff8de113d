"""Choose the decode step's projection kernels by shape and launch them."""

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.sm90.forward import launch as attention
from dsa_kernels.formats import GROUP_SIZE, INDEX_DIM
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.projection.call import Destination, LatentQueries
from dsa_kernels.projection.sm90 import linear
from dsa_kernels.projection.sm90.parameters import (
    COMBINED_PARTIALS,
    INDEX_ROWS,
    MOST_INDEX_HEADS,
    MOST_RANK,
    QUANTISED_GROUPS,
    SLICES,
    TILE,
    Absorb,
    Activations,
    Floats,
    Gains,
    HeadWeights,
    Normalise,
    Pages,
    Quantise,
    Rotary,
    Value,
)
from dsa_kernels.projection.weights import LatentWeights, Norm
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div, is_chunked, strides
from dsa_kernels.verdict import Unsupported, Verdict

_QUANTISE = Variant.of("projection.sm90.quantise")
_NORMALISE = Variant.of("projection.sm90.normalise")
_ABSORB = {n: Variant.of("projection.sm90.absorb", width=n) for n in (128, 192)}
_VALUE = {
    (splits, spread): Variant.of("projection.sm90.value", splits=splits, spread=spread)
    for splits in (1, 2, 4, 8, 16, 32)
    for spread in (True, False)
    if spread or splits <= 4
}
_PREFETCHED = 4 << 20  # more delays the launch that it is for


def variants() -> list[Variant]:
    return [_QUANTISE, _NORMALISE, *_ABSORB.values(), *_VALUE.values(), *linear.variants()]


def can_implement(weights: LatentWeights) -> Verdict:
    indexer, key, value = weights.indexer, weights.key, weights.value
    if key.dtype != torch.bfloat16:
        return Unsupported(f"the activations are {key.dtype}, not BF16")
    if key.shape[1] not in _ABSORB or value.shape[1] % GROUP_SIZE:
        return Unsupported("heads' keys must be 128 or 192 wide, and values a multiple of 128")
    if weights.rank > MOST_RANK or (weights.rank | len(weights.output.weight)) % GROUP_SIZE:
        return Unsupported(f"the widths must be multiples of 128, and the rank at most {MOST_RANK}")
    if indexer is not None and (indexer.heads > MOST_INDEX_HEADS or indexer.heads % 8):
        return Unsupported(f"the index heads must be a multiple of 8, up to {MOST_INDEX_HEADS}")
    linears, norms = (
        [weights.down, weights.query, weights.output],
        [weights.q_norm, weights.kv_norm],
    )
    if indexer is not None:
        linears, norms = [*linears, indexer.key, indexer.query], [*norms, indexer.key_norm]
    floats = [weights.angles, *(x for n in norms for x in (n.weight, n.bias) if x is not None)]
    if any(x.dtype not in (torch.bfloat16, torch.float32) for x in floats):
        return Unsupported("the norms and angles must be BF16 or FP32")
    dense = [*floats, *(layer.weight for layer in linears)]
    scales = [layer.scales for layer in linears if layer.scales is not None]
    if not all(x.is_contiguous() for x in dense + scales):
        return Unsupported("the weights, but for `key` and `value`, must be contiguous")
    if not all(map(is_chunked, (*dense, key, value))):
        return Unsupported("the weights need dense rows, aligned to 16 bytes")
    return True


def can_attend(call: AttentionCall, weights: LatentWeights) -> Verdict:
    return attention.can_implement(call) and can_implement(weights)


def can_write(*destinations: Destination | None) -> Verdict:
    for pages, _ in filter(None, destinations):
        aligned = pages.flatten(1) if pages.shape[2] < 2 * INDEX_DIM else pages
        if not is_chunked(aligned) or not 0 < pages.shape[0] * pages.shape[1] < 2**31:
            return Unsupported("pages need dense rows aligned to 16 bytes, and 1 to 2**31 slots")
    return True


def project(
    x: Tensor,
    weights: LatentWeights,
    positions: Tensor,
    rows: Destination,
    keys: Destination | None,
    out: LatentQueries,
) -> None:
    device, tokens, indexer = x.device, len(x), weights.indexer
    downs = [weights.down] if indexer is None else [weights.down, indexer.key]
    ups = [weights.query] if indexer is None else [weights.query, indexer.query]
    index_heads, interleaved = (
        (0, False) if indexer is None else (indexer.heads, indexer.interleaved)
    )
    key_norm = weights.kv_norm if indexer is None else indexer.key_norm
    index_q, head_weights = out.indexer or (None, None)

    # Kernels after the first read these before their wait, so any copies come before it.
    rotary = Rotary(_floats(weights.angles), len(weights.angles), _longs(positions), interleaved)
    row_pages = _pages(rows)
    key_pages = row_pages if keys is None else _pages(keys)
    if not (x.is_contiguous() and is_chunked(x)):
        x = x.clone(memory_format=torch.contiguous_format)

    inputs, blocks = _activations(x), driver.multiprocessors(device)
    blocks = max(blocks, min(ceil_div(x.numel(), GROUP_SIZE * QUANTISED_GROUPS), 4 * blocks))
    size = min(weights.down.weight.nbytes, _PREFETCHED)
    share = ceil_div(size, 128 * blocks * QUANTISED_GROUPS // 2) * 128
    driver.run(
        _QUANTISE, device, (blocks, 1, 1), Quantise(inputs, weights.down.weight, size, share)
    )
    partials, splits = linear.multiply_split(downs, inputs)

    q_latent = _activations(_new(x, tokens, weights.rank))
    normalise = Normalise(
        partials=partials,
        columns=partials.shape[2],
        splits=splits[0],
        index_splits=splits[-1],
        q=q_latent,
        q_norm=_gains(weights.q_norm),
        kv_norm=_gains(weights.kv_norm),
        key_norm=_gains(key_norm),
        key_bias=key_norm.bias,
        rotary=rotary,
        rows=row_pages,
        rows_are_fp8=rows.pages.dtype == torch.uint8,
        keys=key_pages,
        index_heads=index_heads,
        head_weights=head_weights,
    )
    driver.run(_NORMALISE, device, (tokens, 1, 1), normalise)
    projected = linear.multiply(ups, q_latent)

    heads, width, _ = weights.key.shape
    absorbing = ceil_div(tokens, TILE) * heads * SLICES
    per_token = ceil_div(index_heads, INDEX_ROWS)
    absorb = Absorb(
        projected=projected,
        columns=projected.shape[1],
        tokens=tokens,
        key=_heads(weights.key),
        absorbing_blocks=absorbing,
        rotary=rotary,
        absorbed=out.q[0],
        rotated=out.q[1],
        index_heads=index_heads,
        index_q=index_q,
        head_weights=head_weights,
        head_scale=max(index_heads * INDEX_DIM, 1) ** -0.5,
    )
    driver.run(_ABSORB[width], device, (absorbing + tokens * per_token, 1, 1), absorb)


def attend_and_project(call: AttentionCall, weights: LatentWeights) -> Tensor:
    (tokens, heads, _), groups = call.q_latent.shape, weights.value.shape[1] // GROUP_SIZE
    attended = _new(call.q_latent, *call.q_latent.shape)
    lse = _new(attended, tokens, heads, dtype=torch.float32)
    partials = attention.attend_before_combine(call, attended, lse)
    source = (attended, None, 1) if partials is None else partials[:3]
    splits = next(most for most, _ in _VALUE if source[2] <= most)
    values = _activations(_new(attended, tokens, heads * groups * GROUP_SIZE))
    grid = heads * groups * SLICES, ceil_div(tokens, min(COMBINED_PARTIALS // splits, TILE)), 1
    spread = splits > 4 or grid[0] * grid[1] <= 2 * driver.multiprocessors(attended.device)
    value = Value(source[0], source[1], source[2], _heads(weights.value), groups, values)
    driver.run(_VALUE[splits, spread], attended.device, grid, value)
    # Shallow rings fit beside the value kernel, which pays if the weights are few.
    is_small = weights.output.weight.nbytes <= linear.SMALL_BYTES
    return linear.multiply([weights.output], values, shallow=is_small and tokens <= 32)


def _new(like: Tensor, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return workspace.allocate(shape, dtype, like.device)


def _activations(values: Tensor) -> Activations:
    tokens, width = values.shape
    codes = _new(values, tokens, width, dtype=torch.uint8)
    scales = _new(values, width // GROUP_SIZE, tokens, dtype=torch.float32)
    return Activations(values, codes, scales, tokens, width)


def _floats(values: Tensor) -> Floats:
    return Floats(values, values.dtype == torch.float32)


def _gains(norm: Norm) -> Gains:
    return Gains(_floats(norm.weight), norm.epsilon)


def _longs(values: Tensor) -> Tensor:
    return values.long().contiguous()


def _pages(destination: Destination) -> Pages:
    pages, slots = destination
    count, size, _ = pages.shape
    page_stride, row_stride = strides(pages, 2)
    return Pages(pages, _longs(slots), count * size, size, page_stride, row_stride)


def _heads(weights: Tensor) -> HeadWeights:
    head_stride, row_stride = strides(weights, 2)
    return HeadWeights(weights, head_stride, row_stride, len(weights))
