"""The one graph that every format is made from, and its description."""

import copy
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from symrl.compiler.frontend.conditions.rewriting import CheckedCall, CheckedGraph
from symrl.errors import InvalidInputError
from symrl.utils import checks, nests
from symrl.utils.types import State

DESCRIPTION_FORMAT = "symrl-export"
NEXT_STATE = "next_state"
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Port:
    """What is said of an input or an output: `meaning` in a header, `facts` in the description."""

    meaning: str = ""
    facts: State = field(default_factory=dict)
    lowest: int | None = None
    """The least valid value of an integer output, if that is known."""


class Model:
    """`function(*inputs) -> dict of tensors`, with its weights as float32 constants.

    `examples` has a batch for each input, and `expected` what the original answers to them.
    `batch` fixes the rows, and `outputs` names those to keep.
    """

    def __init__(
        self,
        function: Callable[..., dict[str, tf.Tensor]],
        examples: Arrays,
        expected: Arrays,
        ports: Mapping[str, Port],
        *,
        kind: str,
        batch: int | None,
        outputs: Iterable[str] | None,
    ) -> None:
        self.kind, self._batch, self._examples, self._expected = kind, batch, examples, expected
        self.ports = {name: ports.get(name, Port()) for name in (*examples, *expected)}
        self.outputs, self._rows = _chosen(outputs, [*expected]), len(next(iter(examples.values())))
        for name in self.outputs:
            if expected[name].shape[:1] != (self._rows,):
                raise InvalidInputError(f"To be exported, {name} needs a row for each example.")
            if not np.isfinite(expected[name]).any():
                raise InvalidInputError(
                    f"An export is checked on random inputs, but {name} is not finite for any. "
                    "Clip the inputs to the network's domain."
                )
        self._invalid = {k: _invalid(self.ports[k], expected[k].dtype) for k in self.outputs}
        self.inputs = [
            tf.TensorSpec([batch, *x.shape[1:]], x.dtype, k) for k, x in examples.items()
        ]

        def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            return _void_unless_finite(function(*inputs), inputs, self._invalid)

        self._trace(serve)
        kinds = {op.type for op in self.concrete.graph.get_operations()}
        if any("PyFunc" in kind for kind in kinds) or self.concrete.variables:
            raise InvalidInputError(
                "The network calls back into Python or reads an outside tf.Variable, "
                "so it cannot be exported. Write it with TensorFlow operations and params."
            )
        self.can_fail = CheckedGraph(self.concrete.graph).status is not None
        if self.can_fail:
            self._void_on_failure()

    def _trace(self, serve: Callable[..., dict[str, tf.Tensor]]) -> None:
        self.function = tf.function(serve, input_signature=self.inputs, autograph=False)
        self.concrete = self.function.get_concrete_function()

    def _void_on_failure(self) -> None:
        """Where TensorFlow would raise, other runtimes may go on. The whole call fails in both."""
        plain = self.function.python_function
        checked = CheckedCall(lambda *x: [*plain(*x).values()], self.inputs)

        def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            *answers, status = checked(*inputs)
            pairs = zip(self._invalid.items(), answers, strict=True)
            return {name: _void(x, tf.equal(status, 0), value) for (name, value), x in pairs}

        self._trace(serve)

    def with_graph(self, graph: tf.compat.v1.GraphDef) -> "Model":
        """A copy that runs an edited form of its own graph."""
        twin, results = copy.copy(self), self.concrete.outputs

        def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            fed = dict(zip((x.name for x in self.concrete.inputs), inputs, strict=True))
            found = tf.import_graph_def(graph, fed, [x.name for x in results])
            return tf.nest.pack_sequence_as(self.concrete.structured_outputs, found)

        twin._trace(serve)  # noqa: SLF001
        return twin

    def check(self, format: str, run: Callable[[Arrays], Arrays]) -> None:
        """Refuses a converted model, which `run` calls, if its outputs are not the original's."""
        size = self._batch or self._rows
        rows = np.resize(np.arange(self._rows), (-(-self._rows // size), size))
        answers = [run({name: x[part] for name, x in self._examples.items()}) for part in rows]
        for name in self.outputs:
            expected = self._expected[name][rows.ravel()]
            got = np.concatenate([answer[name] for answer in answers])
            if not _agrees(got, expected):
                raise InvalidInputError(
                    f"The {format} model's {name} differs from the {self.kind}'s and is not "
                    f"written: {got.ravel()[:4]} against {expected.ravel()[:4]}."
                )

    def describe(self, format: str) -> State:
        """The inputs and outputs as JSON data."""

        def entry(name: str, tensor: tf.TensorSpec) -> State:
            form = {"shape": [self._batch, *tensor.shape[1:]], "dtype": tensor.dtype.name}
            is_marked = name in self.outputs and tensor.dtype.is_integer
            return (
                form
                | self.ports[name].facts
                | ({"invalid": self._invalid[name]} if is_marked else {})
            )

        return {
            "format": DESCRIPTION_FORMAT,
            "version": 1,
            "model": format,
            "inputs": {spec.name: entry(spec.name, spec) for spec in self.inputs},
            "outputs": {k: entry(k, self.concrete.structured_outputs[k]) for k in self.outputs},
        }


def port_names(paths: Iterable[nests.Path], taken: Container[str] = ()) -> list[str]:
    """Names that no format alters: lower-case letters, digits and `_`, with a letter first."""
    names: list[str] = []
    for path in paths:
        name = re.sub("[^a-z0-9]", "_", nests.label(path).lower())
        name = name if name[:1].isalpha() else f"x{name}"
        while name in names or name in taken:
            name += "_"
        names.append(name)
    return names


def _agrees(got: np.ndarray, expected: np.ndarray) -> bool:
    if got.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":  # rounding may break a near tie either way
        return bool((got == expected).mean() >= 0.75)
    sizes = abs(expected[np.isfinite(expected)])  # a random example may lie outside the domain
    tolerance = 1e-4 * sizes.max(initial=1)
    return np.allclose(got, expected, 0, tolerance, equal_nan=True)


def _chosen(wanted: Iterable[str] | None, names: list[str]) -> list[str]:
    """In the one order that every format has. "action" also stands for all its parts."""
    if wanted is None:
        return names
    wanted = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
    groups = {name: "action" if name.startswith("action_") else name for name in names}
    chosen = {checks.choice("output", x, dict.fromkeys([*groups.values(), *names])) for x in wanted}
    if not chosen - {NEXT_STATE}:
        others = " or ".join(f'"{name}"' for name in names if name != NEXT_STATE)
        raise InvalidInputError(f"outputs needs {others}.")
    if NEXT_STATE in names and NEXT_STATE not in chosen:
        raise InvalidInputError(f'This network has a memory, so outputs needs "{NEXT_STATE}" too.')
    return [name for name in names if chosen & {name, groups[name]}]


def _invalid(port: Port, dtype: np.dtype) -> float:
    """NaN, or an integer that is no valid value: -1 where that is known to be none."""
    if dtype.kind not in "iu":
        return np.nan if dtype.kind == "f" else 0
    below = (
        np.iinfo(dtype).min - (dtype.kind == "u")
        if port.lowest is None
        else min(0, port.lowest) - 1
    )
    return below if below >= np.iinfo(dtype).min else int(np.iinfo(dtype).max)


def _void_unless_finite(
    answers: dict[str, tf.Tensor], inputs: Sequence[tf.Tensor], invalid: Mapping[str, float]
) -> dict[str, tf.Tensor]:
    """The answers named in `invalid`, with that value in rows that have NaN or infinity as input.

    The inputs themselves are tested, since a ReLU, a clip or an argmax would swallow the NaN.
    """
    largest = np.finfo(np.float32).max  # not every runtime has a test for finiteness
    flags = [
        tf.reshape(tf.cast(tf.abs(x) <= largest, tf.float32), [-1, x.shape[1:].num_elements()])
        for x in inputs
        if x.dtype.is_floating
    ]
    if not flags:
        return {name: answers[name] for name in invalid}
    is_finite = tf.reduce_min(tf.concat(flags, axis=1), axis=1) > 0
    return {name: _void(answers[name], is_finite, value) for name, value in invalid.items()}


def _void(x: tf.Tensor, is_kept: tf.Tensor, value: float) -> tf.Tensor:
    """`is_kept` has a flag for each row, or one for all."""
    is_kept = tf.reshape(is_kept, [-1, *[1] * (x.shape.rank - 1)])
    if x.dtype.is_floating:
        return tf.where(is_kept, x, tf.constant(value, x.dtype))
    wide = tf.int64 if x.dtype.size >= 4 else tf.int32  # not every runtime chooses among small ones
    instead = tf.constant(np.array(value, x.dtype.name).astype(wide.name))
    return tf.cast(tf.where(is_kept, tf.cast(x, wide), instead), x.dtype)
