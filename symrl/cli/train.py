"""`symrl train`."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterable

from symrl.cli import flags, parsing
from symrl.configs import CASES, CONFIGS, RunOptions
from symrl.experiments import env_kwargs, planning
from symrl.utils import checks
from symrl.utils.spelling import number
from symrl.utils.types import State

_UNITS = {
    "steps": "Environment steps to train for, such as 20000 or 1e6.",
    "updates": "Updates to make, such as 1e5. The options of the run count these as steps.",
    "epochs": "Passes over the data.",
}
_EVAL_EVERY = (
    "Steps between evaluations, or none. By default a tenth of the run, but from 1,000 to 50,000, "
    "and at most 5,000 with a target return"
)


def add_arguments(parser: parsing.Parser, argv: list[str], unit: str = "steps") -> None:
    """`unit` is the flag that says how long: steps, updates or epochs."""
    words = [piece for word in argv for piece in word.split("=", 1)]
    origin = dict(itertools.pairwise(words)).get("--from")
    out = "The checkpoint to write." if unit == "epochs" else "The run directory: new, or empty."
    add_task(parser, out, is_named=origin is None, unit=unit)
    add = parser.add_argument
    add(
        "--from",
        dest="origin",
        metavar="DIR",
        help="Begin from this checkpoint, or this run's newest. ALGO and ENV may then be left "
        "out, options override the saved ones, and --"
        f"{unit} counts from there.",
    )
    add("--reset", nargs="+", default=[], metavar="NAME", help="replay, optimizer or normalizer.")
    parsing.add_allow_import(parser)
    algorithm = find_algorithm(argv)
    if origin is not None and algorithm is None:
        algorithm = _origin(origin)["algo"]
        planning.permit_import(algorithm, bool({"--allow-import", "--allow_import"} & {*argv}))
    add_options(parser, algorithm, is_run=unit != "epochs")


def add_task(
    parser: parsing.Parser, out: str, *, is_named: bool = True, unit: str = "steps"
) -> None:
    add, count = parser.add_argument, {} if is_named else {"nargs": "?"}
    data = "--data DATA " * (unit != "steps")
    parser.usage = f"%(prog)s ALGO ENV {data}--{unit} N --out DIR [options]"
    parser.set_defaults(unit=unit)
    if data:
        add("--data", required=True, help="An .npz file, or the id of a local Minari dataset.")
    for name, help in {
        "algo": f"One of {', '.join(CONFIGS)}, in any letter case; or module:Class for your own.",
        "env": "A Gymnasium id, or module:Id to import that module first.",
    }.items():
        add(name, metavar=name.upper(), help=help, **count)  # type: ignore[arg-type]
    add(f"--{unit}", dest="steps", metavar="N", help=_UNITS[unit])
    add("--out", metavar="DIR", required=True, help=out)
    add("--config", metavar="FILE", help="A TOML file of options. Flags win over it.")
    parsing.add_env_kwargs(parser)
    add("--eval-env", metavar="ENV", help="Evaluate in this environment, not in a copy of ENV.")
    parsing.add_ray_address(parser)


def find_algorithm(argv: list[str]) -> str | None:
    """ALGO, before the arguments can be parsed, since it decides which flags there are."""
    taking = ("--out", "--config", "--from", "--eval-env", "--eval_env", "--data")
    words = [word for flag, word in zip(["", *argv], argv, strict=False) if flag not in taking]
    return next(filter(None, map(planning.find_algorithm, words)), None)


def add_options(parser: parsing.Parser, algorithm: str | None, *, is_run: bool = True) -> None:
    known = dict(RunOptions.options())
    known["eval_every"] = dataclasses.replace(known["eval_every"], help=_EVAL_EVERY)
    known = known if is_run else {"progress": known["progress"]}
    groups, taken = {"options of the run": [*known.values()]}, {parser.get_default("unit")}
    cases: dict[str, State] = {}
    if algorithm is None:
        parser.epilog = f"{parser.prog} ALGO --help also lists the options of that agent."
    else:
        known |= (own := planning.config_of(algorithm).options())
        cases = {case: planning.config_of(algorithm).suited([case]) for case in CASES}
        groups[f"options of {algorithm}"] = [x for name, x in own.items() if name not in taken]
    for title, members in groups.items():
        group = parser.add_argument_group(title)
        for option in members:
            suited = {case: x[option.name] for case, x in cases.items() if option.name in x}
            flags.add_flag(group, option, suited=suited)
    # Other agents' flags parse too, so that the error can say whose they are.
    others = {name: one for kind in CONFIGS.values() for name, one in kind.options().items()}
    for name in others.keys() - known.keys() - taken:
        flags.add_flag(parser, others[name], is_shown=False)
    parser.set_defaults(option_names={*known, *others})


def run(args: argparse.Namespace) -> None:
    from symrl.experiments import running

    running.start(args.out, planned(args))


def planned(args: argparse.Namespace) -> State:
    """The record of the run that the arguments ask for."""
    from symrl.experiments.records import Launch

    origin = None
    if args.origin is not None:
        origin = _origin(args.origin, is_offline=args.unit == "updates") | {"reset": args.reset}
        if args.env is None and args.algo and not planning.find_algorithm(args.algo):
            args.algo, args.env = None, args.algo
        if args.env is None:
            planning.permit_import(origin["env"], args.allow_import)
        args.algo, args.env = args.algo or origin["algo"], args.env or origin["env"]
        if args.env is None:
            raise parsing.CommandLineError(
                f"{args.origin} names no environment: give ALGO and ENV."
            )
    elif args.reset:
        raise parsing.CommandLineError("--reset needs --from.")
    given = gather(args)
    if origin is not None and given["env"] == origin["env"]:
        given["env_kwargs"] = origin["env_kwargs"] | given["env_kwargs"]
    if origin is not None and "wrappers" not in given:
        given["wrappers"] = Launch.of_checkpoint(args.origin).text_wrappers()
        planning.permit_wrappers(given["wrappers"], args.allow_import)
    return planning.plan(given | {"origin": origin})


def gather(args: argparse.Namespace, also: Iterable[str] = ()) -> State:
    """All that the file and the flags give, by name. `also` are further keys of the file."""
    algorithm = planning.algorithm(args.algo)
    given = {} if args.config is None else flags.read_config(args.config, algorithm, also)
    for name in args.option_names & vars(args).keys():
        given[name] = flags.parsed(name, getattr(args, name), algorithm)
    if args.wrappers or "wrappers" in given:
        given["wrappers"] = parsing.wrappers(args.wrappers or given["wrappers"])
    steps = given.get("steps") if args.steps is None else args.steps
    if steps is None:
        raise parsing.CommandLineError(f"Say how long to train, with --{args.unit} N.")
    typed = given.get("env_kwargs", {}) | env_kwargs.named(dict(args.env_kwargs))
    planning.permit_import(env := args.env.strip(), allowed=True)
    return given | {
        "algo": algorithm,
        "env": env,
        "steps": checks.integer(args.unit, number(steps)),
        "env_kwargs": env_kwargs.as_meant(env, typed),
        "eval_env": args.eval_env or given.get("eval_env"),
    }


def _origin(path: str, is_offline: bool = False) -> State:
    from symrl.checkpoint import files
    from symrl.experiments.records import Launch

    checkpoint = files.as_path(path).absolute()
    return dataclasses.asdict(Launch.of_checkpoint(checkpoint, is_offline)) | {
        "path": str(checkpoint)
    }
