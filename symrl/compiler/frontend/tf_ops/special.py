"""Rules for angles and the gamma function, as series, so that no back end needs code for them."""

import math
from collections.abc import Sequence

from symrl.compiler.frontend.tf_ops.operation import Operation, Rule, require
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, apply
from symrl.compiler.ir.ops import select

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_FAR = 8  # from here on, Stirling's series is right to 13 digits


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _is_negative(x: Node) -> Node:
    """Also for -0."""
    return (x < 0) | (1 / x < 0)


def _atan2(y: Node, x: Node) -> Node:
    """Symmetries bring the angle to within π/8 of 0, where the series is quick."""
    width, height = apply("abs", x), apply("abs", y)
    slope = apply("minimum", width, height) / apply("maximum", width, height)
    slope = select(apply("equal", width, height), ops.cast(width > 0, x.dtype), slope)
    is_steep = slope > math.tan(math.pi / 8)
    t = select(is_steep, (slope - 1) / (slope + 1), slope)
    terms = [(-1) ** n / (2 * n + 1) for n in range(9 if x.dtype.itemsize == 4 else 20)]
    angle = t * _polynomial(t * t, terms)
    angle = select(is_steep, angle + math.pi / 4, angle)
    angle = select(height > width, math.pi / 2 - angle, angle)
    angle = select(_is_negative(x), math.pi - angle, angle)
    return select(_is_negative(y), -angle, angle)


def _other_leg(x: Node) -> Node:
    return apply("sqrt", (1 - x) * (1 + x))


def _tan(x: Node) -> Node:
    return apply("sin", x) / apply("cos", x)


def _half_turns(x: Node) -> Node:
    """πx, less its nearest multiple of π."""
    return math.pi * (x - apply("rint", x))


def _moved_far(x: Node) -> tuple[Node, list[Node], Node]:
    """For z = x, or 1 - x if x is negative: whether z is small, the steps from z, and their end."""
    z = select(x < 0, 1 - x, x)
    return z < _FAR, [z + n for n in range(_FAR)], select(z < _FAR, z + _FAR, z)


def _lgamma(x: Node) -> Node:
    is_near, steps, z = _moved_far(x)
    tail = _polynomial(1 / (z * z), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / z
    far = (z - 0.5) * (apply("log", z) - 1) + (math.log(2 * math.pi) - 1) / 2 + tail
    value = select(is_near, far - apply("log", math.prod(steps[1:], start=steps[0])), far)
    mirrored = math.log(math.pi) - apply("log", apply("abs", apply("sin", _half_turns(x)))) - value
    return select(x <= -math.inf, -x, select(x < 0, mirrored, value))


def _digamma(x: Node) -> Node:
    is_near, steps, z = _moved_far(x)
    tail = _polynomial(1 / (z * z), [0, *(b / n for n, b in _BERNOULLI.items())])
    far = apply("log", z) - 0.5 / z - tail
    value = select(is_near, far - sum(1 / step for step in steps), far)
    value = select(x < 0, value - math.pi / _tan(_half_turns(x)), value)
    return select((x <= 0) & apply("equal", x, apply("rint", x)), math.nan, value)


def _trigamma(op: Operation, order: Node, x: Node) -> Node:
    """The gradient of digamma, as in a Beta distribution's entropy."""
    require(order.uniform == 1, "is supported for the order 1 only")
    is_near, steps, z = _moved_far(x)
    far = (_polynomial(1 / (z * z), [1, *_BERNOULLI.values()]) + 0.5 / z) / z
    value = select(is_near, far + sum(1 / (step * step) for step in steps), far)
    ratio = math.pi / apply("sin", _half_turns(x))
    return select(x < 0, ratio * ratio - value, value)


RULES: dict[str, Rule] = {
    "Acos": lambda op, x: _atan2(_other_leg(x), x),
    "Asin": lambda op, x: _atan2(x, _other_leg(x)),
    "Atan": lambda op, x: _atan2(x, ops.full(x.shape, 1, x.dtype)),
    "Atan2": lambda op, y, x: _atan2(y, x),
    "Digamma": lambda op, x: _digamma(x),
    "Lgamma": lambda op, x: _lgamma(x),
    "Polygamma": _trigamma,
    "Tan": lambda op, x: _tan(x),
}
