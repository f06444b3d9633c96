"""Settings that hold for all TensorFlow code in a process, which only its owner may choose."""

import contextlib
import gc
import importlib.metadata
import os

_SERIAL_SCHEDULE = "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
# XLA ends the process on a flag that it does not know, so a release is listed once it is tested.
_RELEASES_WITH_SCHEDULER_FLAG = ("2.22.",)


def configure() -> None:
    """For a process that runs only symrl, before TensorFlow starts. The user's choices win."""
    # Importing TensorFlow makes millions of objects, few of which are garbage.
    gc.set_threshold(50_000)
    # On newer CPUs oneDNN's notice ignores the log level. Compiled steps do not use it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Waking a thread takes longer than a small network's kernel.
    given = os.environ.get("XLA_FLAGS", "").strip()
    is_file = given and not given.startswith("-")
    if has_scheduler_flag() and not is_file and "xla_cpu_scheduler_type" not in given:
        os.environ["XLA_FLAGS"] = f"{_SERIAL_SCHEDULE} {given}".strip()


def has_scheduler_flag() -> bool:
    for name in ("tensorflow", "tensorflow-cpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name).startswith(_RELEASES_WITH_SCHEDULER_FLAG)
    return False
