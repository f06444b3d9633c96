"""`symrl.load`: rebuilds an agent from its checkpoint."""

import copy
import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from symrl import checkpoints, checks, files, recipes
from symrl.agents.agent import Agent
from symrl.agents.assembly import replay_options, resolve_config
from symrl.agents.ddpg import DDPG
from symrl.agents.penalty_ppo import PenaltyPPO
from symrl.agents.pgpe import PGPE
from symrl.agents.policy_gradient import PolicyGradient
from symrl.agents.ppo import PPO
from symrl.agents.sac import SAC
from symrl.agents.td3 import TD3
from symrl.configs import stored_options
from symrl.errors import CheckpointError, InvalidInputError
from symrl.experience.environments import EnvSource, keywords_of, names_a_module, require_spec
from symrl.parts import ObservationNormalizer, Part
from symrl.parts.observing import ObservingPart
from symrl.randomness import derive
from symrl.space_records import space_from_record
from symrl.spaces import EnvSpec
from symrl.training.runs import find_checkpoint

AGENTS: dict[str, type[Agent]] = {
    agent.__name__: agent for agent in (DDPG, TD3, SAC, PolicyGradient, PPO, PenaltyPPO, PGPE)
}

# These decide which arrays exist and what they mean, or are only where a learned value began.
_FIXED = (
    "hidden",
    "layer_norm",
    "critic_activation",
    "normalize_observations",
    "baseline",
    "covariance",
    "initial_std",
    "initial_temperature",
)
# These may have moved since the config was made, so an override counts even if it equals it.
_MOVING = {"policy_lr", "critic_lr", "temperature_lr", "penalty", "exploration_noise"}


def load(
    path: files.PathLike,
    *,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset: Iterable[str] = (),
    allow_import: bool = False,
    **options: Any,
) -> Any:
    """The agent in a checkpoint, or in the newest checkpoint of a run directory.

    Pass what a file cannot hold: `env`, unless it was made from an id, and any `policy`, `critic`,
    `replay` or `noise` that has code of yours. Other keywords override the config, to fine-tune,
    and `reset` names what to start afresh: "replay", "optimizer", "normalizer". An environment id
    of the form "module:Id" is used only with `allow_import`, since making it runs that module.
    """
    path = find_checkpoint(path)
    names: Any = () if reset is None else reset
    names = names if isinstance(names, list | tuple | set | frozenset) else [names]
    resets = {checks.choice("reset", name, ("replay", "optimizer", "normalizer")) for name in names}
    saved = checkpoints.read(path, "agent")
    with checkpoints.restoring(str(path)):
        if saved["agent"] not in AGENTS:
            raise CheckpointError(
                f"it holds a {saved['agent']!r:.80}, which is no agent of this symrl."
            )
        kind = AGENTS[saved["agent"]]
        if saved["class"] != saved["agent"]:
            warnings.warn(
                f"This was a {saved['class']!r:.80}; it loads as its base, {kind.__name__}.",
                stacklevel=2,
            )
        stored = kind.config_type.from_keywords(stored_options(saved["agent"], saved["config"]))
        spec = EnvSpec(
            *(space_from_record(saved[key]) for key in ("observation_space", "action_space"))
        )
    given = {k: part for k in kind._part_names if (part := options.pop(k, None)) is not None}
    source = _source(saved["env"], spec, env, env_kwargs, checks.flag("allow_import", allow_import))
    config = _config(stored, options, source, given)
    changed = {k for k, value in dataclasses.asdict(config).items() if value != getattr(stored, k)}
    changed |= options.keys() & _MOVING
    before = {
        k: part.get_state()
        for k, part in given.items()
        if isinstance(part, Part) and part._executor
    }
    try:
        with checkpoints.restoring(str(path)):
            agent = kind.__new__(kind)
            agent._assemble(source, config, _parts(saved, spec, config, changed, resets, given))
            _restore(agent, saved, changed, resets)
    except BaseException:
        for name, state in before.items():
            given[name].set_state(state)
        source.close()
        raise
    return agent


def _source(origin: Any, spec: EnvSpec, env: Any, kwargs: Any, allow_import: bool) -> EnvSource:
    with checkpoints.restoring("the saved environment"):
        saved_id = origin and str(origin["id"])
        saved_kwargs = dict(recipes.build(origin["kwargs"])) if origin else {}
    if env is not None:
        is_same = isinstance(env, str) and env == saved_id
        source = EnvSource(env, (saved_kwargs if is_same else {}) | keywords_of(kwargs))
        require_spec(source.spec, spec, "The environment")
        return source
    if origin and (allow_import or not names_a_module(saved_id)):
        return EnvSource(saved_id, saved_kwargs | keywords_of(kwargs), spec=spec)
    missing = "The checkpoint cannot hold its environment: pass env= to symrl.load."
    if origin:
        missing = (
            f"Making the saved environment {saved_id!r} would import a module. If you trust it, "
            "pass allow_import=True to symrl.load, or --allow-import on the command line."
        )
    source = EnvSource(spec, missing=missing)
    source.origin = origin  # so that saving again does not lose it
    return source


