"""What an agent is built from: its options, settled with the parts that the user gave."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from symrl.agents.base.state_registry import Registry
from symrl.configs import (
    CONFIGS,
    CONTINUOUS,
    IMAGES,
    MEMORY,
    ONLY_IMAGES,
    OWN_UPDATE,
    AgentConfig,
    OnPolicyConfig,
)
from symrl.critics import CategoricalQ, QuantileQ
from symrl.envs.sources import EnvSource
from symrl.envs.statistics import OPTIONS, REWARDS, idle_statistics
from symrl.errors import InvalidInputError, UsageError
from symrl.parts.observing import ObservingPart
from symrl.parts.view import visible_space
from symrl.policies import CategoricalMLPPolicy, StochasticPolicy
from symrl.utils.images import image_leaves
from symrl.utils.schedules import Schedule
from symrl.utils.spaces import EnvSpec, ObservationFormat
from symrl.utils.types import State


@dataclass
class Setup:
    source: EnvSource
    config: AgentConfig
    stated: set[str]
    """The options that the user gave just now."""
    parts: dict[str, Any] = field(default_factory=dict)
    recipes: dict[str, State] = field(default_factory=dict)
    """What a checkpoint knows of the parts that `build` did not make."""
    is_loading: bool = False
    registry: Registry = field(default_factory=Registry)
    statistics: list[State] = field(default_factory=list)
    """Those that the environments' wrappers begin with."""
    widens_networks: bool = True
    """Whether `critic_hidden` reaches a critic from `builder.network`, as it did not in 0.2."""

    earlier_updates: int = 0
    """Those of a checkpoint, if it was loaded in a way that may put off the next one."""
    read: set[str] = field(default_factory=set)
    """The options that the building has read."""
    idle: set[str] = field(default_factory=set)
    """Those that `build` has found to have no effect."""

    def refuse_unused(self, agent: str) -> None:
        """Of symrl's options that only `build` can honour."""
        own = {name for kind in CONFIGS.values() for name in kind.options()}
        for name, option in self.config.options().items():
            is_for_build = name in own and (option.fixed or name.endswith("_lr"))
            is_chosen = name in self.stated and getattr(self.config, name) != option.default
            is_unused = name in self.idle or (is_for_build and name not in self.read)
            if is_unused and is_chosen and not self.is_loading:
                raise InvalidInputError(f"This {agent} has no use for {name}. Leave it out.")

    def require_changeable(self, old: AgentConfig, new: AgentConfig) -> None:
        for name, option in old.options().items():
            if (option.fixed or name in self.read) and getattr(new, name) != getattr(old, name):
                raise UsageError(
                    f"The agent was built with its {name}, so a new config would not change that. "
                    f"Pass {name}= to symrl.load, or make a new agent."
                )


def replace_wrappers(setup: Setup) -> None:
    """Lets the agent's normalisers do the work of Gymnasium's wrappers, wherever they can."""
    networks = [x for x in setup.parts.values() if isinstance(x, ObservingPart)]
    is_fixed = any(part.has_parameters and part.normalizer is None for part in networks)
    for state in idle_statistics(setup.source):
        if (kind := state["wrapper"]) == REWARDS or not is_fixed:
            option: State = {OPTIONS[kind]: True}
            setup.config = dataclasses.replace(setup.config, **option)
            setup.statistics.append(state)


