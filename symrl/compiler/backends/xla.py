"""A block of steps as one XLA program: for GPUs, and for what the native back end lacks."""

import threading
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from symrl.compiler import banks
from symrl.compiler.backends import Explain
from symrl.compiler.backends.calling import DirectCall
from symrl.compiler.backends.packing import Packing
from symrl.compiler.devices import view
from symrl.compiler.frontend import conditions
from symrl.compiler.frontend.blocks import Block
from symrl.compiler.frontend.conditions.rewriting import CheckedCall, CheckedGraph
from symrl.compiler.frontend.staging import GraphTrace, as_tensors, present
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.utils import checks


class XlaSteps:
    """Each tensor that crosses into TensorFlow costs microseconds, so all but cells are packed."""

    name = "xla"

    def __init__(self, block: Block, explain: Explain) -> None:
        self._block, self._stage, self._explain = block, block.stage, explain
        # The number of steps travels as a float, which saves a tensor where count is unused.
        self._inputs = Packing(
            [*((x.whole_shape, x.dtype) for x in block.inputs), ((), np.float32)]
        )
        self._buffers = [banks.allocate([n], dtype) for dtype, n in self._inputs.sizes.items()]
        *self.inputs, self._steps = self._inputs.views(self._buffers)
        self.lock, self.outputs = threading.Lock(), list[np.ndarray]()
        cells = [tf.TensorSpec(cell.shape, cell.dtype) for cell in self._stage.cells]
        self._checked: CheckedCall | None = None
        try:
            if CheckedGraph(self._stage.traced.graph).status:
                rows = [tf.TensorSpec(x.shape, x.dtype) for x in block.inputs]
                self._checked = CheckedCall(self._step, rows + cells)
        except UnsupportedError:
            self.name = "tensorflow"  # which raises by itself
        # The statuses travel as floats too. One more output holds a checksum of the written cells.
        self._rows = [(x.shape, x.dtype) for x in block.outputs]
        self._rows += [((), np.dtype(np.float32))] * bool(self._checked)
        outputs = [((block.capacity, *shape), dtype) for shape, dtype in self._rows]
        self._outputs = Packing([*outputs, ((), np.float32)])

        specs = [tf.TensorSpec(x.shape, x.dtype) for x in self._buffers] + cells
        if self.name == "xla":
            self._call = DirectCall(self._pure, specs, jit=True, device=self._stage.device)
            try:
                self._execute()  # XLA compiles at the first call
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                self.name = "tensorflow"  # slower, but it has every operation
        if self.name != "xla":
            self._call = DirectCall(self._pure, specs, jit=False, device=self._stage.device)

    def run(self, steps: int) -> None:
        if not all(map(checks.all_finite, self._buffers)):  # XLA's ReLU would swallow a NaN
            raise self._explain([], np.zeros(1), [])
        self._steps[...], written = steps, self._stage.written_cells
        try:
            results = self._execute()
        except tf.errors.InvalidArgumentError as error:
            raise conditions.refusal("A compiled step", error.message) from error
        packed = [view(tensor).copy() for tensor in results[len(written) :]]
        values, outputs = (
            results[: len(written)],
            [x[:steps] for x in self._outputs.views(packed)[:-1]],
        )
        statuses = outputs.pop().astype(int) if self._checked else np.zeros(1, int)
        if statuses.any() or not all(map(checks.all_finite, packed)):
            messages = self._checked.messages if self._checked else []
            raise self._explain(messages, statuses, [*outputs, *map(view, values)])
        for cell, value in zip(written, values, strict=True):
            cell.store(value)
        self.outputs = outputs

    def _execute(self) -> Sequence[tf.Tensor]:
        # Copies, as XLA keeps an input that decides a slice as the key of what it compiled for it.
        inputs = [*map(tf.constant, self._buffers)]
        return self._call(inputs + [cell.tensor() for cell in self._stage.cells])

    def _pure(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        block, stage, count = self._block, self._stage, len(self._buffers)
        *inputs, steps = self._inputs.unpack(tensors[:count])
        initial = dict(zip(stage.cells, tensors[count:], strict=True))

        def step(i: tf.Tensor, written: list[tf.Tensor]) -> tuple[list[tf.Tensor], ...]:
            rows = [
                x[i] if spec.has_rows else x for x, spec in zip(inputs, block.inputs, strict=True)
            ]
            values = initial | dict(zip(stage.written_cells, written, strict=True))
            results = (self._checked or self._step)(*rows, *values.values())
            if self._checked:
                results[-1] = tf.cast(results[-1], tf.float32)
            return results[: len(written)], results[len(written) :]

        def loop(i: tf.Tensor, written: list[tf.Tensor], stacks: list[tf.TensorArray]) -> object:
            written, outputs = step(i, written)
            return i + 1, written, [s.write(i, x) for s, x in zip(stacks, outputs, strict=True)]

        written = [initial[cell] for cell in stage.written_cells]
        if block.capacity == 1:
            written, outputs = step(0, written)
        else:
            stacks = [
                tf.TensorArray(x, block.capacity, element_shape=shape) for shape, x in self._rows
            ]
            end = tf.cast(steps, tf.int32)
            _, written, stacks = tf.while_loop(lambda i, *_: i < end, loop, (0, written, stacks))
            outputs = [stack.stack() for stack in stacks]
        return [*written, *self._outputs.pack([*outputs, _checksum(written)])]

    def _step(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """From one step's inputs and the cells, to the written cells and the outputs."""
        stage, count = self._stage, len(self._block.inputs)
        arguments, (rates,), draws, counts = self._block.grouped(tensors[:count])
        ticks = [tf.cast(rates[tick.span], tick.clock.dtype) for tick in stage.ticks]
        values = dict(zip(stage.cells, tensors[count:], strict=True))
        trace = GraphTrace(values, ticks, draws, *counts)
        with trace.activated():
            outputs = present(as_tensors(stage.function(*arguments)))
        return [trace.values[cell] for cell in stage.written_cells] + outputs


def _checksum(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """A float32 that is finite if all the values are. Like shapes share one pass over memory."""
    alike: dict[tuple[tuple[int, ...], tf.DType], list[tf.Tensor]] = {}
    for value in values:
        if value.dtype.is_floating:
            alike.setdefault((tuple(value.shape), value.dtype), []).append(value)
    sums = [tf.reduce_sum(tf.add_n(group)) for group in alike.values()]
    return tf.add_n([tf.constant(0.0), *(tf.cast(total - total, tf.float32) for total in sums)])
