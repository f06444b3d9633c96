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
    parser.add_argument("--backend", metavar="NAME", help="auto, native or xla, not the run's own.")
    parser.add_argument(
        "--threads", metavar="N", type=number, help="The most threads for a native step."
    )
    parsing.add_allow_import(parser)
    parsing.add_ray_address(parser)


def run(args: argparse.Namespace) -> None:
    from symrl.checkpoint import files
    from symrl.configs import AgentConfig
    from symrl.experiments import running
    from symrl.sweeps import directory

    if (files.as_path(args.dir) / directory.RECORD).exists():
        raise UsageError(f"{args.dir} holds a sweep. Repeat its symrl sweep command to go on.")
    given = {"backend": args.backend, "threads": args.threads}
    known = AgentConfig.options()
    overrides = {k: known[k].checked(value) for k, value in given.items() if value is not None}
    running.resume(args.dir, args.steps, args.allow_import, **overrides)
