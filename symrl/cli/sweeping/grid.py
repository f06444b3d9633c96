"""Turns the arguments of a sweep into checked trials."""

import argparse
import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from symrl import checks
from symrl.cli import options, parsing, train
from symrl.configs import RunOptions
from symrl.errors import InvalidInputError

SEEDS, MAX_TRIALS = 5, 1000
_ENV = "env."


@dataclass(frozen=True)
class Setting:
    """A point of the grid. `trials` has each seed's run record, by its path within the sweep."""

    values: dict[str, Any]
    trials: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Sweep:
    """`identity` is all that two commands must share to be the same sweep."""

    identity: dict[str, Any]
    settings: list[Setting]

    @property
    def trials(self) -> dict[str, dict[str, Any]]:
        """Seed by seed, so that a sweep that is cut short has tried every setting."""
        rounds = zip(*(setting.trials.items() for setting in self.settings), strict=True)
        return dict(itertools.chain.from_iterable(rounds))


def plan(args: argparse.Namespace) -> Sweep:
    given = train.gather(args, also=("seeds", "grid"))
    count = given.get("seeds", SEEDS) if args.seeds is None else args.seeds
    count = checks.integer("seeds", parsing.number(count))
    first = checks.integer("seed", given.get("seed", 0), at_least=0)
    axes = _axes(args, given)
    size = math.prod(map(len, axes.values()))
    if size * count > MAX_TRIALS:
        raise InvalidInputError(
            f"A sweep may have {MAX_TRIALS:,} trials, but this one has {size * count:,} "
            f"({size:,} settings, {count:,} seeds). Make it smaller, or split it."
        )

    settings: dict[str, Setting] = {}
    for number, point in enumerate(itertools.product(*axes.values()), start=1):
        chosen = dict(zip(axes, point, strict=True))
        records = [_record(given | {"seed": first + n}, chosen) for n in range(count)]
        flat = _flatten(records[0])
        values = {name: flat[name] for name in axes}
        folder = f"{number:0{len(str(size))}}_{_folder(values)}/" if axes else ""
        trials = {f"{folder}seed-{first + n}": record for n, record in enumerate(records)}
        key = json.dumps(values)
        if key in settings:
            raise InvalidInputError(f"The grid has {_describe(values)} twice.")
        settings[key] = Setting(values, trials)

    points = list(settings.values())
    identity = {"seeds": count, "grid": [setting.values for setting in points], **flat}
    identity["env_kwargs"] = records[0]["launch"]["env_kwargs"]
    del identity["progress"]
    return Sweep(json.loads(json.dumps(identity)), points)


def spell(value: Any) -> str:
    """A value of the grid as a flag would give it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, str) and value.isprintable():
        return value
    return "none" if value is None else json.dumps(value)


def _axes(args: argparse.Namespace, given: Mapping[str, Any]) -> dict[str, list[Any]]:
    table = given.get("grid", {})
    if not isinstance(table, dict):
        raise InvalidInputError(f"grid must be a table of lists, got {table!r}.")
    in_file = dict(table)
    if isinstance(table.get("env"), dict):  # TOML reads env.g as a table
        in_file |= {_ENV + key: values for key, values in in_file.pop("env").items()}
    in_flags = [
        (name, [*map(parsing.literal, texts)] if _name(name).startswith(_ENV) else texts)
        for name, *texts in args.grid
    ]
    axes, flagged = _checked([*in_file.items()], given["algo"]), _checked(in_flags, given["algo"])
    for name in (*vars(args), *(_name(_ENV + key) for key, _ in args.env_kwargs)):
        if name in flagged:
            raise InvalidInputError(f"{name} is given both as one value and in --grid.")
        axes.pop(name, None)  # flags win over the file
    return dict(sorted((axes | flagged).items()))


def _checked(axes: list[tuple[str, Any]], algorithm: str) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for key, values in axes:
        name = _name(key)
        if "=" in name or not (isinstance(values, list) and values):
            raise InvalidInputError(
                f"The grid needs a name and a list of values, but has none for {key!r}. Write "
                "--grid gamma 0.9 0.99, or gamma = [0.9, 0.99] under [grid] in the file."
            )
        if name in found:
            raise InvalidInputError(f"The grid has {name} twice.")
        if name == "seed":
            raise InvalidInputError("The grid cannot vary the seed. Use --seeds N.")
        if name in ("algo", "env", "steps", "eval_env", *options.names(RunOptions)):
            raise InvalidInputError(f"The grid varies the agent's options and env.KEY, not {name}.")
        if name.startswith(_ENV):
            found[name] = values
        else:
            options.check_name(name, algorithm)
            found[name] = [options.convert(name, value) for value in values]
    return found


def _name(key: str) -> str:
    name = options.fold(key)
    # The keywords of an environment keep their letter case.
    return _ENV + key.strip()[len(_ENV) :].replace("-", "_") if name.startswith(_ENV) else name


def _record(given: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    keywords = {name[len(_ENV) :]: x for name, x in chosen.items() if name.startswith(_ENV)}
    env_kwargs = given["env_kwargs"] | parsing.env_keywords(keywords)
    try:
        record = train.plan(given | chosen | {"env_kwargs": env_kwargs})
    except InvalidInputError as error:
        raise InvalidInputError(f"With {_describe(chosen)}: {error}" if chosen else error) from None
    period = record["options"]["eval_every"]
    if period is None or period > given["steps"]:
        raise InvalidInputError(
            f"A sweep compares evaluations, so eval_every must be from 1 to {given['steps']:,}, "
            f"got {spell(period)}."
        )
    return record


def _flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    launch = record["launch"]
    return {
        "algo": launch["algo"],
        "env": launch["env"],
        "steps": record["target_steps"],
        "eval_env": record["eval_env"],
        **launch["config"],
        **record["options"],
        **{_ENV + key: value for key, value in launch["env_kwargs"].items()},
    }


def _describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in values.items())


def _folder(values: Mapping[str, Any]) -> str:
    """A name that every file system and shell takes. Its number, not this, makes it unique."""
    return re.sub(r"[^A-Za-z0-9.,=+-]+", "_", _describe(values).replace(", ", "_"))[:80].rstrip(".")
