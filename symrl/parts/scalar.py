"""A single trainable number."""

from numpy.typing import DTypeLike

from symrl.basics import checks
from symrl.executors.methods import Array
from symrl.graphs import Graph
from symrl.graphs.initializers import constant
from symrl.parts.part import Part


class LearnedScalar(Part):
    """A number that `symrl.minimize` can train, such as a temperature or a Lagrange multiplier."""

    def __init__(self, value: float = 0.0, *, dtype: DTypeLike = "float32") -> None:
        init = constant(checks.number("value", value))
        graph = Graph(lambda params, x: x * params.get("value", (), init), {"x": ()}, dtype=dtype)
        super().__init__(graph)

    @property
    def value(self) -> Array:
        """A 0-d array, or a tensor inside `compile` and `minimize`."""
        return self.params["value"]
