"""Every error that symrl raises on purpose."""


class SymrlError(Exception):
    """The base of every error that symrl raises on purpose."""


class InvalidInputError(SymrlError, ValueError):
    """An argument, an option or a value from the environment cannot be used."""


class ConditionError(InvalidInputError):
    """Compiled code met a bad index, an integer division by zero or a failed assertion.

    The call changed nothing. `step` says where in a block of steps it happened, counting from 0.
    """

    step: int | None = None


class UsageError(SymrlError, RuntimeError):
    """A call came at a time or place where it cannot work."""


class DivergenceError(SymrlError, FloatingPointError):
    """An update gave NaN or infinity. It was discarded, so the last finite weights remain."""


class StorageError(SymrlError, OSError):
    """A path cannot be read or written."""


class CheckpointError(StorageError, ValueError):
    """A checkpoint is missing, damaged, foreign or too new, or does not fit its new home."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not those that were written."""


class MissingCodeError(CheckpointError):
    """A checkpoint needs a network or a class of the user's, which a file cannot hold."""


class WorkerError(SymrlError, RuntimeError):
    """A remote worker's environment raised an error, or the worker cannot be kept alive."""


class MissingExtraError(SymrlError, ImportError):
    """An optional dependency is not installed."""
