"""Learning steps: a block of them is one call, which renews the cells in their own banks."""

import numpy as np

from symrl.compiler import banks
from symrl.compiler.backends import Explain
from symrl.compiler.backends.native import target
from symrl.compiler.backends.native.linking import Module, Port
from symrl.compiler.backends.native.sequences import Sequence
from symrl.compiler.backends.native.threads import Helpers, thread_count
from symrl.compiler.devices import CPU
from symrl.compiler.frontend import commands, recording
from symrl.compiler.frontend.blocks import Block
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.utils import checks


class NativeSteps:
    name = "native"

    def __init__(self, block: Block, threads: int | None, explain: Explain) -> None:
        stage, self._explain = block.stage, explain
        if stage.device != CPU:
            raise UnsupportedError(f"its parameters are on {stage.device}")
        (program, self._messages), cells = block.program(), stage.cells
        self._statuses = banks.allocate([block.capacity], np.int32)
        statuses, written = [self._statuses] * bool(self._messages), stage.written_cells
        ports = [Port(x.has_rows, checked_rows=x.rows * x.is_checked) for x in block.inputs]
        ports += [Port(is_state=True)] * len(cells) + [Port(has_rows=True)] * len(block.outputs)
        ports += [Port(is_state=True, renews=len(block.inputs) + cells.index(x)) for x in written]
        ports += [Port(has_rows=True, is_status=True)] * len(statuses)
        module = Module(program, ports, target.host(), is_checked=stage.is_checked)
        scratch = sum(buffer.nbytes for buffer in module.buffers)
        checks.fits_in_memory("A compiled step", scratch, "Pass fewer rows.")
        self._engine = target.host().load(module.text)

        self.inputs = [banks.allocate(x.whole_shape, x.dtype) for x in block.inputs]
        self.outputs = [banks.allocate(x.whole_shape, x.dtype) for x in block.outputs]
        self._banks, self._written = ([cell.banks() for cell in x] for x in (cells, written))
        self.lock = banks.SharedLock.joining(one.lock for one in self._banks)
        spares = [banks.allocate(x.shape if block.capacity > 1 else [], x.dtype) for x in written]
        self._spares, self._scratch = spares, module.buffers
        addresses = [x.ctypes.data for x in self.inputs] + [one.header for one in self._banks]
        addresses += [x.ctypes.data for x in (*self.outputs, *spares, *statuses, *self._scratch)]
        self._table = np.array(addresses, np.int64)
        count = thread_count(threads) - 1 if module.is_parallel else 0
        self._helpers = Helpers(self._engine, count) if count else None
        self._sequences: dict[int, Sequence] = {}

    def commands(self, steps: int) -> list[commands.Command]:
        """They run so many steps, and leave a row of `outputs` for each."""
        run = self._engine.get_function_address("run"), self._table, steps
        call = commands.call(*run, self, self._banks, self._failure, self._helpers)
        return [call, *map(commands.swap, self._written)]

    def run(self, steps: int) -> None:
        if (routine := recording.current()) is not None:
            return routine.cut(*self.commands(steps))
        if steps not in self._sequences:
            self._sequences[steps] = Sequence(self.commands(steps))
        self._sequences[steps].run()

    def _failure(self) -> Exception:
        """A block stops at the step that fails, which may have written either bank."""
        pairs = [(one.back, x) for one, x in zip(self._written, self._spares, strict=True)]
        cells = [spare if checks.all_finite(back) else back for back, spare in pairs]
        error = self._explain(self._messages, self._statuses, [*self.outputs, *cells])
        for stale in (self._statuses, *self.outputs, *(bank for pair in pairs for bank in pair)):
            stale.fill(0)
        return error
