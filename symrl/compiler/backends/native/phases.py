"""Turns a recording into commands: a module for each phase, and then its stores."""

import numpy as np

from symrl.compiler import banks
from symrl.compiler.backends.native import target
from symrl.compiler.backends.native.linking import Module, Port
from symrl.compiler.banks import Banks
from symrl.compiler.frontend import commands
from symrl.compiler.frontend.commands import Command
from symrl.compiler.frontend.recording import Branch, Buffer, Phase, Recording
from symrl.compiler.ir import nodes as ir
from symrl.compiler.ir.nodes import Node, Program


def linked(recording: Recording) -> list[Command]:
    _carry_values(recording.phases)
    return _commands(recording.body)


def _commands(body: list[Phase | Branch | Command]) -> list[Command]:
    found: list[Command] = []
    for item in body:
        if isinstance(item, Branch):
            inner = _commands(item.body)
            inner += [commands.jump(-len(inner) - 2)] * item.repeats
            found += [commands.jump(len(inner), unless=item.flag.array), *inner]
        else:
            found += _Linker(item).commands() if isinstance(item, Phase) else [item]
    return found


def _roots(phase: Phase) -> list[Node]:
    puts = (node for _, *nodes in phase.puts for node in nodes)
    return [*phase.values.values(), *puts, *(status for status, _ in phase.checks)]


def _carry_values(phases: list[Phase]) -> None:
    """A value is computed by the last phase whose reads it needs. Later ones get it in a buffer."""
    birth = {node: i for i, phase in enumerate(phases) for node in phase.reads.values()}
    for node in ir.in_order([x for phase in phases for x in _roots(phase)], lambda x: x.operands):
        birth.setdefault(node, max((birth[x] for x in node.operands), default=-1))
    carried: dict[Node, Buffer] = {}
    for number, phase in reversed([*enumerate(phases)]):

        def is_earlier(node: Node, number: int = number) -> bool:
            return 0 <= birth[node] < number and node.op != "view"

        new: dict[Node, Node] = {}
        for node in ir.in_order(_roots(phase), lambda x: () if is_earlier(x) else x.operands):
            if is_earlier(node):
                buffer = carried.setdefault(node, Buffer.zeros(node.shape, node.dtype))
                phases[birth[node]].values[buffer] = node
                new[node] = phase.reads[buffer] = ir.placeholder(node.shape, node.dtype)
            else:
                new[node] = node.on(new[x] for x in node.operands)
        phase.values = {place: new[node] for place, node in phase.values.items()}
        phase.puts = [(table, new[index], new[rows]) for table, index, rows in phase.puts]
        phase.checks = [(new[status], explain) for status, explain in phase.checks]


class _Linker:
    def __init__(self, phase: Phase) -> None:
        self._phase, self._places = phase, {node: place for place, node in phase.reads.items()}
        self._changed = {*phase.values, *(table for table, _, _ in phase.puts)}
        self._outputs: list[tuple[Node, np.ndarray, Port]] = []

    def commands(self) -> list[Command]:
        phase, stores = self._phase, []
        for place, node in phase.values.items():
            if isinstance(place, Banks):
                read = phase.reads.setdefault(place, ir.placeholder(place.shape, place.dtype))
                port = Port(is_state=True, renews=[*phase.reads.values()].index(read))
                self._outputs.append((node, np.zeros(0), port))
                stores.append(commands.swap(place))
            elif (source := self._at_hand(node)) is None and not (
                phase.checks or place in phase.reads
            ):
                self._outputs.append((node, place.array, Port()))
            else:
                stores.append(
                    commands.copy(place.array, self._array(node) if source is None else source)
                )
        stores += [commands.put(x.array, *map(self._array, nodes)) for x, *nodes in phase.puts]
        statuses = [self._computed(node, Port(is_status=True)) for node, _ in phase.checks]
        return [self._call(statuses), *stores] if self._outputs else stores

    def _at_hand(self, node: Node) -> np.ndarray | None:
        """An array that holds the value already, and that the phase does not change."""
        if node.is_constant:
            return np.array(node.value(), order="C")
        place = self._places.get(node.base)
        is_whole = node.is_contiguous and node.size == node.base.size
        is_steady = isinstance(place, Buffer) and place not in self._changed
        return place.array if isinstance(place, Buffer) and is_whole and is_steady else None

    def _array(self, node: Node) -> np.ndarray:
        known = (array for x, array, port in self._outputs if x is node and port == Port())
        array = next(known, self._at_hand(node))
        return self._computed(node, Port()) if array is None else array

    def _computed(self, node: Node, port: Port) -> np.ndarray:
        self._outputs.append((node, banks.allocate(node.shape, node.dtype), port))
        return self._outputs[-1][1]

    def _call(self, statuses: list[np.ndarray]) -> Command:
        reads, explanations = self._phase.reads, [explain for _, explain in self._phase.checks]
        nodes, arrays, ports = zip(*self._outputs, strict=True)
        inputs = [Port(is_state=isinstance(place, Banks)) for place in reads]
        host = target.for_acting()
        module = Module(Program([*reads.values()], nodes), [*inputs, *ports], host)
        engine = host.load(module.text)
        addresses = [x.header if isinstance(x, Banks) else x.array.ctypes.data for x in reads]
        table = np.array(addresses + [x.ctypes.data for x in (*arrays, *module.buffers)], np.int64)

        def explain() -> Exception:
            return next(why(int(x)) for why, x in zip(explanations, statuses, strict=True) if x)

        owners = engine, [*reads], arrays, module.buffers
        state = [place for place in reads if isinstance(place, Banks)]
        return commands.call(engine.get_function_address("run"), table, 1, owners, state, explain)
