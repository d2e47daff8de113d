"""`dsa-backend compile`: fill the kernel cache, so that serving never compiles."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import TYPE_CHECKING

from dsa_backend.offline import InputError

if TYPE_CHECKING:
    from dsa_kernels.jit.compile_cache import Variant

# Each process holds its own copy of the compiler.
_MOST_DEFAULT_JOBS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The cache is $DSA_CACHE_DIR, or else ~/.cache/dsa-backend."
    parser.add_argument(
        "--jobs",
        "-j",
        type=int,
        default=min(_usable_cores(), _MOST_DEFAULT_JOBS),
        metavar="N",
        help="compiler processes (default here: %(default)s)",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="kernels whose name has TEXT")
    parser.add_argument(
        "--list", action="store_true", help="name the kernels and say which are cached"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {arguments.jobs}")
    from dsa_kernels import catalog
    from dsa_kernels.jit import compile_cache

    variants = [variant for variant in catalog.variants() if arguments.only in variant.name]
    if not variants:
        raise InputError(f"no kernel's name has {arguments.only!r}; --list shows the names")
    missing = [variant for variant in variants if not compile_cache.is_cached(variant)]
    if arguments.list:
        for variant in variants:
            print(f"{'missing' if variant in missing else 'cached':8}{variant.name}")
        return 0

    directory = compile_cache.directory()
    started = time.perf_counter()
    failures = 0
    if missing:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            raise InputError(
                f"cannot write to {directory}: {error.strerror}; set DSA_CACHE_DIR"
            ) from error
        failures = _compile_all(missing, arguments.jobs)
    print(
        f"{len(missing) - failures} compiled in {time.perf_counter() - started:.0f} s, "
        f"{len(variants) - len(missing)} already cached, {failures} failed: {directory}"
    )
    return 1 if failures else 0


def _compile_all(variants: Sequence["Variant"], jobs: int) -> int:
    """Return how many failed. One kernel's failure does not stop the others."""
    from rich.console import Console
    from rich.progress import track

    failures = 0
    pool = ProcessPoolExecutor(min(jobs, len(variants)), multiprocessing.get_context("spawn"))
    try:
        names = {pool.submit(_compile_one, variant): variant.name for variant in variants}
        console = Console(stderr=True)
        for future in track(as_completed(names), "Compiling", len(names), console=console):
            if problem := future.exception() or future.result():
                failures += 1
                print(f"{names[future]}: {problem}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def _compile_one(variant: "Variant") -> str | None:
    from dsa_kernels.jit import compile_cache

    try:
        compile_cache.ensure(variant)
    except Exception as error:  # as text, because the compiler's exceptions do not all pickle
        return f"{type(error).__name__}: {error}"
    return None if compile_cache.is_cached(variant) else "compiled, but could not be stored"


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
