"""Runs a list of commands in one call, by a small interpreter that is compiled once."""

import ctypes
import functools

import numpy as np

from symrl.compiler import banks
from symrl.compiler.backends.native import target
from symrl.compiler.backends.native.code import Code, Value, Variable
from symrl.compiler.frontend.commands import Command, Op

_WORDS = 8
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Sequence:
    def __init__(self, commands: list[Command]) -> None:
        self.commands, self._words = commands, np.zeros((len(commands) + 1, _WORDS), np.int64)
        for row, command in zip(self._words, commands, strict=False):
            words = [x if isinstance(x, int) else x.ctypes.data for x in command.operands]
            row[: 1 + len(words)] = command.op, *words
        addresses = (ctypes.c_void_p(x) for x in (self._words.ctypes.data, banks.SWAPS_ADDRESS))
        self._run = functools.partial(_interpreter()[1], *addresses)
        for crew in dict.fromkeys(x.crew for x in commands if x.crew is not None):
            self._run = functools.partial(crew.run, self._run)
        self._swapped = [x.banks[0] for x in commands if x.op is Op.SWAP]
        used = dict.fromkeys(one for command in commands for one in command.banks)
        self.lock = banks.SharedLock.joining(one.lock for one in used)

    def run(self) -> None:
        """A call that fails ends the sequence, and raises what its command explains."""
        with self.lock:
            explain = (
                None if (end := self._run()) == len(self.commands) else self.commands[end].explain
            )
            if banks.Banks.are_followed:
                for one in self._swapped:
                    one.follower()
            if explain is not None:
                raise explain()


@functools.cache
def _interpreter() -> tuple[object, functools.partial[int]]:
    """`run(words, swaps)` returns the number of the command at which it ended."""
    code = Code("ptr", "ptr")
    (words, swaps), again, end = code.parameters, code.label(), code.label()
    following = Variable(code.literal(0))
    code.enter(again)
    number = following.get()
    following.set(number + 1)

    def word(place: int, kind: str = "i64") -> Value:
        return words.moved("i64", number * _WORDS + place).load(kind)

    op = word(0)
    code.jump(end, op.equals(Op.END))
    with code.when(op.equals(Op.CALL)):
        arguments = word(2, "ptr"), word(3), word(4, "ptr").load("ptr")
        code.jump(end, ~code.call(word(1, "ptr"), *arguments, returns="i64").equals(0))
    with code.when(op.equals(Op.PUT) & (word(4) > 0)), code.loop(word(4)) as row:
        index, size = word(2, "ptr").moved("i64", row).load("i64"), word(5)
        with code.when(index.compare("ult", word(6))):
            places = (
                word(1, "ptr").moved("i8", index * size),
                word(3, "ptr").moved("i8", row * size),
            )
            code.call(code.symbol("llvm.memcpy"), *places, size, code.literal(False, "i1"))
    with code.when(op.equals(Op.SWAP)):
        front, back, version = (word(1, "ptr").moved("i64", i) for i in range(3))
        values = back.load("i64"), front.load("i64"), version.load("i64") + 1
        for place, value in zip((front, back, version), values, strict=True):
            place.store(value)
        code.value(f"atomicrmw add {swaps}, i64 1 seq_cst", "i64")
    with code.when(op.equals(Op.JUMP)), code.when(word(2, "ptr").load("i8").equals(0)):
        following.set(number + 1 + word(1))
    code.jump(again)
    code.enter(end)
    host = target.host()
    engine = host.load(f"define i64 @run{code.text(number)}\n{host.attributes}")
    return engine, functools.partial(_RUN(engine.get_function_address("run")))
