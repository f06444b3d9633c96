"""Acting: a program without effects, called on a few rows."""

import array
import ctypes
import functools
import threading
from collections.abc import Sequence

import numpy as np

from symrl.compiler import banks
from symrl.compiler.backends import Run, State
from symrl.compiler.backends.native import target
from symrl.compiler.backends.native.linking import Module, Port
from symrl.compiler.backends.native.lowering import lowered
from symrl.compiler.frontend import numpy_ops
from symrl.compiler.ir.nodes import Program

# A call keeps the GIL, since it is short.
_RUN = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class NativeFunction:
    """The first `n_state` inputs of `program` are parameters and state. It pickles as its IR."""

    name = "native"

    def __init__(self, program: Program, n_state: int) -> None:
        lowered(program)  # which refuses what it cannot run
        self._program, self._n_state = program, n_state

    def __reduce__(self) -> tuple[type, tuple[Program, int]]:
        return NativeFunction, (self._program, self._n_state)

    def record(self, *values: np.ndarray) -> list[np.ndarray]:
        return numpy_ops.inlined(self._program, values)

    def bind(self, *values: np.ndarray) -> Run:
        state = []
        for value, node in zip(values, self._program.inputs[: self._n_state], strict=True):
            state.append(np.ascontiguousarray(value, node.dtype).reshape(node.shape))
        headers = array.array("q", [value.ctypes.data for value in state])
        first = headers.buffer_info()[0]
        return self._code.on([first + 8 * i for i in range(len(state))], (state, headers), None)

    def follow(self, cells: Sequence[State]) -> Run:
        state = [cell.banks() for cell in cells]
        lock = banks.SharedLock.joining(one.lock for one in state)
        return self._code.on([one.header for one in state], state, lock)

    @functools.cached_property
    def _code(self) -> "_Code":
        """Not needed where the function is only part of a routine."""
        return _Code(self._program, self._n_state)


class _Code:
    def __init__(self, program: Program, n_state: int) -> None:
        nodes, host = [*program.inputs[n_state:], *program.outputs], target.for_acting()
        module = Module(program, [Port(is_state=True)] * n_state + [Port()] * len(nodes), host)
        self._engine = host.load(module.text)
        self._run = _RUN(self._engine.get_function_address("run"))
        self._memory = [banks.allocate(x.shape, x.dtype) for x in nodes] + module.buffers
        self._addresses = [x.ctypes.data for x in self._memory]
        count = len(program.inputs) - n_state
        self._inputs, self._outputs = self._memory[:count], self._memory[count : len(nodes)]
        self._lock = threading.Lock()

    def on(self, headers: list[int], owners: object, learning: banks.SharedLock | None) -> Run:
        """It waits for a thread that is `learning` only if that has swapped banks meanwhile."""
        table = array.array("q", headers + self._addresses)
        arguments = ctypes.c_void_p(table.buffer_info()[0]), ctypes.c_int64(1), None
        inputs, outputs, lock, run = self._inputs, self._outputs, self._lock, self._run
        whole, swaps = [...] * len(inputs), banks.SWAPS

        def call(*values: np.ndarray, _alive: object = (self, table, owners)) -> list[np.ndarray]:
            with lock:
                before = swaps[0]
                if len(values) == 1:
                    inputs[0][...] = values[0]
                else:
                    list(map(banks.assign, inputs, whole, values))
                run(*arguments)
                if swaps[0] == before or learning is None:
                    return [*map(np.ndarray.copy, outputs)]
            with learning, lock:
                list(map(banks.assign, inputs, whole, values))
                run(*arguments)
                return [*map(np.ndarray.copy, outputs)]

        return call
