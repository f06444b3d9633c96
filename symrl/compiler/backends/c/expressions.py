"""C for the types, the numbers and the elementwise operations of the IR.

No value makes any of them undefined: integers wrap round, and dividing them by 0 gives 0.
"""

import numpy as np

from symrl.compiler.ir.nodes import UnsupportedError

_FUNCTIONS = ("sqrt", "floor", "rint", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")
_COMMON = {
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "select": "{0} ? {1} : {2}",
}
_FLOATS = {
    **{name: name + "{f}({0})" for name in (*_FUNCTIONS, "erf", "erfc")},
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "remainder": "fmod{f}({0}, {1})",
    "power": "pow{f}({0}, {1})",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",  # fmax would drop a NaN
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "negate": "-{0}",
    "abs": "fabs{f}({0})",
}
_UNSIGNED = {
    "add": "({u}){0} + ({u}){1}",
    "subtract": "({u}){0} - ({u}){1}",
    "multiply": "({u}){0} * ({u}){1}",
    "divide": "{1} ? {0} / {1} : 0",
    "remainder": "{1} ? {0} % {1} : 0",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "negate": "0 - ({u}){0}",
    "abs": "{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_right": "{0} >> ({1} & {top})",
}
_SIGNED = _UNSIGNED | {
    "divide": "{1} == -1 ? 0 - ({u}){0} : ({u})({1} ? {0} / {1} : 0)",
    "remainder": "{1} && {1} != -1 ? {0} % {1} : 0",
    "abs": "{0} < 0 ? 0 - ({u}){0} : ({u}){0}",
}
_BOOLS = _UNSIGNED | {"add": _UNSIGNED["or"]}
_TABLES = {"f": _FLOATS, "u": _UNSIGNED, "i": _SIGNED, "b": _BOOLS}


def c_type(dtype: np.dtype) -> str:
    if dtype.kind in "iu":
        return f"{dtype.name}_t"
    if name := {"bool": "uint8_t", "float32": "float", "float64": "double"}.get(dtype.name):
        return name
    raise UnsupportedError(f"it computes in {dtype}")


def literals(values: np.ndarray) -> list[str]:
    """The fewest digits that give back each value exactly."""
    dtype = values.dtype
    texts = values.astype(np.uint8 if dtype.kind == "b" else dtype).astype(str).ravel().tolist()
    suffix = {"float32": "f", "uint32": "u", "uint64": "u"}.get(dtype.name, "")
    named = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN", str(-(2**63)): "INT64_MIN"}
    return [named.get(text, text + suffix) for text in texts]


def literal(value: float, dtype: np.dtype) -> str:
    (text,) = literals(np.array(value, dtype))
    return f"({text})" if text[0] == "-" else text


def operation(op: str, operands: list[str], dtype: np.dtype) -> str:
    """Of operands that are of `dtype`, and may be written twice."""
    template = (_COMMON | _TABLES[dtype.kind]).get(op)
    if template is None:
        raise UnsupportedError(f"the operation {op} is not supported for {dtype}")
    wide = "uint64_t" if dtype.itemsize == 8 else "uint32_t"
    suffix = "f" * (dtype.itemsize == 4)
    return template.format(*operands, f=suffix, u=wide, top=8 * dtype.itemsize - 1)


def cast(x: str, source: np.dtype, target: np.dtype) -> str:
    """What then converts to `target` as it should."""
    if target.kind == "b":
        return f"{x} != 0"
    if source.kind == "f" and target.kind != "f":
        limit = literal(2.0**63, source)
        return f"-{limit} < {x} && {x} < {limit} ? (int64_t){x} : 0"
    return x
