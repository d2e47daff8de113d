"""The plugin stays light, and its contact with vLLM stays in one folder."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import dsa_backend.vllm

MODULES = [
    path
    for path in sorted(Path(dsa_backend.vllm.__file__).parent.rglob("*.py"))
    if path.parent.name != "internals"
]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.name)
def test_only_internals_reaches_into_vllm(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    assert not [name for name in imported if name.partition(".")[0] == "vllm"]

    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private = {node.attr for node in attributes if node.attr[0] == "_" and node.attr[1] != "_"}
    assert private <= own


def test_loading_the_plugin_imports_nothing_heavy():
    script = "import sys, dsa_backend.vllm; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert not {b"torch", b"vllm", b"dsa_kernels"} & set(loaded.split())
