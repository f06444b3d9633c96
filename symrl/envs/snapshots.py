"""The state of an environment that has `get_state` and `set_state`, or a wrapper that has."""

import copy
import inspect
import warnings
from collections.abc import Callable

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from symrl.checkpoint import codec
from symrl.envs.wrapper_stack import Env, layers
from symrl.utils.types import State

_WITHOUT_MEMORY = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "ClipAction", "RescaleAction"),
    *("FlattenObservation", "NormalizeObservation", "NormalizeReward", "ClipReward"),
    *("TransformAction", "TransformObservation", "TransformReward", "DtypeObservation"),
    *("FilterObservation", "GrayscaleObservation", "RescaleObservation", "ReshapeObservation"),
    *("ResizeObservation", "DiscretizeAction", "DiscretizeObservation", "RecordEpisodeStatistics"),
}
"""Gymnasium's wrappers that remember nothing, or only what symrl saves anyway."""
_GENERATOR = "$generator"
_BITS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class Snapshots:
    def __init__(self, env: Env) -> None:
        *wrappers, self._core = everything = [*layers(env)]
        self._keepers = [*filter(keeps_state, everything)]
        self._limits = [x for x in wrappers if isinstance(x, TimeLimit)]
        self._recorders = [x for x in wrappers if isinstance(x, RecordEpisodeStatistics)]
        self._latest: State | None = None
        others = {type(x).__name__ for x in everything if x not in self._keepers}
        self.are_whole = others <= _WITHOUT_MEMORY
        """Whether one holds all of an episode under way."""

    def take(self) -> State | None:
        """None without such methods. If they fail, the last that worked, so that a save goes on."""
        if not self._keepers:
            return None
        try:
            states = [_packed(layer.get_state()) for layer in self._keepers]  # type: ignore[union-attr]
            if not codec.is_data(states):
                raise TypeError("it is not made of numbers, text, arrays, lists and plain dicts")
            self._latest = {
                "classes": self._classes(),
                "states": copy.deepcopy(states),
                "generator": self._core.np_random.bit_generator.state,
                "seed": self._core.np_random_seed,
                "elapsed": [limit._elapsed_steps for limit in self._limits],  # noqa: SLF001
                "recorded": [[x.episode_returns, x.episode_lengths] for x in self._recorders],
            }
        except Exception as error:
            warnings.warn(f"The environment's get_state cannot be saved: {error!r}", stacklevel=2)
            return self._latest and self._latest | {"is_stale": True}
        return self._latest | {"is_stale": False}

    def fits(self, snapshot: State | None) -> bool:
        return snapshot is not None and snapshot["classes"] == self._classes()

    def restore(self, snapshot: State) -> None:
        self._latest = snapshot
        self._core.np_random.bit_generator.state = snapshot["generator"]
        self._core._np_random_seed = snapshot["seed"]  # noqa: SLF001
        for limit, steps in zip(self._limits, snapshot["elapsed"], strict=False):
            limit._elapsed_steps = steps  # noqa: SLF001
        for recorder, totals in zip(self._recorders, snapshot.get("recorded", ()), strict=False):
            recorder.episode_returns, recorder.episode_lengths = totals
        for layer, state in zip(self._keepers, snapshot["states"], strict=True):
            layer.set_state(_unpacked(copy.deepcopy(state)))  # type: ignore[union-attr]

    def _classes(self) -> list[str]:
        """A batched simulator's state has a row for each copy, so their number counts too."""
        return [f"{type(x).__name__} {getattr(x, 'num_envs', 1)}" for x in self._keepers]


def _packed(state: object) -> object:
    if isinstance(state, np.random.Generator):
        return {_GENERATOR: state.bit_generator.state}
    return _mapped(_packed, state)


def _unpacked(state: object) -> object:
    if isinstance(state, dict) and _GENERATOR in state:
        (bits := _BITS[state[_GENERATOR]["bit_generator"]]()).state = state[_GENERATOR]
        return np.random.Generator(bits)
    return _mapped(_unpacked, state)


def _mapped(function: Callable[[object], object], state: object) -> object:
    if type(state) is dict:
        return {key: function(x) for key, x in state.items()}
    return (
        type(state)(map(function, state)) if type(state) is list or type(state) is tuple else state
    )


def keeps_state(layer: object) -> bool:
    """MuJoCo's environments have a `set_state` of another meaning, with two arguments."""
    try:
        inspect.signature(layer.get_state).bind()  # type: ignore[attr-defined]
        inspect.signature(layer.set_state).bind(None)  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return False
    return True
