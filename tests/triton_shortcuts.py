"""Makes Triton's interpreter several times faster, without changing a bit of its results.

It spends most of its time building and checking types. Here it handles each combination of an
operator, types and shapes once. If plain NumPy then gives the same bits, NumPy takes the rest.
"""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_OPERATORS = _ARITHMETIC | {"and": np.bitwise_and, "or": np.bitwise_or}
_OPERATORS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_OPERATORS |= {"eq": np.equal, "ne": np.not_equal}
# In the order in which they promote. Other types have rules or rounding of their own.
_PLAIN = {"int1": np.bool_, "int32": np.int32, "int64": np.int64, "fp32": np.float32}

_tensor_init = tl.tensor.__init__
_numpy_types, _block_types, _shapes = {}, {}, {}


def numpy_type(dtype, find=interpreter._get_np_dtype):
    name = dtype.scalar.name
    return _numpy_types.get(name) or _numpy_types.setdefault(name, find(dtype.scalar))


def _block_type(element, shape):
    if (key := (element.name, *shape)) not in _block_types:
        _block_types[key] = tl.block_type(element, shape)
    return _block_types[key]


def _initialise(tensor, handle, dtype):
    if (known := _shapes.get(dtype.name)) is None:
        _tensor_init(tensor, handle, dtype)
        _shapes[dtype.name] = tensor.shape, tensor.numel
    else:
        tensor.handle, tensor.type, tensor.dtype = handle, dtype, dtype.scalar
        tensor.shape, tensor.numel = known


def _operand(value):
    """What decides the result's type, and the numbers."""
    if type(value) is tl.tensor:
        data = value.handle.data
        if _PLAIN.get(value.dtype.name, np.uint64) == data.dtype:  # or a pointer
            return (value.type.name, data.shape), data
    if type(value) is int and -(2**31) <= value < 2**31:
        return "int32", value
    if type(value) is float and (value == 0 or 2**-126 <= abs(value) < 2**127):
        return "fp32", value
    return None, None


def _in_numpy(operation, left, right):
    """`operation` on the operands' numbers, if their types allow it."""
    names = [x.dtype.name if type(x) is tl.tensor else _operand(x)[0] for x in (left, right)]
    if operation is np.add and names[0].startswith("pointer") and names[1] in ("int32", "int64"):
        size = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda a, b: a + (np.asarray(b, np.int64) * size).astype(np.uint64)
    if set(names) <= _PLAIN.keys() and (names[0] == "int1") == (names[1] == "int1"):
        dtype = _PLAIN[max(names, key=list(_PLAIN).index)]
        return lambda a, b: operation(np.asarray(a, dtype), np.asarray(b, dtype))
    return None


def _shortcut(stock, operation, reflected):
    known = {}

    def apply(tensor, other, _semantic=None):
        value = other.value if type(other) is tl.constexpr else other
        left, right = (value, tensor) if reflected else (tensor, value)
        (left_kind, a), (right_kind, b) = _operand(left), _operand(right)
        if found := known.get((left_kind, right_kind)):
            compute, result_type, handle_type = found
            handle = object.__new__(TensorHandle)
            handle.data, handle.dtype, handle.attr = compute(a, b), handle_type, {}
            return tl.tensor(handle, result_type)
        result = stock(tensor, other, _semantic=interpreter.interpreter_semantic)
        if left_kind and right_kind and (left_kind, right_kind) not in known:
            compute, data = _in_numpy(operation, left, right), result.handle.data
            agrees = compute and _bits(compute(a, b)) == _bits(data)
            known[left_kind, right_kind] = agrees and (compute, result.type, result.handle.dtype)
        return result

    return apply


def _bits(data):
    return data.dtype, data.shape, data.tobytes()


def _method(name, operation, reflected=False):
    return tl.tensor, name, _shortcut(getattr(tl.tensor, name), operation, reflected)


# Each is an object, the name of an attribute, and its value while kernels are interpreted.
REPLACEMENTS = [
    (interpreter, "_get_np_dtype", numpy_type),
    (InterpreterBuilder, "get_block_ty", lambda _, element, shape: _block_type(element, shape)),
    (tl.block_type, "with_element_ty", lambda block, element: _block_type(element, block.shape)),
    (tl.tensor, "__init__", _initialise),
    *(_method(f"__{name}__", operation) for name, operation in _OPERATORS.items()),
    *(_method(f"__r{name}__", operation, True) for name, operation in _ARITHMETIC.items()),
]
