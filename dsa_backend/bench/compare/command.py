"""`dsa-backend compare`."""

import argparse
import logging
import os
from pathlib import Path

from dsa_backend.offline import InputError, Sampling
from dsa_backend.offline.command import add_input_arguments, parse_engine_flags, reserved_stdout
from dsa_backend.offline.errors import naming
from dsa_backend.offline.generator import choose_engine, locate_model
from dsa_backend.offline.prompts import read_prompts

_DIFFERS, _FAILED = 1, 3

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--max-tokens",
        type=int,
        default=Sampling().max_tokens,
        metavar="N",
        help="new tokens a prompt (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")


def run(arguments: argparse.Namespace) -> int:
    from dsa_backend.bench.compare.comparison import compare

    max_tokens = Sampling(max_tokens=arguments.max_tokens).max_tokens
    prompts = read_prompts(arguments.prompts, arguments.prompt_format)
    model = locate_model(arguments.model)
    if arguments.json is not None:
        _check_output(arguments.json, arguments.prompts)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with reserved_stdout() as stdout:
        engine, reason = choose_engine(arguments.engine)
        logger.info("Engine: %s, because %s", engine, reason)
        options = parse_engine_flags(engine, arguments.engine_flags)
        try:
            report = compare(model, prompts, engine, options, max_tokens)
        except InputError:
            raise
        except Exception:  # Python's own status, 1, would say that the results differ
            logger.exception("The comparison did not finish")
            return _FAILED
        report.show(stdout)
    if arguments.json is not None:
        with naming(str(arguments.json)):
            arguments.json.write_text(report.as_json())
    return _DIFFERS if report.verdict == "differs" else 0


def _check_output(path: Path, prompts: Path) -> None:
    """Fail now, and not after minutes of work."""
    if path.exists() and path.samefile(prompts):
        raise InputError(f"--json would overwrite the prompts in {path}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write the figures to {path}")
