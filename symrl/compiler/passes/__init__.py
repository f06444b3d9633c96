"""Rewritings of a program that keep its values. Constants fold as nodes are made."""

from symrl.compiler.ir.nodes import Program
from symrl.compiler.passes.merge import merge_equal_nodes
from symrl.compiler.passes.narrow import narrow_products
from symrl.compiler.passes.sums import gather_sparse_sums


def simplified(program: Program) -> Program:
    return narrow_products(merge_equal_nodes(gather_sparse_sums(program)))
