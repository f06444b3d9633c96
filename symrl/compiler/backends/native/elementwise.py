"""The IR's elementwise operations on vectors."""

import operator
from collections.abc import Callable

import numpy as np

from symrl.compiler.backends.native import polynomials
from symrl.compiler.backends.native.code import Value

Emit = Callable[..., Value]


def element(dtype: np.dtype) -> str:
    """The type in a register."""
    return {"f": "float", "d": "double", "?": "i1"}.get(dtype.char, f"i{8 * dtype.itemsize}")


def stored_element(dtype: np.dtype) -> str:
    """The type in memory."""
    return "i8" if dtype.kind == "b" else element(dtype)


def _intrinsic(name: str) -> Emit:
    return lambda x, *others: x.intrinsic(name, *others)


def _instruction(name: str) -> Emit:
    return lambda a, b: a.binary(name, b)


def _comparison(predicate: str) -> Emit:
    return lambda a, b: a.compare(predicate, b)


def _keeping_nan(limit: Emit) -> Emit:
    """One instruction when the second side is a literal, as in a ReLU."""
    return lambda a, b: b.compare("uno", 0).select(b, limit(a, b))


def _division(name: str) -> Emit:
    """A processor stops the program on a divisor of 0, and on the least integer over -1."""

    def emit(a: Value, b: Value) -> Value:
        is_zero, negates = b.equals(0), b.equals(-1) & name.startswith("s")
        result = a.binary(name, (is_zero | negates).select(1, b))
        return is_zero.select(0, negates.select(0 - result, result))

    return emit


_ANY: dict[str, Emit] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "equal": Value.equals,
    "select": Value.select,
    "and": _instruction("and"),
    "or": _instruction("or"),
    "xor": _instruction("xor"),
}
_DOUBLE: dict[str, Emit] = _ANY | {
    "divide": operator.truediv,
    "remainder": _instruction("frem"),
    "power": _intrinsic("pow"),
    "maximum": _keeping_nan(polynomials.at_least),
    "minimum": _keeping_nan(polynomials.at_most),
    "negate": lambda x: x.then(f"fneg {x}"),
    "abs": _intrinsic("fabs"),
    "rint": _intrinsic("rint"),
    "less": _comparison("olt"),
    "less_equal": _comparison("ole"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "sin", "cos")},
}
_POLYNOMIALS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc")


def _integers(sign: str) -> dict[str, Emit]:
    return _ANY | {
        "divide": _division(f"{sign}div"),
        "remainder": _division(f"{sign}rem"),
        "maximum": _intrinsic(f"{sign}max"),
        "minimum": _intrinsic(f"{sign}min"),
        "negate": lambda x: 0 - x,
        "less": _comparison(f"{sign}lt"),
        "less_equal": _comparison(f"{sign}le"),
    }


_OPERATIONS: dict[str, dict[str, Emit]] = {
    "float32": _DOUBLE | {name: getattr(polynomials, name) for name in _POLYNOMIALS},
    "float64": _DOUBLE,
    "i": _integers("s") | {"abs": lambda x: (x < 0).select(0 - x, x)},
    "u": _integers("u") | {"abs": lambda x: x, "shift_right": _instruction("lshr")},
    "b": _ANY | {"maximum": _ANY["or"], "minimum": _ANY["and"]},
}


def operations(dtype: np.dtype) -> dict[str, Emit]:
    """Those whose last operand has this dtype."""
    return _OPERATIONS.get(dtype.name if dtype.kind == "f" else dtype.kind, {})


def cast(x: Value, source: np.dtype, target: np.dtype) -> Value:
    wanted, sign = element(target), "s" if source.kind == "i" else "u"
    if wanted == x.element:
        return x
    if target.kind == "b":
        return ~x.equals(0)
    if target.kind == source.kind == "f":
        return x.convert("fpext" if target.itemsize > source.itemsize else "fptrunc", wanted)
    if target.kind == "f":
        return x.convert(f"{sign}itofp", wanted)
    if source.kind == "f":
        name = "fptosi" if target.kind == "i" else "fptoui"
        return x.then(f"call <{x.lanes} x {wanted}> @llvm.{name}.sat({x})", wanted)
    if source.kind != "b" and source.itemsize > target.itemsize:
        return x.convert("trunc", wanted)
    return x.convert("sext" if sign == "s" else "zext", wanted)
