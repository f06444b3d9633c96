"""`symrl sweep`."""

import argparse

from symrl import checks
from symrl.cli import parsing, train
from symrl.cli.sweeping import grid


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    train.add_task(parser, "The sweep's directory: new, empty, or that of the sweep to go on with.")
    parser.usage = "%(prog)s ALGO ENV --steps N --out DIR [--seeds N] [--grid NAME X ...] [options]"
    add = parser.add_argument_group("options of the sweep").add_argument
    add(
        "--seeds",
        metavar="N",
        help=f"How many seeds each setting gets, counted up from --seed. (default: {grid.SEEDS})",
    )
    add(
        "--grid",
        metavar=("NAME", "X"),
        nargs="+",
        action="append",
        default=[],
        help="An option of the agent, or env.KEY, and its values: --grid hidden 64,64 256,256. "
        f"Repeat it to try every combination, up to {grid.MAX_TRIALS:,} trials with the seeds.",
    )
    add(
        "--parallel",
        metavar="N",
        type=parsing.number,
        help="The most trials that run at once. By default one for each of Ray's CPUs.",
    )
    train.add_options(parser, argv)


def run(args: argparse.Namespace) -> None:
    sweep = grid.plan(args)
    parallel = None if args.parallel is None else checks.integer("parallel", args.parallel)

    from symrl.cli.sweeping import conducting

    conducting.conduct(sweep, args.out, parallel)
