"""Combines an agent's options with the parts that the user gave, and refuses contradictions."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from symrl import checks, recipes
from symrl.compiler.devices import find_device
from symrl.configs import AgentConfig
from symrl.errors import InvalidInputError
from symrl.experience.environments import EnvSource, require_spec
from symrl.parts import ObservationNormalizer, Part
from symrl.parts.observing import ObservingPart
from symrl.policies import StochasticPolicy
from symrl.randomness import derive
from symrl.updaters import Adam, Updater

P = TypeVar("P", bound=ObservingPart)


def resolve_config(
    kind: type[AgentConfig], options: Mapping[str, Any], source: EnvSource, parts: Mapping[str, Any]
) -> Any:
    """The config, in which the environment and the given parts fill in what the user left out."""
    facts: dict[str, tuple[Any, str]] = {}
    if source.fixed_count is not None and not options.get("workers"):
        facts["n_envs"] = source.fixed_count, "the environment (pass an id or a function for more)"
    for name in ("critic", "policy"):
        part = parts.get(name)
        if not isinstance(part, ObservingPart):
            continue
        if part.hidden is not None and "hidden" in options:
            facts[f"hidden of {name}"] = part.hidden, f"the {name}"
        if name == "critic" and part.layer_norm is not None:
            facts["layer_norm"] = part.layer_norm, "the critic"
            if isinstance(part._activation, str) or "critic_activation" in options:
                facts["critic_activation"] = part._activation, "the critic"
        if part.normalizer is not None:
            facts["normalize_observations"] = True, f"the {name}"
        elif part._executor is not None:  # it has weights, so its graph can no longer change
            facts.setdefault("normalize_observations", (False, f"the {name}"))
        if isinstance(part, StochasticPolicy) and part._surrogate != "ratio":
            facts["surrogate"] = part._surrogate, "the policy"
        if part.updater is not None:
            if name == "policy":
                facts["max_grad_norm"] = part.updater._clip_norm, "the policy's updater"
            rate = getattr(part.updater.optimizer, "learning_rate", None)
            if isinstance(rate, float) or f"{name}_lr" in options:
                facts[f"{name}_lr"] = rate, f"the {name}'s updater"
    if "replay" in parts:
        facts |= {k: (value, "the replay") for k, value in replay_options(parts["replay"]).items()}
    if "noise" in parts and ("exploration_noise" in options or hasattr(parts["noise"], "sigma")):
        facts["exploration_noise"] = getattr(parts["noise"], "sigma", None), "the noise"

    fields = kind.__dataclass_fields__
    implied = {name: value for name, (value, _) in facts.items() if name in fields}
    if "policy" in parts or "critic" in parts:  # their inputs change only on request
        implied.setdefault("normalize_observations", False)
    if "policy" in parts and "saturation_penalty" in fields:  # it gets the critic's gradient alone
        implied["saturation_penalty"] = 0
    config = kind.from_keywords(implied | dict(options))
    for key, (value, owner) in facts.items():
        name = key.partition(" ")[0]
        if name in options and getattr(config, name) != value:
            raise InvalidInputError(
                f"{name}={options[name]!r} contradicts {owner}, which has {value!r}. "
                f"Leave {name} out."
            )
    return config


def replay_options(replay: Any) -> dict[str, Any]:
    """The options that a given replay settles. A foreign one may mean anything by these names."""
    capacity, recency = (getattr(replay, name, None) for name in ("capacity", "recency"))
    options = {"replay_recency": recency if isinstance(recency, Real) else 0.0}
    return options | ({"replay_capacity": capacity} if isinstance(capacity, Real) else {})


class Assembly:
    """Hands an agent its parts: the given ones as they are, and the rest made from the config."""

    def __init__(
        self, agent: str, source: EnvSource, config: Any, given: Mapping[str, Any]
    ) -> None:
        self._agent, self._spec, self._config, self.given = agent, source.spec, config, given
        self._device = find_device(config.device)
        networks = {k: given[k] for k in ("policy", "critic") if k in given}
        for name, part in networks.items():
            if not isinstance(part, ObservingPart):
                raise InvalidInputError(f"{name} must be one of symrl's parts, got {part!r:.80}.")
            hint = part._format.fields[0].hint
            try:
                require_spec(source.spec, part.spec, f"To fit the {name}, the environment")
            except InvalidInputError as error:
                raise InvalidInputError(f"{error}{hint}") from None
            if part._executor is not None and part.params.device != self._device:
                raise InvalidInputError(
                    f"device={config.device!r} contradicts the {name}, on {part.params.device}."
                )
        dtypes = {part.dtype for part in networks.values()}
        if len(dtypes) > 1:
            raise InvalidInputError("The policy and the critic must have the same dtype.")
        self.dtype = dtypes.pop() if dtypes else np.dtype(np.float32)
        found = [part.normalizer for part in networks.values() if part.normalizer is not None]
        self._normalizer = found[0] if found else None
        if self._normalizer is None and config.normalize_observations:
            self._normalizer = ObservationNormalizer(source.spec)
        for name, part in networks.items():
            if part.normalizer is not self._normalizer and (part.normalizer or part._executor):
                raise InvalidInputError(
                    f"Policy and critic must share one normaliser: make the {name} with it."
                )

    def part(
        self,
        name: str,
        kind: type[P] | tuple[type[P], ...],
        make: Callable[..., P],
        *,
        clip_norm: float | None = None,
        **settings: Any,
    ) -> P:
        """The "policy" or the "critic", with parameters and an updater."""
        part = self.given.get(name)
        if part is None:
            shared = {
                "hidden": self._config.hidden,
                "normalizer": self._normalizer,
                "dtype": self.dtype,
            }
            part = make(self._spec, **shared, **settings)
        if not isinstance(part, kind):
            kinds = " or ".join(k.__name__ for k in (kind if isinstance(kind, tuple) else [kind]))
            raise InvalidInputError(
                f"{self._agent} needs a {kinds} as its {name}, got a {type(part).__name__}."
            )
        if part.normalizer is not self._normalizer:
            part._use_normalizer(self._normalizer, part.dtype)
        updater = Updater(Adam(getattr(self._config, f"{name}_lr")), clip_norm=clip_norm)
        if part._executor is None:
            part.define_exe(updater, seed=self.seed(name), device=self._device)
        elif part.updater is None:
            updater._bind(part.params)
            part._updater = updater
        return part

    def seed(self, purpose: str) -> int:
        return derive(self._config.seed, purpose)

    def check_batch(self, name: str, rows: int, *parts: ObservingPart) -> None:
        """Refuses a number of rows whose activations cannot fit in memory."""
        widths = sum(d.shape[-1] for p in parts for d in p.graph.parameters.values() if d.shape)
        row_bytes = 8 * (4 * widths + 4 * self._spec.observation_dim + 100)
        checks.fits_in_memory(f"{name} of {rows:,} rows", rows * row_bytes, "Make it smaller.")


def recipe_of(part: Any) -> dict[str, Any]:
    """How to rebuild a part and its updater; None for what holds the user's code."""
    found = {}
    pieces = {"part": part}
    if isinstance(part, Part):
        pieces |= {"updater": part.updater, "grad_req": part.executor.grad_req}
    for name, value in pieces.items():
        try:
            found[name] = recipes.describe(value)
        except recipes.NoRecipeError:
            found[name] = None
    return found
