"""A block of steps as one XLA program: for GPUs, and for what the native back end lacks."""

import functools
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from symrl.basics import checks
from symrl.compiler import banks
from symrl.compiler.backends.calling import DirectCall
from symrl.compiler.backends.packing import Packing
from symrl.compiler.blocks import Block
from symrl.compiler.devices import CPU, has_gpu, view
from symrl.compiler.staging import GraphTrace, as_tensors, present

_SERIAL_SCHEDULE = "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
# XLA ends the process on a flag that it does not know, so a release is listed once it is tested.
_RELEASES_WITH_SCHEDULER_FLAG = ("2.22.",)


class XlaSteps:
    """Each tensor that crosses into TensorFlow costs microseconds, so all but cells are packed."""

    name = "xla"

    def __init__(self, block: Block) -> None:
        self._block, self._stage = block, block.stage
        # The number of steps travels as a float, which saves a tensor where count is unused.
        self._inputs = Packing(
            [*((x.whole_shape, x.dtype) for x in block.inputs), ((), np.float32)]
        )
        self._buffers = [banks.allocate([n], dtype) for dtype, n in self._inputs.sizes.items()]
        *self.inputs, self._steps = self._inputs.views(self._buffers)
        self._tensors = _lend(self._buffers)
        self.lock = threading.Lock()
        # One more output holds a checksum of the written cells.
        outputs = [(x.whole_shape, x.dtype) for x in block.outputs]
        self._outputs = Packing([*outputs, ((), np.float32)])
        self._values: Sequence[tf.Tensor] = []
        self._results: list[np.ndarray] = []

        specs = [tf.TensorSpec(x.shape, x.dtype) for x in self._buffers]
        specs += [tf.TensorSpec(cell.shape, cell.dtype) for cell in self._stage.cells]
        if self._stage.device == CPU:
            _prefer_serial_schedule()
        self._call = DirectCall(self._pure, specs, jit=True, device=self._stage.device)
        try:
            self._execute()  # XLA compiles at the first call
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            self.name = "tensorflow"  # slower, but it has every operation
            self._call = DirectCall(self._pure, specs, jit=False, device=self._stage.device)

    def run(self, steps: int) -> list[np.ndarray] | None:
        if not all(map(checks.all_finite, self._buffers)):  # XLA's ReLU would swallow a NaN
            return None
        self._steps[...] = steps
        results, count = self._execute(), len(self._stage.written_cells)
        packed = [view(tensor).copy() for tensor in results[count:]]
        self._values, self._results = results[:count], self._outputs.views(packed)[:-1]
        is_finite = all(map(checks.all_finite, packed))
        return [output[:steps] for output in self._results] if is_finite else None

    def commit(self) -> None:
        for cell, value in zip(self._stage.written_cells, self._values, strict=True):
            cell.store(value)

    def discard(self) -> list[np.ndarray]:
        return [*self._results, *map(view, self._values)]

    def _execute(self) -> Sequence[tf.Tensor]:
        return self._call(self._tensors() + [cell.tensor() for cell in self._stage.cells])

    def _pure(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        block, stage, count = self._block, self._stage, len(self._buffers)
        *inputs, steps = self._inputs.unpack(tensors[:count])
        initial = dict(zip(stage.cells, tensors[count:], strict=True))

        def step(i: tf.Tensor, written: list[tf.Tensor]) -> tuple[list[tf.Tensor], ...]:
            rows = [
                x[i] if spec.has_rows else x for x, spec in zip(inputs, block.inputs, strict=True)
            ]
            arguments, (rates,), draws, counts = block.grouped(rows)
            ticks = [tf.cast(rates[tick.span], tick.clock.dtype) for tick in stage.ticks]
            values = initial | dict(zip(stage.written_cells, written, strict=True))
            trace = GraphTrace(values, ticks, draws, *counts)
            with trace.activated():
                outputs = present(as_tensors(stage.function(*arguments)))
            return [trace.values[cell] for cell in stage.written_cells], outputs

        def loop(i: tf.Tensor, written: list[tf.Tensor], stacks: list[tf.TensorArray]) -> object:
            written, outputs = step(i, written)
            return i + 1, written, [s.write(i, x) for s, x in zip(stacks, outputs, strict=True)]

        written = [initial[cell] for cell in stage.written_cells]
        if block.capacity == 1:
            written, outputs = step(0, written)
        else:
            stacks = [tf.TensorArray(x.dtype, x.rows, element_shape=x.shape) for x in block.outputs]
            end = tf.cast(steps, tf.int32)
            _, written, stacks = tf.while_loop(lambda i, *_: i < end, loop, (0, written, stacks))
            outputs = [stack.stack() for stack in stacks]
        return [*written, *self._outputs.pack([*outputs, _checksum(written)])]


def _checksum(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """A float32 that is finite if all the values are. Like shapes share one pass over memory."""
    alike: dict[tuple[tuple[int, ...], tf.DType], list[tf.Tensor]] = {}
    for value in values:
        if value.dtype.is_floating:
            alike.setdefault((tuple(value.shape), value.dtype), []).append(value)
    sums = [tf.reduce_sum(tf.add_n(group)) for group in alike.values()]
    return tf.add_n([tf.constant(0.0), *(tf.cast(total - total, tf.float32) for total in sums)])


@functools.cache
def _prefer_serial_schedule() -> None:
    """Asks XLA to order kernels for little memory, rather than for many threads.

    Waking a thread takes longer than a small network's kernel. XLA reads its flags once, at the
    first compilation in a process, and they are hidden again from other libraries and children.
    """
    given = os.environ.get("XLA_FLAGS")
    is_known = tf.__version__.startswith(_RELEASES_WITH_SCHEDULER_FLAG)
    if not is_known or (given and not given.lstrip().startswith("-")):  # it may name a file
        return
    os.environ["XLA_FLAGS"] = f"{_SERIAL_SCHEDULE} {given or ''}"  # the user's come last, and win
    try:
        with tf.init_scope(), tf.device(CPU):
            trivial = tf.function(lambda x: x, jit_compile=True, autograph=False)
            trivial.get_concrete_function(tf.TensorSpec([]))(tf.constant(0.0))
    finally:
        if given is None:
            del os.environ["XLA_FLAGS"]
        else:
            os.environ["XLA_FLAGS"] = given


def _lend(arrays: Sequence[np.ndarray]) -> Callable[[], list[tf.Tensor]]:
    """A function that gives the present values of arrays from `banks.allocate` as tensors."""
    if has_gpu() or any(array.dtype == bool for array in arrays):  # a copy would go stale
        return lambda: [_borrow(array) for array in arrays]
    return [_borrow(array) for array in arrays].copy


def _borrow(array: np.ndarray) -> tf.Tensor:
    """A tensor over the array's own memory, except for bool, which DLPack cannot pass."""
    if array.dtype == bool:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
