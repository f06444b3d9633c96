"""The `params` argument of a network."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from symrl.errors import InvalidInputError
from symrl.graphs.initializers import Initializer, constant
from symrl.utils import checks

Shape = tuple[Any, ...]
Constraint = Callable[[tf.Tensor], tf.Tensor]
Recurrence = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
Draw = Callable[[str, Shape], tf.Tensor]
"""`(kind, shape) -> float32 tensor`, where kind is "normal" or "uniform"."""


@dataclass(frozen=True)
class Declaration:
    """A parameter, or a piece of state, that a network asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype
    init: Initializer
    trainable: bool
    constraint: Constraint | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Scope:
    """The `params` of a network: its parameters, state, random draws and `training` flag."""

    def __init__(
        self,
        dtype: np.dtype,
        values: Mapping[str, tf.Tensor] | None = None,
        training: bool = False,
        draw: Draw | None = None,
        is_converted: bool = False,
        past: Sequence[tf.Tensor] = (),
    ) -> None:
        """Without `values` it only collects the declarations, and hands out zeros.

        `is_converted` says that the pass is for an export or a gradient check, in a `dtype` of
        their choice. `past` is a recurrent graph's `state`, and then `follows` if the rows are
        sequences.
        """
        self.dtype, self.is_converted, self._past = dtype, is_converted, past
        self.memories: dict[str, tf.Tensor] = {}
        """What each recurrent layer remembers after each row."""
        self.shared: tf.Tensor | None = None
        self.losses: list[tf.Tensor] = []
        self.declared: dict[str, Declaration] = {}
        self.new_state: dict[str, tf.Tensor] = {}
        self.depends_on_training = False
        self._values = values
        self._training = training
        self._draw = draw

    @property
    def training(self) -> bool:
        """True in passes that learn, False when acting or evaluating."""
        self.depends_on_training = True
        return self._training

    def get(
        self,
        name: str,
        shape: Sequence[int],
        init: Initializer | None = None,
        *,
        constraint: Constraint | None = None,
    ) -> tf.Tensor:
        """Returns a trainable parameter, which it declares at the first use.

        Args:
            name: Its name. Asking for one twice ties the weights.
            shape: Its shape.
            init: An initialiser; by default it starts at 0.
            constraint: A function by whose result an updater replaces the value after each step.
        """
        return self._declare(name, shape, self.dtype, init, True, constraint)

    def add_loss(self, loss: tf.Tensor) -> None:
        """Adds the sum of the tensor `loss` to whatever loss this network is trained on."""
        self.losses.append(tf.reduce_sum(tf.cast(loss, self.dtype)))

    def state(
        self,
        name: str,
        shape: Sequence[int],
        init: Initializer | None = None,
        dtype: DTypeLike | None = None,
    ) -> tf.Tensor:
        """Returns a value that no optimiser changes, such as a running mean.

        `name`, `shape` and `init` are as for `get`, and `dtype` is by default the network's.
        """
        dtype = self.dtype if dtype is None else np.dtype(tf.as_dtype(dtype).name)
        value = self._declare(name, shape, dtype, init, trainable=False)
        return self.new_state.get(name, value)

    def set_state(self, name: str, value: tf.Tensor) -> None:
        """Replaces the state or parameter `name` by `value`. Only training passes keep it."""
        if name not in self.declared:
            raise checks.unknown("state", name, self.declared)
        declared = self.declared[name]
        self.new_state[name] = tf.reshape(tf.cast(value, declared.dtype), declared.shape)

    def share(self, features: tf.Tensor) -> tf.Tensor:
        """Offers `features`, `(B, F)`, for PPO's critic to read and train, and returns them.

        The last offer counts.
        """
        self.shared = features
        return features

    def recur(self, name: str, size: int, x: tf.Tensor, step: Recurrence) -> tf.Tensor:
        """Makes a recurrent layer from a function for one step.

        Args:
            name: The layer's name.
            size: The width of its memory, which is a part of the graph's `state` and is 0 at an
                episode's start.
            x: The input, `(B, ...)`.
            step: A function from `x` and the memory, `(B, size)`, to the output and the next
                memory.

        Returns:
            The output for each row.
        """
        if name in self.memories:
            raise InvalidInputError(f"Two recurrent layers are named {name!r}, or one runs twice.")
        start = sum(memory.shape[1] for memory in self.memories.values())
        if self._past:
            stored = self._past[0][:, start : start + size]
        else:
            stored = tf.zeros([tf.shape(x)[0], size], self.dtype)
        if len(self._past) < 2:
            output, self.memories[name] = step(x, stored)
            return output
        follows = tf.unstack(self._past[1][:, :, None] > 0)
        outputs: list[tf.Tensor] = []
        memories: list[tf.Tensor] = []
        for goes_on, now, given in zip(
            follows, tf.split(x, len(follows)), tf.split(stored, len(follows)), strict=True
        ):
            output, memory = step(now, tf.where(goes_on, memories[-1], given) if outputs else given)
            outputs.append(output)
            memories.append(memory)
        self.memories[name] = tf.concat(memories, axis=0)
        return tf.concat(outputs, axis=0)

    def normal(self, shape: Sequence[int | None]) -> tf.Tensor:
        """Returns standard normal draws, in training only. `shape` is static, as `x.shape` is."""
        return self._random("normal", shape)

    def uniform(self, shape: Sequence[int | None]) -> tf.Tensor:
        """Returns uniform draws in [0, 1), in training only. `shape` is static, as `x.shape` is."""
        return self._random("uniform", shape)

    def _random(self, kind: str, shape: Sequence[int | None]) -> tf.Tensor:
        if self._draw is None:
            raise InvalidInputError(
                "The network draws random numbers outside training, so acting and exports could "
                "not repeat its results. Draw only under `if params.training:`."
            )
        return tf.cast(self._draw(kind, static_shape(shape)), self.dtype)

    def _declare(
        self,
        name: str,
        shape: Sequence[int],
        dtype: np.dtype,
        init: Initializer | None,
        trainable: bool,
        constraint: Constraint | None = None,
    ) -> tf.Tensor:
        sizes = tuple(checks.integer(f"Each size of {name}", size) for size in shape)
        wanted = Declaration(sizes, dtype, init or constant(0), trainable, constraint)
        first = self.declared.setdefault(name, wanted)
        if (first.shape, first.trainable) != (sizes, trainable):
            raise InvalidInputError(
                f"{name} is declared twice, with shapes {first.shape} and {sizes}. "
                "Give each layer a name of its own."
            )
        if self._values is not None:
            return self._values[name]
        total = sum(declared.size for declared in self.declared.values())
        # Training holds weights, gradients, two optimiser slots and a target, old and new.
        checks.fits_in_memory(
            f"Training a network of {total:,} parameters",
            total * dtype.itemsize * 10,
            "Use smaller layers.",
        )
        return tf.zeros(sizes, dtype)


def static_shape(shape: Any) -> Shape:
    """A shape for random draws: known sizes, except that the first may be None for the batch."""
    shape = (shape,) if isinstance(shape, int | np.integer) else shape
    if tf.is_tensor(shape):
        shape = tf.get_static_value(shape)
    if shape is None or any(size is None or tf.is_tensor(size) for size in list(shape)[1:]):
        raise InvalidInputError("Random draws need a static shape: pass x.shape, not tf.shape(x).")
    return tuple(
        None if size is None else checks.integer("Each size of a draw", size) for size in shape
    )
