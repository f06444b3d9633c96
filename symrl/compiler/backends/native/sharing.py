"""The compiled side of helper threads: how a kernel's work is offered, claimed and awaited.

A kernel is cut into chunks. The caller takes them from the front and helpers from the back, so rows
tend to stay on one core, and a helper that comes late or never costs nothing.
"""

import enum

from symrl.compiler.backends.native.code import Code, Value, Variable
from symrl.compiler.backends.native.target import Target


class Slot(enum.IntEnum):
    """The 64-bit words of the board. Those that different threads write lie on different lines."""

    OPEN = 0
    """The chunks that nobody has claimed: the first in the low half, the end in the high one."""
    DONE = 8
    HELPED = 9
    """The chunks that helpers have done, over all kernels."""
    FUNCTION = 16
    ARGUMENTS = 17
    UNITS = 18
    CHUNKS = 19
    OFFERED = 20
    HELPERS = 21
    CLOSED = 22
    WAIT = 23
    """Python's functions for locks, which exist on every system and do not need the GIL."""
    RELEASE = 24
    NEVER_FREE = 25
    SEATS = 32
    """For each helper: whether it sleeps, and the lock that it sleeps on."""


_CHUNKS_PER_THREAD = 8
# A pause takes 10 to 60 ns. Waking a thread takes about 50 µs, so shorter gaps are spun through.
_SPINS_BEFORE_SLEEP = 8000
_SPINS_BEFORE_NAP = 3000
_NAP_MICROSECONDS = 50


def definitions(target: Target) -> list[str]:
    return [
        f"define i64 @work{_work()}",
        f"define void @share{_share(target)}",
        f"define void @serve{_serve(target)}",
        f"define void @wake{_wake()}",
        f"define void @dismiss{_dismiss()}",
    ]


class _Board:
    def __init__(self, code: Code) -> None:
        self.code, self.address = code, code.parameters[0]

    def word(self, slot: Value | int) -> Value:
        return self.address.moved("i64", slot if isinstance(slot, Value) else int(slot))

    def get(self, slot: Value | int, kind: str = "i64") -> Value:
        return self.code.value(f"load atomic {kind}, {self.word(slot)} seq_cst, align 8", kind)

    def change(self, how: str, slot: Value | int, value: Value | int) -> Value:
        """Returns the word as it was."""
        operand = self.code.literal(0).like(value)
        return self.code.value(f"atomicrmw {how} {self.word(slot)}, {operand} seq_cst", "i64")

    def wait(self, lock: Value, microseconds: int) -> None:
        limit, interruptible = self.code.literal(microseconds), self.code.literal(0, "i32")
        self.code.call(self.get(Slot.WAIT, "ptr"), lock, limit, interruptible, returns="i32")


def _work() -> str:
    """`work(board, is_helper)` does chunks until none is left, and returns how many it did."""
    code = Code("ptr", "i1")
    board, is_helper = _Board(code), code.parameters[1]
    count, again, end = Variable(code.literal(0)), code.label(), code.label()
    code.enter(again)
    seen = board.get(Slot.OPEN)
    first, stop = seen & 0xFFFFFFFF, seen.binary("lshr", 32)
    code.jump(end, ~(first < stop))
    rest = is_helper.select(seen - (1 << 32), seen + 1)
    exchange = f"cmpxchg {board.word(Slot.OPEN)}, {seen}, {rest} seq_cst seq_cst"
    code.jump(again, ~code.value(f"extractvalue {code.value(exchange, '{i64, i1}')}, 1", "i1"))
    # The job is read only now: it cannot change while a claimed chunk is unfinished.
    chunk = is_helper.select(stop - 1, first)
    units, chunks = board.get(Slot.UNITS), board.get(Slot.CHUNKS)
    bounds = chunk * units / chunks, (chunk + 1) * units / chunks
    code.call(board.get(Slot.FUNCTION, "ptr"), board.get(Slot.ARGUMENTS, "ptr"), *bounds)
    with code.when(is_helper):
        board.change("add", Slot.HELPED, 1)
        board.change("add", Slot.DONE, 1)
    count.set(count.get() + 1)
    code.jump(again)
    code.enter(end)
    return code.text(count.get())


def _share(target: Target) -> str:
    """`share(board, kernel, arguments, units)` returns when all the units are done."""
    code = Code("ptr", "ptr", "ptr", "i64")
    board, (_, kernel, arguments, units) = _Board(code), code.parameters
    again, end = code.label(), code.label()
    with code.when(board.address.convert("ptrtoint", "i64").equals(0)):
        code.call(kernel, arguments, code.literal(0), units)
        code.jump(end)
    chunks = units.intrinsic("smin", (board.get(Slot.HELPERS) + 1) * _CHUNKS_PER_THREAD)
    job = {Slot.FUNCTION: kernel, Slot.ARGUMENTS: arguments, Slot.UNITS: units, Slot.CHUNKS: chunks}
    job |= {Slot.DONE: code.literal(0), Slot.OFFERED: board.get(Slot.OFFERED) + chunks}
    for slot, value in job.items():
        board.word(slot).store(value)
    board.change("xchg", Slot.OPEN, chunks * (1 << 32))
    code.call(code.symbol("wake"), board.address)
    mine = code.call(code.symbol("work"), board.address, code.literal(False, "i1"), returns="i64")
    spins = Variable(code.literal(0))
    code.enter(again)
    code.jump(end, (board.get(Slot.DONE) + mine).equals(chunks))
    target.pause(code)
    spins.set(spins.get() + 1)
    with code.when(spins.get() > _SPINS_BEFORE_NAP):  # a helper has lost its core: free this one
        board.wait(board.get(Slot.NEVER_FREE, "ptr"), _NAP_MICROSECONDS)
    code.jump(again)
    code.enter(end)
    return code.text()


def _serve(target: Target) -> str:
    """`serve(board, helper)` is a helper's life."""
    code = Code("ptr", "i64")
    board, seat = _Board(code), code.parameters[1] * 2 + Slot.SEATS
    spins, again, end = Variable(code.literal(0)), code.label(), code.label()
    with target.flushing_denormals(code):
        code.enter(again)
        code.jump(end, ~board.get(Slot.CLOSED).equals(0))
        done = code.call(
            code.symbol("work"), board.address, code.literal(True, "i1"), returns="i64"
        )
        spins.set(done.equals(0).select(spins.get() + 1, 0))
        target.pause(code)
        code.jump(again, spins.get() < _SPINS_BEFORE_SLEEP)
        board.change("xchg", seat, 1)
        code.jump(end, ~board.get(Slot.CLOSED).equals(0))  # `dismiss` may have looked just before
        board.wait(board.get(seat + 1, "ptr"), -1)
        spins.set(0)
        code.jump(again)
        code.enter(end)
    return code.text()


def _wake() -> str:
    code = Code("ptr")
    board = _Board(code)
    with code.loop(board.get(Slot.HELPERS)) as helper:
        seat = helper * 2 + Slot.SEATS
        with code.when(board.get(seat).equals(1)):
            board.change("xchg", seat, 0)
            code.call(board.get(Slot.RELEASE, "ptr"), board.get(seat + 1, "ptr"))
    return code.text()


def _dismiss() -> str:
    code = Code("ptr")
    _Board(code).change("xchg", Slot.CLOSED, 1)
    code.call(code.symbol("wake"), code.parameters[0])
    return code.text()
