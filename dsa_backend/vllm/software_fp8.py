"""Rebuilds a Triton kernel for SM80, which cannot convert to E4M3, and SM89, which rounds twice.

vLLM's fused cache writers and query quantisers only convert to E4M3 and store it. Their copies
convert with integer operations and are otherwise the same, so they write Hopper's bytes.
"""

import ast
import inspect
import linecache
import textwrap
from typing import Any

import triton
import triton.language as tl

from dsa_kernels.portable.fp8 import encode_e4m3


def without_fp8_instructions(kernel: Any) -> Any:
    """Any other use of E4M3, such as an implicit conversion, still fails to compile."""
    copy = _rewritten(kernel)

    def run(*arguments: Any, **options: Any) -> Any:
        # Naming the type lets pointers and bit casts have it, which needs no instruction.
        return type(copy).run(copy, *arguments, **options, supported_fp8_dtypes=("fp8e4nv",))

    copy.run = run
    return copy


@triton.jit
def _cast(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float8e4nv:
        return encode_e4m3(values.to(tl.float32)).to(dtype, bitcast=True)
    else:
        return values.to(dtype)


class _RedirectCasts(ast.NodeTransformer):
    """Turns `values.to(dtype)` into `_cast(values, dtype)`."""

    def visit_Call(self, call: ast.Call) -> ast.Call:
        self.generic_visit(call)
        method = call.func
        if isinstance(method, ast.Attribute) and method.attr == "to" and not call.keywords:
            return ast.Call(ast.Name("_cast"), [method.value, *call.args], [])
        return call


def _rewritten(kernel: Any) -> Any:
    function = kernel.fn
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function)))
    tree.body[0].decorator_list = []
    namespace = function.__globals__ | {"_cast": _cast}
    for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}:
        if isinstance(namespace.get(name), type(_cast)):  # a device function that it calls
            namespace[name] = _rewritten(namespace[name])

    source = "@triton.jit\n" + ast.unparse(_RedirectCasts().visit(tree)) + "\n"
    # Triton reads a kernel's source through `inspect`, which looks here.
    path = f"<{function.__module__}.{function.__qualname__} without FP8 instructions>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), namespace)
    return namespace[function.__name__]
