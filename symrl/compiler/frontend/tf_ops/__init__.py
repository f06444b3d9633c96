"""The one reader of TensorFlow graphs. Each file beside this one has the rules for a family."""

import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef

from symrl.compiler import passes
from symrl.compiler.frontend.conditions.rewriting import CheckedGraph
from symrl.compiler.frontend.tf_ops import (
    arithmetic,
    indexing,
    layout,
    optionals,
    philox,
    reductions,
    special,
)
from symrl.compiler.frontend.tf_ops.operation import Operation, Rule, numpy_type
from symrl.compiler.ir import nodes as ir
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, Program, UnsupportedError

RULES: dict[str, Rule] = (
    arithmetic.RULES
    | layout.RULES
    | reductions.RULES
    | indexing.RULES
    | philox.RULES
    | special.RULES
)
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("StatelessIf", "If")
# Checks are the business of `conditions`. A call's effects are those of its body.
_HARMLESS = ("Assert", "CheckNumerics", "CheckNumericsV2", *CALLS, *BRANCHES)
_UNREAD = ir.placeholder((0,), bool)
"""In place of an argument that nothing reads."""


def read(
    function: "tf.types.experimental.ConcreteFunction",
    inputs: Sequence[Node],
    given: Mapping[str, Node],
    checked: CheckedGraph | None = None,
) -> Program:
    """The function's program, with the nodes `given` in place of its placeholders, by name.

    With its `checked` graph, the status is one more output, unless it is known to be 0.
    """
    outputs = [tensor.name for tensor in function.outputs]
    known = {_name(tensor): [node] for tensor, node in given.items()}
    for outside, inside in function.graph.captures:
        if outside.dtype == tf.resource:
            raise UnsupportedError("it uses a tf.Variable from outside")
        if inside.op.type == "Placeholder":
            known[_name(inside.name)] = [ir.constant(outside.numpy(), numpy_type(outside.dtype))]
    graph = checked.definition if checked else function.graph.as_graph_def()
    reader = _Reader(graph, function.graph.op_def_for_type)
    results = reader.read(graph.node, known, outputs)
    if checked and checked.status:
        results += [x for x in reader.read(graph.node, known, [checked.status]) if x.uniform != 0]
    return passes.simplified(Program(inputs, results))


class _Reader:
    def __init__(self, graph: "tf.compat.v1.GraphDef", definition: Callable[[str], OpDef]) -> None:
        self._functions = {f.signature.name: f for f in graph.library.function}
        self._definition = functools.cache(definition)
        self._used: dict[str, set[int]] = {}
        bodies = [graph.node, *(f.node_def for f in self._functions.values())]
        for kind in sorted({node.op for body in bodies for node in body} - {*_HARMLESS}):
            # Such an operation counts even if no output depends on it.
            if kind in self._functions or self._definition(kind).is_stateful:
                raise UnsupportedError(f"the operation {kind} has effects of its own")

    def read(
        self,
        body: Sequence["tf.compat.v1.NodeDef"],
        known: dict[str, list[Node]],
        outputs: Sequence[str],
    ) -> list[Node]:
        """The outputs. `known` gains all that they need."""
        by_name = {node.name: node for node in body}

        def value(tensor: str) -> Node:
            """A graph writes `name:index`, and a function's body `name:output:index`."""
            name, *rest = tensor.split(":")
            index = int(rest[-1]) if rest else 0
            if len(rest) == 2:
                declared = self._definition(by_name[name].op).output_arg
                index += [output.name for output in declared].index(rest[0])
            return known[name][index]

        def needs(name: str) -> list[str]:
            return [] if name in known else [_name(x) for x in self._sources(by_name[name]) if x]

        for name in ir.in_order(map(_name, outputs), needs):
            if name not in known:
                operands = [value(x) if x else _UNREAD for x in self._sources(by_name[name])]
                known[name] = self._apply(Operation(by_name[name]), operands)
        return [*map(value, outputs)]

    def _sources(self, node: "tf.compat.v1.NodeDef") -> list[str | None]:
        """Its inputs; None for those that a branch never reads, such as an assertion's texts."""
        sources = [x for x in node.input if x[0] != "^"]
        if node.op not in BRANCHES:
            return [*sources]
        sides = (node.attr[f"{side}_branch"].func.name for side in ("then", "else"))
        used = set().union(*map(self._arguments_used, sides))
        return [sources[0], *(x if i in used else None for i, x in enumerate(sources[1:]))]

    def _arguments_used(self, name: str) -> set[int]:
        if name not in self._used:
            function = self._functions[name]
            needs = {x.name: [_name(s) for s in self._sources(x) if s] for x in function.node_def}
            found = {*ir.in_order(map(_name, function.ret.values()), lambda x: needs.get(x, ()))}
            arguments = enumerate(function.signature.input_arg)
            self._used[name] = {i for i, argument in arguments if argument.name in found}
        return self._used[name]

    def _apply(self, op: Operation, operands: list[Node]) -> list[Node]:
        if op.kind in (*CALLS, *BRANCHES):
            return self._inline(op, operands)
        if op.kind in optionals.RULES:
            return [optionals.RULES[op.kind](*operands)]
        if any(map(optionals.is_optional, operands)) and op.kind not in ("Identity", "IdentityN"):
            raise UnsupportedError(f"the operation {op.kind} is not supported for optionals")
        if op.kind not in RULES:
            raise UnsupportedError(f"the operation {op.kind} is not supported")
        try:
            result = RULES[op.kind](op, *operands)
        except UnsupportedError as reason:
            raise UnsupportedError(f"the operation {op.kind} {reason}") from None
        except (ValueError, IndexError) as error:  # TensorFlow will say what is wrong, if anything
            raise UnsupportedError(f"the operation {op.kind} does not fit: {error}") from None
        return [result] if isinstance(result, Node) else list(result)

    def _inline(self, op: Operation, operands: list[Node]) -> list[Node]:
        if op.kind in CALLS:
            return self._call(op.function("f"), operands)
        condition, *rest = operands
        sides = [
            self._call(op.function(name), [optionals.given(x, condition, is_met) for x in rest])
            for name, is_met in (("then_branch", True), ("else_branch", False))
        ]
        return [_either(op, condition, *pair) for pair in zip(*sides, strict=True)]

    def _call(self, name: str, arguments: list[Node]) -> list[Node]:
        function = self._functions[name]
        signature = function.signature
        known = {arg.name: [x] for arg, x in zip(signature.input_arg, arguments, strict=True)}
        outputs = [function.ret[output.name] for output in signature.output_arg]
        return self.read(function.node_def, known, outputs)


def _either(op: Operation, condition: Node, a: Node, b: Node) -> Node:
    if optionals.is_optional(a):
        return optionals.either(condition, a, b)
    if a.shape != b.shape:
        raise UnsupportedError(f"the branches of the operation {op.kind} differ in shape")
    return ops.when(ops.cast(condition, bool), a, b)


def _name(tensor: str) -> str:
    """The name of the operation that makes it."""
    return tensor.partition(":")[0]
