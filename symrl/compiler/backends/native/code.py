"""Writes LLVM's assembly language. Its own builder would take longer than compiling does."""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Value:
    """A register or a literal: a vector of `lanes` elements, or a scalar if that is 0.

    Operators take Python numbers too. On integers they are signed, and on floats exact.
    """

    code: "Code"
    element: str
    lanes: int
    name: str

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: "Value | float") -> "Value":
        """A number as a literal of this type."""
        if isinstance(other, Value):
            return other
        return self.code.literal(other, self.element, self.lanes)

    def then(self, instruction: str, element: str = "") -> "Value":
        """The result of an instruction, which has as many lanes as this."""
        return self.code.value(instruction, element or self.element, self.lanes)

    def binary(self, instruction: str, other: "Value | float", element: str = "") -> "Value":
        return self.then(f"{instruction} {self}, {self.like(other).name}", element)

    def intrinsic(self, name: str, *others: "Value | float") -> "Value":
        arguments = ", ".join(str(self.like(x)) for x in (self, *others))
        return self.then(f"call {self.type} @llvm.{name}({arguments})")

    def convert(self, instruction: str, element: str) -> "Value":
        wanted = Value(self.code, element, self.lanes, "").type
        return self.then(f"{instruction} {self} to {wanted}", element)

    def compare(self, predicate: str, other: "Value | float") -> "Value":
        kind = "fcmp" if self.is_float else "icmp"
        return self.binary(f"{kind} {predicate}", other, "i1")

    def select(self, a: "Value | float", b: "Value | float") -> "Value":
        """`a` where this is true, and `b` elsewhere."""
        model = a if isinstance(a, Value) else b
        assert isinstance(model, Value)
        return model.then(f"select {self}, {model.like(a)}, {model.like(b)}")

    def shuffle(self, other: "Value", order: Sequence[int]) -> "Value":
        mask = self.code.vector(order, "i32")
        return self.code.value(f"shufflevector {self}, {other}, {mask}", self.element, len(order))

    def splat(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        first = f"insertelement <1 x {self.element}> poison, {self}, i32 0"
        one = self.code.value(first, self.element, 1)
        return one.shuffle(one, [0] * lanes)

    def lane(self, index: int) -> "Value":
        return self.code.value(f"extractelement {self}, i32 {index}", self.element)

    def moved(self, element: str, by: "Value | int") -> "Value":
        """A pointer plus `by` elements; a vector of steps gives a vector of pointers."""
        step = self.code.literal(by) if isinstance(by, int) else by
        if step.name == "0":
            return self
        return self.code.value(f"getelementptr {element}, {self}, {step}", "ptr", step.lanes)

    def load(self, element: str, lanes: int = 0) -> "Value":
        kind = Value(self.code, element, lanes, "").type
        return self.code.value(f"load {kind}, {self}, align 1", element, lanes)

    def store(self, value: "Value") -> None:
        self.code.line(f"store {value}, {self}, align 1")

    def _arithmetic(self, name: str, other: "Value | float") -> "Value":
        return self.binary("f" * self.is_float + name, other)

    def __add__(self, other: "Value | float") -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.binary("fdiv" if self.is_float else "sdiv", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __lt__(self, other: "Value | float") -> "Value":
        return self.compare("olt" if self.is_float else "slt", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.like(other) < self

    def equals(self, other: "Value | float") -> "Value":
        return self.compare("oeq" if self.is_float else "eq", other)

    def __and__(self, other: "Value | float") -> "Value":
        return self.binary("and", other)

    def __or__(self, other: "Value | float") -> "Value":
        return self.binary("or", other)

    def __invert__(self) -> "Value":
        return self.binary("xor", True)


class Variable:
    """A value that changes. It is written as memory, and LLVM moves it to registers."""

    def __init__(self, first: Value) -> None:
        self._first = first
        self.address = first.code.stack(first.type)
        self.set(first)

    def get(self) -> Value:
        return self.address.load(self._first.element, self._first.lanes)

    def set(self, value: Value | float) -> None:
        self.address.store(self._first.like(value))


class Code:
    """The body of one function. Registers are numbered, so equal code has equal text."""

    def __init__(self, *parameters: str) -> None:
        self._numbers = itertools.count()
        self.parameters = [Value(self, kind, 0, f"%p{i}") for i, kind in enumerate(parameters)]
        self._entry: list[str] = []
        self._lines: list[str] = []

    def text(self, result: Value | None = None) -> str:
        """What follows the function's name in its definition."""
        body = "\n".join([*self._entry, *self._lines, f"ret {result or 'void'}"])
        return f"({', '.join(map(str, self.parameters))}) #0 {{\n{body}\n}}"

    def line(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str, element: str, lanes: int = 0) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, element, lanes, name)

    def literal(self, number: float, element: str = "i64", lanes: int = 0) -> Value:
        if element in ("float", "double"):
            rounded = np.float32(number) if element == "float" else number
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            text = ("false", "true")[bool(number)] if element == "i1" else str(int(number))
        return Value(self, element, lanes, f"splat ({element} {text})" if lanes else text)

    def vector(self, numbers: Sequence[int], element: str = "i64") -> Value:
        items = ", ".join(f"{element} {int(number)}" for number in numbers)
        return Value(self, element, len(numbers), f"<{items}>")

    def symbol(self, name: str) -> Value:
        return Value(self, "ptr", 0, f"@{name}")

    def stack(self, kind: str, count: int = 1) -> Value:
        """The address of `count` values that last as long as the call."""
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = alloca [{count} x {kind}], align 64")
        return Value(self, "ptr", 0, name)

    def call(self, function: Value, *arguments: Value, returns: str = "void") -> Value:
        text = f"call {returns} {function.name}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.value(text, returns)
        self.line(text)
        return function

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def enter(self, label: str) -> None:
        """Goes on in the block `label`."""
        self.line(f"br label %{label}\n{label}:")

    def jump(self, label: str, condition: Value | None = None) -> None:
        rest = self.label()
        condition = condition or self.literal(True, "i1")
        self.line(f"br {condition}, label %{label}, label %{rest}\n{rest}:")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        end = self.label()
        self.jump(end, ~condition)
        yield
        self.enter(end)

    @contextlib.contextmanager
    def loop(self, end: Value | int, begin: Value | int = 0) -> Iterator[Value]:
        """Counts from `begin` to below `end`. The body runs at least once."""
        first = self.literal(begin) if isinstance(begin, int) else begin
        if isinstance(begin, int) and end == begin + 1:
            yield first
            return
        counter, top = Variable(first), self.label()
        self.enter(top)
        index = counter.get()
        yield index
        following = index.binary("add nsw", 1)
        counter.set(following)
        self.jump(top, following < end)
