"""`TrainingEnvs`: a callback's way to the environments that train."""

from collections.abc import Callable

from symrl.envs.members import Members
from symrl.errors import UsageError
from symrl.training.step_lock import StepLock


class TrainingEnvs:
    """The environments that an agent trains in, wherever they run.

    A name means the attribute of the outermost wrapper that has it, or else the environment's. A
    `GraphEnv` or a batched simulator is one object for all copies, so it is called once and takes a
    value whole.
    """

    def __init__(
        self, members: Callable[[], Members], lock: StepLock, on_change: Callable[[], None]
    ) -> None:
        self._members, self._lock, self._on_change = members, lock, on_change

    def get_attr(self, name: str) -> tuple[object, ...]:
        """Returns the attribute `name` of each environment."""
        with self._lock:
            return (*self._members().get_attr(name),)

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[object, ...]:
        """Calls the method `name` of each with `args` and `kwargs`, and returns the results."""
        if name in ("reset", "step", "close"):
            raise UsageError(f"Only the training may call {name}, or it would lose its place.")
        with self._lock:
            results = self._members().call(name, args, kwargs)
            self._on_change()
            return (*results,)

    def set_attr(self, name: str, values: object) -> None:
        """Sets an attribute that the environments have. Evaluations and checkpoints follow it.

        Args:
            name: The attribute.
            values: One value for all, or a list or tuple with one for each.
        """
        with self._lock:
            self._members().set_attr(name, values)
            self._on_change()
