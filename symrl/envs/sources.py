"""Where environments come from: an id, a function, an instance, or nowhere."""

import dataclasses
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeGuard, cast

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from symrl.envs import wrappers as wrapping
from symrl.envs.attributes import summary
from symrl.envs.levels import SharedSettings
from symrl.envs.members import LocalMembers
from symrl.envs.simulated import GraphTask, Simulable, graph_within
from symrl.envs.wrappers import Wrapper
from symrl.errors import InvalidInputError, MissingExtraError, SymrlError, UsageError
from symrl.utils import checks, recipes
from symrl.utils.spaces import EnvSpec, old_gym_error
from symrl.utils.types import State

Environment = (
    str | gym.Env[Any, Any] | gym.vector.VectorEnv | Callable[..., object] | Simulable | EnvSpec
)
"""An id, an Env, a VectorEnv, a GraphEnv, a function that makes an Env, or only its spaces."""


class EnvSource:
    """Knows the spec of an environment, and makes copies of it where that is possible.

    With `spec` given, nothing is made or imported before it is needed. `missing` says why an
    `EnvSpec` stands in for the environment.
    """

    def __init__(
        self,
        env: Any,
        kwargs: Mapping[str, object] | None = None,
        wrappers: Iterable[Wrapper] | Wrapper | None = None,
        *,
        spec: EnvSpec | None = None,
        missing: str = "This agent was given an EnvSpec: drive it with sample, observe and learn.",
    ) -> None:
        self.id = env.strip() if isinstance(env, str) else None
        self.kwargs = keywords_of(kwargs)
        self.wrappers = wrapping.checked(wrappers)
        self.can_make = is_makeable(env)
        self.instance = env if hasattr(env, "step") and not self.can_make else None
        self.factory = env if self.can_make and self.id is None else None
        if _is_graph(env) and not isinstance(env, type):  # all its copies share its settings
            self.factory, self.shared = env.to_gymnasium, SharedSettings(env)
        self.origin = _origin(self.id, self.kwargs)
        """The id and keywords as JSON data, if they are enough to make the environment again."""
        self.inherited: State | None = None
        """The `made_by` of a checkpoint that was loaded without its environment."""
        self._missing = missing
        self._settings: State = {}
        self._spare: gym.Env | None = None
        self._stand_in: gym.Env | None = None
        """For a member of a vector environment that runs in another process."""
        self._leader: gym.Env | State = {"assigned": {}, "own": None}
        self.on_new_level: list[Callable[[], object]] = []
        if self.kwargs and not self.can_make:
            raise InvalidInputError("env_kwargs needs an environment id, or a function to call.")
        if self.wrappers and not self.can_make:
            raise InvalidInputError(
                "wrappers apply to the environments that symrl makes, so they need an id or a "
                "function. Wrap an environment of your own before you pass it."
            )
        if isinstance(env, EnvSpec):
            self.spec = env
        elif self.instance is not None:
            self.spec = _inspected(env)
        elif not self.can_make:
            raise InvalidInputError(
                "Expected an environment id, an Env, a VectorEnv, a function that makes an Env, "
                f"or an EnvSpec; got {env!r:.80}."
            )
        elif spec is not None:
            self.spec = spec
        else:
            self._spare = self._construct()
            self.spec = _inspected(self._spare)
            if graph_within(self._spare):
                self.shared  # noqa: B018 - notes the first settings

    @property
    def at_hand(self) -> gym.Env | gym.vector.VectorEnv | None:
        """The user's environment, or one that is made and not yet in use."""
        return self.instance if self._spare is None else self._spare

    @functools.cached_property
    def graph(self) -> GraphTask | None:
        """The environment as a graph, if symrl makes it and nothing round it needs Python."""
        env = self.example() if self.can_make else None
        return GraphTask.within(env) if isinstance(env, gym.Env) else None

    @functools.cached_property
    def shared(self) -> SharedSettings | None:
        """Those of a graph environment that serves all copies, as an instance always does."""
        return None if self.graph is None else SharedSettings(self.graph.env)

    @property
    def settings(self) -> State:
        """What has changed in a graph environment, as `SharedSettings.changes` gives it."""
        shared = vars(self).get("shared")  # without making an environment to find out
        return self._settings if shared is None else shared.changes()

    @settings.setter
    def settings(self, changes: State) -> None:
        self._settings = changes
        if changes and self.shared is not None:
            self.shared.repeat(changes)

    @property
    def making(self) -> State:
        """The id or the name, and the keywords, as far as those can be known, as JSON data."""
        env, spec = self.instance or self.factory, getattr(core(self.instance), "spec", None)
        kwargs = getattr(env, "keywords", {}) | getattr(spec, "kwargs", {}) | self.kwargs
        env = getattr(env, "__self__", env)
        made = {"id": _name(getattr(env, "func", env if self.factory else core(env))), "kwargs": {}}
        made["kwargs"] = {key: recipes.describe_if_plain(x) for key, x in kwargs.items()}
        return self.origin or made

    @property
    def made_by(self) -> State | None:
        """For an environment without an id: its `making`, and the recipe of `kwargs` if any."""
        if self.id is not None or (self.factory is None and self.instance is None):
            return self.inherited
        return {"making": self.making, "kwargs": recipes.describe_if_plain(self.kwargs)}

    @property
    def description(self) -> State:
        """What tells this task from another, as JSON data."""
        wrappers = [x if isinstance(x, str) else _name(x) for x in self.wrappers]
        now = {name: x for name, (_, x) in self.settings.items()}
        if self.id is None and vars(self).get("shared"):  # whatever its constructor was given
            now = vars(self)["shared"].present()
        inner = {path: x for path, x in now.items() if "." in path}  # a model has hundreds
        now = {name: summary(x) for name, x in now.items() if name not in inner}
        now |= {"within": summary(inner)} if inner else {}
        return {"env": self.making, "wrappers": wrappers} | ({"settings": now} if now else {})

    @property
    def fixed_count(self) -> int | None:
        """The number of environments, where it is not ours to choose."""
        if isinstance(env := self.at_hand, gym.vector.VectorEnv) and not self.is_batched:
            return env.num_envs
        return None if self.instance is None else 1

    @property
    def is_batched(self) -> bool:
        """Whether its id makes one vector environment, of any size."""
        spec = _batched_spec(self.id or "")
        return spec is not None and "num_envs" not in spec.kwargs | self.kwargs

    def make(self, count: int = 1) -> gym.Env:
        """A new environment, which the caller closes. A batched one has `count` members."""
        if not self.can_make:
            reason = "symrl was handed an environment, and cannot make a second one: pass env=."
            raise UsageError(self._missing if self.instance is None else reason)
        if count > 1 and self.is_batched:
            self.close()
        if self._spare is not None:
            env, self._spare = self._spare, None
            return env
        env = self._construct(count)
        require_spec(_inspected(env), self.spec, "The new environment")
        return env

    def open(self, count: int) -> list[gym.Env] | gym.vector.VectorEnv:
        """The vector environment, or a list of `count` single ones."""
        first = self.make(count) if self.instance is None else self.instance
        if isinstance(first, gym.vector.VectorEnv):
            return first
        checks.fits_in_memory(f"{count:,} environments", count * 10_000, "Lower n_envs.")
        envs = [first, *(self.make() for _ in range(count - 1))]
        if len({id(core(env)) for env in envs}) < count:
            raise InvalidInputError("With n_envs, the function must make a new Env at each call.")
        return envs

    def example(self) -> object:
        """A single environment, only to call its methods; None if there is none."""
        if self._spare is None and self.can_make:
            self._spare = self.make()
        env = self.at_hand
        if isinstance(inner := core(env), gym.vector.SyncVectorEnv):
            return inner.envs[0]
        if isinstance(inner, gym.vector.AsyncVectorEnv):
            self._stand_in = self._stand_in or inner.env_fns[0]()
        return self._stand_in or env

    def follow(self, leader: gym.Env | State) -> None:
        """Takes the first environment that trains, or else its state as one of `Members`."""
        self._leader = leader
        for callback in self.on_new_level:
            callback()

    def example_at_level(self) -> object:
        """It serves until `on_new_level` is called."""
        if isinstance(self._leader, gym.Env):
            return self._leader
        if isinstance(env := self.example(), gym.Env | gym.vector.VectorEnv):
            LocalMembers([env], 1, is_shared=True).set_state([self._leader])
        return env

    def close(self) -> None:
        if self._stand_in is not None:
            self._stand_in.close()
            self._stand_in = None
        if self._spare is not None:
            self._spare.close()
            self._spare = None

    def like(self, env: Environment) -> "EnvSource":
        """For another environment, with these wrappers if symrl makes it and this id's keywords."""
        kwargs, is_made = self.kwargs if env == self.id else None, is_makeable(env)
        if is_made and self.wrappers and not self.can_make:  # saved ones, not known to be safe
            raise UsageError(self._missing)
        return EnvSource(env, kwargs, self.wrappers if is_made else None)

    def _construct(self, count: int = 1) -> gym.Env:
        name, kwargs = str(self.id), self.kwargs
        env = self.factory(**kwargs) if self.factory else make_by_id(name, kwargs, count)
        return wrapping.wrap(env.to_gymnasium() if _is_graph(env) else env, self.wrappers)


