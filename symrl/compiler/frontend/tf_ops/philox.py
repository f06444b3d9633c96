"""Rules for TensorFlow's stateless draws, which Keras's dropout and noise layers make.

The generator is Philox 4x32-10 (Salmon et al., 2011), so the numbers are TensorFlow's own.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from symrl.compiler.frontend.tf_ops.operation import Operation, Rule, integer, integers, require
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, apply, constant

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SEEDING_KEY = 0x3EC8F720, 0x02461E29
_PHILOX_IDS = 1, 3  # by name, and as the automatic choice


def _halves(x: Node) -> list[Node]:
    """The low and the high 32 bits."""
    return [ops.cast(x, np.uint32), ops.cast(apply("shift_right", x, 32), np.uint32)]


def _joined(low: Node, high: Node) -> Node:
    return ops.cast(low, np.uint64) | ops.cast(high, np.uint64) * 2**32


def _philox(counter: list[Node], key: list[Node]) -> list[Node]:
    for _ in range(10):
        a, b = (_halves(ops.cast(counter[2 * i], np.uint64) * _MULTIPLIERS[i]) for i in (0, 1))
        counter = [b[1] ^ counter[1] ^ key[0], b[0], a[1] ^ counter[3] ^ key[1], a[0]]
        key = [half + step for half, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def _key_and_counter(op: Operation, seed: Node) -> list[Node]:
    first, second = ops.split(ops.cast(seed, np.uint64), 0, [1, 1])
    key = [constant(half, np.uint32) for half in _SEEDING_KEY]
    mixed = _philox(_halves(first) + _halves(second), key)
    return [_joined(*mixed[:2]), ops.concat([constant([0], np.uint64), _joined(*mixed[2:])], 0)]


def _draws(from_uniform: Callable[..., Sequence[Node]]) -> Rule:
    def rule(op: Operation, shape: Node, key: Node, counter: Node, algorithm: Node) -> Node:
        is_plain = op.dtype("dtype") == np.float32 and integer(algorithm) in _PHILOX_IDS
        require(is_plain, "is supported for float32 from Philox only")
        size = math.prod(integers(shape))
        low, high = ops.split(counter, 0, [1, 1])
        position = low + constant(np.arange(math.ceil(size / 4)), np.uint64)
        high = high + ops.cast(position < low, np.uint64)
        words = _philox(_halves(position) + _halves(high), _halves(key))
        uniform = [ops.cast(word & (2**23 - 1), np.float32) * 2**-23 for word in words]
        flat = ops.reshape(ops.stack(from_uniform(*uniform), 1), [-1])
        return ops.reshape(ops.narrow(flat, 0, 0, size), integers(shape))

    return rule


def _box_muller(u: Node, v: Node) -> list[Node]:
    radius = apply("sqrt", -2 * apply("log", apply("maximum", u, 1e-7)))
    return [radius * apply(op, 2 * math.pi * v) for op in ("sin", "cos")]


RULES: dict[str, Rule] = {
    "StatelessRandomGetKeyCounter": _key_and_counter,
    "StatelessRandomNormalV2": _draws(lambda *u: _box_muller(*u[:2]) + _box_muller(*u[2:])),
    "StatelessRandomUniformV2": _draws(lambda *u: u),
}
