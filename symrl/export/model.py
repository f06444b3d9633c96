"""The one graph that every format is made from, and its description."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.errors import InvalidInputError
from symrl.utils import checks, nests
from symrl.utils.fields import Field
from symrl.utils.spaces import ActionBounds, EnvSpec, ObservationFormat, is_continuous
from symrl.utils.types import State

DESCRIPTION_FORMAT = "symrl-export"
Arrays = dict[str, np.ndarray]
_OUTPUTS = ("action", "pdist", "next_state")


class Model:
    """`function(*leaves) -> dict of tensors`, with its weights as float32 constants.

    `reference` gives what the policy itself answers, and `examples` are leaves to compare on.
    With a `mask`, those come after the leaves. An observation's own mask is one input for both.
    A recurrent policy's `state`, of `state_size` numbers, is the last. `batch` fixes the rows,
    and `outputs` names those to keep.
    """

    def __init__(
        self,
        function: Callable[..., dict[str, tf.Tensor]],
        spec: EnvSpec,
        reference: Callable[..., dict[str, np.ndarray]],
        examples: Sequence[np.ndarray],
        mask: Field | None = None,
        state_size: int = 0,
        *,
        batch: int | None = None,
        outputs: Iterable[str] | None = None,
    ) -> None:
        self._spec, format = spec, ObservationFormat(spec.observation_space, np.float32)
        fields, names, examples = [*format.fields], _input_names(format.paths), [*examples]
        self._paths: list[nests.Path | None] = [*format.paths]
        if mask is not None and (mask.name,) in format.paths:
            place = format.paths.index((mask.name,))
            names[place], examples[place] = (
                mask.name,
                examples.pop(len(fields)).reshape(-1, *fields[place].shape),
            )
            function, reference = (
                _also_as_mask(f, place, len(fields), mask) for f in (function, reference)
            )
        elif mask is not None:
            fields, names = [*fields, mask], [*names, mask.name]
            self._paths.append(None)
        if state_size:
            state = Field("state", spaces.Box(-np.inf, np.inf, (state_size,)))
            fields, names, self._paths = [*fields, state], [*names, "state"], [*self._paths, None]
        leaves = [x.astype(field.dtype) for x, field in zip(examples, fields, strict=True)]
        self._fields, self._batch = fields, batch
        self._examples, self._expected = dict(zip(names, leaves, strict=True)), reference(*leaves)
        self._no_action = _no_action(spec.action_space, self._expected["action"].dtype)
        self.outputs = _chosen(outputs, self._expected)
        self.inputs = [
            tf.TensorSpec([batch, *field.shape], field.dtype, name)
            for name, field in zip(names, fields, strict=True)
        ]

        def serve(*leaves: tf.Tensor) -> dict[str, tf.Tensor]:
            answers = function(*leaves)
            answers = {name: answers[name] for name in self.outputs}
            return _void_unless_finite(answers, leaves, self._no_action)

        self.function = tf.function(serve, input_signature=self.inputs, autograph=False)
        self.concrete = self.function.get_concrete_function()
        kinds = {op.type for op in self.concrete.graph.get_operations()}
        if any("PyFunc" in kind for kind in kinds) or self.concrete.variables:
            raise InvalidInputError(
                "The network calls back into Python or reads an outside tf.Variable, "
                "so it cannot be exported. Write it with TensorFlow operations and params."
            )

    def check(self, format: str, run: Callable[[Arrays], Arrays]) -> None:
        """Refuses a converted model, which `run` calls, if its outputs are not the policy's."""
        count = len(self._expected["action"])
        size = self._batch or count
        rows = np.resize(np.arange(count), (-(-count // size), size))
        answers = [run({name: x[part] for name, x in self._examples.items()}) for part in rows]
        for name in self.outputs:
            expected = self._expected[name][rows.ravel()]
            got = np.concatenate([answer[name] for answer in answers])
            if got.shape != expected.shape:
                agrees = False
            elif expected.dtype.kind == "f":
                agrees = np.allclose(
                    got, expected, atol=1e-4 * max(1, np.abs(expected).max()), rtol=0
                )
            else:  # rounding may break a near tie either way
                agrees = bool((got == expected).mean() >= 0.75)
            if not agrees:
                raise InvalidInputError(
                    f"The {format} model's {name} differs from the policy's and is not written: "
                    f"{got.ravel()[:4]} against {expected.ravel()[:4]}."
                )

    def describe(self, format: str) -> State:
        """The inputs and outputs as JSON data. `key` leads to an input in an observation."""
        inputs = {
            spec.name: {
                "key": None if path is None else [*path],
                **self._tensor(spec),
                "space": str(field.space),
            }
            for spec, path, field in zip(self.inputs, self._paths, self._fields, strict=True)
        }
        outputs = {name: self._tensor(x) for name, x in self.concrete.structured_outputs.items()}
        space, action = self._spec.action_space, outputs.get("action", {})
        action["space"] = str(space)
        if self._no_action is not None:
            action["invalid"] = self._no_action
        if is_continuous(space) and (bounds := ActionBounds(space, np.float32)).is_bounded:
            action |= {"low": bounds.low.tolist(), "high": bounds.high.tolist()}
        return {
            "format": DESCRIPTION_FORMAT,
            "version": 1,
            "model": format,
            "inputs": inputs,
            "outputs": outputs,
        }

    def _tensor(self, tensor: tf.TensorSpec) -> State:
        return {"shape": [self._batch, *tensor.shape[1:]], "dtype": tensor.dtype.name}


def _chosen(wanted: Iterable[str] | None, known: Arrays) -> list[str]:
    """In the one order that every format has."""
    names = [name for name in _OUTPUTS if name in known]
    if wanted is None:
        return names
    wanted = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
    chosen = {checks.choice("output", name, names) for name in wanted}
    if not chosen - {"next_state"}:
        raise InvalidInputError('outputs needs "action", or "pdist" if the policy has one.')
    if "next_state" in names and "next_state" not in chosen:
        raise InvalidInputError('This policy has a memory, so outputs needs "next_state" too.')
    return [name for name in names if name in chosen]


def _no_action(space: spaces.Space[object], dtype: np.dtype) -> int | None:
    """An integer that is in no place of the space, -1 where it can be; None for floats."""
    if dtype.kind == "f":
        return None
    below = min(0, int(np.min(getattr(space, "start", getattr(space, "low", 0))))) - 1
    return below if below >= np.iinfo(dtype).min else int(np.iinfo(dtype).max)


def _void_unless_finite(
    answers: dict[str, tf.Tensor], inputs: Sequence[tf.Tensor], no_action: int | None
) -> dict[str, tf.Tensor]:
    """A row with NaN or infinity among its inputs gets NaN, and `no_action` for integers.

    The inputs themselves are tested, since a ReLU, a clip or an argmax would swallow the NaN.
    """
    largest = np.finfo(np.float32).max  # not every runtime has a test for finiteness
    flags = [
        tf.reshape(tf.cast(tf.abs(x) <= largest, tf.float32), [-1, x.shape[1:].num_elements()])
        for x in inputs
        if x.dtype.is_floating
    ]
    if not flags:
        return answers
    is_finite = tf.reduce_min(tf.concat(flags, axis=1), axis=1) > 0

    def void(x: tf.Tensor) -> tf.Tensor:
        is_kept = tf.reshape(is_finite, [-1, *[1] * (x.shape.rank - 1)])
        if x.dtype.is_floating:
            return tf.where(is_kept, x, tf.constant(np.nan, x.dtype))
        wide = tf.int64 if x.dtype.size >= 4 else tf.int32  # nor a choice among small integers
        instead = tf.constant(np.array(no_action, x.dtype.name).astype(wide.name))
        return tf.cast(tf.where(is_kept, tf.cast(x, wide), instead), x.dtype)

    return {name: void(x) for name, x in answers.items()}


def _also_as_mask(
    function: Callable[..., State], place: int, leaves: int, mask: Field
) -> Callable[..., State]:
    def shared(*inputs: tf.Tensor) -> State:
        masks = tf.reshape(tf.cast(inputs[place], mask.dtype), [-1, mask.size])
        return function(*inputs[:leaves], masks, *inputs[leaves:])

    return shared


def _input_names(paths: Sequence[nests.Path]) -> list[str]:
    """Names that no format alters: lower-case letters, digits and `_`."""
    names: list[str] = []
    for path in paths:
        name = re.sub("[^a-z0-9]", "_", nests.label(("observation", *path)).lower())
        while name in names:
            name += "_"
        names.append(name)
    return names
