"""Types of kernel parameters.

A kernel's parameters are one NamedTuple. The host fills it with tensors and numbers, and the
compiler traces the kernel with the same tuple holding DSL values, so both sides use one list.
"""

from typing import Annotated, Any, get_type_hints

Pointer = Annotated[Any, "Q"]  # a tensor, an address, or None for null
Long = Annotated[Any, "q"]
Int = Annotated[Any, "i"]
Float = Annotated[Any, "f"]


def signature(parameters: type) -> str:
    """The `struct` format of a NamedTuple of these types."""
    hints = get_type_hints(parameters, include_extras=True)
    return "".join(hint.__metadata__[0] for hint in hints.values())
