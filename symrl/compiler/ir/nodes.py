"""The IR: typed nodes of fixed shape, and programs made of them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler.ir import primitives
from symrl.compiler.ir.primitives import Shape, row_major

T = TypeVar("T")


class UnsupportedError(Exception):
    """Says what keeps a program from a back end."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array. `op` is one of `primitives.ELEMENTWISE` or `primitives.REDUCTIONS`, or:

    - input, constant, cast
    - view(x): element `i` is element `offset + i · strides` of the flattened `x`
    - concat(*pieces): along `axes[0]`
    - matmul(a, b): `(..., m, k)` by `(..., k, n)`, with equal leading axes
    - take(x, index): elements of the flattened `x`; an index outside it is clamped
    - scatter(index, values): a vector with each value added at its index, if that is inside
    - cumsum(x): running sums along `axes[0]`, added in order
    - argsort(x): the indices that sort the last axis, with equal elements in their order
    - when(condition, a, b): for a scalar condition; the side not chosen need not be computed

    A reduction keeps its `axes`, with size 1. Operators broadcast, and take Python numbers.
    """

    op: str
    operands: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    axes: Shape = ()
    offset: int = 0
    strides: Shape = ()
    data: np.ndarray | None = None
    """The value of a constant."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> "Node":
        """What a view looks at; any other node itself."""
        return self.operands[0] if self.op == "view" else self

    @property
    def layout(self) -> Shape:
        """The strides within `base`."""
        return self.strides if self.op == "view" else row_major(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.layout == row_major(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.base.op == "constant"

    @property
    def uniform(self) -> float | None:
        """The value of a constant whose elements are all the same."""
        data = self.base.data
        return data.item() if data is not None and data.size == 1 else None

    def value(self) -> np.ndarray:
        if self.base.data is None:
            raise UnsupportedError("needs a value that depends on the data")
        return self.evaluator()(self.base.data) if self.op == "view" else self.base.data

    def evaluator(self) -> primitives.Evaluate:
        return primitives.evaluator(
            self.op, self.shape, self.dtype, self.axes, self.offset, self.strides
        )

    def on(self, operands: Iterable["Node"]) -> "Node":
        """The same operation on other operands of the same shapes."""
        operands = tuple(operands)
        return self if operands == self.operands else dataclasses.replace(self, operands=operands)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("divide", other, self)

    def __neg__(self) -> "Node":
        return apply("negate", self)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("less", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return apply("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("less", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return apply("less_equal", other, self)

    def __and__(self, other: "Operand") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Operand") -> "Node":
        return apply("or", self, other)

    def __xor__(self, other: "Operand") -> "Node":
        return apply("xor", self, other)

    def __invert__(self) -> "Node":
        return apply("xor", self, True)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float


class Program:
    """A pure function from `inputs` to `outputs`. `nodes` has all that those need, in order."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        # This comes first so that pickling never recurses along a chain of nodes.
        self.nodes = in_order(outputs, lambda node: node.operands)
        self.inputs, self.outputs = list(inputs), list(outputs)

    def rewritten(self, rule: Callable[[Node], Node]) -> "Program":
        """With each node, its operands rewritten first, replaced by what `rule` gives for it."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = rule(node.on(new[operand] for operand in node.operands))
        return Program(self.inputs, [new[output] for output in self.outputs])


def in_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they need, each after its needs; depth first, without recursion."""
    found: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    waiting = [iter(roots)]
    while waiting:
        for item in waiting[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                waiting.append(iter(needs(item)))
                break
        else:
            waiting.pop()
            if path:
                found.append(path.pop())
    return found


def placeholder(shape: Sequence[int], dtype: DTypeLike) -> Node:
    return Node("input", (), tuple(shape), np.dtype(dtype))


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """One whose elements are all the same becomes a view of a single number."""
    data = np.array(value, dtype, order="C")
    if data.size > 1 and data.tobytes() == data.flat[0].tobytes() * data.size:
        return broadcast(constant(data.flat[0]), data.shape)
    return Node("constant", (), data.shape, data.dtype, data=data)


def folded(node: Node) -> Node:
    """The node, or a constant if its value is known already."""
    if node.size == 0:
        return constant(np.zeros(node.shape, node.dtype))
    if not all(operand.is_constant for operand in node.operands):
        return node
    with np.errstate(all="ignore"):
        return constant(node.evaluator()(*(x.value() for x in node.operands)), node.dtype)


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise operation. Numbers take the dtype of the nodes beside them."""
    dtype = next(x.dtype for x in operands[op == "select" :] if isinstance(x, Node))
    nodes = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    shapes = {node.shape for node in nodes}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    nodes = [broadcast(node, shape) for node in nodes]
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(op)
    if neutral is not None and nodes[1].uniform == neutral:
        return nodes[0]
    if op in ("add", "multiply") and nodes[0].uniform == neutral:
        return nodes[1]
    if op == "select" and nodes[0].uniform is not None:
        return nodes[1 if nodes[0].uniform else 2]
    dtype = np.dtype(bool) if op in primitives.COMPARISONS else dtype
    return folded(Node(op, tuple(nodes), shape, dtype))


def view(x: Node, shape: Shape, strides: Shape, offset: int = 0) -> Node:
    strides = tuple(stride * (n > 1) for stride, n in zip(strides, shape, strict=True))
    if shape == x.shape and strides == row_major(shape) and offset == 0:
        return x
    node = Node("view", (x,), shape, x.dtype, offset=offset, strides=strides)
    return folded(node) if node.size <= 1 or x.op == "view" else node


def broadcast(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    if x.size == 0 or np.broadcast_shapes(x.shape, shape) != shape:
        return constant(np.broadcast_to(np.zeros(x.shape, x.dtype), shape))  # or NumPy's error
    return view(x.base, shape, (0,) * (len(shape) - len(x.shape)) + x.layout, x.offset)
