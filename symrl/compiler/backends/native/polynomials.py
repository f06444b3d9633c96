"""Functions of float32 vectors as polynomials, since calls to libm do not vectorise.

Each is within a few units in the last place, keeps a NaN, and has the right limits at infinity.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from symrl.compiler.backends.native.code import Value

# Adding this rounds a float to a whole number, which then stands in its lowest bits.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first has few bits, so that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS = 23


def at_least(x: Value, limit: Value | float) -> Value:
    """Keeps a NaN in `x`."""
    return (x < limit).select(limit, x)


def at_most(x: Value, limit: Value | float) -> Value:
    return (x > limit).select(limit, x)


def exp(x: Value) -> Value:
    half_power, rest = _split_exp(x)
    return (rest + 1) * 2 * half_power


def expm1(x: Value) -> Value:
    half_power, rest = _split_exp(x)
    return _fma(half_power, rest, half_power - 0.5) * 2


def tanh(x: Value) -> Value:
    grown = expm1(at_most(x.intrinsic("fabs") * 2, 20))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    """x = m · 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    bits = x.convert("bitcast", "i32")
    exponent = (bits - int(np.float32(0.5**0.5).view(np.int32))).binary("ashr", _MANTISSA_BITS)
    m = (bits - exponent.binary("shl", _MANTISSA_BITS)).convert("bitcast", "float")
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    result = _fma(exponent.convert("sitofp", "float"), math.log(2), series)
    result = (x < math.inf).select(result, x)
    return (x < 0).select(math.nan, x.equals(0).select(-math.inf, result))


def log1p(x: Value) -> Value:
    """The quotient cancels the rounding of 1 + x."""
    u = x + 1
    return (u.equals(1) | u.equals(math.inf)).select(x, log(u) * (x / (u - 1)))


def erfc(x: Value) -> Value:
    t = 1 / _fma(x.intrinsic("fabs"), 0.5, 1)
    tail = t * exp(_polynomial(_fma(t, 2, -1), _erfc_exponent()) - x * x)
    return (x < 0).select(2 - tail, tail)


def erf(x: Value) -> Value:
    terms = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(8)]
    size = x.intrinsic("fabs")
    far = (1 - erfc(size)).intrinsic("copysign", x)
    return (size < 0.7).select(x * _polynomial(x * x, terms), far)


@functools.cache
def _erfc_exponent() -> list[float]:
    """P with erfc(x) = t · exp(P(2t - 1) - x²) for t = 1 / (1 + x / 2), up to x = 10.5."""
    x = 2 / (t := np.linspace(0.16, 1, 200)) - 2
    exponent = np.log([math.erfc(one) for one in x] / t) + x * x
    return np.polynomial.polynomial.polyfit(2 * t - 1, exponent, 9).tolist()


def _split_exp(x: Value) -> tuple[Value, Value]:
    """h and q with exp(x) = 2h · (1 + q). h is a power of two, and finite where 2h is not."""
    x = at_most(at_least(x, -87.5), 89)
    rounded = _fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    rest = r * _polynomial(r, [1 / math.factorial(k) for k in range(1, 8)])
    half_power = (rounded.convert("bitcast", "i32") + 126).binary("shl", _MANTISSA_BITS)
    return half_power.convert("bitcast", "float"), rest


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = _fma(total, x, coefficient)
    return total


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.intrinsic("fmuladd", b, c)
