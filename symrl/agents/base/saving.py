"""What a checkpoint holds of an agent. `loading` is the way back."""

from typing import Protocol, cast

from symrl.agents.base.loading import Loadable
from symrl.agents.base.setup import Setup
from symrl.checkpoint import classes
from symrl.checkpoint.spaces import space_to_record
from symrl.configs import AgentConfig
from symrl.policies import Policy
from symrl.utils.types import State, Stateful


class Saveable(Loadable, Protocol):
    config: AgentConfig

    @property
    def greedy_policy(self) -> Policy: ...


def content(agent: Saveable, setup: Setup, replay: bool) -> State:
    registry, source, kind = setup.registry, setup.source, type(agent)
    registry.require_own_class()
    vars(agent)["config"] = registry.scheduled_rates.overruled(agent.config)
    recipes, has_replay = registry.recipes(agent), replay and hasattr(agent.replay, "get_state")
    return registry.get_state(agent) | {
        "agent": next(base for base in kind.__mro__ if classes.is_built_in(base)).__name__,
        "class": kind.__name__,
        "home": classes.name_of(kind),
        "config": agent.config.record(),
        "env": source.origin,
        "made_by": source.made_by,
        "observation_space": space_to_record(source.spec.observation_space),
        "action_space": space_to_record(source.spec.action_space),
        "recipes": recipes,
        "frozen_policy": None if recipes["policy"]["part"] else agent.greedy_policy.frozen(),
        "wrappers": [x if isinstance(x, str) else None for x in source.wrappers],
        "widens_networks": setup.widens_networks,
        "is_loose": False,
        "omits_replay": not replay,
        "replay": cast(Stateful, agent.replay).get_state() if has_replay else None,
        "updates": agent.updates,
    }
