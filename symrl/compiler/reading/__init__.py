"""The one reader of TensorFlow graphs. Each file beside this one has the rules for a family."""

import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from symrl.compiler import ir, ops, passes
from symrl.compiler.ir import Node, Program, UnsupportedError
from symrl.compiler.reading import arithmetic, indexing, layout, philox, reductions
from symrl.compiler.reading.operation import Operation, Rule, numpy_type

RULES: dict[str, Rule] = (
    arithmetic.RULES | layout.RULES | reductions.RULES | indexing.RULES | philox.RULES
)
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("StatelessIf", "If")
# An assertion has no effect under XLA either. A call's effects are those of its body.
_HARMLESS = ("Assert", *CALLS, *BRANCHES)


def read(
    function: "tf.types.experimental.ConcreteFunction",
    inputs: Sequence[Node],
    given: Mapping[str, Node],
    *,
    with_verdict: bool = False,
) -> Program:
    """The function's program, with the nodes `given` in place of its placeholders, by name.

    `with_verdict` adds an output, if any index can be outside its array: whether none is.
    """
    outputs = [tensor.name for tensor in function.outputs]
    known = {_name(tensor): [node] for tensor, node in given.items()}
    for outside, inside in function.graph.captures:
        if outside.dtype == tf.resource:
            raise UnsupportedError("it uses a tf.Variable from outside")
        if inside.op.type == "Placeholder":
            known[_name(inside.name)] = [ir.constant(outside.numpy(), numpy_type(outside.dtype))]
    reader = _Reader(function.graph)
    *results, verdict = reader.read(reader.graph.node, known, outputs)
    results += [verdict] * (with_verdict and not verdict.uniform)
    return passes.simplified(Program(inputs, results))


class _Reader:
    def __init__(self, graph: tf.Graph) -> None:
        self.graph = graph.as_graph_def()
        self._functions = {f.signature.name: f for f in self.graph.library.function}
        self._definition = functools.cache(graph.op_def_for_type)
        bodies = [self.graph.node, *(f.node_def for f in self._functions.values())]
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
        """The outputs, and then whether all assumptions hold."""
        verdict = ir.constant(True)
        by_name = {node.name: node for node in body}
        sources = {node.name: [x for x in node.input if x[0] != "^"] for node in body}

        def value(tensor: str) -> Node:
            """A graph writes `name:index`, and a function's body `name:output:index`."""
            name, *rest = tensor.split(":")
            index = int(rest[-1]) if rest else 0
            if len(rest) == 2:
                declared = self._definition(by_name[name].op).output_arg
                index += [output.name for output in declared].index(rest[0])
            return known[name][index]

        def needs(name: str) -> list[str]:
            return [] if name in known else [_name(tensor) for tensor in sources[name]]

        for name in ir.in_order(map(_name, outputs), needs):
            if name not in known:
                op = Operation(by_name[name])
                known[name] = self._apply(op, [*map(value, sources[name])])
                for holds in op.assumptions:
                    verdict &= ops.reduce("min", holds, range(len(holds.shape)), keep=False)
        return [*map(value, outputs), verdict]

    def _apply(self, op: Operation, operands: list[Node]) -> list[Node]:
        if op.kind in (*CALLS, *BRANCHES):
            *results, verdict = self._inline(op, operands)
            op.assumptions.append(verdict)
            return results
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
        sides = [self._call(op.function(f"{side}_branch"), rest) for side in ("then", "else")]
        if any(a.shape != b.shape for a, b in zip(*sides, strict=True)):
            raise UnsupportedError(f"the branches of the operation {op.kind} differ in shape")
        return [ops.when(ops.cast(condition, bool), *pair) for pair in zip(*sides, strict=True)]

    def _call(self, name: str, arguments: list[Node]) -> list[Node]:
        function = self._functions[name]
        signature = function.signature
        known = {arg.name: [x] for arg, x in zip(signature.input_arg, arguments, strict=True)}
        outputs = [function.ret[output.name] for output in signature.output_arg]
        return self.read(function.node_def, known, outputs)


def _name(tensor: str) -> str:
    """The name of the operation that makes it."""
    return tensor.partition(":")[0]
