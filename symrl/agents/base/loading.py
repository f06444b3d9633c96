"""Loading an agent is building it, and then setting its state."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any, ClassVar, Protocol, cast

import numpy as np

from symrl.agents.base.attributes import name_in
from symrl.agents.base.hindsight_setup import examine_stored
from symrl.agents.base.setup import Setup, replay_options, settle
from symrl.agents.base.state_registry import PARTS
from symrl.checkpoint import checkpoints, classes, migrations
from symrl.checkpoint.classes import names_a_module
from symrl.checkpoint.spaces import space_from_record
from symrl.configs import CONFIGS, AgentConfig
from symrl.envs import wrappers as wrapping
from symrl.envs.sources import (
    Environment,
    EnvSource,
    is_makeable,
    keywords_of,
    require_spec,
)
from symrl.envs.wrappers import Wrapper
from symrl.errors import CheckpointError, InvalidInputError, MissingCodeError
from symrl.parts import Part
from symrl.policies import Policy
from symrl.policies.stored import StoredPolicy
from symrl.training import Trainer
from symrl.training.run_directory import RunDirectory
from symrl.updaters import Updater
from symrl.utils import checks, recipes
from symrl.utils.schedules import Schedule
from symrl.utils.seeds import derive
from symrl.utils.spaces import EnvSpec
from symrl.utils.types import State

_SETTINGS = {
    "replay": {
        "replay_capacity": "capacity",
        "replay_recency": "recency",
        "replay_priority": "alpha",
    },
    "noise": {"exploration_noise": "sigma"},
}
"""The options that reach into a part's recipe."""
_OF_EXPLORERS = ("exploration_noise", "epsilon")
"""The schedules that updates on recorded data do not move."""
_OWN_REPLAY = (
    "This agent can predict and export, but not learn or be saved: it had a replay of yours. Pass "
    'one to symrl.load as replay=, or reset="replay" for a plain one.'
)
Task = tuple[Environment | None, Mapping[str, object] | None, Iterable[Wrapper] | None]
"""`env`, `env_kwargs` and `wrappers`, as far as they are given."""


class Loadable(Protocol):
    """An agent, as far as loading needs one."""

    config_type: ClassVar[type[AgentConfig]]
    updates: int
    policy: Policy

    @property
    def replay(self) -> Any: ...


