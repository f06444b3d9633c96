"""Fuses a program's nodes into kernels, and says where each stored value lies.

Nodes are visited from the outputs backwards, and each is computed as late as its users allow: in
their kernel if it can be. Concatenations, outputs and the sides of a `when` are written in place.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from symrl.compiler.backends.native.kernels import HEADS, Buffer, Guard, Kernel, Place
from symrl.compiler.backends.native.lowering import POINTWISE, copy
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, Program, in_order, placeholder
from symrl.compiler.ir.primitives import REDUCTIONS

_PLACEABLE = {*POINTWISE, *REDUCTIONS, "matmul", "concat", "when"}


class Schedule:
    """`kernels` in the order in which they run. `is_checked` asks that outputs be finite."""

    def __init__(self, program: Program, is_checked: bool) -> None:
        self.inputs = [_buffer_for(node) for node in program.inputs]
        self.outputs = [_buffer_for(node, is_checked) for node in program.outputs]
        self._guards = _guards(program)
        self._homes = {
            x: Place.whole(buffer, x) for x, buffer in zip(program.inputs, self.inputs, strict=True)
        }
        self._places: dict[Node, list[Place]] = collections.defaultdict(list)
        self._users: dict[Node, list[Node]] = collections.defaultdict(list)
        """Those that could take a node from a register."""
        self._floors: dict[Node, int] = collections.defaultdict(int)
        """The lowest level at which a node is in time for those that read it from memory."""
        self._is_read: set[Node] = set()
        self._pieces: dict[Node, list[Node]] = {}
        self._kernels: dict[Node, Kernel] = {}
        self._visited: list[Node] = []

        last = [
            self._put(node, [Place.whole(buffer, node)], ())
            for node, buffer in zip(program.outputs, self.outputs, strict=True)
            if node.size
        ]
        for node in reversed(program.nodes):
            self._visit(node)
        self._fill_kernels()
        self.kernels = in_order(self._writers(last), self._needs)

    def place(self, node: Node) -> Place:
        """Where a node can be read."""
        if node.op == "view":
            base = self.place(node.base)
            offset = base.offset + node.offset
            return Place(base.buffer, node.dtype, node.shape, node.strides, offset)
        if node not in self._homes:
            self._homes[node] = Place.whole(Buffer(node.value().nbytes, node.value()), node)
        return self._homes[node]

    def check(self, node: Node, rows: int) -> Kernel:
        """A kernel that fails the call unless `rows` values of an input, in a row, are finite."""
        values = placeholder([rows * node.size], node.dtype)
        loads = {values: Place.whole(self.place(node).buffer, values)}
        same, nowhere = copy(values), Place.whole(Buffer(0, is_checked=True), values)
        return Kernel((), 0, [same], loads, [(same, nowhere)])

    def _put(self, node: Node, places: list[Place], guard: Guard, floor: int = 0) -> Node:
        """Has `node` written to `places` when `guard` holds. Returns the node that does it."""
        source = node
        is_reshape = node.is_contiguous and node.size == node.base.size
        if is_reshape and all(place.is_contiguous for place in places):
            source = node.base
        is_copied = source.op not in _PLACEABLE or self._guards[source] != guard
        if is_copied:
            source = copy(node)
            self._guards[source] = guard
        elif source is not node:
            places = [Place.whole(place.buffer, source, place.offset) for place in places]
        self._places[source] += places
        self._floors[source] = max(self._floors[source], floor)
        if is_copied:
            self._visit(source)
        return source

    def _visit(self, node: Node) -> None:
        if node.op in ("input", "constant"):
            return
        if node.op not in (*POINTWISE, "matmul"):
            for user in self._users.pop(node, ()):
                self._read(node, self._kernels[user].level)
        if node.op == "view":
            if node in self._is_read:
                self._read(node.base, self._floors[node] - 1)
        elif node.op in ("concat", "when"):
            self._give_home(node)
            self._pieces[node] = self._put_pieces(node) if self._places[node] else []
        elif node in self._is_read or self._places[node] or self._users[node]:
            self._compute(node)

    def _read(self, node: Node, level: int) -> None:
        """Notes that a kernel of `level` reads the node from memory."""
        self._is_read.add(node)
        self._floors[node] = max(self._floors[node], level + 1)

    def _give_home(self, node: Node) -> None:
        if node in self._is_read:
            places = self._places[node]
            if not any(place.is_contiguous for place in places):
                places.append(Place.whole(_buffer_for(node), node))
            self._homes[node] = next(place for place in places if place.is_contiguous)

    def _put_pieces(self, node: Node) -> list[Node]:
        places, guard, floor = self._places[node], self._guards[node], self._floors[node]
        if node.op == "when":
            condition, *sides = node.operands
            guards = [(*guard, (condition, value)) for value in (True, False)]
            return [self._put(x, places, g, floor) for x, g in zip(sides, guards, strict=True)]
        return [
            self._put(piece, [_part(p, piece, node.axes[0], start) for p in places], guard, floor)
            for piece, start in zip(node.operands, ops.starts(node), strict=True)
        ]

    def _compute(self, node: Node) -> None:
        guard = self._guards[node]
        users = list(dict.fromkeys(self._kernels[user] for user in self._users.pop(node, ())))
        level = max([self._floors[node], *(kernel.level for kernel in users)])
        hosts = [kernel for kernel in users if kernel.level == level]
        if not _can_fuse(node, guard, hosts):
            level, hosts = level + 1, []
        kernel = hosts[0] if hosts else Kernel(guard, level)
        for member in [node, *(x for host in hosts[1:] for x in host.nodes)]:
            kernel.nodes.append(member)
            self._kernels[member] = kernel
        if len(hosts) < len(users):
            self._is_read.add(node)
        self._give_home(node)
        self._visited.append(node)

        in_memory = len(node.operands) if node.op in HEADS else node.op == "take"
        for operand in (*node.operands[:in_memory], *(condition for condition, _ in guard)):
            self._read(operand, level)
        for operand in node.operands[in_memory:]:
            self._users[operand].append(node)

    def _fill_kernels(self) -> None:
        for kernel in self._kernels.values():
            kernel.nodes = []
        for node in reversed(self._visited):
            kernel = self._kernels[node]
            kernel.nodes.append(node)
            kernel.stores += [(node, place) for place in self._places[node]]
            for operand in node.operands:
                is_literal = operand.uniform is not None and node.op in POINTWISE - {"take"}
                if self._kernels.get(operand) is not kernel and not is_literal:
                    kernel.loads[operand] = self.place(operand)

    def _writers(self, nodes: Iterable[Node]) -> list[Kernel]:
        sources = in_order(
            nodes, lambda x: x.operands if x.op == "view" else self._pieces.get(x, ())
        )
        return [self._kernels[node] for node in sources if node in self._kernels]

    def _needs(self, kernel: Kernel) -> list[Kernel]:
        """The longest chain first, so that the others' results are still in the cache."""
        writers = self._writers([*kernel.loads, *(condition for condition, _ in kernel.guard)])
        return sorted(writers, key=lambda writer: -writer.level)


