"""Acting as a row of NumPy calls, for any dtype."""

import operator
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from symrl.compiler.backends import Run, State, rebinding
from symrl.compiler.ir.nodes import Node, Program, UnsupportedError

# NumPy is twice as quick on equal strides, so small broadcasts of the weights are written out.
_MAX_TILED = 4096


class NumpyFunction:
    """The first `n_state` inputs of `program` are parameters and state.

    What depends on those alone is computed once, in `bind`.
    """

    name = "numpy"

    def __init__(self, program: Program, n_state: int) -> None:
        self._program, self._n_state = program, n_state
        nodes = list(dict.fromkeys([*program.inputs, *program.nodes]))
        number = {node: i for i, node in enumerate(nodes)}
        self._start = [node.data for node in nodes]
        self._outputs = [number[node] for node in program.outputs]
        varying = set(program.inputs[n_state:])
        self._steady: list[_Call] = []
        self._varying: list[_Call] = []
        for node in (node for node in nodes if node.operands):
            varies = not varying.isdisjoint(node.operands)
            varying.update([node] * varies)
            call = _Call(node, number[node], [number[x] for x in node.operands])
            (self._varying if varies else self._steady).append(call)

    def __reduce__(self) -> tuple[type, tuple[Program, int]]:
        return NumpyFunction, (self._program, self._n_state)

    def bind(self, *values: np.ndarray) -> Run:
        known = [*values, *self._start[len(values) :]]
        with np.errstate(all="ignore"):
            for call in self._steady:
                value = call.function(*call.operands(known)[:-1])
                known[call.result] = np.array(value) if value.size <= _MAX_TILED else value
        arguments = slice(self._n_state, len(self._program.inputs))

        @np.errstate(all="ignore")  # both sides of a choice are computed
        def run(*inputs: np.ndarray) -> list[np.ndarray]:
            found = known.copy()
            found[arguments] = inputs
            for call in self._varying:
                found[call.result] = call.function(*call.operands(found)[:-1])
            return [np.array(found[output]) for output in self._outputs]

        return run

    def follow(self, cells: Sequence[State]) -> Run:
        return rebinding(self, cells)

    def record(self, *values: np.ndarray) -> NoReturn:
        raise UnsupportedError("the policy acts in NumPy")


class _Call:
    def __init__(self, node: Node, result: int, operands: list[int]) -> None:
        self.function, self.result = node.evaluator(), result
        self.operands = operator.itemgetter(*operands, 0)  # with one item it gives no tuple
