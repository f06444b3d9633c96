"""Computes each value once: an update often makes the same forward pass twice."""

from collections.abc import Hashable

from symrl.compiler.ir.nodes import Node, Program


def merge_equal_nodes(program: Program) -> Program:
    known: dict[Hashable, Node] = {}

    def first(x: Node) -> Node:
        data = None if x.data is None else x.data.tobytes()
        key = x.op, x.operands, x.shape, x.dtype, x.axes, x.offset, x.strides, data
        return x if x.op == "input" else known.setdefault(key, x)

    return program.rewritten(first)
