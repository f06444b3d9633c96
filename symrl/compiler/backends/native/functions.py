"""Acting: a program without effects, called on a few rows."""

import array
import ctypes
import dataclasses
import threading
from collections.abc import Sequence

import numpy as np

from symrl.compiler import banks
from symrl.compiler.backends import Run, State
from symrl.compiler.backends.native import target
from symrl.compiler.backends.native.linking import Module, Port
from symrl.compiler.ir import Program

# A call keeps the GIL: it is short, and no step can then write the bank that it reads.
_RUN = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class NativeFunction:
    """The first `n_state` inputs of `program` are parameters and state. It pickles as its IR."""

    name = "native"

    def __init__(self, program: Program, n_state: int) -> None:
        self._program, self._n_state = program, n_state
        arrays = [*program.inputs[n_state:], *program.outputs]
        host = target.host()
        # The widest vectors slow some processors down for a while, and so the environment too.
        host = dataclasses.replace(host, lanes=min(host.lanes, 8))
        ports = [Port(is_state=True)] * n_state + [Port()] * len(arrays)
        module = Module(program, ports, host)
        self._engine = host.load(module.text)
        self._run = _RUN(self._engine.get_function_address("run"))
        self._memory = [banks.allocate(x.shape, x.dtype) for x in arrays] + module.buffers
        self._addresses = [x.ctypes.data for x in self._memory]
        count = len(program.inputs) - n_state
        self._inputs, self._outputs = self._memory[:count], self._memory[count : len(arrays)]
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Program, int]]:
        return NativeFunction, (self._program, self._n_state)

    def bind(self, *values: np.ndarray) -> Run:
        state = []
        for value, node in zip(values, self._program.inputs[: self._n_state], strict=True):
            state.append(np.ascontiguousarray(value, node.dtype).reshape(node.shape))
        headers = array.array("q", [value.ctypes.data for value in state])
        first = headers.buffer_info()[0]
        return self._on([first + 8 * i for i in range(len(state))], (state, headers))

    def follow(self, cells: Sequence[State]) -> Run:
        state = [cell.banks() for cell in cells]
        return self._on([one.header for one in state], state)

    def _on(self, headers: list[int], owners: object) -> Run:
        table = array.array("q", headers + self._addresses)
        arguments = ctypes.c_void_p(table.buffer_info()[0]), ctypes.c_int64(1), None
        inputs, outputs, lock, run = self._inputs, self._outputs, self._lock, self._run
        whole = [...] * len(inputs)

        def call(*values: np.ndarray, _alive: object = (self, table, owners)) -> list[np.ndarray]:
            with lock:
                list(map(banks.assign, inputs, whole, values))
                run(*arguments)
                return [*map(np.ndarray.copy, outputs)]

        return call
