"""`dsa-backend generate`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, TextIO

from dsa_backend.offline.engine import Sampling
from dsa_backend.offline.generator import ENGINES, Generator, choose_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Other options are vLLM's engine arguments, such as --tensor-parallel-size 8 or "
        "--kv-cache-dtype fp8. The embedded runner takes a few, and refuses the rest by name."
    )
    add = parser.add_argument
    add(
        "--prompts",
        required=True,
        metavar="FILE",
        help="text with one prompt a line, or JSON Lines with prompt, messages or "
        "prompt_token_ids; - is standard input",
    )
    add(
        "--model",
        metavar="DIR_OR_HUB_ID",
        help="a checkpoint (default: a bundled tiny DeepSeek-V3.2 that recalls pass keys)",
    )
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="JSON Lines; an interrupted run resumes from it (default: standard output)",
    )
    add(
        "--engine",
        choices=ENGINES,
        default="auto",
        help="auto is vLLM where it is installed and there is a GPU, else the embedded runner",
    )
    add("--no-progress", action="store_true", help="draw no progress bar")

    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, metavar="N", help="new tokens a prompt (default: %(default)s)")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: %(default)s)")
    add("--top-p", type=float, metavar="P", help="nucleus mass (default: %(default)s)")
    add("--seed", type=int, metavar="N", help="seed of the samples (default: %(default)s)")
    add("--ignore-eos", action="store_true", help="continue past the end token")
    parser.set_defaults(**vars(Sampling()), engine_flags=[])


def run(arguments: argparse.Namespace) -> int:
    sampling = Sampling(
        **{field.name: getattr(arguments, field.name) for field in fields(Sampling)}
    )
    prompts = Path("/dev/stdin" if arguments.prompts == "-" else arguments.prompts)
    to_stdout = arguments.output in (None, Path("-"), Path("/dev/stdout"))
    # Bars for loading a checkpoint would bury our own messages in a log file.
    if arguments.no_progress or arguments.model is None or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with _reserved_stdout() as stdout:
        options = _parse_engine_flags(arguments.engine, arguments.engine_flags)
        # Lines on the terminal show progress themselves, and would tear the bar.
        progress = not arguments.no_progress and not (to_stdout and stdout.isatty())
        with Generator(arguments.model, engine=arguments.engine, **options) as generator:
            output = stdout if to_stdout else arguments.output
            generator.generate(prompts, sampling, output=output, progress=progress)
    return 0


def _parse_engine_flags(engine: str, flags: list[str]) -> dict[str, Any]:
    if not flags:
        return {}
    if choose_engine(engine)[0] == "vllm":
        from dsa_backend.offline import vllm_engine

        return vllm_engine.parse_options(flags)
    from dsa_backend.offline.embedded import options

    return options.parse_options(flags)


@contextlib.contextmanager
def _reserved_stdout() -> Iterator[TextIO]:
    """Keep standard output for results; what libraries and workers print goes to standard error."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as reserved:
        os.dup2(2, 1)
        try:
            yield reserved
        finally:
            sys.stdout.flush()
            os.dup2(reserved.fileno(), 1)
