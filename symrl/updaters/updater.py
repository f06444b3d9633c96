"""`Updater`: clips gradients, then sends each parameter to its own optimiser."""

import fnmatch
import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.tracing import Cell, Clock
from symrl.errors import CheckpointError, InvalidInputError, MissingCodeError, UsageError
from symrl.executors.methods import Operand, active_trace, concatenate, graph_method, operand
from symrl.executors.parameters import Parameters, match
from symrl.graphs.scope import Constraint
from symrl.updaters.optimizers import Optimizer
from symrl.utils import checks, recipes
from symrl.utils.types import State


@dataclass
class _Run:
    """Neighbours in the flat vector that share an optimiser, and so one pass of it."""

    names: list[str]
    span: slice
    optimizer: Optimizer | None
    slots: dict[str, Cell]


@dataclass
class _LostRate:
    """Stands in for a function, so that what was saved still acts, but learns at no other rate."""

    replaced: float

    def __call__(self, count: int) -> float:
        raise MissingCodeError(
            "The saved learning rate was a function, which a file cannot hold. Before training "
            "on, set it again, as in agent.policy.updater.optimizer.learning_rate = function."
        )


class Updater(recipes.HasRecipe):
    """Applies gradients to one set of parameters, and holds the optimisers' state for them.

    Args:
        default: The optimiser of the parameters that no rule matches. None freezes them.
        rules: A dict from globs to optimisers. The first match wins, and None freezes.
        clip_gradient: The bound to which each element of the gradient is clipped first.
        clip_norm: The norm to which all gradients together are then scaled down.
        constraints: A dict from globs to functions such as `UnitLength()`, which replace a
            parameter at the start and after each step.
    """

    def __init__(
        self,
        default: Optimizer | None,
        rules: Mapping[str, Optimizer | None] | None = None,
        *,
        clip_gradient: float | None = None,
        clip_norm: float | None = None,
        constraints: Mapping[str, Constraint] | None = None,
    ) -> None:
        if rules is not None and not isinstance(rules, Mapping):
            raise InvalidInputError(f"rules must map globs to optimisers, got {rules!r:.80}.")
        if constraints and not (
            isinstance(constraints, Mapping) and all(map(callable, constraints.values()))
        ):
            raise InvalidInputError(
                f"constraints must map globs to functions: {constraints!r:.80}."
            )
        self._default, self._rules = default, dict(rules or {})
        self._constraints = dict(constraints or {})
        self._optimizers = [
            o for o in dict.fromkeys([default, *self._rules.values()]) if o is not None
        ]
        for optimizer in self._optimizers:
            if not isinstance(optimizer, Optimizer):
                raise InvalidInputError(
                    f"Expected symrl's SGD, RMSProp or Adam, or None; got {optimizer!r:.80}."
                )
        self._clip_gradient = _limit("clip_gradient", clip_gradient)
        self.clip_norm = _limit("clip_norm", clip_norm)
        self._params: Parameters | None = None
        self._runs: list[_Run] = []
        self._count, width = Cell("the count", np.zeros((), np.int64)), len(self._optimizers)
        self._clock = Clock(self._rates, self._is_steady, width, np.dtype(np.float32), self._count)
        self._early_slots: State = {}
        self._plans: dict[object, object] = {}
        self.streams = Streams(0)

    @property
    def optimizer(self) -> Optimizer | None:
        """The default optimiser."""
        return self._default

    @property
    def optimizers(self) -> list[Optimizer]:
        """A list of the default optimiser, if any, and those of the rules."""
        return [*self._optimizers]

    @property
    def count(self) -> int:
        """The number of updates so far, which is what schedules receive."""
        return int(self._count.array())

    def optimizer_of(self, name: str) -> Optimizer | None:
        """The optimiser that the rules give to the parameter `name`; None if it is frozen."""
        matches = (o for glob, o in self._rules.items() if fnmatch.fnmatchcase(name, str(glob)))
        return next(matches, self._default)

    def apply(self, grads: Mapping[str, Operand], params: Parameters) -> None:
        """Takes one step. Parameters without a gradient, and their state, do not move.

        Args:
            grads: Gradients by name, each shaped like its parameter, such as `executor.grads`.
            params: The `Parameters` to change, which must be the same at every call.
        """
        self.bind(params)
        if not isinstance(grads, Mapping) or not grads.keys() - params.graph.inputs.keys():
            raise InvalidInputError(
                "grads must map parameter names to gradients; run backward first."
            )
        if unknown := grads.keys() - params.keys() - params.graph.inputs.keys():
            raise checks.unknown("parameter", unknown.pop(), params)
        pieces = []
        for name, declared in params.graph.parameters.items():
            grad = grads[name] if name in grads else np.zeros(declared.shape)
            pieces.append(operand(f"The gradient of {name}", grad, params.dtype))
            if tuple(pieces[-1].shape) != declared.shape:
                raise InvalidInputError(
                    f"The gradient of {name} must have shape {declared.shape}, "
                    f"got {tuple(pieces[-1].shape)}."
                )
        self._apply(concatenate(pieces), absent=frozenset(params.keys() - grads.keys()))

    def bind(self, params: Parameters) -> None:
        """Ties this updater to `params` for good. `define_exe` and the first `apply` do this."""
        if self._params is params:
            return
        if self._params is not None:
            raise UsageError(
                "This Updater already serves other parameters, whose state it holds. "
                "Give each part an Updater of its own."
            )
        if not isinstance(params, Parameters):
            raise InvalidInputError(f"Expected an executor's params, got {params!r:.80}.")
        match("rules", self._rules, params)  # refuses a glob that matches nothing
        chosen = match("constraints", self._constraints, params)
        runs = []
        for optimizer, group in itertools.groupby(params, self.optimizer_of):
            names = list(group)
            span = slice(params.spans[names[0]].start, params.spans[names[-1]].stop)
            zeros = np.zeros(span.stop - span.start, params.dtype)
            slots = optimizer.slots if optimizer else ()
            cells = {slot: Cell("the optimiser's state", zeros, params.device) for slot in slots}
            runs.append(_Run(names, span, optimizer, cells))
        self._params, self._runs, self._clock.dtype = params, runs, params.dtype
        if self._early_slots:
            self._set_slots(self._early_slots)
        for name, constraint in chosen.items():
            if self.optimizer_of(name) is not None:
                params[name] = np.asarray(constraint(tf.constant(params[name])))

    def constrained(self, flat: tf.Tensor, spared: Container[str] = ()) -> tf.Tensor:
        """The flat parameters within the network's constraints and this updater's."""
        assert self._params is not None
        params, declared = self._params, self._params.graph.parameters
        found = [(name, one.constraint) for name, one in declared.items() if one.constraint]
        found += match("constraints", self._constraints, params).items()
        if not found:
            return flat
        values = params.named(flat)
        for name, constraint in found:
            if name not in spared and self.optimizer_of(name) is not None:
                values[name] = constraint(values[name])
        return concatenate([*values.values()])

    def check_rates(self) -> None:
        """Raises now what the next update would raise about its learning rates."""
        self._rates(self.count)

    def clone(self) -> "Updater":
        """An unused updater with the same optimisers, rules and clipping."""
        return Updater(**self._keywords())

    def __getstate__(self) -> State:
        """A copy is not yet tied to parameters."""
        state = self.get_state()
        return {"recipe": self._keywords(), "state": state | {"learning_rates": []}}

    def __setstate__(self, state: State) -> None:
        Updater.__init__(self, **state["recipe"])
        self.set_state(state["state"])

    def reset(self) -> None:
        """Forgets the optimisers' state and the count."""
        self._early_slots = {}
        self._count.set(0)
        for cell in (cell for run in self._runs for cell in run.slots.values()):
            cell.set(np.zeros(cell.shape))

    def get_state(self) -> State:
        """Returns the count, the learning rates, and `slots[parameter name][slot name]`."""
        slots = dict(self._early_slots) if self._params is None else {}
        for run, name, span, shape in self._places():
            slots[name] = {k: cell.array()[span].reshape(shape) for k, cell in run.slots.items()}
        rates = [recipes.describe_if_plain(one.learning_rate) for one in self._optimizers]
        return {"count": self.count, "learning_rates": rates, "slots": slots}

    def set_state(self, state: State) -> None:
        """Restores the `state` that `get_state` gave."""
        count = checks.integer("count", state["count"], at_least=0, at_most=2**62)
        if self._params is None:
            self._early_slots = {
                k: {s: np.array(x) for s, x in v.items()} for k, v in state["slots"].items()
            }
        else:
            self._set_slots(state["slots"], is_partial=state.get("is_partial", False))
        self._count.set(count)
        for optimizer, rate in zip(self._optimizers, state["learning_rates"], strict=False):
            if rate is not None:
                optimizer.learning_rate = recipes.build(rate)
            elif not callable(optimizer.learning_rate):
                optimizer.learning_rate = _LostRate(optimizer.learning_rate)

    def _set_slots(self, stored: State, is_partial: bool = False) -> None:
        """`is_partial` says that parameters may be missing, since they were frozen."""
        pieces: dict[Cell, list[np.ndarray]] = {}
        for run, name, _, shape in self._places():
            for slot, cell in run.slots.items():
                value = stored.get(name, {}).get(slot)
                value = np.zeros(shape) if is_partial and name not in stored else value
                if value is None or np.shape(value) != shape:
                    raise CheckpointError(
                        f"The saved optimiser state has no {slot!r} of shape {shape} for {name}: "
                        "it comes from another optimiser or network."
                    )
                pieces.setdefault(cell, []).append(checks.finite(f"{slot} of {name}", value))
        for cell, values in pieces.items():
            cell.set(concatenate(values))

    def _places(self) -> list[tuple[_Run, str, slice, tuple[int, ...]]]:
        """For each parameter: its run, its name, its span within the run, and its shape."""
        places = []
        for run in self._runs:
            assert self._params is not None
            for name in run.names:
                start = self._params.spans[name].start - run.span.start
                declared = self._params.graph.parameters[name]
                places.append((run, name, slice(start, start + declared.size), declared.shape))
        return places

    def _rates(self, count: int) -> list[float]:
        return [optimizer.rate_at(count) for optimizer in self._optimizers]

    def _is_steady(self) -> bool:
        return all(optimizer.is_steady for optimizer in self._optimizers)

    @graph_method
    def _apply(self, grad: tf.Tensor, *, absent: frozenset[str]) -> None:
        assert self._params is not None
        flat_cell = self._params.flat_cell
        grad = tf.ensure_shape(grad, flat_cell.shape)
        if self._clip_gradient is not None:
            # Adding grad - grad keeps a NaN, which clipping may turn into a bound.
            grad = tf.clip_by_value(grad, -self._clip_gradient, self._clip_gradient) + (grad - grad)
        if self.clip_norm is not None:
            grad *= self.clip_norm / tf.maximum(tf.norm(grad), self.clip_norm)
        flat, rates = flat_cell.get(), active_trace().tick(self._clock)
        pieces = []
        for run in self._runs:
            own = (flat[run.span], grad[run.span]) if len(self._runs) > 1 else (flat, grad)
            pieces.append(self._step(run, *own, rates, absent))
        flat_cell.set(self.constrained(tf.concat(pieces, axis=0), absent))
        self._count.set(self._count.get() + 1)

    def _step(
        self,
        run: _Run,
        values: tf.Tensor,
        grad: tf.Tensor,
        rates: tf.Tensor,
        absent: frozenset[str],
    ) -> tf.Tensor:
        """The new values of one run."""
        optimizer = run.optimizer
        if optimizer is None:
            return values
        rate = rates[self._optimizers.index(optimizer)]
        slots = [cell.get() for cell in run.slots.values()]
        change, new_slots = optimizer.step(
            grad, slots, optimizer.step_size(rate, self._count.get())
        )
        if optimizer.weight_decay:
            spared = () if optimizer.decay_biases else ("_bias", "_gamma", "_beta")
            decays = self._mask(run, [not name.endswith(spared) for name in run.names])
            change -= rate * optimizer.weight_decay * tf.cast(decays, grad.dtype) * values
        if absent.intersection(run.names):
            moves = self._mask(run, [name not in absent for name in run.names])
            change = tf.where(moves, change, tf.zeros_like(change))
            new_slots = [tf.where(moves, *pair) for pair in zip(new_slots, slots, strict=True)]
        for cell, value in zip(run.slots.values(), new_slots, strict=True):
            cell.set(value)
        return values + change

    def _mask(self, run: _Run, by_name: list[bool]) -> np.ndarray:
        assert self._params is not None
        return np.repeat(by_name, [self._params.graph.parameters[name].size for name in run.names])

    def _recipe(self) -> State:
        rules = {glob: _describable(optimizer) for glob, optimizer in self._rules.items()}
        return self._keywords() | {"default": _describable(self._default), "rules": rules}

    def _keywords(self) -> State:
        return {
            "default": self._default,
            "rules": self._rules,
            "clip_gradient": self._clip_gradient,
            "clip_norm": self.clip_norm,
        } | ({"constraints": self._constraints} if self._constraints else {})


def _describable(optimizer: Optimizer | None) -> Optimizer | None:
    """A recipe holds only a number. The state says that the rate was a function."""
    if optimizer is not None and isinstance(rate := optimizer.learning_rate, _LostRate):
        return replace(optimizer, learning_rate=rate.replaced)
    return optimizer


def _limit(name: str, value: float | None) -> float | None:
    return None if value is None else checks.number(name, value, above=0)