def _config(
    stored: Any, options: dict[str, Any], source: EnvSource, given: Mapping[str, Any]
) -> Any:
    inherited = dataclasses.asdict(stored)
    if "replay" in given:
        inherited |= replay_options(given["replay"])
    if source.fixed_count is not None:
        inherited |= {"n_envs": source.fixed_count, "workers": 0}
    elif "workers" in options:
        least = stored.from_keywords({"workers": options["workers"]}).n_envs
        inherited["n_envs"] = max(stored.n_envs, least)
    config = stored.from_keywords(inherited | options)
    resolve_config(
        type(stored), options | {"n_envs": config.n_envs}, source, given
    )  # contradictions
    for name in _FIXED:
        if getattr(config, name, None) != getattr(stored, name, None):
            raise InvalidInputError(
                f"{name} cannot change on loading, since the saved arrays and their shapes depend "
                f"on it: it was {getattr(stored, name)!r}, and you gave {getattr(config, name)!r}."
            )
    return config


def _parts(
    saved: Any,
    spec: EnvSpec,
    config: Any,
    changed: set[str],
    resets: set[str],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The given parts, and the others rebuilt from their recipes."""
    parts = dict(given)
    for name, recipe in saved["recipes"].items():
        if name in parts or (
            name == "noise" and "exploration_noise" in changed and not recipe["part"]
        ):
            continue
        if recipe["part"] is None:
            if name == "replay" and "replay" in resets:
                continue
            raise CheckpointError(
                f"its {name} was made with your own code, which a file cannot hold. "
                f"Make it again and pass it as {name}=."
            )
        parts[name] = _build(name, recipe["part"], spec, config, changed)

    networks = {name: part for name, part in parts.items() if isinstance(part, ObservingPart)}
    found = [part.normalizer for part in networks.values() if part.normalizer is not None]
    normalizer = found[0] if found else ObservationNormalizer(spec) if saved["normalizes"] else None
    for name, part in networks.items():
        _check_shapes(part, saved["parts"][name]["executor"]["params"], name)
        if part._executor is None:
            if part.normalizer is not normalizer:
                part._use_normalizer(normalizer, part.dtype)
            recipe = saved["recipes"][name]
            updater = recipes.build(recipe["updater"])
            if "max_grad_norm" in changed and name == "policy":
                updater = recipes.build(recipe["updater"], clip_norm=config.max_grad_norm)
            part.define_exe(
                updater, device=config.device, grad_req=recipes.build(recipe["grad_req"])
            )
    return parts


def _build(name: str, recipe: Any, spec: EnvSpec, config: Any, changed: set[str]) -> Any:
    if name in ("policy", "critic"):
        return recipes.build(
            recipe, **({} if "n_actions" in recipe["keywords"] else {"spec": spec})
        )
    recipe = innermost = copy.deepcopy(recipe)
    while "replay" in innermost["keywords"]:
        innermost = innermost["keywords"]["replay"]
    if name == "replay" and "replay_capacity" in changed:
        innermost["keywords"]["capacity"] = config.replay_capacity
    if name == "replay" and "replay_recency" in changed:
        if innermost["class"] != "ReplayBuffer":
            raise InvalidInputError(f"replay_recency does not apply to a {innermost['class']}.")
        innermost["keywords"]["recency"] = config.replay_recency
    if name == "noise" and "exploration_noise" in changed:
        innermost["keywords"]["sigma"] = config.exploration_noise
    return recipes.build(recipe)


def _check_shapes(part: Part, stored: Mapping[str, Any], name: str) -> None:
    """Before any weights are made, since a checkpoint may claim huge layers."""
    for key, declared in part.graph.parameters.items():
        shape = np.shape(stored[key]) if key in stored else "(absent)"
        if shape != declared.shape:
            raise CheckpointError(
                f"{key} has shape {shape} in the checkpoint, but {declared.shape} in this {name}. "
                "Shapes cannot change."
            )


def _restore(agent: Any, saved: Any, changed: set[str], resets: set[str]) -> None:
    config, stateful = agent.config, agent._stateful()
    for name, part in stateful.items():
        part.set_state(saved["parts"][name])
    agent.updates = checks.integer("updates", saved["updates"], at_least=0)
    agent._set_progress(saved["progress"])
    agent._sampled = {env: (np.array(a), np.array(stored)) for env, a, stored in saved["sampled"]}
    if saved["replay"] is not None and "replay" not in resets:
        agent.replay.set_state(saved["replay"])

    updaters = {name: getattr(part, "updater", part) for name, part in stateful.items()}
    updaters = {name: one for name, one in updaters.items() if hasattr(one, "optimizer")}
    rates = {
        "policy": "policy_lr",
        "spread_updater": "policy_lr",
        "critic": "critic_lr",
        "twin_critic": "critic_lr",
        "log_temperature": "temperature_lr",
    }
    for name, updater in updaters.items():
        if rates[name] in changed and updater.optimizer is not None:
            updater.optimizer.learning_rate = getattr(config, rates[name])
        if "optimizer" in resets:
            updater.reset()
    if "normalizer" in resets and agent.policy.normalizer is not None:
        agent.policy.normalizer.reset()
    if "penalty" in changed:
        agent.penalty = config.penalty
    if "seed" in changed:
        agent._explorer.reseed(derive(config.seed, "explore"))
    # The episodes under way can go on only in the very same environments.
    origin = agent._trainer.source.origin
    if changed & {"seed", "n_envs"} or (origin is not None and origin != saved["env"]):
        agent._trainer._abandon_episodes()