def settle(
    kind: type[AgentConfig],
    options: Mapping[str, Any],
    source: EnvSource,
    parts: Mapping[str, Any],
    has_own_update: bool = False,
) -> AgentConfig:
    """The config, in which the environment and the given parts fill in what the user left out."""
    facts: dict[str, tuple[object, str]] = {}
    own_rates: list[str] = []
    has_critic_widths = (
        options.get("critic_hidden", getattr(kind, "critic_hidden", None)) is not None
    )
    if source.fixed_count is not None and not options.get("workers"):
        facts["n_envs"] = source.fixed_count, "the environment (pass an id or a function for more)"
    for name in ("critic", "policy"):
        part = parts.get(name)
        if not isinstance(part, ObservingPart):
            continue
        widths = "critic_hidden" if name == "critic" and has_critic_widths else "hidden"
        if part.hidden is not None and widths in options:
            facts[f"{widths} of {name}"] = part.hidden, f"the {name}"
        if name == "critic":  # a given one has its own constraints, or none
            facts["unit_weights"] = False, "the critic"
            if isinstance(part, CategoricalQ) or "atoms" in options:
                facts["atoms"] = getattr(part, "atoms", None), "the critic"
            if "quantiles" in options or isinstance(part, QuantileQ):
                facts["quantiles"] = getattr(part, "quantiles", None), "the critic"
        if name == "critic" and part.layer_norm is not None:
            facts["layer_norm"] = part.layer_norm, "the critic"
            facts["batch_norm"] = part.batch_norm, "the critic"
            if isinstance(part.activation, str) or "critic_activation" in options:
                facts["critic_activation"] = part.activation, "the critic"
        if name == "policy" and isinstance(part, StochasticPolicy):
            for setting in {"memory", "memory_size", "initial_std"}.intersection(options):
                if issubclass(kind, OnPolicyConfig):  # PGPE's initial_std is its search's
                    facts[setting] = getattr(part, setting, None), "the policy"
        if name == "policy" and part.ignore:
            facts["critic_only"] = part.ignore, "the policy"
        if name == "policy" and options.get("activation") is not None:
            facts["activation"] = None if part.hidden is None else part.activation, "the policy"
        if part.normalizer is not None:
            facts["normalize_observations"] = True, f"the {name}"
        elif part.has_parameters:
            facts.setdefault("normalize_observations", (False, f"the {name}"))
        if isinstance(part, CategoricalMLPPolicy):
            facts["dueling"] = part.dueling, "the policy"
        if getattr(part, "masked", False):
            facts["action_masks"] = True, "the policy"
        if isinstance(part, StochasticPolicy) and part.surrogate != "ratio":
            facts["surrogate"] = part.surrogate, "the policy"
        if part.updater is not None:
            if name == "policy":
                facts["max_grad_norm"] = part.updater.clip_norm, "the policy's updater"
            rate = getattr(part.updater.optimizer, "learning_rate", None)
            if isinstance(rate, float) or f"{name}_lr" in options:
                facts[f"{name}_lr"] = rate, f"the {name}'s updater"
            else:
                own_rates.append(f"{name}_lr")
    if "replay" in parts:
        facts |= {k: (value, "the replay") for k, value in replay_options(parts["replay"]).items()}
    if "noise" in parts and ("exploration_noise" in options or hasattr(parts["noise"], "sigma")):
        facts["exploration_noise"] = getattr(parts["noise"], "sigma", None), "the noise"

    known = kind.options()
    implied = {name: value for name, (value, _) in facts.items() if name in known}
    if "policy" in parts or "critic" in parts:  # their inputs change only on request
        implied.setdefault("normalize_observations", False)
    if "policy" in parts and "saturation_penalty" in known:  # it gets the critic's gradient alone
        implied["saturation_penalty"] = 0
    if options.get("atoms") and "critic" not in parts:  # its values must fit between the atoms
        implied["normalize_rewards"] = True
    cases = _cases(kind.from_keywords(implied | dict(options)), source.spec, parts)
    cases += [OWN_UPDATE] if has_own_update else []
    config = kind.from_keywords(kind.suited(cases) | implied | dict(options))
    # A default schedule must not overwrite a part's own.
    constants: State = {
        k: x.start for k in own_rates if isinstance(x := getattr(config, k, 0), Schedule)
    }
    config = dataclasses.replace(config, **constants)
    for key, (value, owner) in facts.items():
        name = key.partition(" ")[0]
        if name in options and getattr(config, name) != value:
            raise InvalidInputError(
                f"{name}={options[name]!r} contradicts {owner}, which has {value!r}. "
                f"Leave {name} out."
            )
    return config


def _cases(config: AgentConfig, spec: EnvSpec, parts: Mapping[str, Any]) -> list[str]:
    """What is special about the task, as far as defaults depend on it."""
    policy, space = parts.get("policy"), spec.observation_space
    seen = visible_space(space, getattr(config, "critic_only", ()))
    images = image_leaves(seen, config.encoder) if policy is None else getattr(policy, "images", ())
    is_recurrent = isinstance(policy, ObservingPart) and policy.graph.state_size
    found = {
        CONTINUOUS: any(x.is_float for x in ObservationFormat(spec.action_space).fields),
        MEMORY: is_recurrent or getattr(config, "memory", None),
        IMAGES: images,
        ONLY_IMAGES: len(images) == len(ObservationFormat(space).fields),
    }
    return [case for case, holds in found.items() if holds]


def warn_of_a_changed_policy(setup: Setup) -> None:
    config, parts, name = setup.config, setup.parts, "normalize_observations"
    suited = config.suited(_cases(config, setup.source.spec, parts))
    is_lost = suited.get(name, config.options()[name].default) and not getattr(config, name)
    if is_lost and "critic" in parts and "policy" not in parts and name not in setup.stated:
        warnings.warn(
            "This critic has no normaliser, so the policy has none either, unlike by default. "
            f"Pass {name}=True to give both one, or False if that is meant.",
            stacklevel=3,
        )


def replay_options(replay: object) -> dict[str, object]:
    """The options that a given replay settles. A foreign one may mean anything by these names."""
    capacity, recency = (getattr(replay, name, None) for name in ("capacity", "recency"))
    options: dict[str, object] = {"replay_recency": recency if isinstance(recency, Real) else 0.0}
    priority = getattr(replay, "priority", None)
    options["replay_priority"] = priority if isinstance(priority, Real) else 0.0
    return options | ({"replay_capacity": capacity} if isinstance(capacity, Real) else {})
