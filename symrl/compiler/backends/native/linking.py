"""Joins a schedule's kernels into one function, `run(table, steps, board) -> failed`.

`table` holds an address for each input, output and inner buffer, so the code itself knows none.
`board` is that of the helper threads, or null.
"""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from symrl.compiler import banks
from symrl.compiler.backends.native import loops, moves, products, sharing
from symrl.compiler.backends.native.body import Body
from symrl.compiler.backends.native.code import Code, Value, Variable
from symrl.compiler.backends.native.kernels import Kernel, Place
from symrl.compiler.backends.native.lowering import lowered
from symrl.compiler.backends.native.scheduling import Schedule
from symrl.compiler.backends.native.target import Target
from symrl.compiler.ir.nodes import Node, Program

_EMITTERS = {
    "matmul": products.emit,
    "transpose": moves.emit_transpose,
    "scatter": moves.emit_scatter,
    "cumsum": moves.emit_cumsum,
    "merge": moves.emit_merge,
}
# Below this many cycles, moving a kernel's data between cores costs more than a helper saves.
_WORTH_SHARING = 20_000


@dataclass(frozen=True)
class Port:
    """What the table holds for an input or an output."""

    has_rows: bool = False
    """The address of an array with a row for each step; without this, of one for all steps."""
    is_state: bool = False
    """The header of `Banks`; or, for an output, the address of a third bank for long blocks."""
    renews: int | None = None
    """For an output that is state: the input whose next value it is."""
    checked_rows: int = 0
    """For an input: how many of its rows must be finite."""
    is_status: bool = False
    """For an int32 output: the call fails unless it is 0."""


class Module:
    """A program as LLVM's text. `buffers` follow the inputs and the outputs in the table."""

    def __init__(
        self, program: Program, ports: Sequence[Port], target: Target, *, is_checked: bool = False
    ) -> None:
        self._target, self._ports = target, ports
        self._schedule = schedule = Schedule(lowered(program), is_checked)
        self._outside = [*schedule.inputs, *schedule.outputs]
        self._entries = {buffer: i for i, buffer in enumerate(self._outside)}
        self.buffers: list[np.ndarray] = []
        self._allocate()
        self._functions: dict[str, str] = {}
        self.is_parallel = False
        definitions = [f"define i64 @run{self._main(program.inputs)}", target.attributes]
        definitions += [f"define void @{name}{text}" for text, name in self._functions.items()]
        self.text = "\n".join(definitions + sharing.definitions(target) * self.is_parallel)

    def _places(self, kernel: Kernel) -> list[Place]:
        return kernel.places + [self._schedule.place(condition) for condition, _ in kernel.guard]

    def _allocate(self) -> None:
        """A buffer that nothing will read again goes to the next value of its size."""
        kernels = self._schedule.kernels
        last_use = {place.buffer: kernel for kernel in kernels for place in self._places(kernel)}
        free: dict[int, list[int]] = collections.defaultdict(list)
        for kernel in kernels:
            used = dict.fromkeys(place.buffer for place in self._places(kernel))
            for buffer in (x for x in used if x not in self._entries):
                if buffer.data is None and free[buffer.nbytes]:
                    self._entries[buffer] = free[buffer.nbytes].pop()
                    continue
                self._entries[buffer] = len(self._outside) + len(self.buffers)
                self.buffers.append(banks.allocate([buffer.nbytes], np.uint8))
                if buffer.data is not None:
                    self.buffers[-1][:] = np.frombuffer(buffer.data.tobytes(), np.uint8)
            for buffer in used:
                is_scratch = buffer.data is None and self._entries[buffer] >= len(self._outside)
                if is_scratch and last_use[buffer] is kernel:
                    free[buffer.nbytes].append(self._entries[buffer])

    def _main(self, inputs: Sequence[Node]) -> str:
        self._code = code = Code("ptr", "i64", "ptr")
        _, steps, _ = code.parameters
        kernels = self._schedule.kernels
        self._arguments = code.stack("ptr", 1 + max([2, *(len(x.places) for x in kernels)]))
        # Addresses are worked out once a step, and wait here.
        self._current = code.stack("ptr", len(self._outside) + 1)
        failed, end = Variable(code.literal(0)), code.label()
        self._arguments.store(failed.address)
        with self._target.flushing_denormals(code):
            for i, (node, port) in enumerate(zip(inputs, self._ports, strict=False)):
                if port.checked_rows and node.size and node.dtype.kind == "f":
                    self._current.moved("ptr", i).store(self._entry(i))
                    self._call(self._schedule.check(node, port.checked_rows))
            with code.loop(steps) as step:
                code.jump(end, ~failed.get().equals(0))
                self._locate(step, steps)
                for kernel in kernels:
                    self._call(kernel)
                for i in (i for i, port in enumerate(self._ports) if port.is_status):
                    status = self._current.moved("ptr", i).load("ptr").load("i32")
                    failed.set(failed.get() | status.convert("zext", "i64"))
            code.enter(end)
        return code.text(failed.get())

    def _entry(self, index: int) -> Value:
        return self._code.parameters[0].moved("ptr", index).load("ptr")

    def _locate(self, step: Value, steps: Value) -> None:
        """A block reads the front bank, and then takes turns so that it ends in the back one."""
        is_last_turn = ((steps - step) & 1).equals(1)
        for i, (buffer, port) in enumerate(zip(self._outside, self._ports, strict=True)):
            address = self._entry(i)
            if port.renews is not None:
                back = self._entry(port.renews).moved("ptr", 1).load("ptr")
                read = self._current.moved("ptr", port.renews)
                written = is_last_turn.select(address, back)
                read.store(step.equals(0).select(read.load("ptr"), written))
                address = is_last_turn.select(back, address)
            elif port.is_state:
                address = address.load("ptr")
            elif port.has_rows:
                address = address.moved("i8", step * buffer.nbytes)
            self._current.moved("ptr", i).store(address)

    def _address(self, place: Place) -> Value:
        index = self._entries.get(place.buffer, 0)
        is_outside = index < len(self._outside)
        start = self._current.moved("ptr", index).load("ptr") if is_outside else self._entry(index)
        return start.moved("i8", place.offset * place.dtype.itemsize)

    def _call(self, kernel: Kernel) -> None:
        code, body, head = self._code, Body(kernel), kernel.head
        units = (_EMITTERS[head.op] if head else loops.emit)(body, self._target)
        # Twin critics and their targets have the same kernels, which are compiled once.
        function = code.symbol(
            self._functions.setdefault(body.finish(), f"k{len(self._functions)}")
        )
        with contextlib.ExitStack() as conditions:
            for condition, wanted in kernel.guard:
                is_false = self._address(self._schedule.place(condition)).load("i8").equals(0)
                conditions.enter_context(code.when(~is_false if wanted else is_false))
            for i, place in enumerate(kernel.places, start=1):
                self._arguments.moved("ptr", i).store(self._address(place))
            if units > 1 and kernel.cycles >= _WORTH_SHARING:
                self.is_parallel = True
                board = code.parameters[2]
                code.call(
                    code.symbol("share"), board, function, self._arguments, code.literal(units)
                )
            else:
                code.call(function, self._arguments, code.literal(0), code.literal(units))
