"""Compiled code cannot raise, so a graph states conditions, and a call reports the first to fail.

A graph states one with `tf.debugging.Assert(holds, [message])`, or by using an operation for which
TensorFlow can raise. `rules` has those, and `rewriting` makes one more output of them all, the
status: 0, or else the number of the first that failed. Every back end runs that same graph.
"""

from collections.abc import Sequence

from symrl.errors import ConditionError


def failure(what: str, messages: Sequence[str], status: int, step: int | None) -> ConditionError:
    """The error for a status that is not 0."""
    return _error(what, messages[status - 1], step)


def refusal(what: str, message: str, step: int | None = None) -> ConditionError:
    """The same error where TensorFlow runs the operations and raises by itself, with `message`."""
    return _error(what, cause_in(message), step)


def cause_in(message: str) -> str:
    """That of TensorFlow's error, which for a graph begins with Python's stack."""
    return " ".join(message.strip().rpartition("\n\n")[2].split())


def _error(what: str, cause: str, step: int | None) -> ConditionError:
    where = "" if step is None else f" in step {step} of its block, counting from 0"
    error = ConditionError(f"{what} failed{where}, and changed nothing: {cause.rstrip('.')}.")
    error.step = step
    return error
