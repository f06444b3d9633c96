"""The cheapest way into and out of TensorFlow."""

import inspect
from collections.abc import Callable, Sequence

import tensorflow as tf

from symrl.compiler.devices import CPU, has_gpu, refuse_if_forked
from symrl.graphs.concrete import concrete_function


class DirectCall:
    """Traces `function(*tensors) -> list of tensors` once, and calls it without `tf.function`.

    A `tf.function` spends hundreds of microseconds on matching its arguments at every call.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[tf.Tensor]],
        specs: Sequence[tf.TensorSpec],
        *,
        jit: bool,
        device: str = CPU,
    ) -> None:
        self._device = device if has_gpu() else None
        with tf.device(self._device):
            self.concrete = concrete_function(function, specs, jit=jit)
        self._call = _unmatched_call(self.concrete)

    def __call__(self, tensors: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        refuse_if_forked()
        if self._device is None:
            return self._call(tensors)
        with tf.device(self._device):
            return self._call(tensors)


def _unmatched_call(
    concrete: tf.types.experimental.ConcreteFunction,
) -> Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]:
    """What a concrete function does once it has matched its arguments.

    That is not public, so the concrete function itself stands in if a release changes it.
    """
    captured = concrete.captured_inputs
    try:
        from tensorflow.python.eager.context import context
        from tensorflow.python.eager.execute import quick_execute

        name, count, eager = concrete.name.decode(), len(concrete.outputs), context()
        attributes = sum(eager.function_call_options.as_attrs().items(), ())
        inspect.signature(quick_execute).bind(name, count, [], attributes, eager)
    except (ImportError, AttributeError, TypeError):
        return lambda tensors: concrete(*tensors)

    def call(tensors: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        try:
            return quick_execute(name, count, tensors + captured, attributes, eager)
        except tf.errors.OpError:
            pass  # the usual route says which line of the network failed
        return concrete(*tensors)

    return call
