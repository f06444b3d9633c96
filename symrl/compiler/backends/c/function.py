"""A nest of loops for each array that has to be stored. What is used once is computed in place."""

import collections
import contextlib
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from symrl.compiler.backends.c import expressions
from symrl.compiler.backends.c.expressions import c_type, literal
from symrl.compiler.ir import ops, primitives
from symrl.compiler.ir.nodes import Node, Program, broadcast, in_order
from symrl.compiler.ir.primitives import REDUCTIONS, Shape, row_major

_POINTWISE = {*primitives.ELEMENTWISE, "cast", "take"}
Index = Sequence[str]
"""A loop variable for each axis."""


class Function:
    """`text` defines the constants, and `void <name>(inputs..., outputs...)` on flat arrays.

    Outputs are written last, so one may be the same array as an input.
    """

    def __init__(
        self, program: Program, name: str, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        program = program.rewritten(_without_branches).rewritten(_without_sorting)
        self._name, self._arrays = name, dict(zip(program.inputs, inputs, strict=True))
        self._constants: list[Node] = []
        self._scratch: list[Node] = []
        self._lines: list[str] = []
        self._depth, self._numbers = 1, itertools.count()
        self._stored = _stored(program)
        self._write_body(program, outputs)

        results = zip(program.outputs, outputs, strict=True)
        parameters = [f"const {c_type(x.dtype)} *{self._arrays[x]}" for x in program.inputs]
        parameters += [f"{c_type(x.dtype)} *{output}" for x, output in results]
        self.signature = f"void {name}({', '.join(parameters)})"
        self.constant_bytes, self.stack_bytes = (
            sum(x.size * x.dtype.itemsize for x in nodes)
            for nodes in (self._constants, self._scratch)
        )
        self._unused = [self._arrays[x] for x in program.inputs if x not in program.nodes]

    @property
    def text(self) -> str:
        head = [f"{c_type(x.dtype)} {self._arrays[x]}[{x.size}];" for x in self._scratch]
        head += [f"(void){name};" for name in self._unused]
        lines = [*map(self._definition, self._constants), "", f"static inline {self.signature} {{"]
        return "\n".join([*lines, *(f"    {line}" for line in head), *self._lines, "}"])

    def _definition(self, node: Node) -> str:
        numbers = expressions.literals(node.value())
        rows = (", ".join(numbers[i : i + 6]) for i in range(0, len(numbers), 6))
        head = f"static const {c_type(node.dtype)} {self._arrays[node]}[{node.size}]"
        return head + " = {\n" + textwrap.indent(",\n".join(rows), "    ") + "\n};"

    def _write_body(self, program: Program, outputs: Sequence[str]) -> None:
        stored = [node for node in program.nodes if node in self._stored]
        last_use: dict[Node, Node | None] = {
            source: node for node in stored for source in self._sources(node.operands)
        }
        last_use |= dict.fromkeys(program.outputs)
        free: dict[tuple[np.dtype, int], list[str]] = collections.defaultdict(list)
        for node in stored:
            if spare := free[node.dtype, node.size]:
                self._arrays[node] = spare.pop()
            else:
                self._arrays[node] = f"a{len(self._scratch)}"
                self._scratch.append(node)
            self._compute(node)
            for source in (x for x in self._sources(node.operands) if last_use[x] is node):
                free[source.dtype, source.size].append(self._arrays[source])
        for node, output in zip(program.outputs, outputs, strict=True):
            with self._loops(node.shape) as index:
                value = self._value(node, index, {})
                self._line(f"{output}[{_offset(index, row_major(node.shape))}] = {value};")

    def _sources(self, nodes: Sequence[Node]) -> list[Node]:
        """The stored nodes that are read for these."""
        reached = in_order(nodes, lambda x: () if x in self._stored else x.operands)
        return [node for node in reached if node in self._stored]

    def _compute(self, node: Node) -> None:
        first, *_ = node.operands or [node]
        if node.op == "matmul":
            self._multiply(node, *node.operands)
        elif node.op in REDUCTIONS:
            self._fill(node, primitives.identity(node.op, node.dtype))
            with self._loops(first.shape) as index:
                total, term = self._element(node, index), self._value(first, index, {})
                self._combine(REDUCTIONS[node.op], total, term, node.dtype)
        elif node.op == "scatter":
            self._fill(node, 0)
            with self._loops(first.shape) as index:
                place, term = (self._value(x, index, {}) for x in node.operands)
                with self._block(f"if (0 <= {place} && {place} < {node.size})"):
                    self._combine("add", f"{self._arrays[node]}[{place}]", term, node.dtype)
        elif node.op == "concat":
            stride = row_major(node.shape)[node.axes[0]]
            for piece, start in zip(node.operands, ops.starts(node), strict=True):
                with self._loops(piece.shape) as index:
                    value = self._value(piece, index, {})
                    self._line(f"{self._element(node, index, start * stride)} = {value};")
        else:
            with self._loops(node.shape) as index:
                value = self._fresh(node, index, {})
                self._line(f"{self._element(node, index)} = {value};")

    def _multiply(self, node: Node, a: Node, b: Node) -> None:
        """With the columns innermost, a compiler may use vectors without reordering any sum."""
        self._fill(node, 0)
        *rows, depth = a.shape
        terms = math.gcd(depth, 4)  # for each load and store of the total
        with self._loops((*rows, depth // terms, node.shape[-1])) as (*batch, row, group, column):
            ks = [f"({group} * {terms} + {i})" for i in range(terms)] if terms > 1 else [group]
            lefts = [self._value(a, [*batch, row, k], {}) for k in ks]
            rights = [self._value(b, [*batch, k, column], {}) for k in ks]
            total = ("\n" + "    " * (self._depth + 1) + "+ ").join(
                map("{} * {}".format, lefts, rights)
            )
            self._line(f"{self._element(node, [*batch, row, column])} += {total};")

    def _fill(self, node: Node, value: float) -> None:
        with self._loops([node.size]) as (i,):
            self._line(f"{self._arrays[node]}[{i}] = {literal(value, node.dtype)};")

    def _combine(self, op: str, total: str, term: str, dtype: np.dtype) -> None:
        self._line(f"{total} = {_typed(expressions.operation(op, [total, term], dtype), dtype)};")

    def _value(self, node: Node, index: Index, known: dict[Node, str]) -> str:
        """One element, as a name, a number or an element of an array."""
        if node not in known:
            is_there = node in self._stored or node.op == "input"
            known[node] = (
                self._element(node, index) if is_there else self._fresh(node, index, known)
            )
        return known[node]

    def _fresh(self, node: Node, index: Index, known: dict[Node, str]) -> str:
        if node.uniform is not None:
            number = literal(node.uniform, node.dtype)
            # Compilers warn of comparisons that a literal decides, such as unsigned < 0.
            return number if node.dtype.kind == "f" else self._named(number, node.dtype)
        if node.op in ("view", "constant"):
            return f"{self._array(node.base)}[{_offset(index, node.layout, node.offset)}]"
        source = node.operands[0]
        values = [self._value(x, index, known) for x in node.operands[node.op == "take" :]]
        if node.op == "take":
            i, last = values[0], source.size - 1
            text = f"{self._array(source)}[{i} < 0 ? 0 : {i} > {last} ? {last} : {i}]"
        elif node.op == "cast":
            text = (
                f"({c_type(node.dtype)})({expressions.cast(values[0], source.dtype, node.dtype)})"
            )
        else:
            text = expressions.operation(node.op, values, node.operands[-1].dtype)
            text = _typed(text, node.dtype)
        return self._named(text, node.dtype)

    def _named(self, text: str, dtype: np.dtype) -> str:
        self._line(f"{c_type(dtype)} {(name := f't{next(self._numbers)}')} = {text};")
        return name

    def _array(self, node: Node) -> str:
        if node not in self._arrays:
            self._arrays[node] = f"{self._name}_{len(self._constants)}"
            self._constants.append(node)
        return self._arrays[node]

    def _element(self, node: Node, index: Index, start: int = 0) -> str:
        return f"{self._arrays[node]}[{_offset(index, row_major(node.shape), start)}]"

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    @contextlib.contextmanager
    def _loops(self, shape: Sequence[int]) -> Iterator[Index]:
        index = [f"i{axis}" if size > 1 else "0" for axis, size in enumerate(shape)]
        with contextlib.ExitStack() as nest:
            for i, size in zip(index, shape, strict=True):
                if size > 1:
                    nest.enter_context(self._block(f"for (int32_t {i} = 0; {i} < {size}; {i}++)"))
            yield index


def _without_branches(node: Node) -> Node:
    if node.op != "when":
        return node
    return ops.select(broadcast(node.operands[0], node.shape), *node.operands[1:])


def _without_sorting(node: Node) -> Node:
    """An element's place is the number of those that come before it. Policies sort few."""
    if node.op != "argsort":
        return node
    (x,), size = node.operands, node.shape[-1]
    own, other, pairs = ops.expand(x, -1), ops.expand(x, -2), (*x.shape, size)
    is_earlier = ops.iota(pairs, len(pairs) - 1) < ops.iota(pairs, len(pairs) - 2)
    comes_before = ops.select(is_earlier, other <= own, other < own)
    places = ops.reduce("sum", ops.cast(comes_before, ops.INDEX), [-1], keep=False)
    index = ops.reshape(ops.iota((x.size,), 0), x.shape)
    columns = ops.iota(x.shape, len(x.shape) - 1)
    return ops.scatter(index - columns + places, columns, x.shape)


def _stored(program: Program) -> set[Node]:
    """Those that are no function of one element, are read by address, or are needed twice."""
    uses = collections.Counter(x for node in program.nodes for x in set(node.operands))
    found = {*program.outputs}
    for node in program.nodes:
        if node.op in ("view", "take"):
            found.add(node.operands[0])
        if node.op == "matmul":
            found.update(x for x in node.operands if x.op != "view")
        if node.op != "view" and (node.op not in _POINTWISE or uses[node] > 1):
            found.add(node)
    return {x for x in found if x.op not in ("input", "constant")}


def _typed(text: str, dtype: np.dtype) -> str:
    return text if dtype.kind == "f" else f"({c_type(dtype)})({text})"


def _offset(index: Index, strides: Shape, start: int = 0) -> str:
    pairs = [(i, stride) for i, stride in zip(index, strides, strict=True) if stride and i != "0"]
    terms = [str(start)] * bool(start) + [i if n == 1 else f"{i} * {n}" for i, n in pairs]
    return " + ".join(terms) or "0"
