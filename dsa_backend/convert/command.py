"""`dsa-backend convert`."""

import argparse
import os
import sys
from pathlib import Path

from dsa_backend.convert.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The same command resumes after an interruption. On several GPUs, run it as "
        "accelerate launch -m dsa_backend.cli convert ..."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Llama, Mistral, Qwen2 or Qwen3: a folder or a Hub id")
    add(
        "--data",
        required=True,
        type=Path,
        metavar="PATH",
        help="a folder of text files, or JSON Lines with a text field",
    )
    add("--output", required=True, type=Path, metavar="DIR", help="a new folder for the result")
    Options.add_flags(parser, without=("queries", "learning_rate"))
    add("--no-progress", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> int:
    options = Options(**Options.given_in(arguments))
    # Bars for loading a checkpoint would bury our own messages in a log file.
    if arguments.no_progress or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import rich

    from dsa_backend.convert import conversion, ranks, report

    paths = (arguments.model, arguments.data, arguments.output)
    result = conversion.convert(*paths, **vars(options), progress=not arguments.no_progress)
    if ranks.state().is_main_process:
        count, length = result.held_out.sequences, result.held_out.length
        print(f"Trained for {len(result.losses):,} steps, in {result.training_seconds:,.0f} s.")
        print(f"On {count * length:,} tokens of held-out text, in sequences of {length:,}:")
        rich.print(result.table())
        if length <= options.top_k:
            print("Sequences this short have no key to drop, so the two rows cannot differ.")
        print(f"Wrote {arguments.output}, with {report.REPORT} and {report.PLOT}.")
    ranks.state().destroy_process_group()
    return 0
