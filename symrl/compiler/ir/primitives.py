"""What each operation of the IR means, in NumPy. Every back end has to agree with this file."""

import functools
import math
from collections.abc import Callable

import numpy as np

Shape = tuple[int, ...]
Evaluate = Callable[..., np.ndarray]


def _special(name: str, x: np.ndarray) -> np.ndarray:
    import scipy.special  # slow to import, and only GELU needs it

    return getattr(scipy.special, name)(x).astype(x.dtype)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers are rounded towards zero, and give 0 for a divisor of 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


ELEMENTWISE: dict[str, Evaluate] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": np.fmod,
    "power": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negate": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "rint": np.rint,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "erf": functools.partial(_special, "erf"),
    "erfc": functools.partial(_special, "erfc"),
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_right": np.right_shift,
    "select": np.where,
}
"""Operations whose operands all have the shape of the result."""

COMPARISONS = ("less", "less_equal", "equal")
REDUCTIONS = {"sum": "add", "product": "multiply", "max": "maximum", "min": "minimum"}
"""Each with the elementwise operation that it repeats."""


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array. An axis of size 1 has stride 0."""
    return tuple(math.prod(shape[i + 1 :]) * (n > 1) for i, n in enumerate(shape))


def identity(reduction: str, dtype: np.dtype) -> float:
    """What a reduction starts from."""
    if reduction in ("sum", "product") or dtype.kind == "b":
        return int(reduction in ("product", "min"))
    if dtype.kind == "f":
        return -math.inf if reduction == "max" else math.inf
    return np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max


def evaluator(
    op: str, shape: Shape, dtype: np.dtype, axes: Shape, offset: int, strides: Shape
) -> Evaluate:
    """The function from the values of a node's operands to its own. `ir.Node` has the fields."""
    if op in ELEMENTWISE:
        return ELEMENTWISE[op]
    if op in REDUCTIONS:
        repeated: np.ufunc = getattr(np, REDUCTIONS[op])
        start = identity(op, dtype)
        return lambda x: repeated.reduce(x, axes, dtype, keepdims=True, initial=start)
    in_bytes = offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides]

    def scatter(index: np.ndarray, values: np.ndarray) -> np.ndarray:
        total, inside = np.zeros(shape, dtype), (index >= 0) & (index < shape[0])
        np.add.at(total, index[inside], values[inside])
        return total

    others: dict[str, Evaluate] = {
        "cast": lambda x: x.astype(dtype),
        "view": lambda x: np.ndarray(shape, dtype, np.ascontiguousarray(x), *in_bytes),
        "concat": lambda *pieces: np.concatenate(pieces, axes[0]),
        "matmul": np.dot if len(shape) == 2 else np.matmul,
        "take": lambda x, index: x.take(index, mode="clip"),
        "scatter": scatter,
        "cumsum": lambda x: x.cumsum(axes[0], dtype),
        "argsort": lambda x: np.argsort(x, kind="stable").astype(dtype),
        "when": lambda condition, a, b: a if condition else b,
    }
    return others[op]
