"""`Parameters`: the numbers of one graph."""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np
import tensorflow as tf

from symrl.compiler import devices
from symrl.compiler.frontend import tracing
from symrl.compiler.frontend.tracing import Cell
from symrl.errors import CheckpointError, InvalidInputError, UsageError
from symrl.executors.methods import concatenate, is_tensor, operand, reshape
from symrl.graphs import Graph
from symrl.graphs.initializers import constant
from symrl.utils import checks
from symrl.utils.seeds import check_seed


class StateOwner(Protocol):
    """Derives a `cell` from state of its own, and so overwrites what else is written there."""

    cell: Cell

    def sync_to(self, target: Self, tau: float) -> None: ...


class Parameters(Mapping[str, Any]):
    """A graph's trainable parameters by name, and its non-trainable state.

    `params[name]` is a read-only copy, and `params[name] = value` reaches every executor that
    shares them; both also work for state. `size` is the number of trainable values.
    """

    def __init__(
        self, graph: Graph, *, seed: int | None = 0, init: Any = None, device: str = "cpu"
    ) -> None:
        self.graph, self.dtype = graph, graph.dtype
        self.device = devices.find_device(device)
        values = _initial_values(graph, init, np.random.default_rng(check_seed(seed)))
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, declared in graph.parameters.items():
            self.spans[name] = slice(self.size, self.size + declared.size)
            self.size += declared.size
        # One flat vector makes for one argument to a compiled call and one optimiser pass.
        flat = concatenate([np.zeros(0, self.dtype), *(values[name] for name in self.spans)])
        self.flat_cell = Cell("a parameter", flat, self.device)
        self.state_cells = {name: Cell(name, values[name], self.device) for name in graph.state}
        self._owners: dict[str, StateOwner] = {}

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[str]:
        return iter(self.spans)

    def __contains__(self, name: object) -> bool:
        return name in self.spans

    def __getitem__(self, name: str) -> Any:
        shape = self._shape(name)
        if name in self.state_cells:
            return self.state_cells[name].get()
        return reshape(self.flat_cell.get()[self.spans[name]], shape)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._owners:
            raise UsageError(
                f"{name} follows from statistics that would overwrite it. Copy them with "
                "sync_weights_to from another part, or with the normaliser's set_state."
            )
        cell = self.state_cells.get(name, self.flat_cell)
        value = _checked(name, value, self._shape(name), cell.dtype)
        if name in self.spans:
            flat, span = cell.get(), self.spans[name]
            value = concatenate([flat[: span.start], value, flat[span.stop :]])
        cell.set(value)

    # Two sets of parameters are the same only if they are one object.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def get_flat(self) -> Any:
        """A copy of all trainable values, `(size,)`, in the order of the names."""
        flat = self.flat_cell.get()
        return flat if is_tensor(flat) else flat.copy()

    def set_flat(self, values: Any) -> None:
        self.flat_cell.set(_checked("The flat parameter vector", values, (self.size,), self.dtype))

    def sync_to(self, target: "Parameters", tau: Any = 1.0) -> None:
        """target = (1 - tau) * target + tau * self, state included."""
        if not is_tensor(tau):
            tau = checks.number("tau", tau, at_least=0, at_most=1)
        if _layout(self.graph) != _layout(target.graph):
            raise InvalidInputError(
                f"Cannot sync different networks: {_layout(self.graph)} "
                f"and {_layout(target.graph)}."
            )
        # A compiled step syncs a target network, whose normaliser nothing feeds.
        owners = {} if tracing.current() else target._owners  # noqa: SLF001
        owners = {name: owner for name, owner in owners.items() if name in self._owners}
        for name, owner in owners.items():
            if owner is not self._owners[name]:
                self._owners[name].sync_to(owner, tau)
        for mine, theirs in zip(self.cells, target.cells, strict=True):
            if mine is theirs or any(theirs is owner.cell for owner in owners.values()):
                continue
            if mine.dtype.kind != "f" or (isinstance(tau, float) and tau == 1):
                theirs.set(mine.get())
            else:
                theirs.set((1 - tau) * theirs.get() + tau * mine.get())

    def get_state(self) -> dict[str, Any]:
        return {name: self[name] for name in [*self.spans, *self.own_state()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        wanted = {name: self._shape(name) for name in [*self.spans, *self.own_state()]}
        stored = {name: np.shape(value) for name, value in state.items()}
        for name in wanted | stored:
            if stored.get(name) != wanted.get(name):
                raise CheckpointError(
                    f"{name} has shape {stored.get(name, '(absent)')} in the checkpoint, but "
                    f"{wanted.get(name, '(absent)')} in this network. Shapes cannot change."
                )
        values = {name: checks.finite(name, state[name]) for name in wanted}
        self.set_flat(concatenate([np.zeros(0), *(values[name] for name in self.spans)]))
        for name in self.own_state():
            self[name] = values[name]

    @property
    def cells(self) -> list[Cell]:
        return [self.flat_cell, *self.state_cells.values()]

    def borrow_state(self, name: str, owner: StateOwner) -> None:
        """Uses state that something else owns and saves, such as a normaliser's statistics."""
        self.state_cells[name], self._owners[name] = owner.cell, owner

    def named(self, flat: Any) -> dict[str, Any]:
        """A flat array or tensor, split by parameter."""
        declared = self.graph.parameters
        if is_tensor(flat) and declared:
            pieces = tf.split(flat, [one.size for one in declared.values()])
        else:
            pieces = [flat[span] for span in self.spans.values()]
        return {k: reshape(x, d.shape) for (k, d), x in zip(declared.items(), pieces, strict=True)}

    def forward(
        self,
        inputs: Iterable[tf.Tensor],
        trace: tracing.Trace,
        training: bool,
        draw: Any = None,
        shared: list[tf.Tensor] | None = None,
    ) -> Any:
        """The graph's outputs on these parameters. A training pass updates the state."""
        values = self.named(trace.read(self.flat_cell))
        values |= {name: trace.read(cell) for name, cell in self.state_cells.items()}
        losses = trace.penalties.get(self) if training else None
        draw = draw or trace.draw
        outputs, state = self.graph.apply(
            values, list(inputs), training=training, draw=draw, losses=losses, shared=shared
        )
        for name, value in state.items():
            if name in self.spans:
                self[name] = value
            else:
                trace.write(self.state_cells[name], tf.stop_gradient(value))
        return outputs

    def own_state(self) -> list[str]:
        return [name for name in self.state_cells if name not in self._owners]

    def _shape(self, name: str) -> tuple[int, ...]:
        declared = self.graph.parameters.get(name) or self.graph.state.get(name)
        if declared is None:
            raise UnknownNameError(
                *checks.unknown("parameter", name, [*self, *self.state_cells]).args
            )
        return declared.shape


class UnknownNameError(InvalidInputError, KeyError):
    """Also a KeyError, which `Mapping.get` relies on."""

    __str__ = ValueError.__str__


def match(what: str, rules: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """For each name that a glob matches, the value of the first such rule."""
    names = list(names)
    matched: dict[str, Any] = {}
    for glob, value in rules.items():
        hits = [name for name in names if fnmatch.fnmatchcase(name, str(glob))]
        if not hits:
            raise InvalidInputError(f"{glob!r} in {what} matches none of: {', '.join(names)}.")
        matched = dict.fromkeys(hits, value) | matched
    return matched


def _initial_values(graph: Graph, init: Any, generator: np.random.Generator) -> dict[str, Any]:
    declared = graph.parameters | graph.state
    if init is not None and not isinstance(init, Mapping):
        init = {"*_weight": init}
    chosen = match("init", init or {}, declared)
    values = {}
    for name, one in declared.items():
        initialize = chosen.get(name, one.init)
        initialize = initialize if callable(initialize) else constant(initialize)
        value = np.asarray(initialize(generator, one.shape))
        values[name] = _checked(f"The initial {name}", value, one.shape, one.dtype)
    return values


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    value = operand(name, value, dtype)
    if tuple(value.shape) != shape:
        hint = " Weights are (in, out)." if tuple(value.shape) == shape[::-1] else ""
        raise InvalidInputError(f"{name} must have shape {shape}, got {tuple(value.shape)}.{hint}")
    return value


def _layout(graph: Graph) -> list[tuple[str, tuple[int, ...], str]]:
    return [(k, d.shape, d.dtype.name) for k, d in (graph.parameters | graph.state).items()]
