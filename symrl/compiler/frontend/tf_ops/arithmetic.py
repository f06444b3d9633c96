"""Rules for elementwise operations and their gradients."""

import functools
import math
import operator
from collections.abc import Callable

from symrl.compiler.frontend.tf_ops.operation import Operation, Rule, require
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, Operand, apply
from symrl.compiler.ir.ops import select

_SELU_SCALE = 1.0507009873554805
_SELU_LIMIT = _SELU_SCALE * 1.6732632423543772

_SAME = {
    "Abs": "abs",
    "Add": "add",
    "AddV2": "add",
    "Cos": "cos",
    "Equal": "equal",
    "Erf": "erf",
    "Erfc": "erfc",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Less": "less",
    "LessEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "LogicalAnd": "and",
    "LogicalOr": "or",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Mul": "multiply",
    "Neg": "negate",
    "RealDiv": "divide",
    "Rint": "rint",
    "SelectV2": "select",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tanh": "tanh",
}


def _is_zero(x: Node) -> Node:
    return apply("equal", x, 0)


def _is_nan(x: Node) -> Node:
    return ~apply("equal", x, x)


def _relu(x: Node) -> Node:
    return apply("maximum", x, 0)


def _sigmoid(x: Node) -> Node:
    return 1 / (1 + apply("exp", -x))


def _square(x: Node) -> Node:
    return x * x


def _sign(x: Node) -> Node:
    return select(x > 0, 1, x if x.dtype.kind == "u" else select(x < 0, -1, x))


def _floor_mod(a: Node, b: Node) -> Node:
    rest = apply("remainder", a, b)
    return select(~_is_zero(rest) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Node, b: Node) -> Node:
    if a.dtype.kind == "f":
        return apply("floor", a / b)
    return a / b - ops.cast(~apply("equal", _floor_mod(a, b), apply("remainder", a, b)), a.dtype)


def _power(x: Node, exponent: Node) -> Node:
    if exponent.uniform in (1, 2, 3, 4):
        factors: list[Operand] = [x] * int(exponent.uniform or 0)
        return functools.reduce(operator.mul, factors, ops.full(exponent.shape, 1, x.dtype))
    return apply("power", x, exponent)


def _select(condition: Node, a: Node, b: Node) -> Node:
    """A scalar condition picks a whole side, as for `ctx.every`; a vector picks rows."""
    if not condition.shape:
        return ops.when(condition, a, b)
    ones = (1,) * (len(a.shape) - len(condition.shape))
    return select(ops.reshape(condition, condition.shape + ones), a, b)


_FORMULAS: dict[str, Callable[..., Node]] = {
    **{kind: functools.partial(apply, op) for kind, op in _SAME.items()},
    "AddN": lambda *terms: functools.reduce(operator.add, terms),
    "Atanh": lambda x: 0.5 * (apply("log1p", x) - apply("log1p", -x)),
    "Ceil": lambda x: -apply("floor", -x),
    "DivNoNan": lambda a, b: select(_is_zero(b), 0, a / b),
    "Elu": lambda x: select(x > 0, x, apply("expm1", x)),
    "EluGrad": lambda g, y: select(y < 0, g * (y + 1), g),
    "FloorDiv": _floor_divide,
    "FloorMod": _floor_mod,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "IsFinite": lambda x: apply("abs", x) < math.inf,
    "IsInf": lambda x: apply("equal", apply("abs", x), math.inf),
    "IsNan": _is_nan,
    "LogicalNot": operator.invert,
    "MulNoNan": lambda a, b: select(_is_zero(b), 0, a * b),
    "NotEqual": lambda a, b: ~apply("equal", a, b),
    "OnesLike": lambda x: ops.full(x.shape, 1, x.dtype),
    "Pow": _power,
    "Reciprocal": lambda x: 1 / x,
    "ReciprocalGrad": lambda y, g: -g * (y * y),
    "Relu": _relu,
    "ReluGrad": lambda g, y: select(y > 0, g, 0),
    "Relu6": lambda x: apply("minimum", _relu(x), 6),
    "Relu6Grad": lambda g, y: select((y > 0) & (y < 6), g, 0),
    "Round": lambda x: apply("rint", x) if x.dtype.kind == "f" else x,
    "Rsqrt": lambda x: 1 / apply("sqrt", x),
    "RsqrtGrad": lambda y, g: -0.5 * (g * y) * (y * y),
    "Select": _select,
    "Selu": lambda x: select(x > 0, _SELU_SCALE * x, _SELU_LIMIT * apply("expm1", x)),
    "SeluGrad": lambda g, y: g * select(y < 0, y + _SELU_LIMIT, _SELU_SCALE),
    "Sigmoid": _sigmoid,
    "SigmoidGrad": lambda y, g: g * y * (1 - y),
    "Sign": _sign,
    "Softplus": lambda x: _relu(x) + apply("log1p", apply("exp", -apply("abs", x))),
    "SoftplusGrad": lambda g, x: g * _sigmoid(x),
    "Softsign": lambda x: x / (1 + apply("abs", x)),
    "SoftsignGrad": lambda g, x: g / _square(1 + apply("abs", x)),
    "SqrtGrad": lambda y, g: 0.5 * g / y,
    "Square": _square,
    "SquaredDifference": lambda a, b: _square(a - b),
    "TanhGrad": lambda y, g: g * (1 - y * y),
    "Xdivy": lambda a, b: select(_is_zero(a), 0, a / b),
    "Xlogy": lambda a, b: select(_is_zero(a), 0, a * apply("log", b)),
    "ZerosLike": lambda x: ops.full(x.shape, 0, x.dtype),
}


def _without_attributes(formula: Callable[..., Node]) -> Rule:
    return lambda op, *operands: formula(*operands)


def _require_last_axis(op: Operation) -> None:
    require(op.text("data_format") == "NHWC", "is supported for the last axis only")


def _bias_add(op: Operation, x: Node, bias: Node) -> Node:
    _require_last_axis(op)
    return x + bias


def _bias_add_grad(op: Operation, g: Node) -> Node:
    _require_last_axis(op)
    return ops.reduce("sum", g, range(len(g.shape) - 1), keep=False)


RULES: dict[str, Rule] = {
    **{kind: _without_attributes(formula) for kind, formula in _FORMULAS.items()},
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_add_grad,
    "Cast": lambda op, x: ops.cast(x, op.dtype("DstT")),
    "LeakyRelu": lambda op, x: select(x > 0, x, op.number("alpha") * x),
    "LeakyReluGrad": lambda op, g, x: select(x > 0, g, op.number("alpha") * g),
}
