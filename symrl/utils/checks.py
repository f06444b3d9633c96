"""Checks of arguments. Each returns the value in its plain form, or raises and names the cause."""

import importlib
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike

from symrl.errors import InvalidInputError, MissingExtraError
from symrl.utils import spelling


def number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> float:
    """A finite real number within the given limits."""
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value.item()
    if (
        _is_finite_real(value)
        and (at_least is None or value >= at_least)
        and (above is None or value > above)
        and (at_most is None or value <= at_most)
        and (below is None or value < below)
    ):
        return float(value)
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{k} {limit:g}" for k, limit in limits.items() if limit is not None)
    wanted = f" that is {wanted}" if wanted else ""
    raise InvalidInputError(f"{name} must be a finite number{wanted}, got {value!r}.")


def integer(name: str, value: Any, *, at_least: int | None = 1, at_most: int | None = None) -> int:
    """A whole number within the given limits; `1e6` counts as one."""
    if not (_is_finite_real(value) and value == int(value)):
        wanted = "" if at_least is None else f" of at least {at_least}"
    elif at_least is not None and value < at_least:
        wanted = f" of at least {at_least}"
    elif at_most is not None and value > at_most:
        wanted = f" of at most {at_most:,}"
    else:
        return int(value)
    raise InvalidInputError(f"{name} must be a whole number{wanted}, got {value!r}.")


def _is_finite_real(value: Any) -> bool:
    return (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and abs(float(value)) < math.inf
    )


def flag(name: str, value: object) -> bool:
    """True or False; text such as "no" would otherwise count as true."""
    if isinstance(value, bool | np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise InvalidInputError(f"{name} must be True or False, got {value!r}.")


def choice(name: str, value: object, options: Iterable[str]) -> str:
    """One of `options`, in any letter case and with `-` for `_`."""
    spellings = {spelling.fold(option): option for option in options}
    if isinstance(value, str) and spelling.fold(value) in spellings:
        return spellings[spelling.fold(value)]
    raise unknown(name, value, spellings.values())


def unknown(kind: str, value: object, known: Iterable[str]) -> InvalidInputError:
    """The error for a name that is not among `known`; it points to the nearest one."""
    known = list(known)
    nearest = spelling.nearest(str(value), known)
    hint = f" Did you mean {nearest!r}?" if nearest else ""
    return InvalidInputError(f"Unknown {kind} {value!r}.{hint} Choose from: {', '.join(known)}.")


def names(name: str, value: object) -> tuple[str, ...]:
    """Texts, sorted and each once. One text alone is one name."""
    items = value if isinstance(value, list | tuple | set | frozenset | None) else [value]
    if not all(isinstance(item, str) for item in items or ()):
        raise InvalidInputError(f"{name} must be a tuple of names, got {value!r:.80}.")
    return tuple(sorted({str(item) for item in items or ()}))


def widths(name: str, value: Any) -> tuple[int, ...]:
    """The widths of hidden layers; a bare number means one layer."""
    if not isinstance(value, Sequence | np.ndarray) or isinstance(value, str):
        value = [value]
    if len(value) > 1000:
        raise InvalidInputError(f"{name} may have at most 1,000 layers, got {len(value):,}.")
    return tuple(integer(f"Each width in {name}", width, at_most=2**30) for width in value)


def float_type(value: object) -> np.dtype:
    """float32 or float64, given by name, as a NumPy type or as a TensorFlow type."""
    name = getattr(value, "name", None) or getattr(value, "__name__", value)
    return np.dtype(choice("dtype", "float64" if name == "float" else name, ("float32", "float64")))


def array(name: str, value: object, dtype: DTypeLike | None = None) -> np.ndarray:
    """A numeric array, copied only where `dtype` or the form of `value` requires it."""
    try:
        result = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"{name} must be an array of numbers: {error}") from None
    if result.dtype.kind not in "biuf":
        raise InvalidInputError(f"{name} must be an array of numbers, got {value!r:.80}.")
    if dtype is None or np.dtype(dtype).kind == "f":
        return result if dtype is None else result.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        converted = result.astype(dtype, copy=False)
    if not (converted == result).all():
        raise InvalidInputError(f"{name} must hold {np.dtype(dtype)} values, got {value!s:.80}.")
    return converted


def all_finite(values: np.ndarray) -> bool:
    """Whether no element is NaN or infinite. Quick, because it runs on every observation."""
    if values.dtype.kind != "f":
        return True
    if values.ndim == 1 and len(values) <= 32 and math.isfinite(sum(values.tolist())):
        return True
    return b"\0" not in np.isfinite(values).tobytes()


def finite(name: str, value: object, dtype: DTypeLike | None = None) -> np.ndarray:
    """As `array`, without NaN or infinity."""
    result = array(name, value, dtype)
    if not all_finite(result):
        raise InvalidInputError(f"{name} must be finite, but holds NaN or infinity.")
    return result


def fits_in_memory(what: str, size: float, way_out: str) -> None:
    """Refuses `size` bytes if that is more than the machine, or this process's container, has."""
    if size < 2**28:
        return
    total = min([psutil.virtual_memory().total, *container_limits()])
    if size > total:
        raise InvalidInputError(
            f"{what} needs {size / 2**30:,.1f} GiB, but this machine has "
            f"{total / 2**30:.1f} GiB of memory. {way_out}"
        )


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's cgroup and its ancestors, in either version."""
    groups = {"", *re.findall(r"^\d+:(?:memory)?:/(.+)$", _text(root / "proc/self/cgroup"), re.M)}
    for folder in {above for group in groups for above in (Path(group), *Path(group).parents)}:
        for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
            if (text := _text(root / "sys/fs/cgroup" / file).strip()).isdigit():
                yield int(text)


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def optional_module(name: str, *, extra: str) -> ModuleType:
    """Imports a dependency that one of symrl's extras provides."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {name.partition('.')[0]}, which could not be imported ({error}). "
            f'Install it with: pip install "symrl[{extra}]"'
        ) from error
