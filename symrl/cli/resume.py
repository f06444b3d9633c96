"""`symrl resume`."""

import argparse

from symrl.cli import options, parsing
from symrl.configs import AgentConfig, check_option
from symrl.errors import UsageError

_PLACEMENT = ("backend", "threads")


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    parser.add_argument("dir", metavar="DIR", help="A run directory.")
    parser.add_argument(
        "--steps",
        metavar="N",
        type=parsing.number,
        help="Train this many steps beyond the newest checkpoint, not to the run's own target.",
    )
    texts = options.describe(AgentConfig)
    for name in _PLACEMENT:
        options.add_flag(
            parser, name, f"{texts[name].partition(' (default')[0]} By default the run's."
        )
    parsing.add_allow_import(parser)
    parsing.add_ray_address(parser)


def run(args: argparse.Namespace) -> None:
    from symrl import files
    from symrl.cli import running
    from symrl.cli.sweeping import directory

    if (files.as_path(args.dir) / directory.RECORD).exists():
        raise UsageError(f"{args.dir} holds a sweep. Repeat its symrl sweep command to go on.")
    given = {k: options.convert(k, value) for k, value in vars(args).items() if k in _PLACEMENT}
    overrides = {name: check_option(name, value) for name, value in given.items()}
    running.resume(args.dir, args.steps, args.allow_import, **overrides)
