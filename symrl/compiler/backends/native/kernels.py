"""What scheduling decides: kernels, and the places in memory that they read and write."""

import math
from dataclasses import dataclass, field

import numpy as np

from symrl.compiler.backends.native.lowering import SERIAL
from symrl.compiler.ir.nodes import Node
from symrl.compiler.ir.primitives import REDUCTIONS, Shape, row_major

HEADS = ("matmul", "transpose", *SERIAL)
Guard = tuple[tuple[Node, bool], ...]
"""Scalar conditions, with the value that each must have."""


@dataclass(eq=False)
class Buffer:
    nbytes: int
    data: np.ndarray | None = None
    """The contents, if they are constant."""
    is_checked: bool = False
    """Whether storing NaN or infinity here fails the call."""


@dataclass(frozen=True)
class Place:
    """An array within a buffer. The offset and the strides count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def whole(cls, buffer: Buffer, node: Node, offset: int = 0) -> "Place":
        return cls(buffer, node.dtype, node.shape, row_major(node.shape), offset)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == row_major(self.shape)

    def strides_in(self, space: Shape, like: Shape | None = None) -> Shape:
        """The strides along the axes of `space`, which is `like` (or this shape) but for its 1s."""
        strides = iter([s for s, n in zip(self.strides, like or self.shape, strict=True) if n > 1])
        return tuple(next(strides) if size > 1 else 0 for size in space)


@dataclass(eq=False)
class Kernel:
    """Nodes that one nest of loops computes, with their operands first.

    They are pointwise, after at most one `head` or before reductions along the same axes.
    """

    guard: Guard
    level: int
    """Kernels of a higher level come first."""
    nodes: list[Node] = field(default_factory=list)
    loads: dict[Node, Place] = field(default_factory=dict)
    stores: list[tuple[Node, Place]] = field(default_factory=list)

    @property
    def head(self) -> Node | None:
        """The node that has loops of its own."""
        return next((x for x in self.nodes if x.op in HEADS), None)

    @property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @property
    def space(self) -> Shape:
        """The shape that its loops run over."""
        reductions = self.reductions
        return (reductions[0].operands[0] if reductions else self.head or self.nodes[0]).shape

    @property
    def places(self) -> list[Place]:
        """Its arguments."""
        return [*self.loads.values(), *(place for _, place in self.stores)]

    @property
    def cycles(self) -> float:
        """Roughly how long it takes, on vectors of 16."""
        head = self.head
        inner = head.operands[0].shape[-1] if head and head.op == "matmul" else 0
        slow = sum(x.op in ("divide", "sqrt", "exp", "expm1", "log", "tanh") for x in self.nodes)
        each = (inner + len(self.nodes)) / 2 + 12 * slow + 3 * len(self.places)
        vectors = math.prod(self.space) / 16
        return each * (max(vectors, math.prod(self.space[:-1])) if inner else vectors)
