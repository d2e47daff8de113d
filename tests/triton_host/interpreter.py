"""Runs ordinary `triton.jit` kernels in Triton's interpreter, inside this process.

TRITON_INTERPRET would decide for the whole process at import. This borrows the interpreter for one
launch at a time instead, and makes it as strict as a GPU: BF16 and FP8 arithmetic rounds properly,
scalars have their annotated types, blocks run in a shuffled order, and an access outside the
arguments' storages or a false `tl.multiple_of` is an error.
"""

import contextlib
import dataclasses
import functools
import itertools
import random
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from tests.triton_host.cards import CARDS, pretending
from tests.triton_shortcuts import REPLACEMENTS, numpy_type

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_BITS = {1: torch.uint8, 2: torch.uint16}


@contextlib.contextmanager
def interpreted(capability=80, multiprocessors=4, seed=0):
    """Run Triton launches on CPU tensors, with the tiles that a small GPU of this kind gets.

    `seed` fixes the order of the blocks.
    """
    card = CARDS[capability]._replace(multiprocessors=multiprocessors)
    with pretending(card, functools.partial(_launch, seed)):
        yield


def _launch(seed, kernel, grid, arguments, options):
    named = {name: value for name, value in options.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*arguments, **named)
    bound.apply_defaults()
    grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    blocks = list(itertools.product(*map(range, grid)))
    random.Random(seed).shuffle(blocks)
    builder = _Builder(_tensors(tuple(bound.arguments.values())))
    builder.set_grid_dim(*grid)
    with _language(builder), np.errstate(all="ignore"):
        values = {p.name: _argument(p, bound.arguments[p.name]) for p in kernel.params}
        for block in blocks:
            builder.set_grid_idx(*block)
            kernel(**values)


def _tensors(value):
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _argument(parameter, value):
    if parameter.is_constexpr:
        return value
    if isinstance(value, int | float) and (parameter.annotation_type or isinstance(value, float)):
        dtype = tl.str_to_ty(parameter.annotation_type or "fp32", None)
        return tl.tensor(TensorHandle(np.array([value], numpy_type(dtype)), dtype), dtype)
    return interpreter._implicit_cvt(value)


@contextlib.contextmanager
def _language(builder):
    def call(function, *arguments, **options):
        return _rewritten(function.fn)(*arguments, **options)

    def bind(function, instance, owner):  # for methods such as `x.sum()`
        return function if instance is None else types.MethodType(function, instance)

    modules = types.SimpleNamespace(__globals__={"a": tl, "b": tl.core})
    with mock.patch.object(interpreter, "interpreter_builder", builder):  # for Triton 3.6
        scope = interpreter._patch_lang(modules)
    scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    scope.set_attr(interpreter.interpreter_semantic, "builder", builder)
    scope.set_attr(tl, "multiple_of", _checked_multiple_of)
    for replacement in REPLACEMENTS:
        scope.set_attr(*replacement)
    try:
        with mock.patch.multiple(JITFunction, create=True, __call__=call, __get__=bind):
            yield
    finally:
        scope.restore()


@functools.cache
def _rewritten(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _checked_multiple_of(value, divisors):
    """The hint speaks of the first element of each run of consecutive ones."""
    if isinstance(value, tl.tensor):
        data = value.handle.data.astype(np.int64)
        step = value.dtype.element_ty.itemsize if value.dtype.is_ptr() else 1
        divisor = int(divisors[-1] if isinstance(divisors, list | tuple) else divisors)
        continues = np.diff(data, prepend=data[..., :1]) == step
        assert (continues | (data % divisor == 0)).all(), f"not a multiple of {divisor}: {data}"
    return value


def _widened(handle):
    """NumPy has no BF16 or FP8, so the interpreter holds their bits."""
    if (narrow := _NARROW.get(handle.dtype.scalar.name)) is None:
        return handle
    if narrow == torch.bfloat16:
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(_fp8_values(narrow)[handle.data], tl.float32)


@functools.cache
def _fp8_values(dtype):
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()


def _converted(handle, dtype):
    data, dtype = _widened(handle).data, dtype.scalar
    if (narrow := _NARROW.get(dtype.name)) is None:
        return TensorHandle(data.astype(numpy_type(dtype)), dtype)
    values = torch.from_numpy(data.astype(np.float32))
    if narrow.itemsize == 1:
        values = values.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(values.to(narrow).view(_BITS[narrow.itemsize]).numpy(), dtype)


class _Builder(InterpreterBuilder):
    def __init__(self, tensors):
        super().__init__()
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)
        storages = [tensor.untyped_storage() for tensor in tensors]
        self.extents = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]

    def get_bf16(self, value):
        return _converted(self.get_fp32(value), tl.bfloat16)

    def cast_impl(self, source, dtype):
        return _converted(source, dtype)

    def create_fp_to_fp(self, source, dtype, rounding):
        assert rounding is None or rounding.name == "RTNE", f"{rounding} is not interpreted"
        return _converted(source, dtype)

    def binary_op(self, left, right, operation):
        if left.dtype.scalar.name not in _NARROW:
            return super().binary_op(left, right, operation)
        result = super().binary_op(_widened(left), _widened(right), operation)
        return result if result.data.dtype == bool else _converted(result, left.dtype)

    def create_fneg(self, value):
        return _converted(super().create_fneg(_widened(value)), value.dtype)

    def create_fma(self, x, y, z):
        x_, y_, z_ = (_widened(handle).data.astype(np.float64) for handle in (x, y, z))
        return _converted(TensorHandle(x_ * y_ + z_, tl.float64), z.dtype)

    def create_dot(self, left, right, *rest):
        return super().create_dot(_widened(left), _widened(right), *rest)

    def create_masked_load(self, pointers, mask, *rest):
        self._check_access(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest)

    def create_masked_store(self, pointers, value, mask, *rest):
        self._check_access(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(self, operation, pointers, value, mask, *rest):
        self._check_access(pointers, mask)
        return super().create_atomic_rmw(operation, pointers, value, mask, *rest)

    def _check_access(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            low, high = int(addresses.min()), int(addresses.max()) + size
            assert int(np.bitwise_or.reduce(addresses)) % size == 0, "a misaligned access"
            inside = any(start <= low and high <= end for start, end in self.extents)
            assert inside, f"an access to [{low:#x}, {high:#x}) leaves the arguments' storages"
