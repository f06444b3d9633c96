"""Whether code is the user's, symrl's or a library's."""

import site
import sys
import sysconfig
import types
from pathlib import Path

OWN = str(Path(__file__).parents[1])
LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages())


def is_installed(kind: type) -> bool:
    """Whether the class is Python's, symrl's or a library's."""
    is_script = kind.__module__ == "__main__"  # which has no file in a notebook
    return not is_script and is_library_module(sys.modules.get(kind.__module__))


def is_users(kind: type) -> bool:
    return not kind.__module__.startswith(("symrl.", "tensorflow.", "keras.", "builtins"))


def is_library_module(value: object) -> bool:
    if not isinstance(value, types.ModuleType):
        return False
    return str(vars(value).get("__file__") or OWN).startswith((OWN, *LIBRARIES))
