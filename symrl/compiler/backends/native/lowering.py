"""Brings a program to the forms that the kernels take, or says why it cannot.

It adds three operations: copy(x), which may add or drop axes of size 1; transpose(x), the
contiguous copy of a view whose last but one axis is the contiguous one; and merge(x), an argsort
followed by as much room to work in.
"""

import numpy as np

from symrl.compiler.backends.native.elementwise import operations
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, Program, UnsupportedError, view
from symrl.compiler.ir.primitives import ELEMENTWISE, Shape, row_major
from symrl.compiler.passes.merge import merge_equal_nodes

POINTWISE = {*ELEMENTWISE, "cast", "copy", "take"}
"""Operations that can be computed for one element at a time."""
SERIAL = ("scatter", "cumsum", "merge")
"""Operations that take one element after another, from contiguous operands."""
_FEW, _DEEP = 16, 1024


def lowered(program: Program) -> Program:
    for node in program.nodes:
        if node.dtype == np.float16 or (node.op == "matmul" and node.dtype == np.float64):
            raise UnsupportedError(f"it computes in {node.dtype}")
        kind = node.operands[-1].dtype if node.operands else node.dtype
        is_known = node.op not in ELEMENTWISE or node.op in operations(kind)
        if not is_known or (node.op == "matmul" and kind.kind != "f"):
            raise UnsupportedError(f"the operation {node.op} is not supported for {kind}")
    for rule in (_thin_product, _deep_product, _addressable):
        program = program.rewritten(rule)
    return merge_equal_nodes(program)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def copy(x: Node) -> Node:
    return Node("copy", (x,), x.shape, x.dtype)


def _thin_product(node: Node) -> Node:
    """Vectors run along the columns of a product, so few columns would leave them nearly empty."""
    if node.op != "matmul":
        return node
    a, b = node.operands
    if a.shape[-1] == 1:
        return a * b
    rows, columns = node.shape[-2:]
    if a.layout[-2] == 1 and columns < min(rows, _FEW):
        return ops.transposed(ops.matmul(ops.transposed(b), ops.transposed(a)))
    return node if columns > 1 else ops.reduce("sum", a * ops.transposed(b), [-1])


def _deep_product(node: Node) -> Node:
    """Every tile runs through the whole inner axis, so a long one is cut to fit the cache."""
    if node.op != "matmul" or (inner := node.operands[0].shape[-1]) <= _DEEP:
        return node
    depth = next((n for n in range(_DEEP // 4, _FEW, -1) if inner % n == 0), None)
    if depth is None:
        return node
    a, b = ops.transposed(node.operands[0]), node.operands[1]
    a, b = (ops.reshape(x, [*x.shape[:-2], -1, depth, x.shape[-1]]) for x in (a, b))
    return ops.reduce("sum", ops.matmul(ops.transposed(a), b), [-3], keep=False)


def _addressable(node: Node) -> Node:
    if node.op == "matmul":
        a, b = node.operands
        if b.layout[-1] == 1 or b.shape[-1] == 1:
            return node
        return node.on([a, Node("transpose", (b,), b.shape, b.dtype)])
    if node.op == "view" and node.base.op == "view" and node.base.is_contiguous:
        node = view(node.base.base, node.shape, node.strides, node.offset + node.base.offset)
    if node.op in ("view", "take"):
        node = node.on([_contiguous(node.operands[0]), *node.operands[1:]])
    elif node.op == "argsort":
        operands = (_contiguous(node.operands[0]),)
        both = Node("merge", operands, (2, *node.shape), node.dtype)
        return view(both, node.shape, row_major(node.shape))
    elif node.op in SERIAL:
        node = node.on(map(_contiguous, node.operands))
    source = node.base
    is_squeeze = node.is_contiguous and squeezed(node.shape) == squeezed(source.shape)
    if node.op == "view" and is_squeeze and source.op in (*POINTWISE, "matmul"):
        return Node("copy", (source,), node.shape, node.dtype)  # which fuses, as no view does
    return node


def _contiguous(x: Node) -> Node:
    return x if x.is_contiguous else copy(x)
