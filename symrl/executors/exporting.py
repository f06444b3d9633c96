"""A graph with the values of one moment, written out as a model."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from symrl.checkpoint.files import PathLike
from symrl.compiler.devices import CPU, refuse_if_forked
from symrl.compiler.frontend import conditions
from symrl.errors import InvalidInputError
from symrl.executors.parameters import Parameters
from symrl.export.model import NEXT_STATE, Arrays, Model, Port, port_names
from symrl.export.writing import format_of, write_model
from symrl.graphs.concrete import concrete_function
from symrl.graphs.graph import STATE
from symrl.utils import checks, nests

Tensors = dict[str, tf.Tensor]
_MEMORY = {
    STATE: Port("zeros at an episode's start, and then the last next_state", {"key": None}),
    NEXT_STATE: Port("may be the same array as state"),
}


class Snapshot:
    """`head` names the graph's outputs, but for a next state. `values` are in the graph's order."""

    def __init__(self, params: Parameters, head: Callable[[tf.Tensor], Tensors]) -> None:
        self._graph, self._head, versions = params.graph, head, None
        while versions != (versions := [cell.version for cell in params.cells]):  # while it trains
            flat, *state = (cell.array() for cell in params.cells)
        named = params.named(flat) | dict(zip(params.state_cells, state, strict=True))
        self._exact = [named[name] for name in self._graph.parameters | self._graph.state]
        self.values = [*map(_as_float32, self._exact)]

    def answers(
        self,
        inputs: Sequence[tf.Tensor],
        values: Sequence[tf.Tensor],
        dtype: str | None = "float32",
    ) -> Tensors:
        named = dict(zip(self._graph.parameters | self._graph.state, values, strict=True))
        outputs = self._graph.apply(named, inputs, dtype=dtype)[0]
        if not self._graph.state_size:
            return self._head(outputs)
        return self._head(outputs[0]) | {NEXT_STATE: outputs[1]}

    def export(
        self,
        path: PathLike,
        format: str | None,
        batch: int | None,
        outputs: Iterable[str] | None,
        *,
        kind: str,
        examples: Arrays,
        ports: Mapping[str, Port],
        feed: Callable[[Tensors], Sequence[tf.Tensor]] = lambda inputs: [*inputs.values()],
    ) -> Path:
        """`examples` has a batch for each of the model's inputs, which `feed` makes the graph's."""
        format, examples = format_of(path, format), nests.apply(_as_float32, examples)
        batch = None if batch is None else checks.integer("batch", batch, at_most=4096)
        found: Tensors = {}

        def function(*inputs: tf.Tensor) -> Tensors:
            fed = feed(dict(zip(examples, inputs, strict=True)))
            return self.answers(fed, [*map(tf.constant, self.values)])

        def reference() -> list[tf.Tensor]:
            pairs = zip(feed(nests.apply(tf.constant, examples)), specs, strict=True)
            inputs = [tf.cast(x, spec.dtype) for x, spec in pairs]
            found.update(self.answers(inputs, [*map(tf.constant, self._exact)], None))
            return [*found.values()]

        refuse_if_forked()
        with tf.device(CPU):  # a GPU's TF32 products are too rough for the check
            specs = self._graph.inputs.values()
            try:
                results = concrete_function(reference, [])()
            except tf.errors.InvalidArgumentError as error:
                raise InvalidInputError(
                    "An export is checked on random inputs, but the network fails on those: "
                    f"{conditions.cause_in(error.message)}. Clip the inputs to its domain."
                ) from None
            expected = {name: x.numpy() for name, x in zip(found, results, strict=True)}
            if format == "c":
                needed = [name for name in expected if name != "pdist"]
                batch, outputs = batch or 1, needed if outputs is None else outputs
            ports = {**ports, **(_MEMORY if self._graph.state_size else {})}
            model = Model(
                function, examples, expected, ports, kind=kind, batch=batch, outputs=outputs
            )
            return write_model(model, path, format)


def named_outputs(outputs: object) -> Tensors:
    """`output`, or for a dict or tuple `output_KEY`."""
    paths, tensors = zip(*nests.leaves(outputs, ("output",)), strict=True)
    return dict(zip(port_names(paths), tensors, strict=True))


def input_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """None is named like an output."""
    paths = [
        ("in", x) if re.fullmatch(r"output(\W.*|_.*)?|value|next.state", x.lower()) else (x,)
        for x in names
    ]
    return port_names(paths, [*taken])


def example_of(spec: tf.TensorSpec, generator: np.random.Generator, rows: int = 16) -> np.ndarray:
    shape = rows, *spec.shape[1:]
    values = (
        generator.uniform(-1, 1, shape)
        if spec.dtype.is_floating
        else generator.integers(2, size=shape)
    )
    return values.astype(spec.dtype.name)


def _as_float32(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype.kind == "f" else x
