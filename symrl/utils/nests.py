"""Dicts and tuples of arrays. Anything else, a list included, is a leaf."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from symrl.utils.types import Observation

Path = tuple[Hashable, ...]
_BRANCHES = (dict, tuple, Mapping)


def leaves(nest: object, path: Path = ()) -> list[tuple[Path, Any]]:
    """Every leaf with the keys and indices that lead to it, in the nest's own order."""
    if type(nest) is np.ndarray or not isinstance(nest, _BRANCHES):
        return [(path, nest)]
    items = nest.items() if isinstance(nest, (dict, Mapping)) else enumerate(nest)
    found: list[tuple[Path, object]] = []
    for key, child in items:
        if type(child) is np.ndarray:
            found.append(((*path, key), child))
        else:
            found += leaves(child, (*path, key))
    return found


def flatten(nest: object) -> list[Any]:
    """The leaves alone."""
    if type(nest) is np.ndarray or not isinstance(nest, _BRANCHES):
        return [nest]
    found: list[object] = []
    for child in nest if isinstance(nest, tuple) else nest.values():
        found += [child] if type(child) is np.ndarray else flatten(child)
    return found


def rebuild(template: object, values: Iterable[object]) -> Any:
    """A nest shaped like `template` that holds `values`, taken in the order of `leaves`."""
    return _rebuild(template, iter(values))


def _rebuild(template: object, values: Iterator[object]) -> object:
    if template is None:  # the usual leaf, which spares the slow test for a Mapping
        return next(values)
    if isinstance(template, tuple):
        return tuple([_rebuild(child, values) for child in template])
    if isinstance(template, (dict, Mapping)):
        return {key: _rebuild(child, values) for key, child in template.items()}
    return next(values)


def apply(function: Callable[[Any], object], nest: object) -> Any:
    """The nest with `function` applied to each leaf."""
    if type(nest) is np.ndarray or not isinstance(nest, _BRANCHES):
        return function(nest)
    if isinstance(nest, tuple):
        return tuple([apply(function, child) for child in nest])
    return {
        k: function(x) if type(x) is np.ndarray else apply(function, x) for k, x in nest.items()
    }


def pick(nest: Any, path: Path) -> Any:
    """The leaf at `path`."""
    for key in path:
        nest = nest[key]
    return nest


def stack(rows: Sequence[object]) -> Any:
    """Nests of one structure as a single nest whose leaves have a new first axis."""
    if type(rows[0]) is np.ndarray:
        return np.array(rows)
    paths = [path for path, _ in leaves(rows[0])]
    return rebuild(rows[0], [np.array([pick(row, path) for row in rows]) for path in paths])


def concatenate(parts: Sequence[object]) -> Any:
    """Nests of one structure as a single nest whose leaves are joined along their first axis."""
    paths = [path for path, _ in leaves(parts[0])]
    return rebuild(parts[0], [np.concatenate([pick(x, path) for x in parts]) for path in paths])


def unstack(nest: object) -> list[Observation]:
    """The inverse of `stack`."""
    if type(nest) is np.ndarray:
        return list(nest)
    columns = [leaf for _, leaf in leaves(nest)]
    return [rebuild(nest, row) for row in zip(*columns, strict=True)]


def label(path: Path) -> str:
    """A path as text, such as `obs/goal/0`."""
    return "/".join(map(str, path))
