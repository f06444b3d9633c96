"""What a rule is given."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from symrl.compiler.ir.nodes import Node, UnsupportedError

Rule = Callable[..., Node | Sequence[Node]]
"""`(operation, *operands)` to the outputs of a TensorFlow operation."""

_TYPES = {np.dtype(code).name for code in "?bhiqBHIQefd"}


class Operation:
    """The attributes of one TensorFlow operation."""

    def __init__(self, node: "tf.compat.v1.NodeDef") -> None:
        self.kind: str = node.op
        self._attributes = node.attr

    def flag(self, name: str) -> bool:
        return self._attributes[name].b

    def integer(self, name: str) -> int:
        return self._attributes[name].i

    def integers(self, name: str) -> list[int]:
        return list(self._attributes[name].list.i)

    def number(self, name: str) -> float:
        return self._attributes[name].f

    def text(self, name: str) -> str:
        return self._attributes[name].s.decode()

    def function(self, name: str) -> str:
        return self._attributes[name].func.name

    def dtype(self, name: str) -> np.dtype:
        return numpy_type(tf.as_dtype(self._attributes[name].type))

    def shape(self, name: str) -> tf.TensorShape:
        return tf.TensorShape(self._attributes[name].shape)

    def array(self, name: str) -> np.ndarray:
        tensor = self._attributes[name].tensor
        numpy_type(tf.as_dtype(tensor.dtype))
        return tf.make_ndarray(tensor)


def numpy_type(dtype: tf.DType) -> np.dtype:
    if dtype.name not in _TYPES:
        raise UnsupportedError(f"uses {dtype.name}")
    return np.dtype(dtype.name)


def integers(node: Node) -> list[int]:
    """A constant, flattened."""
    return node.value().ravel().tolist()


def integer(node: Node) -> int:
    return node.value().item()


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)
