"""Turns the settings of a sweep into checked trials."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from symrl.configs import CASES, RunOptions
from symrl.errors import InvalidInputError
from symrl.experiments import env_kwargs, planning
from symrl.utils import checks
from symrl.utils.spelling import fold
from symrl.utils.types import State

SEEDS, MAX_TRIALS = 5, 1000
ENV = "env."


@dataclass(frozen=True)
class Setting:
    """A point of the grid. `trials` has each seed's run record, by its path within the sweep."""

    values: State
    trials: dict[str, State]


@dataclass(frozen=True)
class Sweep:
    """`identity` is all that two commands must share to be the same sweep."""

    identity: State
    settings: list[Setting]

    @property
    def trials(self) -> dict[str, State]:
        """Seed by seed, so that a sweep that is cut short has tried every setting."""
        rounds = zip(*(setting.trials.items() for setting in self.settings), strict=True)
        return dict(itertools.chain.from_iterable(rounds))


def plan(given: State, axes: Mapping[str, list[object]], seeds: object) -> Sweep:
    """`given` is what `planning.plan` takes, and `axes` come from `checked_axes`."""
    count, axes = checks.integer("seeds", seeds), dict(sorted(axes.items()))
    first = checks.integer("seed", given.get("seed", 0), at_least=0)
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
        recorded = {name: flat[name] for name in axes}
        values = env_kwargs.from_record(recorded)
        folder = f"{number:0{len(str(size))}}_{_folder(values)}/" if axes else ""
        trials = {f"{folder}seed-{first + n}": record for n, record in enumerate(records)}
        key = json.dumps(recorded)
        if key in settings:
            raise InvalidInputError(f"The grid has {_describe(values)} twice.")
        settings[key] = Setting(values, trials)

    identity = {"seeds": count, "grid": [*map(json.loads, settings)], **flat}
    identity["env_kwargs"] = records[0]["launch"]["env_kwargs"]
    # For these, stating the general default is not the same as leaving the option out.
    variable = planning.config_of(given["algo"]).suited(CASES)
    identity["list of stated options"] = [name for name in records[0]["stated"] if name in variable]
    del identity["progress"]
    return Sweep(json.loads(json.dumps(identity)), [*settings.values()])


def spell(value: object) -> str:
    """A value of the grid as a flag would give it."""
    if isinstance(value, np.ndarray | np.generic):
        return " ".join(str(value).split())
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    value = str(value) if isinstance(value, PurePath) else value
    if isinstance(value, str) and value.isprintable():
        return value
    return "none" if value is None else json.dumps(value, default=str, skipkeys=True)


def checked_axes(axes: Sequence[tuple[str, object]], algorithm: str) -> dict[str, list[object]]:
    """The values of each option or env.KEY. Text stands for what it would as a flag."""
    found: dict[str, list[object]] = {}
    for key, values in axes:
        name = axis_name(key)
        if "=" in name or not (isinstance(values, list | tuple) and values):
            raise InvalidInputError(
                f"The grid needs a name and a list of values, but has none for {key!r}. Write "
                "--grid gamma 0.9 0.99, or gamma = [0.9, 0.99] under [grid] in the file."
            )
        if name in found:
            raise InvalidInputError(f"The grid has {name} twice.")
        if name == "seed":
            raise InvalidInputError("The grid cannot vary the seed. Use --seeds N.")
        if name in ("algo", "env", "steps", "eval_env", "wrappers", *RunOptions.options()):
            raise InvalidInputError(f"The grid varies the agent's options and env.KEY, not {name}.")
        if name.startswith(ENV):
            found[name] = [*values]
        else:
            planning.check_name(name, algorithm)
            found[name] = [*map(planning.config_of(algorithm).options()[name].parsed, values)]
    return found


def axis_name(key: str) -> str:
    name = fold(key)
    # The keywords of an environment keep their letter case.
    return ENV + key.strip()[len(ENV) :].replace("-", "_") if name.startswith(ENV) else name


def _record(given: State, chosen: State) -> State:
    varied = {name[len(ENV) :]: x for name, x in chosen.items() if name.startswith(ENV)}
    try:
        record = planning.plan(given | chosen | {"env_kwargs": given["env_kwargs"] | varied})
    except InvalidInputError as error:
        raise InvalidInputError(f"With {_describe(chosen)}: {error}" if chosen else error) from None
    period = record["options"]["eval_every"]
    if period is None or period > given["steps"]:
        raise InvalidInputError(
            f"A sweep compares evaluations, so eval_every must be from 1 to {given['steps']:,}, "
            f"got {spell(period)}."
        )
    return record


def _flatten(record: State) -> State:
    launch = record["launch"]
    return {
        "algo": launch["algo"],
        "env": launch["env"],
        "steps": record["target_steps"],
        "eval_env": record["eval_env"],
        "wrappers": launch.get("wrappers", []),
        **launch["config"],
        **record["options"],
        **{ENV + key: value for key, value in launch["env_kwargs"].items()},
    }


def _describe(values: State) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in values.items())


def _folder(values: State) -> str:
    """A name that every file system and shell takes. Its number, not this, makes it unique."""
    return re.sub(r"[^A-Za-z0-9.,=+-]+", "_", _describe(values).replace(", ", "_"))[:80].rstrip(".")
