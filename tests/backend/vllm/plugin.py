"""The entry point that puts vLLM on `cpu_platform`, for processes with `environment()`."""

import sys
from pathlib import Path


def platform():
    return "tests.backend.vllm.cpu_platform.InterpretedPlatform"


def environment(folder: Path) -> dict[str, str]:
    metadata = folder / "interpreted_platform-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Name: interpreted-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[vllm.platform_plugins]\ninterpreted = {__name__}:platform\n"
    )
    return {
        "PYTHONPATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "",  # keeps Triton enabled without a driver
        "TRITON_INTERPRET": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "DSA_IMPLEMENTATION": "",
    } | _bytecode(folder)


def _bytecode(folder: Path) -> dict[str, str]:
    """Compiling vLLM's sources anew would double the start-up time of each further process."""
    if not sys.dont_write_bytecode:
        return {}
    return {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
