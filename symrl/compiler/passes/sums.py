"""Adds up many arrays that are nearly all zeros by visiting only their other elements.

The gradient of each slice of a tensor is as large as the tensor, so T slices would cost T squared.
"""

import collections
import functools
import operator

import numpy as np

from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, Program, constant, view
from symrl.compiler.ir.primitives import Shape, row_major

# A scatter takes one element at a time, while a dense sum takes about this many.
_LANES = 8


def gather_sparse_sums(program: Program) -> Program:
    uses = collections.Counter(x for node in program.nodes for x in node.operands)
    uses.update(program.outputs)
    sums = [node for node in program.nodes if node.op == "add"]
    partial = {x for node in sums for x in node.operands if x.op == "add" and uses[x] == 1}
    new: dict[Node, Node] = {}
    for node in program.nodes:
        new[node] = node.on(new[operand] for operand in node.operands)
        if node.op == "add" and node not in partial:
            terms = [new[term] for term in _terms(node, partial)]
            if len(fewer := _joined(terms)) < len(terms):
                new[node] = functools.reduce(operator.add, fewer)
    return Program(program.inputs, [new[output] for output in program.outputs])


def _terms(total: Node, partial: set[Node]) -> list[Node]:
    terms, waiting = [], [total]
    while waiting:
        if (node := waiting.pop()) is total or node in partial:
            waiting += reversed(node.operands)
        else:
            terms.append(node)
    return terms


def _joined(terms: list[Node]) -> list[Node]:
    """Sparse terms that are looked at in the same way become one scatter."""
    dense = []
    groups: dict[tuple[int, Shape, int], list[Node]] = collections.defaultdict(list)
    for term in terms:
        base = term.base
        if base.op == "scatter" or _LANES * _unpadded(base)[0].size < base.size:
            groups[base.size, term.layout, term.offset].append(term)
        else:
            dense.append(term)
    for (size, strides, offset), group in groups.items():
        if len(group) > 2:
            entries = zip(*(_entries(term.base) for term in group), strict=True)
            index, values = (ops.concat(pieces, 0) for pieces in entries)
            group = [view(ops.scatter(index, values, [size]), group[0].shape, strides, offset)]
        dense += group
    return dense


def _unpadded(x: Node) -> tuple[Node, list[int]]:
    """What lies within a border of zeros, and its corner."""
    corner = [0] * len(x.shape)
    while x.op == "concat":
        pieces = zip(x.operands, ops.starts(x), strict=True)
        if len(inner := [(piece, start) for piece, start in pieces if piece.uniform != 0]) != 1:
            break
        corner[x.axes[0]] += inner[0][1]
        x = inner[0][0]
    return x, corner


def _entries(x: Node) -> tuple[Node, ...]:
    """The places in the flattened array where it may not be zero, and what is added there."""
    if x.op == "scatter":
        return x.operands
    values, corner = _unpadded(x)
    coordinates = np.indices(values.shape).reshape(len(corner), -1).T + corner
    return constant(coordinates @ row_major(x.shape), ops.INDEX), ops.reshape(values, [-1])
