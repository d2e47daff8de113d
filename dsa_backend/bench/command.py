"""The options of `dsa-backend bench`. Reading them does not import PyTorch."""

import argparse
from pathlib import Path

from dsa_backend.offline import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="globs such as 'index_*', 'stress/*' or 'engine_*' (default: the kernel cases, "
        "without 'stress/*')",
    )
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="save results here, keeping other cases' rows"
    )
    parser.add_argument(
        "--model",
        type=Path,
        metavar="DIR",
        help="for engine_decode/smollm2/*: the converted folder",
    )
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="for the same: text, as dsa-backend convert takes"
    )
    parser.add_argument(
        "--profile-host",
        action="store_true",
        help="for engine cases: print each function's microseconds, ours and then stock vLLM's",
    )
    parser.add_argument("--commit", help="the commit to record (default: ask git)")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument(
        "--peer", action="append", metavar="GLOB", help="time only these peers; may be repeated"
    )
    peers.add_argument("--no-peers", action="store_true", help="time only our kernels")
    parser.add_argument("--repeats", type=int, default=15, metavar="N", help="default: 15")
    parser.add_argument(
        "--tiny", action="store_true", help="shrink the cases to try the command; needs no GPU"
    )


def run(args: argparse.Namespace) -> int:
    """Return 0 if every case ran and was right, and 1 if one was not."""
    from dsa_backend.bench import cases, suite

    try:
        if args.list:
            print(*(cases.matching(args.cases) if args.cases else cases.NAMES), sep="\n")
            return 0
        prepared = suite.Suite(args)
    except (ValueError, OSError) as error:
        raise InputError(error) from error
    return 0 if prepared.run() else 1
