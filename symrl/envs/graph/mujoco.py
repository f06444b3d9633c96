"""`MujocoEnv`: a MuJoCo model that is stepped in batches, with graphs for all the rest."""

import functools
import itertools
import operator
import os
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar

import joblib
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.compiler.frontend import recording
from symrl.envs.graph.contract import Tensors
from symrl.envs.graph.env import GraphEnv
from symrl.envs.graph.simulator import Screened, Simulator
from symrl.envs.simulated import Arrays, Result
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Context
from symrl.graphs.mixed import nested_tensors
from symrl.utils import checks
from symrl.utils.types import State

_WRITTEN = ("qpos", "qvel", "act", "mocap_pos", "mocap_quat", "userdata")
_APPLIED = ("qfrc_applied", "xfrc_applied")  # in the state only if initial gives them
_BODY_FORCES = {"cfrc_ext", "cfrc_int", "cacc"}
_UNSTABLE = {"QPOS": "position", "QVEL": "velocity", "QACC": "acceleration", "CTRL": "control"}
_CHECK_PERIOD = 256  # in steps, since a model with meshes is large
_ON_HOST = "MuJoCo steps it in a library of its own"


def _mujoco(module: str = "mujoco") -> ModuleType:
    return checks.optional_module(module, extra="mujoco")


