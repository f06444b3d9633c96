"""`Builder`: makes an agent's networks and state, and so knows them all."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from symrl.agents.base.setup import Setup
from symrl.agents.base.state_registry import PARTS
from symrl.compiler.devices import find_device
from symrl.compiler.frontend.tracing import Cell
from symrl.configs import AgentConfig
from symrl.critics import CategoricalQ
from symrl.envs.sources import require_spec
from symrl.errors import InvalidInputError, MissingCodeError
from symrl.executors import Compiled
from symrl.executors.methods import Array
from symrl.experience import (
    Explorer,
    GaussianNoise,
    NoiseProtocol,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    ReplayProtocol,
)
from symrl.experience.exploration.explorers import NoisyExplorer
from symrl.experience.exploration.sampling import RememberingExplorer, SamplingExplorer
from symrl.experience.protocols import require_methods
from symrl.experience.step_checks import check_extra_names
from symrl.parts import ObservationNormalizer, Part
from symrl.parts.observing import ObservingPart
from symrl.parts.view import visible_space
from symrl.policies import Policy, StochasticPolicy
from symrl.updaters import Adam, Updater
from symrl.updaters.optimizers import Optimizer
from symrl.utils import checks, recipes
from symrl.utils.fields import Column
from symrl.utils.images import image_leaves
from symrl.utils.schedules import Schedule
from symrl.utils.seeds import derive
from symrl.utils.spaces import ActionBounds, continuous_bounds
from symrl.utils.types import State, Stateful

P = TypeVar("P", bound=Part)
Net = TypeVar("Net", bound=ObservingPart)
T = TypeVar("T")
S = TypeVar("S", bound=Stateful)
_SWAP = "To change what a base class builds, pass that part by keyword in your __init__."


class Builder:
    """What `build` receives. All that it makes or keeps is seeded, saved and loaded.

    `dtype` is the float type of the agent's networks. Where a method takes a `rate`, that is the
    name of the option that holds a learning rate. Among a network's `settings`, `optimizer` and
    `constraints` are for its `Updater`.
    """

    def __init__(self, agent: str, setup: Setup) -> None:
        self._agent, self._registry, self._given = agent, setup.registry, setup.parts
        self._config, self._spec = setup.config, setup.source.spec
        self._recipes, self._device = setup.recipes, find_device(self._config.device)
        self._widens_networks, self._idle = setup.widens_networks, setup.idle
        self.stated = setup.stated
        """The options that the user gave, as against defaults and those of a checkpoint."""
        self.is_loading = setup.is_loading
        """Whether a checkpoint's state will be set once all is built."""
        networks = {k: self._given[k] for k in ("policy", "critic") if k in self._given}
        for name, part in networks.items():
            self._check_given(name, part)
        dtypes = {part.graph.dtype for part in networks.values()}
        if len(dtypes) > 1:
            raise InvalidInputError("The policy and the critic must have the same dtype.")
        self.dtype: np.dtype = dtypes.pop() if dtypes else np.dtype(np.float32)
        found = [part.normalizer for part in networks.values() if part.normalizer is not None]
        self._normalizer = found[0] if found else None
        if self._normalizer is None and self._config.normalize_observations:
            encoder = next((part.encoder for part in networks.values()), self._config.encoder)
            self._normalizer = ObservationNormalizer(self._spec, encoder=encoder)
        self._registry.normalizer = self._normalizer
        for name, part in networks.items():
            if part.normalizer is not self._normalizer and (part.normalizer or part.has_parameters):
                raise InvalidInputError(
                    f"Policy and critic must share one normaliser: make the {name} with it."
                )

    def policy(self, kind: type[Net], *, accepts: type | None = None, **settings: Any) -> Net:
        """Returns the user's `policy=`, or else a new policy that learns at `policy_lr`.

        Args:
            kind: The class of a new policy, which gets the agent's widths, normaliser and Adam.
            accepts: The class that the user's policy must have; by default `kind`.
            **settings: Further keywords for `kind`.
        """
        if self._config.activation is not None:
            settings["activation"] = self._config.activation
        if keys := getattr(self._config, "critic_only", ()):
            settings["ignore"] = keys
        policy = self._network("policy", kind, accepts, "policy_lr", settings)
        if keys and policy.ignore != keys:
            raise InvalidInputError(f"For critic_only, make your policy with ignore={keys}.")
        return policy

    def critic(self, kind: type[Net], *, accepts: type | None = None, **settings: Any) -> Net:
        """Returns the user's `critic=`, or else a new critic that learns at `critic_lr`.

        The arguments are those of `policy`. Make further critics with `sibling`.
        """
        if (widths := getattr(self._config, "critic_hidden", None)) is not None:
            settings = {"hidden": widths} | settings
        critic = self._network("critic", kind, accepts, "critic_lr", settings)
        if isinstance(critic, CategoricalQ):
            self._limit_values(critic.limit, is_chosen="critic" in self._given)
        return critic

    def network(self, name: str, kind: type[Net], *, rate: str, **settings: Any) -> Net:
        """Makes and returns any other network, with the agent's widths, normaliser and dtype.

        One that learns at `critic_lr`, where there is no `critic`, takes `critic_hidden`.

        Args:
            name: Its name in checkpoints.
            kind: Its class, such as `symrl.Network`.
            rate: The option that holds its learning rate.
            **settings: Keywords for `kind`, which win over the agent's.
        """
        if name in PARTS:
            raise InvalidInputError(f"{name!r} is the name of what builder.{name} makes.")
        is_critic = rate == "critic_lr" and "critic" not in self._registry.asked
        if is_critic and self._widens_networks and "hidden" not in settings:
            widths = getattr(self._config, "critic_hidden", None)
            settings["hidden"] = self._config.hidden if widths is None else widths
        return self._network(name, kind, None, rate, settings)

    def add(
        self, name: str, part: P, *, rate: str, optimizer: Optimizer | None = None, **limits: Any
    ) -> P:
        """Gives a part of your making whichever of parameters and Adam it lacks, and returns it.

        Args:
            name: Its name in checkpoints.
            part: The part, such as a `LearnedScalar`.
            rate: The option that holds its learning rate.
            optimizer: One to use in place of a plain Adam.
            **limits: Keywords for its `Updater`, such as `clip_norm`.
        """
        recipe, updater = self._recipes.get(name, {}), Updater(optimizer or Adam(), **limits)
        if recipe.get("updater"):
            is_new = name == "policy" and "max_grad_norm" in self.stated
            renewed = {"clip_norm": limits.get("clip_norm")} if is_new else {}
            updater = recipes.build(recipe["updater"], **renewed)
        grad_req = recipes.build(recipe.get("grad_req", "write"))
        part.equip(updater, seed=self.seed(name), device=self._device, grad_req=grad_req)
        assert part.updater is not None
        is_given = name in self._given
        for option, other in self._registry.rates:
            if not is_given and option != rate and other.optimizer is part.updater.optimizer:
                raise InvalidInputError(
                    f"{name} shares its optimiser with the part that follows {option}, so it "
                    f"cannot follow {rate}. Make it with builder.network."
                )
        self.follow_rate(part.updater, rate, at_once=part.updater is updater)
        return self.keep(name, part)

    def sibling(self, part: P, label: str | int) -> P:
        """Returns a part like `part`, with other random weights. `label` tells siblings apart."""
        other = part.sibling(seed=self.seed(str(label)))
        return self.keep(f"{label}_{self._name_of(part)}", other)

    def target(self, part: P) -> P:
        """Returns a copy of `part` without an updater, for `sync_weights_to`."""
        return self.keep(f"target_{self._name_of(part)}", part.clone())

    def keep(self, name: str, thing: S) -> S:
        """Saves and loads `thing` as `name`, by its `get_state` and `set_state`. Returns it."""
        require_methods(name, thing, Stateful)
        if self._registry.kept.setdefault(name, thing) is not thing:
            hint = _SWAP if name in PARTS else ""
            raise InvalidInputError(f"{self._agent} has two parts named {name!r}. {hint}")
        return thing

    def remember(self, *attributes: str) -> None:
        """Saves and loads the agent's attributes: numbers, arrays, and lists and dicts of them.

        A compiled step keeps the value that it was traced with; see `scheduled`.
        """
        self._registry.remembered += attributes

    def compile(
        self,
        name: str,
        function: Callable[..., object],
        *,
        repeat: bool = False,
        shared: Sequence[str] = (),
        seed: int | None = None,
    ) -> Compiled:
        """Returns `symrl.compile` of `function` on the agent's back end, saved as `name`.

        The other arguments are those of `symrl.compile`; by default the seed follows from the name.
        """
        config, seed = self._config, self.seed(name) if seed is None else seed
        where: State = {"backend": config.backend, "threads": config.threads}
        return self.keep(name, Compiled(function, repeat=repeat, shared=shared, seed=seed, **where))

    def scheduled(self, option: str) -> Callable[[], Array]:
        """Returns a function that gives the present value of an option, also inside `update`.

        `option` is the name of a field of the type `Scheduled`.
        """
        value = self._option(option)
        if not isinstance(value, Schedule):
            return lambda: value
        cell = Cell(option, np.array(value.start, self.dtype), self._device)
        self._registry.followers.append(lambda steps: cell.set(value(steps)))
        return cell.get

    def follow_rate(self, updater: Updater, rate: str, *, at_once: bool = True) -> None:
        """Ties an updater's learning rate to an option's schedule, and to a new value at `load`.

        Args:
            updater: The updater, whose default optimiser is meant.
            rate: The name of the option.
            at_once: Whether an option that is a plain number replaces the optimiser's rate now.
        """
        value, optimizer = self._option(rate), updater.optimizer
        if self.is_loading and rate in self.stated and updater.optimizers != [optimizer]:
            raise InvalidInputError(
                f"{rate} would miss the parameters that have an optimiser of their own among the "
                "updater's rules. Load without it, and set the learning_rate of each of "
                "updater.optimizers."
            )
        self._registry.rates.append((rate, updater))
        if optimizer is not None and isinstance(value, Schedule):
            self._registry.scheduled_rates.add(optimizer, rate, value)
        elif optimizer is not None and at_once:
            optimizer.learning_rate = value

    def extra(self, name: str, shape: Sequence[int] = (), dtype: DTypeLike | None = None) -> None:
        """Keeps a further value with each step, which `update` finds in its batch.

        Args:
            name: Its key among the explorer's `extras`, or else in the step's `info`.
            shape: Its shape for one step.
            dtype: Its type; by default that of the networks.
        """
        check_extra_names([*(column.name for column in self._registry.extras), name])
        self._registry.extras.append(
            Column(name, checks.widths("shape", shape), dtype or self.dtype)
        )

    def explore(self, explorer: Explorer) -> None:
        """Explores with `explorer`, in place of the policy's samples or of noise."""
        explorer.reseed(self.seed("explore"))
        self._registry.kept["explorer"] = explorer

    def sampling(self, policy: StochasticPolicy) -> None:
        """Explores by the policy's samples, with its memory and as `sde_steps` says."""
        period, state = getattr(self._config, "sde_steps", None) or 1, policy.state_field
        if period > 1 and not getattr(policy, "state_dependent", False):
            raise InvalidInputError(
                "sde_steps needs continuous actions; a GaussianMLPPolicy of yours also needs "
                "state_dependent=True."
            )
        draws = self._spec.action_space, policy.noise_kind, policy.noise_size, period
        self.explore(RememberingExplorer(*draws, state) if state else SamplingExplorer(*draws))

    def has_given(self, name: str) -> bool:
        """Whether the user has passed that part, such as "critic"."""
        return name in self._given

    def no_use_for(self, *options: str) -> None:
        """Refuses these options if the user has given them, as they would have no effect."""
        self._idle.update(checks.choice("option", x, self._config.options()) for x in options)

    def noise(self, default: NoiseProtocol | None = None) -> NoiseProtocol:
        """Explores with noise, and returns that noise.

        It is the user's `noise=`, or else `default`, or else Gaussian as `exploration_noise` says.
        """
        sigma = getattr(self._config, "exploration_noise", 0.1)
        schedule = sigma if isinstance(sigma, Schedule) else None
        noise = self._part(
            "noise", lambda: default or GaussianNoise(schedule(0) if schedule else sigma)
        )
        require_methods("noise", noise, NoiseProtocol)
        space, seed = self._spec.action_space, self.seed("explore")
        self._registry.kept["explorer"] = NoisyExplorer(space, seed, noise, self.dtype, schedule)
        return noise

    def replay(self, default: ReplayProtocol | None = None) -> ReplayProtocol:
        """Returns the user's `replay=`, or else `default`, or else one as the options say."""

        def make() -> ReplayProtocol:
            capacity, recency = self._option("replay_capacity"), self._option("replay_recency")
            if alpha := getattr(self._config, "replay_priority", 0):
                if "replay_recency" in self.stated and recency:
                    raise InvalidInputError(
                        f"replay_recency needs replay_priority=0, but that is {alpha:g}."
                    )
                return PrioritizedReplayBuffer(capacity, self.seed("replay"), alpha=alpha)
            return ReplayBuffer(capacity, self.seed("replay"), recency=recency)

        replay = self._part("replay", make if default is None else lambda: default)
        require_methods("replay", replay, ReplayProtocol)
        return replay

    def function(self, name: str) -> Callable[..., object] | None:
        """The user's `compute_reward=` or `compute_terminated=`, if it is given."""
        function = self._part(name, lambda: None)
        if name in self._given and not callable(function):
            raise InvalidInputError(f"{name} must be a function, got {function!r:.80}.")
        return function

    def action_bounds(self) -> ActionBounds:
        """Returns the actions' `low`, `high`, `center` and `radius`, each shaped like an action.

        It refuses any actions but those of a bounded Box.
        """
        return continuous_bounds(self._agent, self._spec.action_space, self.dtype)

    def seed(self, purpose: str) -> int:
        """Returns a seed that follows from the agent's seed and the text `purpose`."""
        return derive(self._config.seed, purpose)

    def check_rows(self, what: str, rows: int, at_once: int | None = None) -> None:
        """Refuses rows that cannot fit in memory, with the activations of all or `at_once` many."""
        graphs = {part.graph for part in self._registry.kept.values() if isinstance(part, Part)}
        widths = sum(d.shape[-1] for graph in graphs for d in graph.parameters.values() if d.shape)
        size = (
            32 * widths * min(at_once or rows, rows)
            + (32 * self._spec.observation_dim + 800) * rows
        )
        checks.fits_in_memory(f"{what} of {rows:,} rows", size, "Make it smaller.")

    def _part(self, name: str, make: Callable[[], T]) -> T:
        is_made = name not in self._given
        if is_made and name in self._recipes:
            raise MissingCodeError(
                f"its {name} was made with your own code, which a file cannot hold. Make it again "
                f"and pass it as {name}=; or pass acting_only=True to predict and export."
            )
        part = make() if is_made else self._given[name]
        self._registry.asked[name] = part, is_made
        return part

    def _network(
        self, name: str, kind: type[Net], accepts: type | None, rate: str, settings: dict[str, Any]
    ) -> Net:
        clip_norm = getattr(self._config, "max_grad_norm", None) if name == "policy" else None
        constraints, optimizer = (settings.pop(key, None) for key in ("constraints", "optimizer"))
        usual: State = {"spec": self._spec, "hidden": self._config.hidden, "dtype": self.dtype}
        usual["normalizer"] = None if "spec" in settings else self._normalizer
        is_default = not settings.keys() & {"spec", "network"}
        seen = visible_space(self._spec.observation_space, settings.get("ignore", ()))
        if is_default and image_leaves(seen, self._config.encoder):
            usual["encoder"] = self._config.encoder
        part = self._part(name, lambda: kind(**usual | settings))
        if not issubclass(found := type(part), wanted := accepts or kind):
            raise InvalidInputError(
                f"{self._agent} needs a {wanted.__name__} as its {name}, got a {found.__name__}."
            )
        if name in self._given and part.normalizer is not self._normalizer:
            part.use_normalizer(self._normalizer)
        if (
            isinstance(part, Policy)
            and name == "policy"
            and getattr(self._config, "action_masks", False)
        ):
            part.use_masks()
        options = self._config.options().keys()
        can_remember = "memory" in options or options == AgentConfig.options().keys()
        if part.graph.state_size and not (name == "policy" and can_remember):
            raise InvalidInputError(
                f"{self._agent} cannot train a recurrent {name}. Only PPO's policy may have a "
                "memory, which its critic then reads."
            )
        constraints = None if name in self._given else constraints
        limits = {"clip_norm": clip_norm, "constraints": constraints}
        return self.add(name, part, rate=rate, optimizer=optimizer, **limits)

    def _limit_values(self, limit: float, is_chosen: bool) -> None:
        if (scale := self._registry.rewards) is not None:
            scale.limit = limit
        elif self.stated & {"normalize_rewards", "atoms"} and not (is_chosen or self.is_loading):
            raise InvalidInputError(
                f"Without normalize_rewards, the critic would cut values off at ±{limit:g}. Leave "
                "that on, or pass critic=symrl.CategoricalQ(..., limit=) with a limit that fits."
            )

    def _check_given(self, name: str, part: object) -> None:
        if not isinstance(part, ObservingPart):
            raise InvalidInputError(f"{name} must be one of symrl's parts, got {part!r:.80}.")
        try:
            require_spec(self._spec, part.spec, f"To fit the {name}, the environment")
        except InvalidInputError as error:
            raise InvalidInputError(f"{error}{part.observation_format.fields[0].hint}") from None
        if part.has_parameters and part.params.device != self._device:
            raise InvalidInputError(
                f"device={self._config.device!r} contradicts the {name}, on {part.params.device}."
            )

    def _option(self, name: str) -> Any:
        return getattr(self._config, checks.choice("option", name, self._config.options()))

    def _name_of(self, part: Part) -> str:
        for name, kept in self._registry.kept.items():
            if kept is part:
                return name
        raise InvalidInputError(f"Hand this {type(part).__name__} to builder.add first.")