def _is_graph(env: object) -> TypeGuard[Simulable]:
    return hasattr(env, "to_gymnasium") and hasattr(env, "simulator")


def is_makeable(env: object) -> bool:
    """Whether it is an id, a class or a function, and not an environment itself."""
    return (
        isinstance(env, str | type)
        or _is_graph(env)
        or (callable(env) and not hasattr(env, "step"))
    )


def make_by_id(name: str, kwargs: State, count: int = 1) -> gym.Env:
    """`gymnasium.make` or `make_vec`, in any letter case, with errors that say what to do."""
    # Atari's old ids, such as Pong-v4, look like any other, and exist only once ALE is imported.
    is_unknown = ":" not in name and registered_name(name) not in gym.registry
    is_atari = name.lower().startswith("ale/") or "noframeskip" in name.lower()
    if is_atari or (is_unknown and importlib.util.find_spec("ale_py")):
        ale = checks.optional_module("ale_py", extra="atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    name = registered_name(name)
    try:
        if (kind := _graph_class(name)) is not None:
            return kind(**kwargs).to_gymnasium()
        if (spec := _batched_spec(name)) is not None:
            kwargs = {"num_envs": count} | spec.kwargs | kwargs
            spec = dataclasses.replace(spec, kwargs={})
            return cast(
                gym.Env, gym.make_vec(spec, vectorization_mode="vector_entry_point", **kwargs)
            )
        # symrl checks every value itself, so Gymnasium's checker would only slow each step.
        env: Any = gym.make(name, **{"disable_env_checker": True, **kwargs})
    except SymrlError:
        raise
    except gym.error.DependencyNotInstalled as error:
        extra = ' With symrl: pip install "symrl[mujoco]"' if "mujoco" in str(error).lower() else ""
        raise MissingExtraError(f"{name} needs another package: {error}{extra}") from error
    except Exception as error:  # an environment's own code raises what it likes on a bad keyword
        reason = repr(error) if isinstance(error, LookupError) or not str(error) else error
        raise InvalidInputError(f"Cannot make the environment {name!r}: {reason}") from error
    if type(env) is TimeLimit and type(env.env) is OrderEnforcing:  # symrl always resets first
        env.env = env.env.env
    return env


def _batched_spec(name: str) -> gym.envs.registration.EnvSpec | None:
    """That of an id with nothing but a `vector_entry_point`. Its module must have been imported."""
    spec = registration(name.rpartition(":")[2])
    return spec if spec is not None and spec.entry_point is None else None


def _graph_class(name: str) -> Any:
    """The `GraphEnv` that "module:Class" names, if it is one."""
    module, _, attribute = name.partition(":")
    found = getattr(importlib.import_module(module), attribute, None) if attribute else None
    return found if isinstance(found, type) and _is_graph(found) else None


def registration(name: str) -> gym.envs.registration.EnvSpec | None:
    """Gymnasium's record of an id; without a version, of the newest."""
    name = registered_name(name)
    versions = [x for key, x in gym.registry.items() if name in (key, key.rpartition("-v")[0])]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def registered_name(name: str) -> str:
    """The id in the letter case of Gymnasium's registry."""
    if name in gym.registry:
        return name
    return {known.lower(): known for known in gym.registry}.get(name.lower(), name)


def keywords_of(kwargs: object) -> State:
    if not isinstance(kwargs, Mapping | None):
        raise InvalidInputError(f"env_kwargs must be a dict, got {kwargs!r:.80}.")
    return dict(kwargs or {})


def core(env: object) -> object:
    """The environment under all its wrappers."""
    return getattr(env, "unwrapped", env)


def method_of(env: object, name: str) -> Callable[..., object] | None:
    """That of the outermost wrapper that has it, or of the environment."""
    while not hasattr(env, name) and isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        env = env.env
    return method if callable(method := getattr(env, name, None)) else None


def require_spec(found: EnvSpec, wanted: EnvSpec, what: str) -> None:
    if found != wanted:
        raise InvalidInputError(f"{what} has the spaces {found}, but these must be {wanted}.")


def _name(thing: object) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def _origin(env_id: str | None, kwargs: State) -> State | None:
    described = recipes.describe_if_plain(kwargs)
    return None if env_id is None or described is None else {"id": env_id, "kwargs": described}


def _inspected(env: gym.Env) -> EnvSpec:
    spec = EnvSpec.from_env(env)
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
    if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise old_gym_error("its reset takes no seed")
    return spec
