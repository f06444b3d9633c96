"""The inside of a kernel's loops: its loads, its pointwise nodes and its stores, on one vector."""

from collections.abc import Mapping, Sequence

from symrl.compiler.backends.native import elementwise
from symrl.compiler.backends.native.code import Code, Value, Variable
from symrl.compiler.backends.native.kernels import Kernel, Place
from symrl.compiler.backends.native.lowering import POINTWISE
from symrl.compiler.ir.nodes import Node
from symrl.compiler.ir.primitives import Shape

Index = Sequence[Value | None]
"""A position on each axis of the loops; None where it is 0 or does not matter."""


class Span:
    """An axis, cut into `count` pieces of `width`, none of which reaches outside it.

    The last piece overlaps the one before, so no code is written twice. An axis that is shorter
    than `width` is one piece, whose first `size` lanes count.
    """

    def __init__(self, size: int, width: int) -> None:
        self.size, self.width, self.count = size, width, -(-size // width)
        self.overlaps = size > width and size % width > 0

    @classmethod
    def of_vectors(cls, size: int, most: int) -> "Span":
        return cls(size, min(most, 1 << (size - 1).bit_length()))

    def start(self, piece: Value) -> Value:
        start = piece * self.width
        return start.intrinsic("smin", self.size - self.width) if self.overlaps else start

    def mask(self, code: Code) -> Value:
        return code.vector([lane < self.size for lane in range(self.width)], "i1")

    def is_new(self, piece: Value) -> Value:
        """The lanes that count, and that no earlier piece had."""
        if not self.overlaps:
            return self.mask(piece.code)
        seen = (piece * self.width - self.start(piece)).convert("trunc", "i32")
        return ~(piece.code.vector(range(self.width), "i32") < seen.splat(self.width))


class Body:
    """A kernel is a function `(arguments, begin, end)` that does the units of work in that range.

    `arguments` holds the address of the call's failure flag, then those of `kernel.places`.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.code = kernel, Code("ptr", "i64", "i64")
        arguments, self.begin, self.end = self.code.parameters
        self._flag, *addresses = (
            arguments.moved("ptr", i).load("ptr") for i in range(1 + len(kernel.places))
        )
        self.addresses = dict(zip(kernel.places, addresses, strict=True))
        self._strides: Mapping[Place, Shape] = {}
        self._span = Span(1, 1)
        self._zero: Variable | None = None

    def arrange(self, strides: Mapping[Place, Shape], span: Span) -> None:
        """Sets the strides of the places along the loops, and the vectors along the last loop."""
        self._strides, self._span = strides, span
        if any(place.buffer.is_checked for _, place in self.kernel.stores):
            self._zero = Variable(self.code.literal(0, "float", span.width))

    def pointwise_places(self) -> list[Place]:
        """Those that the loops run along."""
        loads = self.kernel.loads
        nodes = [x for x in self.kernel.nodes if x is not self.kernel.head]
        read = [loads[x] for node in nodes for x in _by_element(node) if x in loads]
        return list(dict.fromkeys([*read, *(place for _, place in self.kernel.stores)]))

    def compute(self, index: Index, values: dict[Node, Value]) -> dict[Node, Value]:
        """Adds the pointwise nodes, and the operands of reductions, to `values`; stores them."""
        computed = [node for node in self.kernel.nodes if node not in values]
        for node in computed:
            for operand in _by_element(node):
                if operand not in values:
                    values[operand] = self._fetch(operand, index)
            if node.op in POINTWISE:
                values[node] = self._apply(node, [values[x] for x in _by_element(node)])
        self.store(index, values)
        return values

    def store(self, index: Index, values: Mapping[Node, Value]) -> None:
        for node, place in self.kernel.stores:
            if node in values:
                value = values[node]
                if self._zero is not None and place.buffer.is_checked:
                    self._check(value)
                if place.buffer.nbytes:
                    self._write(place, index, value)

    def finish(self) -> str:
        if self._zero is not None:
            is_nan = self._zero.get().compare("uno", 0)
            any_nan = self.code.call(
                self.code.symbol("llvm.vector.reduce.or"), is_nan, returns="i1"
            )
            with self.code.when(any_nan):
                self._flag.store(self.code.literal(1))
        return self.code.text()

    def address(self, place: Place, index: Index, strides: Shape) -> Value:
        address, kind = self.addresses[place], elementwise.stored_element(place.dtype)
        for position, stride in zip(index, strides, strict=True):
            if position is not None and stride:
                address = address.moved(kind, position * stride)
        return address

    def read(self, address: Value, kind: str, span: Span, stride: int = 1) -> Value:
        if stride == 0:
            return address.load(kind).splat(span.width)
        if stride == 1 and span.size >= span.width:
            return address.load(kind, span.width)
        if stride == 1:
            return self._masked_read("load", address, kind, span)
        steps = self.code.vector([lane * stride for lane in range(span.width)])
        return self._masked_read("gather", address.moved(kind, steps), kind, span)

    def _masked_read(self, name: str, where: Value, kind: str, span: Span) -> Value:
        zeros = self.code.literal(0, kind, span.width)
        arguments = f"{where.type} align 1 {where.name}, {span.mask(self.code)}, {zeros}"
        return zeros.then(f"call {zeros.type} @llvm.masked.{name}({arguments})")

    def _fetch(self, node: Node, index: Index) -> Value:
        if node.uniform is not None:
            return self.code.literal(
                node.uniform, elementwise.element(node.dtype), self._span.width
            )
        place = self.kernel.loads[node]
        strides, kind = self._strides[place], elementwise.stored_element(node.dtype)
        value = self.read(self.address(place, index, strides), kind, self._span, strides[-1])
        return value.compare("ne", 0) if node.dtype.kind == "b" else value

    def _apply(self, node: Node, operands: list[Value]) -> Value:
        source = node.operands[0]
        if node.op == "copy":
            return operands[0]
        if node.op == "cast":
            return elementwise.cast(operands[0], source.dtype, node.dtype)
        if node.op == "take":
            kind = elementwise.stored_element(node.dtype)
            inside = operands[0].intrinsic("smax", 0).intrinsic("smin", source.size - 1)
            where = self.addresses[self.kernel.loads[source]].moved(kind, inside)
            value = self._masked_read("gather", where, kind, self._span)
            return value.compare("ne", 0) if node.dtype.kind == "b" else value
        return elementwise.operations(node.operands[-1].dtype)[node.op](*operands)

    def _check(self, value: Value) -> None:
        """Times zero, a finite number is zero and any other is NaN."""
        assert self._zero is not None
        if value.element == "double":
            value = (value * 0).convert("fptrunc", "float")
        if value.lanes == 0:
            value = value.splat(self._span.width)
        elif self._span.size < value.lanes:
            value = self._span.mask(self.code).select(value, 0)
        self._zero.set(value.intrinsic("fmuladd", 0, self._zero.get()))

    def _write(self, place: Place, index: Index, value: Value) -> None:
        span, strides = self._span, self._strides[place]
        value = value.convert("zext", "i8") if value.element == "i1" else value
        where, name = self.address(place, index, strides), "store"
        if value.lanes <= 1 or (strides[-1] == 1 and span.size >= span.width):
            where.store(value)
            return
        if strides[-1] != 1:
            steps = self.code.vector([lane * strides[-1] for lane in range(span.width)])
            where, name = where.moved(value.element, steps), "scatter"
        arguments = f"{value}, {where.type} align 1 {where.name}, {span.mask(self.code)}"
        self.code.line(f"call void @llvm.masked.{name}({arguments})")


def _by_element(node: Node) -> tuple[Node, ...]:
    """The operands of which a node needs one element for each of its own, or sums along."""
    return node.operands[node.op == "take" :]
