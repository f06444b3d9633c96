"""Turns the settings of a sweep into checked trials."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from symrl.configs import CASES, RunOptions
from symrl.errors import InvalidInputError
from symrl.experiments import env_kwargs, planning
from symrl.sweeps.ranges import Range
from symrl.utils import checks
from symrl.utils.spelling import fold
from symrl.utils.types import State

SEEDS, DRAWS, MAX_TRIALS = 5, 20, 1000
ENV = "env."


@dataclass(frozen=True)
class Setting:
    """A point of the grid, or a draw. `trials` has each seed's run record, by its path."""

    values: State
    trials: dict[str, State]


@dataclass
class Sweep:
    """A grid, or a search of `ranges` whose `settings` grow until there are `draws` of them.

    `given` is what `planning.plan` takes. `identity` is all that two commands must share to be the
    same sweep.
    """

    given: State
    seeds: range
    ranges: dict[str, Range]
    draws: int
    identity: State = field(default_factory=dict)
    settings: list[Setting] = field(default_factory=list)
    examples: list[State] = field(default_factory=list)
    """Run records with each value of the grid, or with each end and choice of the ranges."""
    defaults: State = field(default_factory=dict)
    """Those with which it began, where they have changed since."""

    @property
    def trials(self) -> dict[str, State]:
        """Seed by seed, so that a sweep that is cut short has tried every setting."""
        rounds = zip(*(setting.trials.items() for setting in self.settings), strict=True)
        return dict(itertools.chain.from_iterable(rounds))

    def add(self, chosen: State, digits: int) -> Setting:
        """Its folder begins with its number, in so many digits."""
        records = {seed: _record(self.given | {"seed": seed}, chosen) for seed in self.seeds}
        values = env_kwargs.from_record(_recorded(records[self.seeds[0]], chosen))
        folder = f"{len(self.settings) + 1:0{digits}}_{_folder(values)}/" if chosen else ""
        self.settings.append(Setting(values, {f"{folder}seed-{k}": x for k, x in records.items()}))
        self._apply_defaults(records.values())
        return self.settings[-1]

    def keep_defaults(self, defaults: State) -> None:
        self.defaults = defaults
        self._apply_defaults(self.trials.values())

    def _apply_defaults(self, records: Iterable[State]) -> None:
        for record in records:
            record["launch"]["config"] |= self.defaults


def plan(
    given: State,
    axes: Mapping[str, list[object]],
    ranges: Mapping[str, Range],
    seeds: object,
    draws: object,
) -> Sweep:
    """`axes` come from `checked_axes`, and `ranges` from `checked_ranges`. None is a default."""
    if (axes and ranges) or (draws is not None and not ranges):
        raise InvalidInputError(
            "A sweep has either a grid, or ranges and their draws. A choice range can stand for an "
            "axis of the grid."
        )
    count = checks.integer("seeds", (1 if ranges else SEEDS) if seeds is None else seeds)
    first = checks.integer("seed", given.get("seed", 0), at_least=0)
    axes, ranges = dict(sorted(axes.items())), dict(sorted(ranges.items()))
    draws = checks.integer("draws", DRAWS if draws is None else draws)
    size = draws if ranges else math.prod(map(len, axes.values()))
    if size * count > MAX_TRIALS:
        raise InvalidInputError(
            f"A sweep may have {MAX_TRIALS:,} trials, but this one has {size * count:,} "
            f"({size:,} settings, {count:,} seeds). Make it smaller, or split it."
        )
    sweep = Sweep(given, range(first, first + count), ranges, size)
    grid, spans = ([], _span_ranges(sweep)) if ranges else (_fill_grid(sweep, axes), {})

    record = sweep.examples[-1]
    identity = {"seeds": count, "grid": grid, "ranges": spans, **_flatten(record)}
    identity["env_kwargs"] = record["launch"]["env_kwargs"]
    # For these, stating the general default is not the same as leaving the option out.
    variable = planning.config_of(given["algo"]).suited(CASES)
    identity["list of stated options"] = [name for name in record["stated"] if name in variable]
    del identity["progress"]
    sweep.identity = json.loads(json.dumps(identity))
    return sweep


def _fill_grid(sweep: Sweep, axes: Mapping[str, list[object]]) -> list[State]:
    """Returns its points, as records hold them."""
    points: dict[str, State] = {}
    for point in itertools.product(*axes.values()):
        setting = sweep.add(dict(zip(axes, point, strict=True)), len(str(sweep.draws)))
        sweep.examples.append(record := next(iter(setting.trials.values())))
        if (key := json.dumps(_recorded(record, axes))) in points:
            raise InvalidInputError(f"The grid has {_describe(setting.values)} twice.")
        points[key] = json.loads(key)
    return [*points.values()]


def _span_ranges(sweep: Sweep) -> State:
    """Checks each end and choice. Returns the ranges, as records hold them."""
    given, spans = sweep.given | {"seed": sweep.seeds[0]}, {}
    firsts = {name: one.values[0] for name, one in sweep.ranges.items()}
    for name, one in sweep.ranges.items():
        records = [_record(given, firsts | {name: value}) for value in one.values]
        spans[name] = [one.kind, *(_flatten(record)[name] for record in records)]
        sweep.examples += records
    return spans


def _recorded(record: State, names: Iterable[str]) -> State:
    flat = _flatten(record)
    return {name: flat[name] for name in names}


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
        if name.partition(".")[0] == "env_kwargs":
            raise InvalidInputError(
                f"A sweep varies a keyword of the environment as env.KEY, not as {key}. Write "
                "--grid env.g 1.6 9.8, or env.g = [1.6, 9.8] under [grid] in the file."
            )
        if "=" in name or not (isinstance(values, list | tuple) and values):
            raise InvalidInputError(
                f"The grid needs a name and a list of values, but has none for {key!r}. Write "
                "--grid gamma 0.9 0.99, or gamma = [0.9, 0.99] under [grid] in the file."
            )
        if name in found:
            raise InvalidInputError(f"The sweep varies {name} twice.")
        if name in ("seed", "seeds"):
            raise InvalidInputError(
                "A sweep cannot vary the seed. Use --seeds N, or seeds = N at the top of the file."
            )
        if name in ("algo", "env", "steps", "eval_env", "wrappers", *RunOptions.options()):
            raise InvalidInputError(f"A sweep varies the agent's options and env.KEY, not {name}.")
        if name.startswith(ENV):
            found[name] = [*values]
        else:
            planning.check_name(name, algorithm)
            found[name] = [*map(planning.config_of(algorithm).options()[name].parsed, values)]
    return found


def checked_ranges(ranges: Sequence[tuple[str, object]], algorithm: str) -> dict[str, Range]:
    """The range of each option or env.KEY, from its kind and its values."""
    given = [Range.of(key, values) for key, values in ranges]
    axes = [(key, one.values) for (key, _), one in zip(ranges, given, strict=True)]
    found, options = {}, planning.config_of(algorithm).options()
    for (name, values), one in zip(checked_axes(axes, algorithm).items(), given, strict=True):
        kind = options[name].kind if name in options else float
        if one.kind != "choice" and kind not in (float, int if one.kind == "int" else float):
            fitting = "an int or a choice" if kind is int else "a choice"
            raise InvalidInputError(f"{name} needs {fitting} range, not a {one.kind} one.")
        found[name] = Range(one.kind, values)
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
