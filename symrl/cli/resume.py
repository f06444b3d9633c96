"""`symrl resume`."""

import argparse

from symrl.cli import parsing
from symrl.errors import UsageError
from symrl.utils.spelling import number


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    parser.add_argument("dir", metavar="DIR", help="A run directory.")
    parser.add_argument(
        "--steps",
        metavar="N",
        type=number,
        help="Train this many steps beyond the newest checkpoint, not to the run's own target.",
    )
    parser.add_argument(
        "--target-return", metavar="X", help="Stop at this mean return, or none, not the run's own."
    )
    parser.add_argument("--backend", metavar="NAME", help="auto, native or xla, not the run's own.")
    parser.add_argument(
        "--threads", metavar="N", type=number, help="The most threads for a native step."
    )
    parsing.add_allow_import(parser)
    parsing.add_ray_address(parser)


def run(args: argparse.Namespace) -> None:
    from symrl.checkpoint import files
    from symrl.configs import AgentConfig, RunOptions
    from symrl.experiments import running
    from symrl.sweeps import directory

    if (files.as_path(args.dir) / directory.RECORD).exists():
        raise UsageError(f"{args.dir} holds a sweep. Repeat its symrl sweep command to go on.")
    given = {"backend": args.backend, "threads": args.threads, "target_return": args.target_return}
    known = AgentConfig.options() | RunOptions.options()
    overrides = {k: known[k].checked(known[k].parsed(x)) for k, x in given.items() if x is not None}
    running.resume(args.dir, args.steps, args.allow_import, **overrides)