def _buffer_for(node: Node, checks: bool = False) -> Buffer:
    return Buffer(node.size * node.dtype.itemsize, is_checked=checks and node.dtype.kind == "f")


def _part(place: Place, piece: Node, axis: int, start: int) -> Place:
    strides = tuple(s * (n > 1) for s, n in zip(place.strides, piece.shape, strict=True))
    offset = place.offset + start * place.strides[axis]
    return dataclasses.replace(place, shape=piece.shape, strides=strides, offset=offset)


def _can_fuse(node: Node, guard: Guard, hosts: Sequence[Kernel]) -> bool:
    nodes = [node, *(x for host in hosts for x in host.nodes)] if hosts else []
    products = sum(x.op == "matmul" for x in nodes)
    reductions = {_reduced(x) for x in nodes if x.op in REDUCTIONS}
    return products + len(reductions) <= 1 and all(host.guard == guard for host in hosts)


def _reduced(node: Node) -> tuple[bool, ...]:
    """For each axis of the operand that is longer than 1, whether the reduction sums along it."""
    shape = node.operands[0].shape
    return tuple(axis in node.axes for axis, size in enumerate(shape) if size > 1)


def _guards(program: Program) -> dict[Node, Guard]:
    """For each node, the conditions without which nothing needs it."""
    guards: dict[Node, Guard] = dict.fromkeys(program.outputs, ())
    for node in reversed(program.nodes):
        for position, operand in enumerate(node.operands):
            guard = guards[node]
            if node.op == "when" and position:
                guard = (*guard, (node.operands[0], position == 1))
            known = guards.setdefault(operand, guard)
            while known != guard[: len(known)]:
                known = guards[operand] = known[:-1]
    return guards
