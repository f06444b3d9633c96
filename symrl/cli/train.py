"""`symrl train`."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from symrl import checks
from symrl.cli import options, parsing
from symrl.configs import CONFIGS, RunOptions

_EVAL_EVERY = (
    "Steps between evaluations, or none. By default a tenth of the run, but from 1,000 to 50,000, "
    "and at most 5,000 with a target return."
)


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    add_task(parser, "The run directory: new, or empty.")
    add_options(parser, argv)


def add_task(parser: parsing.Parser, out: str) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s ALGO ENV --steps N --out DIR [options]"
    add("algo", metavar="ALGO", help=f"One of {', '.join(CONFIGS)}, in any letter case.")
    add("env", metavar="ENV", help="A Gymnasium id, or module:Id to import that module first.")
    add("--steps", metavar="N", help="Environment steps to train for, such as 20000 or 1e6.")
    add("--out", metavar="DIR", required=True, help=out)
    add("--config", metavar="FILE", help="A TOML file of options. Flags win over it.")
    parsing.add_env_kwargs(parser)
    add("--eval-env", metavar="ENV", help="Evaluate in this environment, not in a copy of ENV.")
    parsing.add_ray_address(parser)


def add_options(parser: parsing.Parser, argv: list[str]) -> None:
    groups = {"options of the run": options.describe(RunOptions) | {"eval_every": _EVAL_EVERY}}
    if algorithm := next(filter(None, map(options.find_algorithm, argv)), None):
        groups[f"options of {algorithm}"] = options.describe(CONFIGS[algorithm])
    else:
        parser.epilog = f"{parser.prog} ALGO --help also lists the options of that agent."
    for title, fields in groups.items():
        group = parser.add_argument_group(title)
        for name, text in fields.items():
            options.add_flag(group, name, text)
    # Other agents' flags parse too, so that the error can say whose they are.
    for name in options.FIELDS:
        if not any(name in fields for fields in groups.values()):
            options.add_flag(parser, name, argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    record = plan(gather(args))

    from symrl.cli import running

    running.start(args.out, record)


def gather(args: argparse.Namespace, also: Iterable[str] = ()) -> dict[str, Any]:
    """All that the file and the flags give, by name. `also` are further keys of the file."""
    algorithm = options.find_algorithm(args.algo)
    if algorithm is None:
        raise checks.unknown("algorithm", args.algo.lower(), map(str.lower, CONFIGS))
    given = {} if args.config is None else options.read_config(args.config, algorithm, also)
    for name, value in vars(args).items():
        if name in options.FIELDS:
            options.check_name(name, algorithm)
            given[name] = options.convert(name, value)
    steps = given.get("steps") if args.steps is None else args.steps
    if steps is None:
        raise parsing.CommandLineError("Say how long to train, with --steps N.")
    return given | {
        "algo": algorithm,
        "env": args.env.strip(),
        "steps": checks.integer("steps", parsing.number(steps)),
        "env_kwargs": given.get("env_kwargs", {}) | parsing.env_keywords(dict(args.env_kwargs)),
        "eval_env": args.eval_env or given.get("eval_env"),
    }


def plan(given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked record of the run, which is enough to start it."""

    def chosen(kind: Any) -> dict[str, Any]:
        return {name: given[name] for name in options.names(kind) if name in given}

    kind = CONFIGS[given["algo"]]
    config = kind.from_keywords(chosen(kind))
    period = _evaluation_period(given["steps"], given.get("target_return") is not None)
    settings = RunOptions.from_keywords({"eval_every": period} | chosen(RunOptions))
    return {
        "launch": {
            "algo": given["algo"],
            "env": given["env"],
            "env_kwargs": given["env_kwargs"],
            "config": dataclasses.asdict(config),
        },
        "target_steps": given["steps"],
        "options": dataclasses.asdict(settings),
        "eval_env": given["eval_env"],
    }


def _evaluation_period(steps: int, has_target: bool) -> int:
    """Divides a short run evenly, so that its final policy competes for `best` too."""
    evaluations = min(max(steps // 1000, 1), 10)
    return min(steps // evaluations, 5000 if has_target else 50_000)
