"""What a checkpoint holds of an agent. `loading` is the way back."""

from typing import Protocol, cast

from symrl.agents.blueprint import Blueprint
from symrl.agents.loading import Loadable
from symrl.basics.types import State, Stateful
from symrl.configs import AgentConfig
from symrl.storage import classes
from symrl.storage.space_records import space_to_record


class Saveable(Loadable, Protocol):
    config: AgentConfig


def content(agent: Saveable, blueprint: Blueprint, replay: bool) -> State:
    inventory, source, kind = blueprint.inventory, blueprint.source, type(agent)
    inventory.require_own_class()
    agent.config = inventory.scheduled_rates.overruled(agent.config)
    recipes, has_replay = inventory.recipes(agent), replay and hasattr(agent.replay, "get_state")
    return inventory.get_state(agent) | {
        "agent": next(base for base in kind.__mro__ if classes.is_built_in(base)).__name__,
        "class": kind.__name__,
        "home": classes.name_of(kind),
        "config": agent.config.record(),
        "env": source.origin,
        "observation_space": space_to_record(source.spec.observation_space),
        "action_space": space_to_record(source.spec.action_space),
        "recipes": recipes,
        "frozen_policy": None if recipes["policy"]["part"] else agent.policy.frozen(),
        "wrappers": [x if isinstance(x, str) else None for x in source.wrappers],
        "widens_networks": blueprint.widens_networks,
        "omits_replay": not replay,
        "replay": cast(Stateful, agent.replay).get_state() if has_replay else None,
        "updates": agent.updates,
    }
