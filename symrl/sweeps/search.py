"""Draws settings from ranges with Optuna, in the light of the trials that have ended.

The runs and `draws.json` are all its state, so that a search goes on wherever it was killed.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from symrl.checkpoint import files
from symrl.errors import InvalidInputError, StorageError
from symrl.experiments import running
from symrl.sweeps.directory import DRAWS, read_trial
from symrl.sweeps.grid import Setting, Sweep
from symrl.sweeps.ranges import Range
from symrl.training.run_directory import RunDirectory
from symrl.utils import checks
from symrl.utils.seeds import derive

if TYPE_CHECKING:
    import optuna

FORMAT = "symrl-draws"
_RANDOM_DRAWS, _LEAST_RIVALS, _GRACE, _ATTEMPTS = 5, 3, 0.2, 100


class Search:
    """It adds each setting that is drawn, or was drawn before, to the sweep's."""

    def __init__(self, sweep: Sweep, path: Path) -> None:
        self._sweep, self._path = sweep, path
        self._optuna = checks.optional_module("optuna", extra="ray")
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        self._draws: list[dict[str, float]] = []
        self._curves: dict[str, np.ndarray] = {}
        """The steps and the evaluations of each trial that has ended."""
        self.failed: set[str] = set()
        earlier = files.read_record(path / DRAWS, FORMAT, 1) if (path / DRAWS).exists() else {}
        try:
            for drawn in earlier.get("draws", []):
                self._add(drawn)
        except (LookupError, TypeError) as error:
            raise StorageError(f"{path / DRAWS} is damaged: {error!r}.") from None

    def __iter__(self) -> Iterator[Setting]:
        """The settings that are still to come, each drawn as late as possible."""
        while len(self._draws) < self._sweep.draws:
            setting = self._add_new()
            record = {"format": FORMAT, "version": 1, "draws": self._draws}
            files.write_json(self._path / DRAWS, record)
            yield setting

    def bars(self) -> list[list[float]]:
        """For each step that is evaluated, the median of what ended trials had reached by then.

        The first fifth of a trial has none, so that slow starters get their chance.
        """
        ended, steps = self._ended().values(), self._sweep.identity["steps"]
        reached = [np.c_[x[:, 0], np.maximum.accumulate(x[:, 1])] for x in ended if len(x)]
        points = np.concatenate([np.zeros((0, 2)), *reached])
        points[:, 0] -= points[:, 0] % self._sweep.identity["eval_every"]  # vector steps overshoot
        rivals = {step: points[points[:, 0] == step, 1] for step in np.unique(points[:, 0])}
        return [
            [float(step), float(np.median(scores))]
            for step, scores in rivals.items()
            if len(scores) >= _LEAST_RIVALS and _GRACE * steps <= step < steps
        ]

    def _add(self, drawn: dict[str, float]) -> Setting:
        chosen = {name: one.value(drawn[name]) for name, one in self._sweep.ranges.items()}
        setting = self._sweep.add(chosen, digits=4)
        self._draws.append(drawn)
        return setting

    def _add_new(self) -> Setting:
        """It draws again, and then blindly, for a repeat or for options that exclude each other."""
        for attempt in range(_ATTEMPTS):
            drawn = self._draw(attempt)
            if drawn not in self._draws or attempt >= _ATTEMPTS // 2:
                with contextlib.suppress(InvalidInputError):
                    return self._add(drawn)
        return self._add(drawn)

    def _ended(self) -> dict[str, np.ndarray]:
        steps = self._sweep.identity["steps"]
        for name in self._sweep.trials.keys() - self._curves.keys():
            if (run := RunDirectory(self._path / name)).record and running.is_over(run, steps):
                self._curves[name] = read_trial(run.path, steps).points("eval_return", "steps")
        return self._curves

    def _draw(self, attempt: int) -> dict[str, float]:
        optuna, ended, states = self._optuna, self._ended(), self._optuna.trial.TrialState
        seed = derive(self._sweep.identity["seed"], "draw", len(self._draws), attempt) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_DRAWS, seed=seed)
        sampler = sampler if attempt < 3 else optuna.samplers.RandomSampler(seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        spaces = {name: self._distribution(one) for name, one in self._sweep.ranges.items()}
        past = functools.partial(optuna.trial.create_trial, distributions=spaces)
        for drawn, setting in zip(self._draws, self._sweep.settings, strict=True):
            scores = [ended[x][-1, 1] for x in setting.trials if len(ended.get(x, ()))]
            if self.failed & setting.trials.keys():  # which ranks it below all others
                study.add_trial(past(params=drawn, state=states.PRUNED))
            elif scores:
                study.add_trial(past(params=drawn, value=float(np.mean(scores))))
        drawn = study.ask(spaces).params
        return {name: _rounded(drawn[name], one) for name, one in self._sweep.ranges.items()}

    def _distribution(self, one: Range) -> "optuna.distributions.BaseDistribution":
        kinds = self._optuna.distributions
        if one.kind == "choice":
            return kinds.CategoricalDistribution([*range(len(one.values))])
        if one.kind == "int":
            return kinds.IntDistribution(*one.values)
        return kinds.FloatDistribution(*one.values, log=one.kind == "log")


def is_outdone(run: RunDirectory) -> bool:
    """Whether it was stopped early, and not for having reached a target return."""
    goal = run.record["options"]["target_return"]
    return bool(run.record.get("stopped_at")) and (goal is None or run.record["best_return"] < goal)


def _rounded(drawn: float, one: Range) -> float:
    """To as many digits as tell a thousandth of the range, so that a setting can be typed again."""
    if one.kind in ("int", "choice"):
        return drawn
    low, high = np.array(one.values, float).tolist()
    digits = 3 - int(np.floor(np.log10(min(high - low, drawn if one.kind == "log" else np.inf))))
    return min(max(round(drawn, digits), low), high)
