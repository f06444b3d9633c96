"""A trainable network that is neither a policy nor a critic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.executors.methods import Array, Operand, graph_method, same_rows
from symrl.graphs import Scope
from symrl.graphs.layers import flatten
from symrl.parts.observing import ObservingPart, batch_of
from symrl.utils import checks
from symrl.utils.fields import Field
from symrl.utils.spaces import EnvSpec
from symrl.utils.types import Observation


@dataclass(eq=False, repr=False, kw_only=True)
class Network(ObservingPart):
    """An encoder, a dynamics model or a Q function with many outputs. `minimize` trains it.

    By default it is an MLP over all its inputs. It takes the arguments that `Policy` describes; a
    `network` may return a tensor, or a tuple or dict of tensors.

    Args:
        spec: Its first input is an observation of this. A space or a shape may stand in for it.
        outputs: The width of the output. A `network` needs none.
        inputs: The names of further inputs, each with the shape of one example.
    """

    outputs: int | None = None
    inputs: Mapping[str, Sequence[int]] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.spec, gym.Space | Sequence | int):
            self.spec = EnvSpec(_space("spec", self.spec), gym.spaces.Discrete(1))
        if self.network is None or self.outputs is not None:
            self.outputs = checks.integer("outputs", self.outputs)
        super().__post_init__()

    def __call__(self, obs: Observation, *inputs: Operand) -> Array:
        """Returns the outputs, `(B, outputs)`, for batches of `obs` and of each further input."""
        fields = self._further_fields()
        if len(inputs) != len(fields):
            names = ", ".join(["obs", *(field.name for field in fields)])
            raise InvalidInputError(f"This Network takes {names}; got {1 + len(inputs)} inputs.")
        leaves = self._observations(obs)
        further = {f.name: batch_of(f, x) for f, x in zip(fields, inputs, strict=True)}
        same_rows(obs=leaves[0], **further)
        return self._outputs((*leaves, *further.values()))

    def _further_fields(self) -> list[Field]:
        shapes = self.inputs or {}
        return [Field(name, _space(name, shape), self.dtype) for name, shape in shapes.items()]

    def _compute(self, params: Scope, obs: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        if self._network is None:
            features = tf.concat([flatten(x) for x in (obs, *inputs)], axis=1)
            return self._mlp(params, features, self.outputs or 0, None, None)
        if self.outputs is None:
            return self._network(params, *tf.nest.flatten(obs), *inputs)
        return self._run_network(params, [self.outputs], obs, *inputs)

    @graph_method
    def _outputs(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._forward(*inputs)


def _space(name: str, shape: object) -> gym.Space:
    if isinstance(shape, gym.Space):
        return shape
    return gym.spaces.Box(-np.inf, np.inf, checks.widths(f"the shape of {name}", shape))
