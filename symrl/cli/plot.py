"""`symrl plot`."""

import argparse
from typing import TYPE_CHECKING

from symrl.cli import parsing
from symrl.errors import UsageError
from symrl.utils.spelling import number

if TYPE_CHECKING:
    from symrl.plots import Picture


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    add, kind = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("dirs", metavar="DIR", nargs="+", help="A run, or a directory with runs below it.")
    add(
        "--out",
        metavar="FILE",
        help="A .png, .svg or .pdf. By default curves.png, overview.png or episodes.png.",
    )
    kind(
        "--metric",
        metavar="NAME",
        help="A column of metrics.csv. By default eval_return, or episode_return if a run has "
        "fewer than two evaluations.",
    )
    kind("--overview", action="store_true", help="Returns, losses, entropy and speed on one sheet.")
    kind(
        "--episodes",
        metavar="N",
        type=number,
        help="Play up to 6 episodes with the agent in DIR, and draw them over time.",
    )
    add(
        "--x",
        type=str.lower,
        choices=("steps", "seconds"),
        default="steps",
        help="The horizontal axis. (default: steps)",
    )
    add("--seed", metavar="N", type=number, default=0, help="Seeds the episodes. (default: 0)")
    add("--latest", action="store_true", help="Play the newest checkpoint, not the best.")
    parsing.add_allow_import(parser)


def run(args: argparse.Namespace) -> None:
    from symrl import plots

    if args.episodes is not None:
        picture = _episodes(args)
    elif args.seed or args.latest:
        raise parsing.CommandLineError("--seed and --latest go with --episodes.")
    elif args.overview:
        picture = plots.overview(args.dirs, args.out or "overview.png", x=args.x)
    else:
        picture = plots.plot(args.dirs, args.out or "curves.png", metric=args.metric, x=args.x)
    print(f"Wrote {picture.path}: {picture.caption}")


def _episodes(args: argparse.Namespace) -> "Picture":
    from symrl import plots
    from symrl.experiments import planning, records, running

    if len(args.dirs) > 1 or args.x != "steps":
        raise parsing.CommandLineError("--episodes draws the steps of one DIR.")
    path, which = records.choose_checkpoint(args.dirs[0], args.latest)
    launch = records.Launch.of_checkpoint(path)
    if launch.env is None:
        raise UsageError(
            f"{path} does not hold the id of its environment. In Python, pass env= to "
            "symrl.plots.episodes."
        )
    planning.permit_import(launch.env, args.allow_import)
    planning.permit_wrappers(launch.text_wrappers(), args.allow_import)
    with running.load_for_acting(path, args.allow_import) as agent:
        print(f"{launch.algo} on {launch.env}, from {which} ({path}, {running.age(agent)})")
        out = args.out or "episodes.png"
        return plots.episodes(agent, out, episodes=args.episodes, seed=args.seed)
