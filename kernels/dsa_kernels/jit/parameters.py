"""Types of kernel parameters.

A kernel's parameters are one NamedTuple. The host fills it with tensors and numbers, and the
compiler traces the kernel with the same tuple holding DSL values, so both sides use one list.
"""

from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

Pointer = Annotated[Any, "Q"]  # a tensor, an address, or None for null
Long = Annotated[Any, "q"]
Int = Annotated[Any, "i"]
Float = Annotated[Any, "f"]


def _is_tuple(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, tuple)


def signature(parameters: type) -> str:
    """The `struct` format of a NamedTuple of these types. It may contain another."""
    hints = get_type_hints(parameters, include_extras=True).values()
    return "".join(signature(h) if _is_tuple(h) else h.__metadata__[0] for h in hints)


def filled(parameters: type, value_for: Callable[[str], Any]) -> Any:
    """An instance that holds `value_for(format character)` in every field."""
    hints = get_type_hints(parameters, include_extras=True).values()
    return parameters(
        *(filled(h, value_for) if _is_tuple(h) else value_for(h.__metadata__[0]) for h in hints)
    )
