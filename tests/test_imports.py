"""Imports run one way: between the packages, between their folders, and between modules."""

import ast
import graphlib
import itertools
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"dsa_kernels": ROOT / "kernels", "dsa_kv_cache": ROOT / "kv_cache", "dsa_backend": ROOT}
OPERATORS = ("indexer", "attention", "gqa", "loss", "projection", "kda", "dynamic_mask")
ENGINES = ("vllm", "dsa_backend.vllm", "dsa_backend.offline")

# What no module of these packages or folders may import, even inside a function.
FORBIDDEN = {
    "dsa_kernels": ["dsa_kv_cache", "dsa_backend", "vllm", "transformers"],
    "dsa_kv_cache": ["dsa_backend", "vllm", "transformers"],
    **{
        f"dsa_kernels.{shared}": [f"dsa_kernels.{name}" for name in (*OPERATORS, "catalog")]
        for shared in ("formats", "runtime", "jit", "sm90", "portable")
    },
    **{f"dsa_kernels.{name}": ["dsa_kernels.catalog"] for name in OPERATORS},
    "dsa_backend.models": [*ENGINES, "dsa_backend.serving", "dsa_backend.finetune"],
    "dsa_backend.selections": [*ENGINES, "dsa_backend.finetune"],
    "dsa_backend.serving": [*ENGINES, "dsa_backend.finetune"],
}


def read_sources():
    return {
        ".".join(path.relative_to(root).with_suffix("").parts): path.read_bytes()
        for package, root in PACKAGES.items()
        for path in (root / package).rglob("*.py")
    }


def imports_of(sources):
    """Pairs of a module and one that it imports. A package's own module is `package.__init__`."""

    def resolve(*names):
        known = (m for name in names for m in (name, f"{name}.__init__") if m in sources)
        return next(known, names[-1])

    for module, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((module, resolve(alias.name)) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    yield module, resolve(f"{node.module}.{alias.name}", node.module)


def is_within(module, folder):
    return f"{module}.".startswith(f"{folder}.")


def forbidden_imports(imports):
    return sorted(
        f"{module} imports {imported}"
        for (module, imported), folder in itertools.product(imports, FORBIDDEN)
        if is_within(module, folder) and any(is_within(imported, x) for x in FORBIDDEN[folder])
    )


def find_circle(imports):
    """Among the files and subfolders of any one folder, each subfolder counting as a whole."""
    graph = graphlib.TopologicalSorter()
    for module, imported in imports:
        a, b = module.split("."), imported.split(".")
        fork = next((n for n, (x, y) in enumerate(zip(a, b, strict=False), 1) if x != y), None)
        if fork is not None:
            graph.add(".".join(a[:fork]), ".".join(b[:fork]))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


@pytest.fixture(scope="module")
def imports():
    return set(imports_of(read_sources()))


def test_lower_layers_import_nothing_above_them(imports):
    assert forbidden_imports(imports) == []


def test_no_imports_run_in_a_circle(imports):
    assert find_circle(imports) is None


def test_the_checks_notice_a_circle_of_folders_and_a_late_import():
    sources = {
        "dsa_kernels.runtime.a": "from dsa_kernels.sm90 import b",
        "dsa_kernels.sm90.b": "",
        "dsa_kernels.sm90.c": "def f():\n    import dsa_kernels.runtime.d, dsa_kernels.loss.ops",
    }
    imports = set(imports_of(sources))
    assert "dsa_kernels.runtime imports dsa_kernels.sm90" in find_circle(imports)
    assert forbidden_imports(imports) == ["dsa_kernels.sm90.c imports dsa_kernels.loss.ops"]
