"""`Executor`: forward and backward over batches."""

from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.checkpoint.files import PathLike
from symrl.compiler.frontend import tracing
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.tracing import Cell
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import exporting
from symrl.executors.methods import (
    Array,
    Operand,
    active_trace,
    graph_method,
    is_tensor,
    operand,
    same_rows,
)
from symrl.executors.parameters import Parameters, match
from symrl.executors.single import SingleExecutor, by_name
from symrl.export.model import Port
from symrl.graphs import Graph, inject_gradient
from symrl.graphs.initializers import Initializer
from symrl.graphs.scope import Shape
from symrl.utils import checks, nests
from symrl.utils.seeds import check_seed, derive
from symrl.utils.types import State

_Tensors = tuple[tf.Tensor, ...]
_Replay = tuple[_Tensors, dict[str, tf.Tensor]]


class Executor:
    """Runs a graph on batches, and finds its gradients. `params` holds its `Parameters`.

    Args:
        graph: The `Graph` to run.
        params: Another executor's parameters, to share. By default it makes its own.
        seed: The seed of its initial weights and of its random draws.
        init: An initialiser for every `*_weight`, or a dict from globs to initialisers, arrays or
            numbers.
        device: Where its parameters live, such as "cpu" or "gpu".
        grad_req: "write", "add" (accumulate) or "null" (none) for all parameters, or a dict from
            names and globs to those. Inputs get a gradient only when it is asked for by name.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        params: Parameters | None = None,
        seed: int | None = 0,
        init: Initializer | Mapping[str, Initializer | ArrayLike] | None = None,
        device: str = "cpu",
        grad_req: str | Mapping[str, str] = "write",
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidInputError(f"Executor needs a symrl.graphs.Graph, got {graph!r:.80}.")
        if params is not None and (getattr(params, "graph", None) is not graph or init is not None):
            raise InvalidInputError("params must belong to the same graph, and excludes init.")
        seed = check_seed(seed)
        self.graph = graph
        self.grad_req = _requests(graph, grad_req)
        if params is None:
            params = Parameters(graph, seed=seed, init=init, device=device)
        self.params = params
        self.streams = Streams(derive(seed, "draws"))
        self._plans: dict[Hashable, object] = {}
        self._notes: dict[Hashable, Any] = {}
        self._sums = {
            name: Cell(f"the gradient of {name}", np.zeros(d.shape, d.dtype), self.params.device)
            for name, d in graph.parameters.items()
            if self.grad_req[name] == "add"
        }

    def forward(self, inputs: Mapping[str, Operand], *, training: bool = False) -> Any:
        """Runs the graph on a batch.

        Args:
            inputs: An array `(B, ...)` for each of the graph's inputs, by name.
            training: Whether to apply dropout and to update state.

        Returns:
            The outputs, `(B, ...)`, nested as the network returns them.
        """
        batches = self.checked_inputs(inputs)
        outputs, replay = self._forward(batches, training=bool(training))
        self._memory()[self, "forward"] = batches, replay, outputs, bool(training)
        return outputs

    def backward(self, out_grads: object = None) -> dict[str, Array]:
        """Finds the gradients of a loss for the last `forward`. Rows are summed.

        Args:
            out_grads: The loss's gradient with respect to the outputs, and shaped like them; by
                default all ones.

        Returns:
            The gradients by name, which `grads` then holds too.
        """
        memory = self._memory()
        if (self, "forward") not in memory:
            raise UsageError("backward needs a forward before it.")
        batches, replay, outputs, training = memory[self, "forward"]
        grads = self._backward(batches, _seeds(outputs, out_grads), replay, training=training)
        for name, earlier in memory.get((self, "grads"), {}).items():
            if name in self.graph.inputs and self.grad_req[name] == "add":
                same_rows(earlier=earlier, now=grads[name])
                grads[name] = earlier + grads[name]
        memory[self, "grads"] = grads = self.requested(grads)
        return grads

    @property
    def grads(self) -> dict[str, Array]:
        """The gradients of the last backward by name, without those that are "null"."""
        return self._memory().get((self, "grads"), {})

    def zero_grads(self) -> None:
        """Starts the sums of "add" gradients again."""
        self._memory().pop((self, "grads"), None)
        for cell in self._sums.values():
            cell.set(np.zeros(cell.shape, cell.dtype))

    def requested(self, grads: Mapping[str, Array]) -> dict[str, Array]:
        """Applies `grad_req` to fresh gradients: drops the "null" and accumulates the "add"."""
        kept = {name: grad for name, grad in grads.items() if self.grad_req[name] != "null"}
        for name, cell in self._sums.items():
            kept[name] = cell.get() + kept[name]
            cell.set(kept[name])
        return kept

    def single(self) -> SingleExecutor:
        """Returns a `SingleExecutor`, for one example at a time, over the same parameters."""
        return SingleExecutor(self.params)

    def export(
        self,
        path: PathLike,
        *,
        format: str | None = None,
        batch: int | None = None,
        outputs: Iterable[str] | None = None,
    ) -> Path:
        """Writes the graph with its present weights, with the arguments of `Policy.export`.

        The model's inputs are the graph's. Its output is `output`, or `output_KEY` for each entry
        of a dict or tuple. Returns the path.
        """
        generator, specs = np.random.default_rng(0), self.graph.inputs
        names = dict(zip(exporting.input_names(specs), specs, strict=True))
        return exporting.Snapshot(self.params, exporting.named_outputs).export(
            path,
            format,
            batch,
            outputs,
            kind="graph",
            examples={k: exporting.example_of(specs[own], generator) for k, own in names.items()},
            ports={name: Port(facts={"key": [own]}) for name, own in names.items()},
        )

    def get_state(self) -> State:
        sums = {name: cell.array() for name, cell in self._sums.items()}
        params, streams = self.params.get_state(), self.streams.get_state()
        return {"params": params, "streams": streams, "sums": sums}

    def set_state(self, state: State) -> None:
        self.params.set_state(state["params"])
        self.streams.set_state(state["streams"])
        for name in self._sums.keys() & state["sums"].keys():
            self._sums[name].set(np.reshape(state["sums"][name], self._sums[name].shape))

    def _memory(self) -> dict[Hashable, Any]:
        """Where forward and backward leave results; symbolic ones must not outlive a trace."""
        trace = tracing.current()
        return self._notes if trace is None or isinstance(trace, tracing.BareTrace) else trace.notes

    def checked_inputs(self, inputs: Mapping[str, Operand]) -> tuple[Array, ...]:
        batches = {}
        for name, value in by_name(self.graph, inputs).items():
            batches[name] = operand(name, value, self.graph.inputs[name].dtype.name)
            self.graph.check_batch_shape(name, tuple(batches[name].shape))
        same_rows(**batches)
        return tuple(batches.values())

    @graph_method
    def _forward(self, batches: _Tensors, *, training: bool) -> tuple[object, _Replay]:
        """The outputs, and the draws and state with which backward can repeat this pass."""
        trace = active_trace()
        state = {name: trace.read(cell) for name, cell in self.params.state_cells.items()}
        draws: list[tf.Tensor] = []

        def draw(kind: str, shape: Shape) -> tf.Tensor:
            draws.append(trace.draw(kind, shape))
            return draws[-1]

        return self.params.forward(batches, trace, training, draw), (tuple(draws), state)

    @graph_method
    def _backward(
        self, batches: _Tensors, seeds: _Tensors, replay: _Replay, *, training: bool
    ) -> dict[str, Array]:
        draws, state = iter(replay[0]), replay[1]
        values = self.params.named(active_trace().read(self.params.flat_cell))
        wanted = dict(zip(self.graph.inputs, batches, strict=True)) | values
        wanted = {name: x for name, x in wanted.items() if self.grad_req[name] != "null"}
        values |= {name: tf.reshape(x, self.graph.state[name].shape) for name, x in state.items()}

        def draw(kind: str, shape: Shape) -> tf.Tensor:
            return tf.ensure_shape(next(draws), shape)

        with tf.GradientTape() as tape:
            tape.watch(wanted)
            losses: list[tf.Tensor] = []
            outputs, _ = self.graph.apply(
                values, batches, training=training, draw=draw, losses=losses
            )
            pairs = zip(nests.leaves(outputs), seeds, strict=True)
            hooks = [inject_gradient(x, seed) for (_, x), seed in pairs if x.dtype.is_floating]
        targets = hooks + losses if training else hooks
        grads = tape.gradient(targets, wanted, unconnected_gradients="zero")
        return {name: tf.convert_to_tensor(grads[name]) for name in wanted}


def _requests(graph: Graph, grad_req: str | Mapping[str, str]) -> dict[str, str]:
    requests = dict.fromkeys(graph.inputs, "null") | dict.fromkeys(graph.parameters, "write")
    if isinstance(grad_req, Mapping):
        requests |= match("grad_req", grad_req, requests)
    else:
        requests |= dict.fromkeys(graph.parameters, grad_req)
    kinds = ("write", "add", "null")
    requests = {name: checks.choice("grad_req", kind, kinds) for name, kind in requests.items()}
    for name, spec in graph.inputs.items():
        if requests[name] != "null" and not spec.dtype.is_floating:
            raise InvalidInputError(f"{name} is {spec.dtype.name}, so it has no gradient.")
    return requests


def _seeds(outputs: object, out_grads: object) -> tuple[Array, ...]:
    """One checked gradient for each output."""
    seeds = []
    for path, output in nests.leaves(outputs):
        name, shape = nests.label(("out_grads", *path)), tuple(output.shape)
        if out_grads is None:
            seeds.append(tf.ones_like(output) if is_tensor(output) else np.ones_like(output))
            continue
        try:
            seed = operand(name, nests.pick(out_grads, path), output.dtype.name)
        except (KeyError, IndexError, TypeError):
            raise InvalidInputError(f"{name} is missing: give one for each output.") from None
        if tuple(seed.shape) == (1, *shape) and isinstance(out_grads, list | tuple):
            seed = seed[0]  # MXNet's spelling: a list with the one output's gradient
        if tuple(seed.shape) != shape:
            raise InvalidInputError(f"{name} must have shape {shape}, got {tuple(seed.shape)}.")
        seeds.append(seed)
    return tuple(seeds)
