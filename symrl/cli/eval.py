"""`symrl eval`."""

import argparse
import contextlib
from typing import cast

from symrl.cli import parsing
from symrl.errors import UsageError
from symrl.utils.spelling import number


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    add = parser.add_argument
    parsing.add_checkpoint(parser)
    add("--episodes", metavar="N", type=number, default=10, help="Episodes to play. (default: 10)")
    add("--seed", metavar="N", type=number, default=0, help="Seeds the episodes. (default: 0)")
    add("--env", metavar="ENV", help="Play in this environment, not in the one of the training.")
    parsing.add_env_kwargs(parser)
    watch = parser.add_mutually_exclusive_group().add_argument
    watch("--video", metavar="FILE", help="Record the episodes in an .mp4 or .gif file.")
    watch("--render", action="store_true", help="Show the episodes in a window.")
    add("--record", metavar="FILE", help="Save the episodes as an .npz file, for fit and imitate.")
    parsing.add_allow_import(parser)


def run(args: argparse.Namespace) -> None:
    import gymnasium as gym

    from symrl.envs.sources import Environment, EnvSource
    from symrl.experiments import env_kwargs, planning, records, running
    from symrl.training import Evaluation, video
    from symrl.utils import checks
    from symrl.utils.seeds import check_seed

    episodes, seed = checks.integer("episodes", args.episodes), check_seed(args.seed)
    path, which = records.choose_checkpoint(args.dir, args.latest)
    launch = records.Launch.of_checkpoint(path)
    name = launch.env if args.env is None else args.env.strip()
    if name is None:
        raise UsageError(f"{path} does not hold the id of its environment. Give one with --env.")
    planning.permit_import(name, args.allow_import or args.env is not None)
    kwargs = launch.env_kwargs if name.lower() == str(launch.env).lower() else {}
    kwargs = kwargs | env_kwargs.as_meant(name, dict(args.env_kwargs))
    wrappers = parsing.wrappers(args.wrappers) if args.wrappers else launch.text_wrappers()
    planning.permit_wrappers(wrappers, args.allow_import or bool(args.wrappers))

    with contextlib.ExitStack() as stack:
        source = stack.enter_context(contextlib.closing(EnvSource(name, kwargs, wrappers)))
        if args.video is not None:
            env = stack.enter_context(video.filmed(source, args.video))
        elif args.render or source.graph is None:
            env = stack.enter_context(video.shown(source) if args.render else source.make())
        else:  # a graph stays one, so that a seed gives the starting states of a script
            env = cast(gym.Env, source.example())
        agent = stack.enter_context(running.load_for_acting(path, args.allow_import))
        if args.env is None and not args.env_kwargs:
            agent._trainer.envs.set_level_of(env)  # noqa: SLF001
        played_in = cast(Environment, source if env is source.at_hand else env)
        if args.record is None:
            result = agent.evaluate(episodes, seed=seed, env=played_in)
        else:
            recording = agent.record(episodes, seed=seed, env=played_in)
            recording.save(args.record)
            result = cast(Evaluation, recording.evaluation)
    print(f"{launch.algo} on {name}, from {which} ({path}, {running.age(agent)})")
    played = f"{episodes} episode{'s' * (episodes > 1)}"
    print(f"Return: {result.mean:.2f} ± {result.std:.2f} over {played}")
    print(f"Range: {result.returns.min():.2f} to {result.returns.max():.2f}")
    print(f"Mean length: {result.lengths.mean():.1f}")
    for key, value in result.info.items():
        print(f"Mean {key}: {value:.4g}")
    if result.success_rate is not None:
        print(f"Success rate: {result.success_rate:.0%}")
    for file in filter(None, (args.video, args.record)):
        print(f"Wrote {file}")
