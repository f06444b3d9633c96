"""`symrl plot`."""

import argparse

from symrl.cli import parsing


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    add = parser.add_argument
    add("dirs", metavar="DIR", nargs="+", help="A run, or a directory with runs below it.")
    add(
        "--out",
        metavar="FILE",
        default="curves.png",
        help="The picture: .png, .svg or .pdf. (default: curves.png)",
    )
    add(
        "--metric",
        metavar="NAME",
        help="A column of metrics.csv. By default eval_return, or episode_return if a run has "
        "fewer than two evaluations.",
    )
    add(
        "--x",
        type=str.lower,
        choices=("steps", "seconds"),
        default="steps",
        help="The horizontal axis. (default: steps)",
    )


def run(args: argparse.Namespace) -> None:
    from symrl import plots

    metric, drawn, left_out = plots.plot(args.dirs, args.out, metric=args.metric, x=args.x)
    for path in left_out:
        print(f"Left out {path}, which has no {metric}.")
    print(f"Wrote {args.out}: {metric} of {len(drawn)} run{'s' * (len(drawn) > 1)}.")
