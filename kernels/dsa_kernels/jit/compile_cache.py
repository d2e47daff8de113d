"""Compiled Hopper kernels, kept on disk. Only a miss imports the compiler."""

import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import struct
import tempfile
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from dsa_kernels.jit import sources

ARCHITECTURE = "sm_90a"
COMPILER = "nvidia-cutlass-dsl"
# Where the two tables that end an ELF file start, then each one's entry size and count.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")
_log = logging.getLogger(__name__)
_compiled: list[str] = []


@dataclass(frozen=True)
class Variant:
    """A kernel module and the options of its `Kernel` class. Sizes of a batch are never options."""

    module: str  # below dsa_kernels
    options: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, module: str, **options: int | str) -> "Variant":
        return cls(module, tuple(options.items()))

    @property
    def name(self) -> str:
        """The kernel's name in profiles."""
        operator, _, *kernel = self.module.split(".")
        options = [
            name if value is True else value if isinstance(value, str) else f"{name}{value}"
            for name, value in self.options
            if value is not False
        ]
        return "_".join(["dsa", operator, *kernel, *options])


@dataclass(frozen=True, eq=False)
class Binary:
    """Machine code and what a launch needs to know about it."""

    entry: str
    threads: int
    shared_bytes: int
    signature: str  # a `struct` format character for each parameter
    ptx: str
    cubin: bytes
    cluster: int = 1  # thread blocks, along x

    def is_whole(self) -> bool:
        """The compiler returns its results through files, and does not notice a short write."""
        if len(self.cubin) < _ELF_TABLES.size or not self.ptx.rstrip("\0\n").endswith("}"):
            return False
        segments, sections, *sizes = _ELF_TABLES.unpack_from(self.cubin)
        end = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        return end <= len(self.cubin) and self.ptx.count("{") == self.ptx.count("}")


def directory() -> Path:
    """Where compiled kernels are kept."""
    if chosen := os.environ.get("DSA_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsa-backend"


def compilations() -> int:
    """How many kernels this process has compiled."""
    return len(_compiled)


def is_cached(variant: Variant) -> bool:
    return _read(_path(variant)) is not None


@functools.cache
def ensure(variant: Variant) -> Binary:
    """Read a kernel from the cache, compiling it first if it is missing or damaged."""
    path = _path(variant)
    if binary := _read(path):
        return binary
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        _log.warning("Cannot keep compiled kernels in %s: %s", path.parent, error)
        return _compile(variant)
    with lock:
        if binary := _read(path):  # another rank held the lock and compiled it
            return binary
        binary = _compile(variant)
        try:
            _write(path, binary)
        except OSError as error:
            _log.warning("Cannot keep compiled kernels in %s: %s", path.parent, error)
        return binary


def _compile(variant: Variant) -> Binary:
    if _compiler_version() is None:
        raise RuntimeError(
            f"{variant.name} is not in {directory()} and {COMPILER} is not installed. "
            "Install it, or run `dsa-backend compile` elsewhere and copy that folder here."
        )
    from dsa_kernels.jit.compiler import compile_kernel

    _log.info("Compiling %s", variant.name)
    _compiled.append(variant.name)
    module, options = f"dsa_kernels.{variant.module}", dict(variant.options)
    binary = Binary(*compile_kernel(module, options, variant.name, ARCHITECTURE))
    if not binary.is_whole():
        raise RuntimeError(
            f"the compiler's output for {variant.name} was cut off; is {tempfile.gettempdir()} "
            "full, or the size of files limited?"
        )
    return binary


@functools.cache
def _compiler_version() -> str | None:
    try:
        return importlib.metadata.version(COMPILER)
    except importlib.metadata.PackageNotFoundError:
        return None


def _path(variant: Variant) -> Path:
    source = sources.digest(f"dsa_kernels.{variant.module}", "dsa_kernels.jit.compiler")
    key = repr((variant, source, ARCHITECTURE))
    stem = f"{variant.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    version = _compiler_version()
    if version is None:  # an image without the compiler takes what any version left
        return max(directory().glob(f"{stem}-*.zip"), default=directory() / f"{stem}-none.zip")
    return directory() / f"{stem}-{version}.zip"


def _read(path: Path) -> Binary | None:
    try:
        with zipfile.ZipFile(path) as archive:  # its checksums expose a damaged entry
            binary = Binary(**json.loads(archive.read("kernel.json")), cubin=archive.read("cubin"))
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None
    return binary if binary.is_whole() else None


def _write(path: Path, binary: Binary) -> None:
    fields = asdict(binary)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("cubin", fields.pop("cubin"))
            archive.writestr("kernel.json", json.dumps(fields))
        partial.replace(path)
