"""The ranges that a search draws its settings from."""

from collections.abc import Sequence
from dataclasses import dataclass

from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.spelling import number

KINDS = ("uniform", "log", "int", "choice")


@dataclass(frozen=True)
class Range:
    """`values` are its two ends, or the choices."""

    kind: str
    values: list[object]

    @classmethod
    def of(cls, name: str, given: object) -> "Range":
        """From a kind and its values, such as `("log", 1e-4, 1e-2)`."""
        if not isinstance(given, list | tuple) or len(given) < 3:
            raise InvalidInputError(
                f"The range of {name} needs one of {', '.join(KINDS)}, and then its two ends or at "
                f"least two choices; got {given!r:.80}."
            )
        kind = checks.choice(f"kind of range for {name}", given[0], KINDS)
        return cls(kind, [*given[1:]] if kind == "choice" else _ends(name, kind, given[1:]))

    def value(self, drawn: float) -> object:
        """A choice is drawn as its place."""
        return self.values[int(drawn)] if self.kind == "choice" else drawn


def _ends(name: str, kind: str, given: Sequence[object]) -> list[object]:
    what = f"Each end of the {kind} range of {name}"
    ends = [
        checks.integer(what, end, at_least=None, at_most=2**53)
        if kind == "int"
        else checks.number(what, end, above=0 if kind == "log" else None)
        for end in map(number, given)
    ]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise InvalidInputError(f"The range of {name} needs two ends, the lower first; got {ends}.")
    return [*ends]