class _MujocoSimulator(Simulator):
    """The physics stays in float64. Graphs see float32 copies of the fields that they ask for."""

    env: "MujocoEnv"

    def __init__(self, env: "MujocoEnv", count: int) -> None:
        library, threads = _mujoco("mujoco.batch"), min(count, joblib.cpu_count())
        # Unless it is persistent, a field that a step leaves alone is another simulation's.
        self._batch = batch = library.Batch(env.model, count, threads, persistent=True)
        self._original, self._steps = pickle.dumps(env.model), itertools.count()
        self._model_fields = library.MODEL_FIELDS
        checks.integer("frame_skip", env.frame_skip)
        names = (checks.choice("field", name, library.DATA_FIELDS) for name in env.fields)
        self._written = {name: batch.bind(name) for name in _WRITTEN}
        self._fields = {name: x for name, x in self._written.items() if x.size}
        self._fields |= {name: batch.bind(name) for name in names}
        self._written |= {name: batch.bind(name) for name in _APPLIED}
        self._data = _mujoco().MjData(env.model)
        super().__init__(env, count)
        self._compile(initial=self._initial, control=self._control)

    def reset(self, ended: np.ndarray) -> Result:
        recording.on_host(_ON_HOST)
        fresh, rows = self._programs["initial"](), np.flatnonzero(ended)
        self._vary_models(fresh, rows)
        self._batch.reset(rows, stage=_mujoco().mjtStage.mjSTAGE_NONE)
        for name in fresh.keys() & self._written:
            self._written[name][rows] = fresh[name][rows]
        self._simulate(self._batch.forward, rows)
        for name, values in (fresh | self._read(rows)).items():
            self.state[name].array[rows] = values[rows]
        return super().reset(ended)

    def step(self, action: np.ndarray) -> Result:
        recording.on_host(_ON_HOST)
        if next(self._steps) % _CHECK_PERIOD == 0 and self.is_outdated():
            raise UsageError(
                "The model has changed, but the simulations have their own copies. Return the "
                "field from initial, where it may follow a symrl.Setting."
            )
        state, is_plain = self.arrays(), type(self.env).control is MujocoEnv.control
        self._batch.ctrl = action if is_plain else self._programs["control"](state, action)
        self._simulate(self._batch.step, None, self.env.frame_skip)
        return self._run("step", state, action, self._read(np.arange(self.count)))

    def is_outdated(self) -> bool:
        return pickle.dumps(self.env.model) != self._original

    def get_state(self) -> State:
        return super().get_state() | {"physics": self._batch.state.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._vary_models(self.arrays(), np.arange(self.count))
        self._batch.state[:] = checks.finite("physics", state["physics"])

    def _vary_models(self, state: Arrays, rows: np.ndarray) -> None:
        for name in (varied := state.keys() & self._model_fields):
            self._batch.expand(name)[rows] = state[name][rows]
        if varied:
            self._simulate(self._batch.set_const, rows)

    def _read(self, rows: np.ndarray) -> Arrays:
        """Only those rows are sure to be right."""
        found = {name: values.astype(np.float32) for name, values in self._fields.items()}
        forces, batch = found.keys() & _BODY_FORCES, self._batch
        for row in rows.tolist() if forces else ():  # the batch has no call that works these out
            model = batch.get_model(row) if "opt.gravity" in self.state else batch.model
            _mujoco().mj_rnePostConstraint(model, batch.get_data(row, self._data))
            for name in forces:
                found[name][row] = getattr(self._data, name)
        return found

    def _simulate(self, call: Callable[..., None], *arguments: object) -> None:
        """MuJoCo puts an unstable simulation back in its default pose, and only counts that."""
        try:
            call(*arguments)
        except _mujoco("mujoco.batch").SimulationError as error:
            raise self._failure(error.ids[0], self._batch.error(error.ids[0])) from None
        if not (counts := self._batch.warning[..., -1]).any():
            return
        for name, what in _UNSTABLE.items():
            column = counts[:, int(getattr(_mujoco().mjtWarning, f"mjWARN_BAD{name}"))]
            if column.any():
                row, column[:] = int(np.flatnonzero(column)[0]), 0
                cause = f"it went unstable, with a huge or NaN {what}"
                raise self._failure(row, f"{cause}. Use a shorter timestep, or smaller forces")

    def _failure(self, row: int, cause: str) -> InvalidInputError:
        return InvalidInputError(f"Simulation {row} failed {self.where(row)}: {cause}.")

    def _initial(self, ctx: Context) -> Tensors:
        state = self.contract.state("initial", self.env.initial(ctx, self.count))
        for name, values in state.items():
            if name in self._fields and name not in self._written:
                raise InvalidInputError(f"initial cannot set {name}, which MuJoCo works out.")
            if name in self._written or name in self._model_fields:
                own = self._data if name in self._written else self.env.model
                shape = np.shape(operator.attrgetter(name)(own))
                self.contract.rows(f"initial's {name}", values, shape)
        return state

    def _control(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tf.Tensor:
        controls = self.env.control(state, nested_tensors(self._action, action))
        return self.contract.rows("control", controls, (self.env.model.nu,))

    def _reset(self, ctx: Context, state: Tensors, ended: tf.Tensor) -> Screened:
        return self._results("reset", state, {}, {})

    def _step(self, ctx: Context, state: Tensors, action: tf.Tensor, *read: Tensors) -> Screened:
        moved, action = state | read[0], nested_tensors(self._action, action)
        result = self.env.outcome(ctx, dict(state), action, after := dict(moved))
        for name in after.keys() & {*self._fields, *self._written, *self._model_fields}:
            if after[name] is not moved.get(name):
                raise InvalidInputError(f"outcome cannot change {name}, which is MuJoCo's.")
        after = self.contract.state("outcome", after, moved)
        return self._results("step", after, *self.contract.outcome("outcome", result, before=0))

    def _first_step(self, ctx: Context, action: tf.Tensor) -> Screened:
        read = {name: ctx.uniform(values.shape) for name, values in self._fields.items()}
        self._control(ctx, state := self._initial(ctx) | read, action)
        return self._step(ctx, state, action, read)


class MujocoEnv(GraphEnv):
    """The base of environments on a MuJoCo model, which all cores step together.

    Subclasses set `xml` and `observation_space`, and write `observe` and `outcome`. A state has
    `qpos`, `qvel`, any `act`, the other `fields` of MuJoCo's data, and all that `initial` gave.
    """

    xml: str | os.PathLike[str]
    """The path of the model, or its text."""
    frame_skip: int = 1
    """The physics steps in one step of the environment."""
    fields: tuple[str, ...] = ()
    """Further fields of `mujoco.MjData` for the state, as `mj_step` leaves them."""
    _simulator_type: ClassVar[type[Simulator]] = _MujocoSimulator

    @functools.cached_property
    def model(self) -> "mujoco.MjModel":  # type: ignore[name-defined]  # noqa: F821
        """The compiled `mujoco.MjModel`. It may be changed only before training begins."""
        text, kind = os.fspath(self.xml), _mujoco().MjModel
        try:
            return (
                kind.from_xml_string(text)
                if text.lstrip().startswith("<")
                else kind.from_xml_path(text)
            )
        except ValueError as error:
            raise InvalidInputError(f"{type(self).__name__}'s xml is no model: {error}") from None

    @functools.cached_property
    def action_space(self) -> spaces.Box:  # type: ignore[override]
        """By default, the control ranges of the actuators."""
        ranges = np.where(
            self.model.actuator_ctrllimited[:, None],
            self.model.actuator_ctrlrange,
            [-np.inf, np.inf],
        )
        return spaces.Box(*ranges.astype(np.float32).T)

    @property
    def dt(self) -> float:
        """The seconds of one step, with the timestep of `model`."""
        return self.model.opt.timestep * self.frame_skip

    def get_settings(self) -> State:
        self.model  # noqa: B018 - its fields count from the start
        return super().get_settings()

    def initial(self, ctx: Context, n: int) -> Tensors:
        """Returns how `n` episodes begin; by default, at rest in the model's own pose.

        `qpos`, `qvel` and `act` go to the simulations. A field of the model, such as `body_mass`,
        `geom_friction` or `actuator_gear`, holds for that episode. Other keys are yours.
        """
        return {}

    def control(self, state: Tensors, action: tf.Tensor) -> tf.Tensor:
        """Returns the actuators' controls, `(n, nu)`; by default the actions themselves."""
        return action

    def outcome(
        self, ctx: Context, before: Tensors, action: tf.Tensor, after: Tensors
    ) -> tuple[object, ...]:
        """Judges a step, given the states `before` and `after` it.

        To change a key of your own, such as a timer or the last action, assign to it in `after`.

        Returns:
            The rewards, `(n,)`; whether each episode has terminated, `(n,)`; and optionally a dict
            of infos.
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs an outcome(self, ctx, before, action, after)."
        )
