"""`symrl sweep`."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from symrl.cli import parsing, train
from symrl.errors import InvalidInputError
from symrl.experiments import env_kwargs
from symrl.sweeps import grid
from symrl.utils.spelling import number
from symrl.utils.types import State

T = TypeVar("T")


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    train.add_task(parser, "The sweep's directory: new, empty, or that of the sweep to go on with.")
    parser.usage = "%(prog)s ALGO ENV --steps N --out DIR [--seeds N] [--grid NAME X ...] "
    parser.usage += "[--range NAME KIND X ...] [options]"
    add = parser.add_argument_group("options of the sweep").add_argument
    add(
        "--seeds",
        metavar="N",
        help="How many seeds each setting gets, counted up from --seed. "
        f"(default: {grid.SEEDS}, or 1 with --range)",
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
        "--range",
        dest="ranges",
        metavar=("NAME KIND", "X"),
        nargs="+",
        action="append",
        default=[],
        help="In place of a grid, a range to search: uniform, log or int with its two ends, or "
        "choice with its values: --range policy-lr log 1e-4 1e-2. Repeat it for each option.",
    )
    add(
        "--draws",
        metavar="N",
        help=f"How many settings to draw from the ranges. (default: {grid.DRAWS})",
    )
    add(
        "--parallel",
        metavar="N",
        type=number,
        help="The most trials that run at once. By default one for each of Ray's CPUs.",
    )
    train.add_options(parser, train.find_algorithm(argv))


def run(args: argparse.Namespace) -> None:
    given = train.gather(args, also=("seeds", "grid", "ranges", "draws"))
    counts = (given.get(x) if vars(args)[x] is None else vars(args)[x] for x in ("seeds", "draws"))
    axes = _varied(args, given, "grid", grid.checked_axes)
    ranges = _varied(args, given, "ranges", grid.checked_ranges)
    for name, values in (axes | {name: one.values for name, one in ranges.items()}).items():
        if (key := name.removeprefix(grid.ENV)) != name:
            values[:] = [env_kwargs.as_meant(given["env"], {key: x})[key] for x in values]
    sweep = grid.plan(given, axes, ranges, *map(number, counts))

    from symrl.sweeps import runner

    runner.conduct(sweep, args.out, args.parallel)


def _varied(
    args: argparse.Namespace,
    given: State,
    table_name: str,
    checked: Callable[[list[tuple[str, object]], str], dict[str, T]],
) -> dict[str, T]:
    """The grid or the ranges, from the file's table and from the flags."""
    table = given.get(table_name, {})
    if not isinstance(table, dict):
        raise InvalidInputError(f"{table_name} must be a table of lists, got {table!r}.")
    in_file = dict(table)
    if isinstance(table.get("env"), dict):  # TOML reads env.g as a table
        in_file |= {grid.ENV + key: values for key, values in in_file.pop("env").items()}
    for key, value in table.items():
        if not isinstance(value, list | dict):
            raise InvalidInputError(
                f"{key} = {value!r} stands below [{table_name}] in {args.config}, where each key "
                f"needs a list. If it holds for the whole sweep, move it above [{table_name}]."
            )
    in_flags = [
        (
            name,
            [*map(parsing.literal, texts)] if grid.axis_name(name).startswith(grid.ENV) else texts,
        )
        for name, *texts in vars(args)[table_name]
    ]
    varied, flagged = (checked([*x], given["algo"]) for x in (in_file.items(), in_flags))
    for name in (*vars(args), *(grid.axis_name(grid.ENV + key) for key, _ in args.env_kwargs)):
        if name in flagged:
            flag = table_name.removesuffix("s")
            raise InvalidInputError(f"{name} is given both as one value and in --{flag}.")
        varied.pop(name, None)  # flags win over the file
    return varied | flagged
