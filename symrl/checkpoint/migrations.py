"""All that is known of earlier formats: how to turn their states into the present one.

A script's parts and a user's wrappers can lie anywhere in a state, so each rule knows its dicts by
their keys. A user's own dict may look alike, so none takes away what that could need.
"""

from collections.abc import Container
from pathlib import Path

import numpy as np

from symrl.utils.types import State

VERSION = 2
_FORMER_OPTIONS: State = {
    "encoder": "flat",
    "worker_timeout": None,
    "backend": "xla",
    "replay_recency": 0.0,
    "guided_updates": 0,
    "averaged_updates": 0,
    "critic_activation": "relu",
    "saturation_penalty": 0.0,
    "saturation_limit": 0.0,
}
"""How agents behaved before they had these options."""
_ADDED_KEYS: list[tuple[set[str], State]] = [
    ({"executor", "updater", "normalizer"}, {"is_inferred": False, "unfrozen_names": None}),
    (
        {"identity", "overshoot"},
        {
            "offline": {"steps": 0, "episodes": 0, "seconds": 0.0},
            "statistics": [],
            "settings": {},
            "members": [],
        },
    ),
    (
        {"episodes", "actions", "obs"},
        {
            "is_abandoned": True,
            "statistics": [],
            "start": [],
            "total_reward": None,
            "fingerprint": {},
            "episode": None,
        },
    ),
    ({"wrapper", "mean", "var"}, {"is_idle": False}),
    ({"steps", "open_episodes"}, {"hindsight": None}),
    ({"structure", "link"}, {"extras": {}, "frames": []}),
    ({"next_obs", "is_last", "worker"}, {"extras": {}}),
    ({"infos", "which"}, {"seen": []}),
]
"""The keys by which a kind of dict is known, and what format 1 meant by leaving others out."""


def upgraded(state: State, version: int, path: Path) -> State:
    """The state of the checkpoint at `path`, in the present format."""
    if version == 1:
        state = _from_format_1(state)
        state = _whole_agent(state, path) if {"agent", "class", "parts"} <= state.keys() else state
    return state


def with_former_options(config: State, options: Container[str]) -> State:
    """A config from a checkpoint or from a run's record, with the `options` added since."""
    return {name: value for name, value in _FORMER_OPTIONS.items() if name in options} | config


def scored_wrapped_rewards(options: Container[str]) -> bool:
    """Whether a run or a sweep with these stored options took its returns outside all wrappers.

    Releases up to 0.2 did, and they lacked this option.
    """
    return "eval_in_place" not in options


def _from_format_1(state: State) -> State:
    def within(value: object) -> object:
        if isinstance(value, list):
            return [*map(within, value)]
        return _from_format_1(value) if isinstance(value, dict) else value

    state = {key: within(value) for key, value in state.items()}
    for keys, added in _ADDED_KEYS:
        state = added | state if keys <= state.keys() else state
    for rule in (_counted_draws, _unqueued_normalizer, _numeric_progress, _smoothing_with_its_past):
        state = rule(state)
    return state


def _whole_agent(state: State, path: Path) -> State:
    added: State = {
        "home": state["class"],
        "is_loose": "home" not in state,
        "wrappers": [],
        "made_by": None,
        "widens_networks": False,
        "omits_replay": path.name == "best",
        "frozen_policy": None,
        "attached": {},
        "attributes": {},
    }
    recipe = {"made": False, "updater": None, "grad_req": "write"}
    state = added | state | {"recipes": {k: recipe | x for k, x in state["recipes"].items()}}
    if "explorer" in (parts := state["parts"]):
        parts["explorer"] = {"is_primed": False} | parts["explorer"]
    return state | {"attributes": {"agent": {}} | state["attributes"]}


def _counted_draws(state: State) -> State:
    """Draws follow from a seed and a count. Format 1 had a generator for each place."""
    match state:
        case {"seed": int(seed), "generators": list(), **rest} if not rest:
            return {"seed": seed, "count": 0}
        case {"count": int(count), "streams": {"seed": int(seed), "count": 0}, **rest} if not rest:
            return {"seed": seed, "count": count}
        case {"generator": {"bit_generator": "PCG64", "state": {"state": int(seed)}} as old}:
            return state | {"generator": old | {"seed": seed % 2**63, "count": 0}}
    return state


def _unqueued_normalizer(state: State) -> State:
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


def _smoothing_with_its_past(state: State) -> State:
    """Held steps come with the rewards before them, for which an exponential average stands."""
    if not {"smoothing", "held"} <= state.keys():
        return state
    averages: list[State] = [
        {"worker": worker, "load": [], "steps": None, "earlier": np.asarray(average)[None]}
        for worker, average in state.get("averages", [])
    ]
    return state | {"held": [{"earlier": None} | part for part in state["held"]] + averages}
