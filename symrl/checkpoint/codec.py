"""Between a state and JSON, with its arrays set aside. All that is saved passes through here."""

import collections
import json
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np

from symrl.errors import InvalidInputError
from symrl.utils import recipes

_RESERVED = {"$array", "$dict", "$kind"}
_KINDS: dict[str, Callable[..., object]] = {
    kind.__name__: kind for kind in (tuple, set, frozenset, dict, collections.deque)
} | {"path": pathlib.Path, "float32": np.float32}
_BULK_BYTES = 2**14
_MANY = 1000  # files in a folder, or keys in a dict


def encode(state: object) -> tuple[object, list[np.ndarray]]:
    """The outline of a state, and the arrays that it names. Long lists and texts are arrays too."""
    arrays: list[np.ndarray] = []
    return _outline(_encode(state, arrays), arrays), arrays


def is_data(value: object) -> bool:
    """Whether it can be saved, and would come back as the same kind of thing."""
    if isinstance(value, int | float | str | np.number | np.bool_ | pathlib.PurePath | None):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    is_known = type(value) is list or type(value) in _KINDS.values()
    return is_known and all(map(is_data, _items(value)))


def decode(value: Any, array: Callable[[int], np.ndarray]) -> Any:
    if isinstance(value, list):
        return [decode(item, array) for item in value]
    if not isinstance(value, dict):
        return value
    match value:
        case {"$array": int(number), "holds": "json"}:
            return decode(json.loads(array(number).tobytes()), array)
        case {"$array": int(number)}:
            return array(number)
        case {"$array": recipe}:
            return recipes.build_array(recipe)
        case {"$kind": kind, "items": items, **options}:
            return _KINDS[kind](decode(items, array), **options)
    return {key: decode(item, array) for key, item in value.get("$dict", value).items()}


def _items(container: object) -> Iterable[object]:
    return container.items() if isinstance(container, Mapping) else cast(list[object], container)


def _encode(value: object, arrays: list[np.ndarray]) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if len(arrays) >= _MANY and value.nbytes < _BULK_BYTES:  # too many for a file each
            return {"$array": recipes.describe_array(value)}
        arrays.append(value)
        return {"$array": len(arrays) - 1}
    if isinstance(value, np.float32):  # sums with it round as those with a float do not
        return {"$kind": "float32", "items": value.item()}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, pathlib.PurePath):
        return {"$kind": "path", "items": str(value)}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        encoded = {key: _encode(item, arrays) for key, item in value.items()}
        return {"$dict": encoded} if _RESERVED & encoded.keys() else encoded
    for name, kind in _KINDS.items():
        if isinstance(value, cast(type, kind)):
            limit = {"maxlen": value.maxlen} if isinstance(value, collections.deque) else {}
            return {"$kind": name, "items": _encode([*_items(value)], arrays)} | limit
    raise InvalidInputError(
        f"A checkpoint holds numeric arrays, numbers, text, lists and dicts, but not {value!r:.80}."
    )


def _outline(encoded: object, arrays: list[np.ndarray]) -> object:
    if isinstance(encoded, dict) and len(encoded) < _MANY and not _RESERVED & encoded.keys():
        return {key: _outline(item, arrays) for key, item in encoded.items()}
    if len(text := json.dumps(encoded).encode()) < _BULK_BYTES:
        return encoded
    arrays.append(np.frombuffer(text, np.uint8))
    return {"$array": len(arrays) - 1, "holds": "json"}
