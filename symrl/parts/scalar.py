"""A single trainable number."""

import functools

from numpy.typing import DTypeLike

from symrl.executors.methods import Array
from symrl.graphs import Graph, Scope
from symrl.graphs.initializers import constant
from symrl.parts.part import Part
from symrl.utils import checks


def _scaled(start: float, params: Scope, x: Array) -> Array:
    return x * params.get("value", (), constant(start))


class LearnedScalar(Part):
    """A number that `symrl.minimize` can train, such as a temperature or a Lagrange multiplier.

    It starts at `value`, and has the float type `dtype`.
    """

    def __init__(self, value: float = 0.0, *, dtype: DTypeLike = "float32") -> None:
        network = functools.partial(_scaled, checks.number("value", value))
        super().__init__(Graph(network, {"x": ()}, dtype=dtype))

    @property
    def value(self) -> Array:
        """The number as a 0-d array, or as a tensor inside `compile` and `minimize`."""
        return self.params["value"]
