"""`GraphEnv`: an environment written as TensorFlow functions on batches."""

import copy
import enum
from typing import ClassVar, Self, overload

import gymnasium as gym
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.checkpoint import codec
from symrl.compiler.frontend.tracing import Cell
from symrl.envs import attributes
from symrl.envs.attributes import is_lost, saved_form, summary
from symrl.envs.graph.adapter import GymnasiumAdapter
from symrl.envs.graph.simulator import Simulator, Tensors
from symrl.envs.snapshots import keeps_state
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Context
from symrl.executors.methods import Array
from symrl.utils import checks
from symrl.utils.types import State

_FIXED = ("observation_space", "action_space", "max_episode_steps", "xml", "fields")
_OWN_STATE = "get_state()"


class Setting:
    """A number or an array of a `GraphEnv` that may be assigned at any time, without recompiling.

    Declare it in the class, as in `wind = symrl.Setting(0.0)`. Checkpoints keep what has been
    assigned since the agent was made. Inside the environment's methods it is a float32 tensor.
    """

    is_read_at_each_call = True

    def __init__(self, default: ArrayLike) -> None:
        self._default = checks.finite("A setting", default, np.float32)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, env: None, owner: type) -> Self: ...

    @overload
    def __get__(self, env: object, owner: type) -> Array: ...

    def __get__(self, env: object, owner: type) -> "Self | Array":
        return self if env is None else self._cell(env).get()

    def __set__(self, env: object, value: ArrayLike) -> None:
        value = checks.finite(self._name, value, np.float32)
        if value.shape != (shape := self._default.shape):
            raise InvalidInputError(f"{self._name} must have shape {shape}, got {value.shape}.")
        self._cell(env).set(value)

    def _cell(self, env: object) -> Cell:
        if (key := f"{self._name} cell") not in vars(env):  # its own name would hide the class's
            vars(env)[key] = Cell(self._name, self._default)
        return vars(env)[key]


class GraphEnv:
    """The base of environments that are graphs. Subclasses set the spaces, and write three methods.

    A state is a dict of tensors with a row for each of `n` environments. symrl resets those whose
    episode has ended, applies `max_episode_steps`, and keeps each episode's last observation.
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None
    _simulator_type: ClassVar[type[Simulator]] = Simulator
    _is_in_use = False

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_in_use and name in _FIXED:
            raise UsageError(f"{name} cannot change once it is in use. Make another environment.")
        old = getattr(self, name, None) if tf.inside_function() else None
        if old is not None and not (codec.is_data([old, value]) and summary(old) == summary(value)):
            raise InvalidInputError(
                f"{type(self).__name__} changes self.{name} in a method, whose Python runs once to "
                "be traced and not at each step. Keep such a value in the state."
            )
        if self._is_in_use and not keeps_state(self) and not tf.inside_function():
            _require_savable(name, value, getattr(self, name, value))
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        """With settings of its own."""
        twin = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, Cell) else value
        vars(twin).pop("_is_in_use", None)
        return twin

    def initial(self, ctx: Context, n: int) -> Tensors:
        """Returns `n` fresh states. Random numbers come from `ctx.uniform` and `ctx.normal`."""
        raise NotImplementedError(f"{type(self).__name__} needs an initial(self, ctx, n).")

    def observe(self, state: Tensors) -> "tf.Tensor | Tensors":
        """Returns the observations, `(n, ...)`; for a Dict or Tuple space, a nest of those."""
        raise NotImplementedError(f"{type(self).__name__} needs an observe(self, state).")

    def transition(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tuple[object, ...]:
        """Takes one step, given actions of shape `(n, *action_space.shape)`, or a nest of such.

        Returns:
            The next state; the rewards, `(n,)`; whether each episode has terminated, `(n,)`; and
            optionally a dict of infos, each `(n, ...)`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs a transition(self, ctx, state, action)."
        )

    def action_masks(self, state: Tensors) -> "tf.Tensor | None":
        """Returns which actions are allowed, `(n, choices)`; by default None, for no masks."""
        return None

    def to_gymnasium(self) -> gym.Env:
        """Returns one copy of it as an ordinary environment, for any library."""
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(self, name, None), gym.Space):
                raise InvalidInputError(f"{type(self).__name__} needs a Gymnasium space as {name}.")
        env, limit, self._is_in_use = GymnasiumAdapter(self), self.max_episode_steps, True
        if limit is None:
            return env
        return gym.wrappers.TimeLimit(env, checks.integer("max_episode_steps", limit))

    def simulator(self, count: int) -> Simulator:
        return self._simulator_type(self, count)

    def get_settings(self) -> State:
        found = {path: _as_data(x) for path, x in attributes.attributes(self).items()}
        found = {path: x for path, x in found.items() if codec.is_data(x)}
        del found["_is_in_use"]
        if keeps_state(self) and codec.is_data(state := self.get_state()):  # type: ignore[attr-defined]
            found[_OWN_STATE] = state
        return found

    def set_setting(self, name: str, value: object) -> None:
        if name == _OWN_STATE:
            self.set_state(value)  # type: ignore[attr-defined]
        elif isinstance(old := attributes.read(self, name), tf.Variable):
            old.assign(value)
        else:
            value = tf.constant(value) if tf.is_tensor(old) else attributes.revived(value, old)
            attributes.write(self, name, value)


def _as_data(value: object) -> object:
    if isinstance(value, enum.Enum):
        return saved_form(value, value)
    is_concrete = tf.is_tensor(value) and not tf.is_symbolic_tensor(value)
    return np.asarray(value) if is_concrete else value


def _require_savable(name: str, value: object, old: object) -> None:
    if value is not old and not tf.is_tensor(value) and is_lost(saved_form(value, old)):
        raise UsageError(
            f"{name} cannot become a {type(value).__name__} once the environment is in use, since "
            "a checkpoint could not hold that. Choose among such objects by a number or a name, "
            "or give the environment get_state and set_state."
        )
