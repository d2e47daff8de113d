"""The `dsa-backend` command. Only the chosen subcommand is imported, so `--help` is quick."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from dsa_backend.doctor import version_of
from dsa_backend.offline import InputError

# Each module has `add_arguments(parser)` and `run(arguments) -> exit status`.
_COMMANDS = {
    "generate": ("dsa_backend.offline.command", "complete a file of prompts"),
    "convert": ("dsa_backend.convert.command", "give a dense Llama, Mistral or Qwen indexers"),
    "compare": ("dsa_backend.bench.compare.command", "check results and speed against stock's"),
    "compile": ("dsa_backend.precompile", "fill the cache of Hopper kernels; needs no GPU"),
    "bench": ("dsa_backend.bench.command", "check the kernels, then time them beside their peers"),
    "doctor": ("dsa_backend.doctor", "say which implementation runs on this machine, and why"),
}
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _build_parser(chosen=argv[0] if argv else None)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and "engine_flags" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.engine_flags = unknown
    _show_log()
    try:
        return arguments.run(arguments) or 0
    except BrokenPipeError:
        return _BROKEN_PIPE
    except (InputError, OSError) as error:
        print(f"dsa-backend {arguments.command}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"dsa-backend {arguments.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _build_parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsa-backend", description="DeepSeek Sparse Attention on Hopper GPUs."
    )
    version = version_of("dsa-backend") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        # An abbreviation could capture one of the flags that are passed on to vLLM.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _show_log() -> None:
    logger = logging.getLogger("dsa_backend")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)


if __name__ == "__main__":
    sys.exit(main())
