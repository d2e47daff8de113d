"""`dsa-backend generate`."""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from dsa_backend.offline.engine import Sampling
from dsa_backend.offline.errors import naming
from dsa_backend.offline.generator import ENGINES, Generator, choose_engine, engine_class
from dsa_backend.offline.prompt_files import FORMATS

_SOME_FAILED, _MOST_SHOWN = 3, 10
_STDOUT = "standard output"

logger = logging.getLogger(__name__)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """The prompts, the model and the engine, for every command that runs a model on prompts."""
    parser.epilog = (
        "Other options are vLLM's engine arguments, such as --tensor-parallel-size 8 or "
        "--kv-cache-dtype fp8. The embedded runner takes a few, and refuses the rest by name."
    )
    add = parser.add_argument
    add(
        "--prompts",
        required=True,
        type=lambda name: Path("/dev/stdin" if name == "-" else name),
        metavar="FILE",
        help="text with one prompt a line, JSON Lines such as an OpenAI batch file, a JSON array, "
        "or a table with a prompt column; - is standard input",
    )
    add("--prompt-format", choices=FORMATS, help="where the file's name does not say")
    add(
        "--model",
        metavar="DIR_OR_HUB_ID",
        help="a checkpoint or LoRA folder (default: a bundled tiny model that recalls pass keys)",
    )
    add(
        "--engine",
        choices=ENGINES,
        default="auto",
        help="auto is vLLM where it is installed and there is a GPU, else the embedded runner",
    )
    parser.set_defaults(engine_flags=[])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="JSON Lines; an interrupted run resumes from it (default: standard output)",
    )
    add("--no-progress", action="store_true", help="draw no progress bar")
    Sampling.add_flags(parser.add_argument_group("sampling", "for the lines that do not set them"))


def run(arguments: argparse.Namespace) -> int:
    to_stdout = arguments.output in (None, Path("-"), Path("/dev/stdout"))
    # Bars for loading a checkpoint would bury our own messages in a log file.
    if arguments.no_progress or arguments.model is None or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with reserved_stdout() as stdout:
        options = parse_engine_flags(arguments.engine, arguments.engine_flags)
        # Lines on the terminal show progress themselves, and would tear the bar.
        progress = not arguments.no_progress and not (to_stdout and stdout.isatty())
        with Generator(arguments.model, engine=arguments.engine, **options) as generator:
            results = generator.generate(
                arguments.prompts,
                Sampling.given_in(arguments),
                output=stdout if to_stdout else arguments.output,
                progress=progress,
                prompt_format=arguments.prompt_format,
            )
    if failed := [result for result in results if getattr(result, "error", None)]:
        logger.error("%d requests could not run, and have error rows:", len(failed))
        for row in failed[:_MOST_SHOWN]:
            logger.error("%s: %s", row.custom_id, row.error["message"])
    return _SOME_FAILED if failed else 0


def parse_engine_flags(engine: str, flags: list[str]) -> dict[str, Any]:
    return engine_class(choose_engine(engine)[0]).parse_flags(flags) if flags else {}


@contextlib.contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Keep standard output for results; what libraries and workers print goes to standard error."""
    sys.stdout.flush()
    raw = io.FileIO(os.dup(1), "w")
    raw.name = _STDOUT
    reserved = io.TextIOWrapper(io.BufferedWriter(raw), encoding="utf-8")
    os.dup2(2, 1)
    try:
        yield reserved
    finally:
        sys.stdout.flush()
        os.dup2(raw.fileno(), 1)
        with naming(_STDOUT):
            reserved.close()
