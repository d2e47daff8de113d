"""`torch.library` operators that take an implementation's call as it is.

A schema has no records, so a dataclass or named tuple passes through it field by field, under
names such as `call_indices`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter, Signature, signature
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from dsa_kernels.runtime import checks
from dsa_kernels.runtime.dispatch import is_traced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Call = TypeVar("_Call")
_Gradients = tuple[Tensor | None, ...]


class Operator(Generic[_Arguments, _Result]):
    """Takes `function`'s arguments by position, and either fills those in `mutates` or returns.

    Without a `fake`, each result has the shape and type of the leading tensor in the same place.
    """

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

        def like_leading(*leaves: Any) -> Any:
            if returns is Tensor:
                return leaves[0].new_empty(leaves[0].shape)
            return tuple(x.new_empty(x.shape) for x in leaves[: len(get_args(returns))])

        returns = signature(function).return_annotation
        flat.__dict__["__signature__"] = Signature(self._leaves, return_annotation=returns)
        self._op = torch.library.custom_op(name, flat, mutates_args=written)
        if fake is not None:
            self._op.register_fake(lambda *leaves: fake(*_gathered(self._fields, iter(leaves))))
        elif not mutates:
            self._op.register_fake(like_leading)

    def __call__(self, *arguments: _Arguments.args, **_: _Arguments.kwargs) -> _Result:
        parts = self._fields[0].parts
        first: Any = getattr(arguments[0], parts[0].name) if parts else arguments[0]
        if self._mutates and not is_traced(first):
            return self._function(*arguments)
        return self._op(*_spread(self._fields, arguments))

    def register_autograd(
        self,
        backward: "Operator[Any, Any]",
        assign: Callable[..., _Gradients] | None = None,
        keep: Callable[..., tuple[Any, ...]] | None = None,
    ) -> None:
        """`backward` takes the arguments and results, or `keep`'s choice, then their gradients.

        Its results, or `assign(call, *those)`, are the gradients of the leading fields.
        """

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            leaves = [*inputs, *_as_tuple(output)]
            if keep is not None:
                kept = keep(ctx, *_gathered(self._fields, iter(inputs)), *_as_tuple(output))
                leaves = _spread(backward._fields[: len(kept)], kept)
            ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in leaves])
            ctx.constants = [None if isinstance(x, Tensor) else x for x in leaves]

        def differentiate(ctx: Any, *upstream: Tensor | None) -> _Gradients:
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            leaves = [constant if tensor is None else tensor for tensor, constant in pairs]
            if all(grad is None for grad in upstream):
                return (None,) * len(self._leaves)
            arguments = _gathered(backward._fields, iter([*leaves, *upstream]))
            # Only a trace needs the dispatcher, and a second derivative, which it refuses.
            is_plain = not (torch.is_grad_enabled() or is_traced(upstream[0]))
            grads = _as_tuple((backward._function if is_plain else backward)(*arguments))
            if assign is not None:
                grads = assign(arguments[0], *grads)
            return *grads, *[None] * (len(self._leaves) - len(grads))

        self._op.register_autograd(differentiate, setup_context=save)


class Attention(Generic[_Call]):
    """The operators of a kind of attention: one fills the caller's buffers, one has a gradient.

    `attend` takes `(call, out, lse, implementation)`, and `backward` takes `(call, implementation,
    out, lse, dout, dlse)`. `trainable` names the call's tensors with a gradient, the queries first.
    """

    def __init__(
        self,
        name: str,
        attend: Callable[[_Call, Tensor, Tensor, str | None], None],
        backward: Operator[Any, Any],
        trainable: tuple[str, ...],
        assign: Callable[..., _Gradients] | None = None,
    ) -> None:
        def allocate(call: _Call, *_: object) -> tuple[Tensor, Tensor]:
            return checks.out_and_lse(getattr(call, trainable[0]))

        def attend_anew(call: _Call, implementation: str | None) -> tuple[Tensor, Tensor]:
            out, lse = allocate(call)
            attend(call, out, lse, implementation)
            return out, lse

        attend_anew.__annotations__["call"] = attend.__annotations__["call"]  # for the schema
        self._trainable = trainable
        self._fill = Operator(f"dsa::{name}", attend, mutates=("out", "lse"))
        self._differentiable = Operator(f"dsa::differentiable_{name}", attend_anew, fake=allocate)
        self._differentiable.register_autograd(backward, assign)

    def __call__(
        self, call: _Call, out: Tensor | None, lse: Tensor | None, implementation: str | None
    ) -> tuple[Tensor, Tensor]:
        if not checks.needs_gradient(*[getattr(call, name) for name in self._trainable]):
            return self.infer(call, out, lse, implementation)
        if out is not None or lse is not None:
            raise ValueError("out and lse cannot be given when an input requires a gradient")
        return self._differentiable(call, implementation)

    def infer(
        self, call: _Call, out: Tensor | None, lse: Tensor | None, implementation: str | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = checks.out_and_lse(getattr(call, self._trainable[0]), out, lse)
        self._fill(call, out, lse, implementation)
        return out, lse


def attend_to_nothing(out: Tensor, lse: Tensor) -> None:
    out.zero_()
    lse.fill_(-math.inf)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return (results,) if isinstance(results, Tensor) else results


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
        if not field.parts:
            leaves.append(value)
        else:
            inner = [None if value is None else getattr(value, part.name) for part in field.parts]
            leaves += _spread(field.parts, inner)
    return leaves


def _gathered(fields: Iterable[_Field], leaves: Iterator[Any]) -> list[Any]:
    values = []
    for field in fields:
        if field.parts:
            inner = _gathered(field.parts, leaves)
            values.append(None if inner[0] is None else field.record(*inner))
        else:
            values.append(next(leaves))
    return values
