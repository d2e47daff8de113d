"""`dsa-backend doctor`: what runs on this machine, and why."""

import argparse
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator
from typing import NamedTuple

_PACKAGES = (
    "dsa-backend",
    "torch",
    "triton",
    "transformers",
    "nvidia-cutlass-dsl",
    "cuda-bindings",
    "vllm",
)


class Finding(NamedTuple):
    topic: str
    text: str
    is_fault: bool = False  # something that is set up here will fail when it is used


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if something installed or configured here cannot work."


def run(arguments: argparse.Namespace) -> int:
    findings = [*_versions(), *_operators(), _kernel_cache(), _engine(), _vllm_backend()]
    width = max(len(finding.topic) for finding in findings)
    for topic, text, is_fault in findings:
        print(f"{topic:{width}}  {'FAULT: ' if is_fault else ''}{text}")
    return int(any(finding.is_fault for finding in findings))


def _versions() -> Iterator[Finding]:
    yield Finding("python", platform.python_version())
    for package in _PACKAGES:
        yield Finding(package, version_of(package) or "not installed")


def _operators() -> Iterator[Finding]:
    import torch

    from dsa_kernels.runtime import dispatch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus == 0:
        built_for_gpu = torch.version.cuda is not None
        cause = "PyTorch finds no usable one" if built_for_gpu else "PyTorch is built without CUDA"
        yield Finding("GPU", f"none: {cause}")
    chosen = set()
    for device in [f"cuda:{index}" for index in range(gpus)] or ["cpu"]:
        try:
            implementation, reason = dispatch.explain(device)
        except (dispatch.UnavailableError, ValueError) as error:
            yield Finding(f"operators on {device}", str(error), is_fault=True)
        else:
            yield Finding(f"operators on {device}", f"{implementation}, because {reason}")
            chosen.add(implementation)
    if chosen - {"reference"} and version_of("triton"):
        yield _portable_kernels(are_chosen="portable" in chosen)


def _portable_kernels(are_chosen: bool) -> Finding:
    topic = "portable kernels"
    role = "run every call that they can" if are_chosen else "take the calls that sm90 declines"
    # Triton builds its launcher when it first runs a kernel.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return Finding(topic, f"{role}, but Triton needs gcc, clang or CC", is_fault=True)
    return Finding(topic, f"{role}; they compile on first use, and are tested only on an H200")


def _kernel_cache() -> Finding:
    from dsa_kernels import catalog
    from dsa_kernels.jit import compile_cache

    variants = catalog.variants()
    cached = sum(map(compile_cache.is_cached, variants))
    text = f"{cached} of {len(variants)} Hopper kernels in {compile_cache.directory()}"
    if cached < len(variants) and version_of(compile_cache.COMPILER):
        text += "; on Hopper the rest compile on first use, or with `dsa-backend compile`"
    elif cached < len(variants):
        text += f"; the rest need {compile_cache.COMPILER}"
    return Finding("kernel cache", text)


def _engine() -> Finding:
    from dsa_backend.offline.generator import choose_engine

    return Finding("generate's engine", ", because ".join(choose_engine("auto")))


def _vllm_backend() -> Finding:
    topic = "vLLM backend DSA"
    if version_of("vllm") is None:
        return Finding(topic, "unavailable: install dsa-backend[vllm]")
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="dsa"):
        return Finding(topic, "vLLM finds it only if dsa-backend is installed", is_fault=True)
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "dsa" not in allowed.split(","):
        return Finding(topic, "VLLM_PLUGINS leaves out dsa", is_fault=True)
    from dsa_backend.vllm import internals

    try:
        internals.check_release()
    except (ImportError, RuntimeError, ValueError) as error:
        return Finding(topic, str(error), is_fault=True)
    return Finding(topic, "registered; select it with --attention-backend DSA")


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
