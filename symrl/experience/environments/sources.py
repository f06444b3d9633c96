"""Where environments come from: an id, a function, an instance, or nowhere."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from symrl.basics import checks, recipes
from symrl.basics.spaces import EnvSpec, old_gym_error
from symrl.errors import InvalidInputError, MissingExtraError, SymrlError, UsageError

Environment = str | gym.Env[Any, Any] | gym.vector.VectorEnv | Callable[..., object] | EnvSpec
"""An id, an Env, a VectorEnv, a function that makes an Env, or only its spaces."""


class EnvSource:
    """Knows the spec of an environment, and makes copies of it where that is possible.

    With `spec` given, nothing is made or imported before it is needed. `missing` says why an
    `EnvSpec` stands in for the environment.
    """

    def __init__(
        self,
        env: Any,
        kwargs: Mapping[str, Any] | None = None,
        *,
        spec: EnvSpec | None = None,
        missing: str = "This agent was given an EnvSpec: drive it with sample, observe and learn.",
    ) -> None:
        self.id = env.strip() if isinstance(env, str) else None
        self.kwargs = keywords_of(kwargs)
        self.instance = env if hasattr(env, "step") and not isinstance(env, type) else None
        self.factory = env if self.instance is None and callable(env) else None
        self.can_make = self.id is not None or self.factory is not None
        self.origin = _origin(self.id, self.kwargs)
        """The id and keywords as JSON data, if they are enough to make the environment again."""
        self._missing = missing
        self._spare: Any = None
        if self.kwargs and not self.can_make:
            raise InvalidInputError("env_kwargs needs an environment id, or a function to call.")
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

    @property
    def fixed_count(self) -> int | None:
        """The number of environments, where it is not ours to choose."""
        env = self.instance if self._spare is None else self._spare
        if isinstance(env, gym.vector.VectorEnv):
            return env.num_envs
        return None if self.instance is None else 1

    def make(self, **kwargs: Any) -> Any:
        """A new environment, which the caller closes."""
        if not self.can_make:
            reason = "symrl was handed an environment, and cannot make a second one: pass env=."
            raise UsageError(self._missing if self.instance is None else reason)
        if self._spare is not None and not kwargs:
            env, self._spare = self._spare, None
            return env
        env = self._construct(**kwargs)
        require_spec(_inspected(env), self.spec, "The new environment")
        return env

    def open(self, count: int) -> Any:
        """The vector environment, or a list of `count` single ones."""
        first = self.make() if self.instance is None else self.instance
        if isinstance(first, gym.vector.VectorEnv):
            return first
        envs = [first, *(self.make() for _ in range(count - 1))]
        if len({id(core(env)) for env in envs}) < count:
            raise InvalidInputError("With n_envs, the function must make a new Env at each call.")
        return envs

    def close(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None

    def _construct(self, **kwargs: Any) -> Any:
        if self.id is not None:
            return make_by_id(self.id, self.kwargs | kwargs)
        assert self.factory is not None
        return self.factory(**self.kwargs | kwargs)


def make_by_id(name: str, kwargs: Mapping[str, Any]) -> gym.Env:
    """`gymnasium.make`, in any letter case, with errors that say what to do."""
    if name.lower().startswith("ale/") or "noframeskip" in name.lower():
        ale = checks.optional_module("ale_py", extra="atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    name = registered_name(name)
    try:
        # symrl checks every value itself, so Gymnasium's checker would only slow each step.
        env: Any = gym.make(name, **{"disable_env_checker": True, **kwargs})
    except SymrlError:
        raise
    except gym.error.DependencyNotInstalled as error:
        extra = ' With symrl: pip install "symrl[mujoco]"' if "mujoco" in str(error).lower() else ""
        raise MissingExtraError(f"{name} needs another package: {error}{extra}") from error
    except Exception as error:  # an environment's own code raises what it likes on a bad keyword
        reason = repr(error) if isinstance(error, LookupError) else error
        raise InvalidInputError(f"Cannot make the environment {name!r}: {reason}") from error
    if type(env) is TimeLimit and type(env.env) is OrderEnforcing:  # symrl always resets first
        env.env = env.env.env
    return env


def registered_name(name: str) -> str:
    """The id in the letter case of Gymnasium's registry."""
    if name in gym.registry:
        return name
    return {known.lower(): known for known in gym.registry}.get(name.lower(), name)


def keywords_of(kwargs: Any) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping | None):
        raise InvalidInputError(f"env_kwargs must be a dict, got {kwargs!r:.80}.")
    return dict(kwargs or {})


def core(env: Any) -> Any:
    """The environment under all its wrappers."""
    return getattr(env, "unwrapped", env)


def require_spec(found: EnvSpec, wanted: EnvSpec, what: str) -> None:
    if found != wanted:
        raise InvalidInputError(f"{what} has the spaces {found}, but these must be {wanted}.")


def _origin(env_id: str | None, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    described = recipes.describe_if_plain(kwargs)
    return None if env_id is None or described is None else {"id": env_id, "kwargs": described}


def _inspected(env: Any) -> EnvSpec:
    spec = EnvSpec.from_env(env)
    parameters = inspect.signature(core(env).reset).parameters.values()
    if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise old_gym_error("its reset takes no seed")
    return spec