class Loader:
    """A checkpoint, with all that the caller of `load` adds to it."""

    def __init__(
        self,
        path: Path,
        state: State,
        task: Task,
        reset: Iterable[str] | None,
        allow_import: bool,
        options: dict[str, object],
    ) -> None:
        self._path, self._state = path, state
        names = reset if isinstance(reset, list | tuple | set | frozenset | None) else [reset]
        kinds = ("replay", "optimizer", "normalizer")
        self._resets = {checks.choice("reset", name, kinds) for name in names or ()}
        self._lacks_replay = False
        self._may_import = checks.flag("allow_import", allow_import)
        with checkpoints.restoring(str(self._path)):
            self._name, self._base = str(state["home"]), str(state["agent"])
            spaces = (state[key] for key in ("observation_space", "action_space"))
            self._spec = EnvSpec(*map(space_from_record, spaces))
            state["replay"] = None if "replay" in self._resets else state["replay"]
        self._given = {k: part for k in PARTS if (part := options.pop(k, None)) is not None}
        self._options, self._env, self._source = options, task[0], self._open(*task)

    def require_empty_replay(self) -> None:
        given = self._given.get("replay")
        if self._state["replay"] is not None and isinstance(given, Sized) and len(given):
            raise InvalidInputError(
                f"The checkpoint's steps would replace the {len(given):,} in this replay. Pass an "
                'empty one, or add reset="replay" to keep these in the place of the saved ones.'
            )

    def load(self, wanted: type[Loadable], root: type[Loadable], acting_only: bool) -> Loadable:
        """An agent of the saved class, or else a stand-in that only acts. `root` is `Agent`."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._source.close)
            for part in self._given.values():
                if isinstance(part, Part):
                    undo.callback(part.restorer())
            agent = self._first_that_fits(wanted, root, acting_only)
            undo.pop_all()
        return agent

    def _first_that_fits(
        self, wanted: type[Loadable], root: type[Loadable], acting_only: bool
    ) -> Loadable:
        kind, base = (
            classes.find(self._name, root, self._may_import),
            classes.find(self._base, root),
        )
        if not classes.is_built_in(wanted) and not (kind and issubclass(kind, wanted)):
            kind = wanted  # renamed, or written anew; its parts must still fit
        if base is None or not issubclass(kind or base, wanted):
            held = self._name if base else self._base
            raise CheckpointError(
                f"{self._path} holds a {held:.80}, which is no {wanted.__name__}."
            )
        why = "its class is not imported. Import it, or pass allow_import=True (--allow-import)"
        if kind is not None and (obstacle := self._obstacle(kind)):
            kind, why = (
                None,
                f"its __init__ must take env and **options, and pass them on ({obstacle})",
            )
        # Such a checkpoint has a recipe for each part, but does not say which ones `build` made.
        is_loose = self._state["is_loose"]
        if kind is not None:
            try:
                return self._restored(kind, None)
            except MissingCodeError:
                if not acting_only:
                    raise
                why = "it was loaded with acting_only=True"
            except CheckpointError as error:
                if kind is wanted or classes.is_built_in(kind) or not (acting_only or is_loose):
                    raise
                kind, why = None, str(error).rstrip(".")
        refusal = f"This {self._name:.80} can predict and export, but not learn or be saved: {why}."
        if kind is None:
            if not acting_only:
                warnings.warn(refusal, stacklevel=4)
            if self._base in CONFIGS and is_loose:
                with contextlib.suppress(CheckpointError):  # its own build may have differed
                    return self._restored(base, refusal)
        return self._restored(root, refusal)

    def _arguments(self, kind: type[Loadable]) -> tuple[list[object], dict[str, object]]:
        """For a subclass's own `__init__`, which may take more than options, or no environment."""
        _, *own = inspect.signature(kind.__init__).parameters.values()
        env = self._source.id or self._spec if self._env is None else self._env
        keywords = {p.name: self._options[p.name] for p in own if p.name in self._options}
        return [env for p in own[:1] if p.kind is not p.VAR_KEYWORD], keywords

    def _obstacle(self, kind: type[Loadable]) -> TypeError | None:
        arguments, keywords = self._arguments(kind)
        try:
            inspect.signature(kind.__init__).bind(None, *arguments, **keywords, _setup=None)
        except TypeError as error:
            return error
        return None

    def _restored(self, kind: type[Loadable], refusal: str | None) -> Loadable:
        arguments, keywords = self._arguments(kind)
        record, known = self._state["config"], kind.config_type.options()
        options = {k: x for k, x in self._options.items() if k in known or k not in keywords}
        with checkpoints.restoring(str(self._path)):
            record = {k: value for k, value in record.items() if k in known or not refusal}
            stored = kind.config_type.from_keywords(
                migrations.with_former_options(kind.config_type.completed(record), known)
            )
        config = self._config(stored, options)
        changed = {name for name in known if getattr(config, name) != getattr(stored, name)}
        setup = Setup(
            self._source, config, changed | options.keys(), dict(self._given), is_loading=True
        )
        setup.widens_networks = self._state["widens_networks"]
        with checkpoints.restoring(str(self._path)):
            is_bare = kind.config_type is AgentConfig and refusal is not None
            (self._add_policy if is_bare else self._add_parts)(setup)
            agent = cast(Callable[..., Loadable], kind)(*arguments, **keywords, _setup=setup)
            agent.updates = checks.integer("updates", self._state["updates"], at_least=0)
            registry, saved = setup.registry, self._state["parts"]
            registry.refusal = refusal
            if refusal is None:
                self._set_state(agent, setup, changed)
                registry.refusal = _OWN_REPLAY if self._lacks_replay else None
                return agent
            saved["policy"] = self._state["progress"].get("average", saved["policy"])
            names = {"trainer", "policy"} if is_bare else registry.kept.keys() & saved.keys()
            for name in names - ({"policy"} if isinstance(agent.policy, StoredPolicy) else set()):
                registry.kept[name].set_state(saved[name])
            if not is_bare and self._state["replay"] is not None:
                agent.replay.set_state(self._state["replay"])
        return agent

    def _set_state(self, agent: Loadable, setup: Setup, changed: set[str]) -> None:
        state, config, registry = self._state, setup.config, setup.registry
        progress = {k: x for k, x in state["progress"].items() if k not in setup.stated}
        if state["replay"] is not None:
            agent.replay.set_state(state["replay"])
        else:
            progress.pop("fitted", None)
            if "replay" in self._resets and agent.replay is not None:  # its steps are news
                progress["intake"] = {"unseen": len(agent.replay), "count": 0}
            if state["parts"]["trainer"]["steps"]:
                progress |= {"refilled": 0, "updates_due": 0.0}
        has_infos = state["config"].get("hindsight") and "replay" not in self._resets
        if getattr(config, "hindsight", 0) and not has_infos:
            examine_stored(agent.replay)
        if changed or (state["replay"] is None and agent.replay is not None):
            setup.earlier_updates = agent.updates
        is_other_task = self._source.origin not in (None, state["env"])
        made, was_made = self._source.made_by, state["made_by"]
        if is_other_task or (made and (not was_made or made["making"] != was_made["making"])):
            levels, given = state["parts"]["trainer"], self._source.kwargs
            levels["settings"] = {k: x for k, x in levels["settings"].items() if k not in given}
            levels["members"] = []
        saved = state["attributes"]
        own = {k: x for k, x in saved["agent"].items() if name_in(k) not in self._options}
        registry.set_state(
            agent, state | {"progress": progress, "attributes": saved | {"agent": own}}
        )
        if agent.replay is not None and self._would_cost_the_run_its_replay():
            cast(Trainer, registry.kept["trainer"]).leave_run()
        for option, updater in registry.rates:
            rate = getattr(config, option)
            if option in setup.stated and updater.optimizer and not isinstance(rate, Schedule):
                updater.optimizer.learning_rate = rate
        for part in (
            (registry.kept | registry.attached(agent)).values()
            if "optimizer" in self._resets
            else ()
        ):
            if isinstance(found := getattr(part, "updater", part), Updater):
                found.reset()
        if "normalizer" in self._resets and registry.normalizer is not None:
            registry.normalizer.reset()
        if "normalizer" in self._resets and registry.rewards is not None:
            registry.rewards.reset()
        if "seed" in changed:
            registry.explorer.reseed(derive(config.seed, "explore"))
        # The episodes under way can go on only in the very same environments.
        if changed & {"seed", "n_envs"} or is_other_task:
            cast(Trainer, registry.kept["trainer"]).envs.abandon_episodes()

    def _would_cost_the_run_its_replay(self) -> bool:
        if not self._state["omits_replay"] or self._path.parent.name == "checkpoints":
            return False
        return RunDirectory(self._path.parent).record.get("options", {}).get("save_replay", True)

    def _open(
        self,
        env: Environment | None,
        kwargs: Mapping[str, object] | None,
        wrappers: Iterable[Wrapper] | None,
    ) -> EnvSource:
        with checkpoints.restoring("the saved environment"):
            origin = self._state["env"]
            saved_id = origin and str(origin["id"])
            saved_kwargs = dict(recipes.build(origin["kwargs"])) if origin else {}
            saved = [*self._state["wrappers"]]
        obstacle = None
        if wrappers is None and (env is None or is_makeable(env)):
            wrappers, obstacle = saved, self._wrappers_obstacle(saved)
        if env is not None:
            if obstacle:
                raise MissingCodeError(obstacle)
            is_same = isinstance(env, str) and env == saved_id
            saved_kwargs = saved_kwargs if is_same else self._keywords_for(env, kwargs)
            source = EnvSource(env, saved_kwargs | keywords_of(kwargs), wrappers)
            require_spec(source.spec, self._spec, "The environment")
            return source
        if not origin:
            obstacle = "The checkpoint cannot hold its environment: pass env= to symrl.load."
        elif names_a_module(saved_id) and not self._may_import:
            obstacle = _untrusted("environment", saved_id)
        if obstacle is None:
            return EnvSource(
                saved_id, saved_kwargs | keywords_of(kwargs), wrappers, spec=self._spec
            )
        source = EnvSource(self._spec, missing=obstacle)
        # So that saving again loses neither.
        source.origin, source.wrappers, source.inherited = origin, [*saved], self._state["made_by"]
        return source

    def _keywords_for(self, env: Environment, given: Mapping[str, object] | None) -> State:
        """The saved ones, if `env` is the class or the function that had them."""
        made, name = self._state["made_by"], getattr(getattr(env, "func", env), "__name__", None)
        if made is None or made["making"]["id"] != name:
            return {}
        if made["kwargs"] is None and given is None:
            raise MissingCodeError("Its env_kwargs hold code: pass them to symrl.load again.")
        return {} if made["kwargs"] is None else dict(recipes.build(made["kwargs"]))

    def _wrappers_obstacle(self, saved: list[str | None]) -> str | None:
        if None in saved:
            return "One of the saved wrappers is a function: pass them to symrl.load as wrappers=."
        foreign = [] if self._may_import else [*filter(wrapping.imports, saved)]
        return _untrusted("wrapper", foreign[0]) if foreign else None

    def _config(self, stored: AgentConfig, options: dict[str, object]) -> AgentConfig:
        settled = replay_options(self._given["replay"]) if "replay" in self._given else {}
        if self._source.fixed_count is not None:
            settled |= {"n_envs": self._source.fixed_count, "workers": 0}
        config = stored.overridden(
            {k: x for k, x in settled.items() if hasattr(stored, k)} | options
        )
        config = self._with_schedules_from_now(config, stored)
        # Only for the contradictions that it finds.
        settle(type(stored), options | {"n_envs": config.n_envs}, self._source, self._given)
        return config

    def _with_schedules_from_now(self, config: AgentConfig, stored: AgentConfig) -> AgentConfig:
        """A new schedule begins where the agent stands. One that is only restated goes on."""
        trainer, begun = self._state["parts"]["trainer"], State()
        for name in config.options():
            new, old = getattr(config, name), getattr(stored, name)
            if not isinstance(new, Schedule) or new == old:
                continue
            now = trainer["steps"] + trainer["offline"]["steps"] * (name not in _OF_EXPLORERS)
            if not new.after:
                is_restated = isinstance(old, Schedule) and new == dataclasses.replace(old, after=0)
                begun[name] = old if is_restated else dataclasses.replace(new, after=now)
            elif new.after < now:
                raise InvalidInputError(
                    f"The new schedule of {name} would have begun at step {new.after:,}, but the "
                    f"agent stands at {now:,}. Leave after out, or give a later step."
                )
        return dataclasses.replace(config, **begun)

    def _add_parts(self, setup: Setup) -> None:
        """Those that recipes give. `build` makes the rest as it did before."""
        parts, stated = setup.parts, setup.stated
        is_new = {"replay": "replay" in self._resets or self._state["omits_replay"]}
        if "replay_priority" in stated and self._state["recipes"].get("replay", {}).get("made"):
            del self._state["recipes"]["replay"]  # another kind, which takes the same steps
        is_new["noise"] = "exploration_noise" in stated
        has_own_news = bool(stated.difference(*(kind.options() for kind in CONFIGS.values())))
        for name, recipe in self._state["recipes"].items():
            if name in ("policy", "critic"):
                is_made = recipe["made"]
            else:  # whoever holds a replay or a noise can change its settings, so its recipe counts
                is_made = recipe["made"] and (has_own_news or not recipe["part"])
                if not (is_made or recipe["part"] or name in parts):
                    is_made = is_new.get(name)
                    self._lacks_replay |= name == "replay" and name not in self._resets
            if name in parts or not is_made:
                setup.recipes[name] = recipe
                if name not in parts and recipe["part"]:
                    parts[name] = self._build(name, recipe["part"], setup)
            if isinstance(parts.get(name), Part):
                self._fit(parts[name], name)

    def _fit(self, part: Part, name: str) -> None:
        """Brings the saved states of a part, and of its targets and siblings, to its own names."""
        saved = self._state["parts"]
        part.adapt_to(source := saved[name])
        if name == "policy" and "average" in (progress := self._state["progress"]):
            progress["average"] = part.renamed(progress["average"], source)
        for key in [key for key in saved if key == name or key.endswith(f"_{name}")]:
            if (
                saved[key].get("executor", {}).get("params", {}).keys()
                == source["executor"]["params"].keys()
            ):
                saved[key] = part.renamed(saved[key], source)
        params = saved[name]["executor"]["params"]
        _check_shapes(part, params, name)
        if (names := [*source["executor"]["params"]]) != [*params] and part.updater is None:
            recipe, new = self._state["recipes"][name], dict(zip(names, params, strict=True))
            if recipe["updater"] and recipes.build(recipe["updater"]["keywords"]["rules"]):
                raise CheckpointError(
                    f"other layers are frozen now, so the saved rules would meet other weights. "
                    f"Give the {name} its updater, with define_exe."
                )
            requests = {new.get(k, k): x for k, x in recipes.build(recipe["grad_req"]).items()}
            known = part.graph.list_arguments()
            recipe["grad_req"] = recipes.describe({k: requests[k] for k in known if k in requests})

    def _add_policy(self, setup: Setup) -> None:
        recipe, frozen = self._state["recipes"]["policy"]["part"], self._state["frozen_policy"]
        if "policy" in self._given or recipe:
            policy = self._given.get("policy") or self._build("policy", recipe, setup)
        elif frozen is not None:
            policy = StoredPolicy(self._spec, frozen, is_trusted=self._may_import)
            setup.config = AgentConfig(backend=setup.config.backend, gamma=setup.config.gamma)
        else:
            raise MissingCodeError("its policy is code of yours: pass it to symrl.load as policy=.")
        if not isinstance(policy, StoredPolicy):
            if self._state["config"].get("action_masks"):
                cast(Policy, policy).use_masks()
            self._fit(cast(Part, policy), "policy")
        setup.parts = {"policy": policy}

    def _build(self, name: str, recipe: State, setup: Setup) -> Any:
        if name in ("policy", "critic"):
            spec = {} if "n_actions" in recipe["keywords"] else {"spec": self._spec}
            return recipes.build(recipe, **spec)
        recipe = innermost = copy.deepcopy(recipe)
        while "replay" in innermost["keywords"]:
            innermost = innermost["keywords"]["replay"]
        for option, keyword in _SETTINGS[name].items():
            value = getattr(setup.config, option, None)
            if option in setup.stated and (value or keyword in innermost["keywords"]):
                if keyword not in innermost["keywords"]:
                    raise InvalidInputError(f"{option} does not apply to a {innermost['class']}.")
                innermost["keywords"][keyword] = value(0) if isinstance(value, Schedule) else value
        return recipes.build(recipe)


def _untrusted(what: str, name: object) -> str:
    return (
        f"Making the saved {what} {name!r} would import a module. If you trust it, pass "
        "allow_import=True to symrl.load, or --allow-import on the command line."
    )


def _check_shapes(part: Part, stored: State, name: str) -> None:
    """Before any weights are made, since a checkpoint may claim huge layers."""
    for key, declared in part.graph.parameters.items():
        shape = np.shape(stored[key]) if key in stored else "(absent)"
        if shape != declared.shape:
            raise CheckpointError(
                f"{key} has shape {shape} in the checkpoint, but {declared.shape} in this {name}. "
                "Shapes cannot change."
            )
