"""`torch.library` operators that take an implementation's call as it is.

A schema has no records, so a dataclass or named tuple passes through it field by field, under
names such as `call_indices`.
"""

from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter, Signature, signature
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from dsa_kernels.runtime.dispatch import is_traced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Operator(Generic[_Arguments, _Result]):
    """Takes `function`'s arguments by position. It fills those in `mutates`, or has a `fake`."""

    def __init__(
        self,
        name: str,
        function: Callable[_Arguments, _Result],
        *,
        mutates: tuple[str, ...] = (),
        fake: Callable[..., _Result] | None = None,
    ) -> None:
        self._function: Callable[..., _Result] = function
        self._mutates, self._fields = mutates, _fields(function)
        self._leaves = [leaf for field in self._fields for leaf in field.leaves()]
        written = [leaf.name for f in self._fields if f.name in mutates for leaf in f.leaves()]

        def flat(*leaves: Any) -> Any:
            return self._function(*_gathered(self._fields, iter(leaves)))

        returns = signature(function).return_annotation
        flat.__dict__["__signature__"] = Signature(self._leaves, return_annotation=returns)
        self._op = torch.library.custom_op(name, flat, mutates_args=written)
        if fake is not None:
            self._op.register_fake(lambda *leaves: fake(*_gathered(self._fields, iter(leaves))))

    def __call__(self, *arguments: _Arguments.args, **_: _Arguments.kwargs) -> _Result:
        parts = self._fields[0].parts
        first: Any = getattr(arguments[0], parts[0].name) if parts else arguments[0]
        if self._mutates and not is_traced(first):
            return self._function(*arguments)
        return self._op(*_spread(self._fields, arguments))

    def register_autograd(
        self,
        backward: "Operator[Any, Any]",
        assign: Callable[..., tuple[Tensor | None, ...]],
        keep: Callable[..., tuple[Any, ...]] = lambda ctx, *everything: everything,
    ) -> None:
        """`backward` takes the arguments and results, or `keep`'s choice, then their gradients.

        `assign(call, *its results)` gives the gradients of the call's leading fields.
        """

        def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
            kept = keep(ctx, *_gathered(self._fields, iter(inputs)), *output)
            leaves = _spread(backward._fields[: len(kept)], kept)
            ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in leaves))
            ctx.constants = [None if isinstance(x, Tensor) else x for x in leaves]

        def differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            leaves = [constant if tensor is None else tensor for tensor, constant in pairs]
            arguments = _gathered(backward._fields, iter([*leaves, *upstream]))
            has_upstream = any(grad is not None for grad in upstream)
            grads = assign(arguments[0], *backward(*arguments)) if has_upstream else ()
            return *grads, *[None] * (len(self._leaves) - len(grads))

        self._op.register_autograd(differentiate, setup_context=save)


class _Field(NamedTuple):
    name: str
    annotation: Any
    record: Any  # the class, if it has parts
    parts: tuple["_Field", ...]

    def leaves(self, prefix: str = "", optional: bool = False) -> Iterator[Parameter]:
        """The fields of a record that is None are None."""
        name = prefix + self.name
        annotation = self.annotation | None if optional else self.annotation
        if not self.parts:
            yield Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
        for part in self.parts:
            yield from part.leaves(f"{name}_", annotation != self.record)


def _fields(function: Callable[..., Any]) -> tuple[_Field, ...]:
    found = []
    for name, parameter in signature(function).parameters.items():
        kind, *_ = get_args(parameter.annotation) or [parameter.annotation]
        parts = () if kind in (Tensor, bool, float, int, str) else _fields(kind)
        found.append(_Field(name, parameter.annotation, kind, parts))
    return tuple(found)


def _spread(fields: Iterable[_Field], values: Iterable[Any]) -> list[Any]:
    leaves = []
    for field, value in zip(fields, values, strict=True):
        inner = [None if value is None else getattr(value, part.name) for part in field.parts]
        leaves += _spread(field.parts, inner) if inner else [value]
    return leaves


def _gathered(fields: Iterable[_Field], leaves: Iterator[Any]) -> list[Any]:
    values = []
    for field in fields:
        if inner := _gathered(field.parts, leaves):
            values.append(None if inner[0] is None else field.record(*inner))
        else:
            values.append(next(leaves))
    return values
