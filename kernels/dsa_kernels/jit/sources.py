"""A digest of all the source that a kernel is built from."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = "dsa_kernels"
_ROOT = Path(__file__).parents[2]


@functools.cache
def digest(*modules: str, root: Path = _ROOT) -> str:
    """Covers `modules` and whatever of this package they import, directly or not."""
    found: dict[str, bytes] = {}
    pending = list(modules)
    while pending:
        if (name := pending.pop()) not in found and (path := _file(name, root)):
            found[name] = path.read_bytes()
            pending += _imports(found[name], root)
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()


def _file(module: str, root: Path) -> Path | None:
    if module.partition(".")[0] != _PACKAGE:
        return None
    stem = root.joinpath(*module.split("."))
    return next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file()), None)


@functools.cache
def _imports(source: bytes, root: Path) -> list[str]:
    return [name for node in ast.walk(ast.parse(source)) for name in _named_by(node, root)]


def _named_by(node: ast.AST, root: Path) -> Iterator[str]:
    """Ruff forbids relative imports, so every name is whole."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if _file(submodule, root) else node.module
