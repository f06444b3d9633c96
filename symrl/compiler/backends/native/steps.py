"""Learning steps: a block of them is one call, which renews the cells in their own banks."""

import array
import ctypes
import functools
import operator

import numpy as np

from symrl.basics import checks
from symrl.compiler import banks
from symrl.compiler.backends.native import target
from symrl.compiler.backends.native.helpers import Helpers, thread_count
from symrl.compiler.backends.native.linking import Module, Port
from symrl.compiler.blocks import Block
from symrl.compiler.devices import CPU
from symrl.compiler.ir import UnsupportedError
from symrl.compiler.tracing import Cell

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class NativeSteps:
    name = "native"

    def __init__(self, block: Block, threads: int | None) -> None:
        stage = block.stage
        if stage.device != CPU:
            raise UnsupportedError(f"its parameters are on {stage.device}")
        (program, self.messages), cells, written = block.program(), stage.cells, stage.written_cells
        self.statuses = banks.allocate([block.capacity], np.int32)
        statuses = [self.statuses] if self.messages else []
        ports = [Port(x.has_rows, checked_rows=x.rows * x.is_checked) for x in block.inputs]
        ports += [Port(is_state=True)] * len(cells) + [Port(has_rows=True)] * len(block.outputs)
        ports += [Port(is_state=True, renews=len(block.inputs) + cells.index(x)) for x in written]
        ports += [Port(has_rows=True)] * len(statuses)
        module = Module(program, ports, target.host(), is_checked=True)
        scratch = sum(buffer.nbytes for buffer in module.buffers)
        checks.fits_in_memory("A compiled step", scratch, "Pass fewer rows.")
        self._engine = target.host().load(module.text)

        self.inputs = [banks.allocate(x.whole_shape, x.dtype) for x in block.inputs]
        self._outputs = [banks.allocate(x.whole_shape, x.dtype) for x in block.outputs]
        self._written, self._capacity = written, block.capacity
        self._renewals = [action for cell in written for action in cell.renewal()]
        self._banks = [cell.banks() for cell in cells]
        self.lock = banks.SharedLock.joining(one.lock for one in self._banks)
        spares = [banks.allocate(x.shape if block.capacity > 1 else [], x.dtype) for x in written]
        self._spares, self._scratch = spares, module.buffers
        addresses = [x.ctypes.data for x in self.inputs] + [one.header for one in self._banks]
        addresses += [x.ctypes.data for x in (*self._outputs, *spares, *statuses, *self._scratch)]
        self._table = array.array("q", addresses)
        run = _RUN(self._engine.get_function_address("run"))
        self._run = functools.partial(run, self._table.buffer_info()[0])
        count = thread_count(threads) - 1 if module.is_parallel else 0
        self._helpers = Helpers(self._engine, count) if count else None

    def run(self, steps: int) -> list[np.ndarray] | None:
        if self._helpers is None:
            failed = self._run(steps, None)
        else:
            failed = self._helpers.run(functools.partial(self._run, steps))
        if failed or (self.messages and np.count_nonzero(self.statuses)):
            return None
        is_full = steps == self._capacity
        return [
            *map(np.ndarray.copy, self._outputs if is_full else (x[:steps] for x in self._outputs))
        ]

    def commit(self) -> None:
        list(map(operator.call, self._renewals))  # no signal can come between two cells
        if Cell.are_mirrored:
            for cell in self._written:
                cell.refresh_mirror()

    def discard(self) -> list[np.ndarray]:
        """A block stops at the step that fails, which may have written either bank."""
        banks = [
            (cell.banks().back, x) for cell, x in zip(self._written, self._spares, strict=True)
        ]
        found = [x.copy() for x in self._outputs]
        found += [(spare if checks.all_finite(back) else back).copy() for back, spare in banks]
        for stale in (self.statuses, *self._outputs, *(bank for pair in banks for bank in pair)):
            stale.fill(0)
        return found
