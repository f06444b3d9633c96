"""`symrl sweep`."""

import argparse

from symrl.cli import parsing, train
from symrl.errors import InvalidInputError
from symrl.experiments import env_kwargs
from symrl.sweeps import grid
from symrl.utils.spelling import number
from symrl.utils.types import State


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
        type=number,
        help="The most trials that run at once. By default one for each of Ray's CPUs.",
    )
    train.add_options(parser, train.find_algorithm(argv))


def run(args: argparse.Namespace) -> None:
    given = train.gather(args, also=("seeds", "grid"))
    seeds = given.get("seeds", grid.SEEDS) if args.seeds is None else args.seeds
    sweep = grid.plan(given, _axes(args, given), number(seeds))

    from symrl.sweeps import runner

    runner.conduct(sweep, args.out, args.parallel)


def _axes(args: argparse.Namespace, given: State) -> dict[str, list[object]]:
    table = given.get("grid", {})
    if not isinstance(table, dict):
        raise InvalidInputError(f"grid must be a table of lists, got {table!r}.")
    in_file = dict(table)
    if isinstance(table.get("env"), dict):  # TOML reads env.g as a table
        in_file |= {grid.ENV + key: values for key, values in in_file.pop("env").items()}
    in_flags = [
        (
            name,
            [*map(parsing.literal, texts)] if grid.axis_name(name).startswith(grid.ENV) else texts,
        )
        for name, *texts in args.grid
    ]
    axes, flagged = (grid.checked_axes(x, given["algo"]) for x in ([*in_file.items()], in_flags))
    for name in (*vars(args), *(grid.axis_name(grid.ENV + key) for key, _ in args.env_kwargs)):
        if name in flagged:
            raise InvalidInputError(f"{name} is given both as one value and in --grid.")
        axes.pop(name, None)  # flags win over the file
    axes |= flagged
    for name in (name for name in axes if name.startswith(grid.ENV)):
        key = name.removeprefix(grid.ENV)
        axes[name] = [env_kwargs.as_meant(given["env"], {key: x})[key] for x in axes[name]]
    return axes
