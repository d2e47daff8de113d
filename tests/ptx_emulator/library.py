"""Builds the C++ interpreter on first use and loads it."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
CACHE = Path(__file__).parents[2] / "build" / "ptx_emulator"
COMPILE = (
    "g++ -std=c++17 -O2 -ftree-vectorize -march=native -fno-math-errno -fno-trapping-math "
    "-Wall -Wextra -Wno-psabi -shared -fPIC -fvisibility=hidden -x c++ -"
)


class Launch(ctypes.Structure):
    """Mirrors `Launch` in native/machine.hpp."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("threads", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
        ("multiprocessors", ctypes.c_uint32),
        ("cluster_size", ctypes.c_uint32),
        ("seed", ctypes.c_uint32),
        ("storage_count", ctypes.c_uint32),
        ("storages", ctypes.POINTER(ctypes.c_uint64)),
        ("parameters", ctypes.c_char_p),
        ("time_limit", ctypes.c_double),
    )


def _fingerprint() -> str:
    # With -march=native, a library built on another processor may not run on this one.
    processor = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in processor if line.startswith(("flags", "Features"))), "")
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.?pp"))]
    return hashlib.sha256("\0".join([COMPILE, features, *sources]).encode()).hexdigest()[:16]


def _build(target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(f".{os.getpid()}.partial")
    # One translation unit, so that the standard headers are parsed once.
    unit = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp")))
    subprocess.run([*COMPILE.split(), "-o", str(partial)], input=unit, text=True, check=True)
    partial.replace(target)


@functools.cache
def interpreter() -> ctypes.CDLL:
    """Both entry points return an error message, or None on success."""
    target = CACHE / f"{_fingerprint()}.so"
    if not target.exists():
        _build(target)
    library = ctypes.CDLL(str(target))
    library.ptx_load.argtypes = [ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p)]
    library.ptx_run.argtypes = [ctypes.c_void_p, ctypes.POINTER(Launch)]
    library.ptx_load.restype = library.ptx_run.restype = ctypes.c_char_p
    return library
