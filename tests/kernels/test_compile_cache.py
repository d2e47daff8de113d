"""The disk cache of compiled kernels, through fresh processes as users meet it."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

from dsa_kernels.jit import compile_cache, sources
from dsa_kernels.jit.compile_cache import Variant

VARIANT = Variant.of("indexer.sm90.stage", element="f32")
FETCH = f"""
import json, sys
from dsa_kernels.jit.compile_cache import Variant, compilations, ensure
binary = ensure({VARIANT!r})
print(json.dumps([compilations(), "cutlass" in sys.modules, binary.cubin.hex()]))
"""


def fetch(folder, ranks=1):
    environment = os.environ | {"DSA_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", FETCH]
    running = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(ranks)
    ]
    return [json.loads(process.communicate(timeout=300)[0]) for process in running]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DSA_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def ensure():
    """Without the memory of this process."""
    return compile_cache.ensure.__wrapped__


def test_ranks_that_start_together_compile_once_and_the_rest_never_import_the_compiler(folder):
    results = fetch(folder, ranks=3)
    assert sorted(result[:2] for result in results) == [[0, False], [0, False], [1, True]]
    assert len({result[2] for result in results}) == 1


def test_damage_anywhere_in_an_entry_is_never_loaded(folder, ensure):
    whole = ensure(VARIANT)
    (path,) = folder.glob("*.zip")
    stored = path.read_bytes()
    for at in range(0, len(stored), 7):
        for damaged in (stored[:at], stored[:at] + bytes([stored[at] ^ 0x55]) + stored[at + 1 :]):
            path.write_bytes(damaged)
            if compile_cache.is_cached(VARIANT):  # the byte was padding or a date
                assert vars(ensure(VARIANT)) == vars(whole)
    path.write_bytes(stored[:100])
    assert ensure(VARIANT).cubin == whole.cubin
    assert compile_cache.is_cached(VARIANT)


def test_an_entry_that_holds_a_cut_off_binary_is_rebuilt(folder, ensure):
    """Its archive is sound, as when the compiler's own files were cut."""
    whole = ensure(VARIANT)
    (path,) = folder.glob("*.zip")
    for field, last in ("ptx", whole.ptx.rindex("}")), ("cubin", len(whole.cubin) - 1):
        for size in [*range(0, last, 61), last]:
            compile_cache._write(path, replace(whole, **{field: getattr(whole, field)[:size]}))
            assert not compile_cache.is_cached(VARIANT), f"{size} bytes of the {field}"
    assert ensure(VARIANT).cubin == whole.cubin
    assert compile_cache.is_cached(VARIANT)


@pytest.mark.parametrize("limit", [0, 1024])
def test_a_limit_on_file_sizes_is_an_error_and_stores_nothing(folder, ensure, monkeypatch, limit):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # or Python would cut its own cache
    tempfile.gettempdir()  # which tries a write, once
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(RuntimeError, match="was cut off"):
            ensure(VARIANT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(folder.glob("*.zip"))


def test_options_and_compiler_version_are_part_of_the_key(folder, ensure, monkeypatch):
    ensure(VARIANT)
    assert compile_cache.is_cached(VARIANT)
    assert not compile_cache.is_cached(Variant.of("indexer.sm90.stage", element="f16"))
    monkeypatch.setattr(compile_cache, "_compiler_version", lambda: "99.0")
    assert not compile_cache.is_cached(VARIANT)


def test_an_image_without_the_compiler_uses_the_cache_or_says_what_is_missing(
    folder, ensure, monkeypatch
):
    whole = ensure(VARIANT)
    monkeypatch.setattr(compile_cache, "_compiler_version", lambda: None)
    assert ensure(VARIANT).cubin == whole.cubin
    with pytest.raises(RuntimeError, match="nvidia-cutlass-dsl is not installed"):
        ensure(Variant.of("indexer.sm90.stage", element="f16"))


def test_a_folder_that_cannot_be_written_only_costs_a_warning(folder, ensure, monkeypatch, caplog):
    (folder / "file").touch()
    monkeypatch.setenv("DSA_CACHE_DIR", str(folder / "file" / "kernels"))
    assert ensure(VARIANT).cubin.startswith(b"\x7fELF")
    assert "Cannot keep compiled kernels" in caplog.text


def test_the_digest_follows_imports_into_subfolders_and_nothing_else(tmp_path):
    files = {
        "op/sm90/forward/kernel.py": "from dsa_kernels.op.sm90 import part\nimport torch",
        "op/sm90/part.py": "def f():\n    from dsa_kernels.formats import WIDTH",
        "formats.py": "import dsa_kernels.shared.rule\nfrom dsa_kernels.sizes import TILE",
        "shared/rule.py": "from dsa_kernels import formats",
        "sizes/__init__.py": "TILE = 64",
        "op/sm90/launch.py": "from dsa_kernels.op.sm90 import part",
    }

    def digest(changed):
        root = tmp_path / str(changed).replace("/", "_")
        for name, text in files.items():
            path = root / "dsa_kernels" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\nx = 1" * (name == changed))
        return sources.digest("dsa_kernels.op.sm90.forward.kernel", root=root)

    assert [name for name in files if digest(name) == digest(None)] == ["op/sm90/launch.py"]
