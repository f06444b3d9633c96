"""How a branch of `tf.cond` hands values to the same branch of its gradient.

Each side wraps what its gradient needs in optionals, so one output of the cond may hold a float
from one side and a bool from the other. These nodes exist only while a graph is read.
"""

from collections.abc import Callable

import numpy as np

from symrl.compiler.ir.nodes import Node, UnsupportedError

_TYPE = np.dtype(object)


def is_optional(x: Node) -> bool:
    return x.dtype == _TYPE


def either(condition: Node, a: Node, b: Node) -> Node:
    return Node("either", (condition, a, b), (), _TYPE)


def given(x: Node, condition: Node, is_met: bool) -> Node:
    """`x`, within a branch that knows the value of `condition`."""
    is_decided = x.op == "either" and x.operands[0] is condition
    return x.operands[1 if is_met else 2] if is_decided else x


def _holding(*values: Node) -> Node:
    return Node("optional", values, (), _TYPE)


def _value(x: Node) -> Node:
    if x.op != "optional" or len(x.operands) != 1:
        raise UnsupportedError("an optional is read outside the branch that filled it")
    return x.operands[0]


RULES: dict[str, Callable[..., Node]] = {
    "OptionalFromValue": _holding,
    "OptionalGetValue": _value,
    "OptionalNone": _holding,
}
