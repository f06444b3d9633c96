"""Turns the state in a checkpoint of an earlier format into that of the present one.

A script's parts and a user's wrappers can lie anywhere in a state, so each rule knows its dicts by
their keys. A user's own dict may look alike, so none takes away what that could need.
"""

from collections.abc import Callable

import numpy as np

from symrl.basics.types import State

VERSION = 2


def upgraded(state: State, version: int) -> State:
    for rules in _RULES[version - 1 :]:
        state = _applied(rules, {"": state})[""]
    return state


def _applied(rules: list[Callable[[State], State]], state: State) -> State:
    def within(value: object) -> object:
        if isinstance(value, list):
            return [*map(within, value)]
        return _applied(rules, value) if isinstance(value, dict) else value

    state = {key: within(value) for key, value in state.items()}
    for rule in rules:
        state = rule(state)
    return state


def _counted_streams(state: State) -> State:
    """Draws follow from a seed and a count. Format 1 had a generator for each place."""
    match state:
        case {"seed": int(seed), "generators": list(), **rest} if not rest:
            return {"seed": seed, "count": 0}
        case {"count": int(count), "streams": {"seed": int(seed), "count": 0}, **rest} if not rest:
            return {"seed": seed, "count": count}
        case {"generator": {"bit_generator": "PCG64", "state": {"state": int(seed)}} as old}:
            return state | {"generator": old | {"seed": seed % 2**63, "count": 0}}
    return state


def _normalizer_without_a_queue(state: State) -> State:
    """Observations enter at once. The networks see those that waited from the next one on."""
    if state.keys() != {"count", "mean", "variance", "waiting"}:
        return state
    count, mean, variance, rows = (state[key] for key in ("count", "mean", "variance", "waiting"))
    if len(rows):
        share, shift = len(rows) / (count + len(rows)), rows.mean(axis=0) - mean
        mean = mean + share * shift
        variance = (1 - share) * (variance + share * shift**2) + share * rows.var(axis=0)
    merged = {"count": count + len(rows), "mean": mean, "variance": variance}
    applied = np.stack([state["mean"], state["variance"]])
    return merged | {"applied": applied, "strays": np.zeros_like(mean), "first": rows[:0]}


def _numeric_progress(state: State) -> State:
    if {"steps_in_block", "updates_due"} <= state.keys() and state.get("refilled") is None:
        return state | {"refilled": -1}
    return state


_RULES: list[list[Callable[[State], State]]] = [
    [_counted_streams, _normalizer_without_a_queue, _numeric_progress]
]
