"""Computes only the wanted columns of a product, such as the actions' part of a gradient."""

import collections

from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, Program
from symrl.compiler.ir.primitives import row_major


def narrow_products(program: Program) -> Program:
    uses = collections.Counter(x for node in program.nodes for x in node.operands)
    uses.update(program.outputs)
    # Rewriting makes new nodes, so a product is recognised by its place in the order.
    is_alone = iter([node.op == "view" and uses[node.base] == 1 for node in program.nodes])

    def narrowed(node: Node) -> Node:
        product = node.base
        if not next(is_alone) or product.op != "matmul" or node.shape[:-1] != product.shape[:-1]:
            return node
        is_columns = node.offset + node.shape[-1] <= product.shape[-1]
        wanted = (*row_major(product.shape)[:-1], int(node.shape[-1] > 1))
        if not is_columns or node.strides != wanted:
            return node
        left, right = product.operands
        return ops.matmul(left, ops.narrow(right, -1, node.offset, node.shape[-1]))

    return program.rewritten(narrowed)
