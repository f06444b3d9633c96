"""The options of each agent and of a training run. Every field is also a command-line flag."""

import inspect
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.options import Options, option
from symrl.utils.schedules import LinearSchedule, Scheduled
from symrl.utils.seeds import check_seed
from symrl.utils.types import ENCODERS, MAX_ENVS, State

_MASKS = "Take only the actions that the environment's mask allows"
_SDE = "Explore with noise that is a function of the observation, drawn anew after this many steps"
_ACTIVATIONS = ("relu", "silu", "elu", "tanh")
CONTINUOUS, MEMORY = "continuous actions", "a memory"
IMAGES, ONLY_IMAGES = "images", "nothing but images"
OWN_UPDATE = "an `update` of yours"
CASES = (CONTINUOUS, MEMORY, IMAGES, ONLY_IMAGES)


def _critic_widths() -> tuple[int, ...] | None:
    return option(
        None,
        "The widths of the critics' hidden layers, if not those of hidden",
        check=lambda name, widths: None if widths is None else checks.widths(name, widths),
        fixed=True,
    )


def _critic_only() -> tuple[str, ...]:
    help = "The keys of a Dict observation that only critics see"
    return option((), help, check=checks.names, fixed=True)


def _saturation_penalty(default: float) -> float:
    help = "The pull away from the action bounds, against the critic's mean gradient; 0 for none"
    return option(default, help, at_least=0)


def _saturation_limit() -> float:
    help = "Up to this share of a bound, that pull spares actions that the critic pushes outwards"
    return option(0.998, help, at_least=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The options of `train`."""

    progress: bool = option(True, "Show a progress bar, or plain lines where there is no terminal")
    log_every: int = option(1000, "Steps between rows of metrics", at_least=1)
    eval_every: int | None = option(
        None,
        "Steps between evaluations. By default none, or 5,000 with eval_env or target_return",
        at_least=1,
    )
    eval_episodes: int = option(10, "Episodes in each evaluation", at_least=1)
    eval_in_place: bool = option(
        False, "Evaluate in the training environment, between its episodes, and make no second one"
    )
    target_return: float | None = option(None, "Stop when an evaluation's mean return reaches this")
    checkpoint_every: int | None = option(
        None, "Steps between checkpoints in the run directory; 50,000 by default", at_least=1
    )
    keep_checkpoints: int = option(3, "How many of the newest checkpoints to keep", at_least=1)
    save_replay: bool = option(True, "Put the replay in checkpoints, which an exact resume needs")
    tensorboard: bool = option(False, "Also write the metrics for TensorBoard")


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Options):
    """The options of every agent.

    `SUITED` maps special tasks, such as images, to the defaults that hold for them.
    """

    SUITED: ClassVar[Mapping[str, State]] = {}
    """Other defaults for special tasks. Of two that apply, the later wins."""

    seed: int = option(
        0,
        "Seeds the weights, the exploration and the environments",
        check=lambda name, seed: check_seed(seed),
    )
    hidden: tuple[int, ...] = option(
        (64, 64),
        "The widths of the hidden layers; none makes a linear policy",
        check=checks.widths,
        fixed=True,
    )
    activation: str | None = option(
        None,
        "The activation of the policy, and of an on-policy critic; by default the agent's own",
        choices=_ACTIVATIONS,
        fixed=True,
    )
    encoder: str = option(
        "auto",
        "How observations enter the default networks: flat, cnn, or auto for cnn on images",
        choices=ENCODERS,
        fixed=True,
    )
    gamma: float = option(0.99, "The discount", at_least=0, at_most=1)
    policy_lr: Scheduled = option(1e-3, "The policy's learning rate", at_least=0)
    n_envs: int = option(
        1,
        "Environments stepped together; by default one for each worker",
        at_least=1,
        at_most=MAX_ENVS,
    )
    workers: int = option(
        0, "Ray actors that share the environments; 0 steps them here", at_least=0, at_most=4096
    )
    worker_timeout: float | None = option(
        1800.0,
        "Seconds for a worker's block of steps, after which it is replaced",
        above=0,
    )
    normalize_observations: bool = option(
        False, "Standardise observations by running statistics, inside the policy", fixed=True
    )
    normalize_rewards: bool = option(
        False, "Learn from rewards divided by the deviation of the discounted return", fixed=True
    )
    device: str = option(
        "cpu",
        "Where to learn: cpu, gpu or gpu:N. Acting stays on the host",
        check=lambda name, device: str(device).strip().lower(),
    )
    backend: str = option(
        "auto",
        "What runs the steps: native, xla, or auto for the first of those that can",
        choices=("auto", "native", "xla"),
    )
    loop: str = option(
        "auto",
        "What drives train: native for a GraphEnv, python, or auto for the first of those that can",
        choices=("auto", "native", "python"),
    )
    threads: int | None = option(
        None, "The most threads for a native step; by default up to 4", at_least=1, at_most=4096
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers > self.n_envs:
            raise InvalidInputError(
                f"workers is {self.workers}, but n_envs is {self.n_envs}: each worker needs an "
                "environment. Raise n_envs."
            )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> Self:
        workers = cls.options()["workers"].checked(keywords.get("workers", 0))
        return super().from_keywords({"n_envs": max(workers, cls.n_envs), **keywords})

    @classmethod
    def suited(cls, cases: Container[str]) -> State:
        """The defaults of those cases, apart from any that a subclass declares anew."""
        found: State = {}
        for base in reversed(cls.__mro__):
            found = {k: x for k, x in found.items() if k not in inspect.get_annotations(base)}
            for case, defaults in vars(base).get("SUITED", {}).items():
                found |= defaults if case in cases else {}
        return found

    def overridden(self, options: Mapping[str, object]) -> Self:
        """With other values, as far as an agent's saved state allows them."""
        workers = self.options()["workers"].checked(options.get("workers", 0))
        new = self.from_keywords({**self.record(), "n_envs": max(self.n_envs, workers), **options})
        for name in (name for name, described in self.options().items() if described.fixed):
            if getattr(new, name) != getattr(self, name):
                raise InvalidInputError(
                    f"{name} cannot change on loading, since the saved arrays and their shapes "
                    f"depend on it: it was {getattr(self, name)!r}, not {getattr(new, name)!r}."
                )
        return new


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(AgentConfig):
    """The options of agents that learn from a replay."""

    SUITED: ClassVar = {
        IMAGES: {"batch_size": 32, "replay_capacity": 100_000},
        ONLY_IMAGES: {"normalize_observations": False},
    }
    hidden: tuple[int, ...] = (128, 128)
    normalize_observations: bool = True
    tau: float = option(
        0.01, "How far the targets move towards their networks at each update", above=0, at_most=1
    )
    batch_size: int = option(128, "Transitions in each update", at_least=1)
    replay_capacity: int = option(1_000_000, "The most transitions in the replay", at_least=1)
    replay_recency: float = option(
        1.0,
        "How strongly the replay favours new steps: 0 draws uniformly, 1 in proportion to newness",
        at_least=0,
    )
    warmup_steps: int = option(5000, "Steps before the first update", at_least=0)
    warmup: str = option(
        "random", "How to act during warm-up: random or policy", choices=("random", "policy")
    )
    guided_updates: int = option(
        50_000,
        "Updates after imitate over which the demonstrations let go of the policy; 0 for at once",
        at_least=0,
    )
    update_every: int = option(16, "Steps between blocks of updates; 1 in the papers", at_least=1)
    updates_per_step: float = option(
        1.0, "Updates for each environment step; may be a fraction", at_least=0, at_most=1000
    )
    n_step: int = option(1, "Rewards summed before bootstrapping", at_least=1, at_most=10_000)
    replay_priority: float = option(
        0.0,
        "Above 0, draw steps by their errors to this power, in place of by their newness",
        at_least=0,
        at_most=1,
    )
    averaged_updates: int = option(
        1000,
        "predict, evaluate and export use the policy's mean over about so many updates; 0 for none",
        at_least=0,
    )
    hindsight: int = option(
        0, "Relabelled goals for each real one, in a goal environment", at_least=0, at_most=1000
    )


@dataclass(frozen=True, kw_only=True)
class DQNConfig(ReplayConfig):
    """The options of `DQN`."""

    SUITED: ClassVar = {
        IMAGES: {"policy_lr": 2.5e-4, "updates_per_step": 0.25},
        ONLY_IMAGES: {"hidden": ()},
    }
    policy_lr: Scheduled = LinearSchedule(1e-3, 2e-4, steps=100_000)
    replay_recency: float = 0.0
    replay_priority: float = 0.6
    warmup_steps: int = 1000
    n_step: int = 3
    epsilon: Scheduled = option(
        LinearSchedule(1.0, 0.02, steps=20_000),
        "The probability of a random action",
        at_least=0,
        at_most=1,
    )
    dueling: bool = option(True, "Split Q into a value and advantages", fixed=True)
    action_masks: bool = option(False, _MASKS, fixed=True)


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(ReplayConfig):
    """The options of agents that learn from a replay and have critics."""

    critic_hidden: tuple[int, ...] | None = _critic_widths()
    critic_only: tuple[str, ...] = _critic_only()
    critic_lr: Scheduled = option(1e-3, "The critic's learning rate", at_least=0)
    layer_norm: bool = option(False, "Layer norm in the critics", fixed=True)
    critic_activation: str = option(
        "silu",
        "The critics' activation: relu, silu, elu or tanh",
        choices=_ACTIVATIONS,
        fixed=True,
    )


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(OffPolicyConfig):
    """The options of `DDPG`."""

    SUITED: ClassVar = {OWN_UPDATE: {"n_step": 1}}  # which may take `next_obs` for the very next
    tau: float = 0.005  # a single critic overestimates; slower targets and real rewards steady it
    n_step: int = 3
    exploration_noise: Scheduled = option(
        0.2, "The standard deviation of Gaussian exploration, in half action ranges", at_least=0
    )
    saturation_penalty: float = _saturation_penalty(0.1)
    saturation_limit: float = _saturation_limit()
    batch_norm: bool = option(False, "Batch norm in the critics", fixed=True)
    unit_weights: bool = option(
        False, "Keep the incoming weights of the critics' hidden units at length 1", fixed=True
    )
    atoms: int | None = option(
        None,
        "Make the critics categorical, over this many values; it needs normalize_rewards",
        at_least=2,
        at_most=10_000,
        fixed=True,
    )


@dataclass(frozen=True, kw_only=True)
class TD3Config(DDPGConfig):
    """The options of `TD3`."""

    tau: float = 0.01
    n_step: int = 1
    policy_delay: int = option(2, "Critic updates for each one of policy and targets", at_least=1)
    target_noise: float = option(
        0.2, "The standard deviation of noise on target actions, in half action ranges", at_least=0
    )
    target_noise_clip: float = option(0.5, "The limit of that noise", at_least=0)
    bc_weight: float = option(
        0.0,
        "The policy's pull to the replay's actions, against Q at size 1; 0.4 gives TD3+BC",
        at_least=0,
    )


@dataclass(frozen=True, kw_only=True)
class TD7Config(OffPolicyConfig):
    """The options of `TD7`."""

    policy_lr: Scheduled = 5e-4
    critic_lr: Scheduled = option(5e-4, "The learning rate of critics and encoder", at_least=0)
    critic_activation: str = "elu"
    replay_recency: float = 0.0
    replay_priority: float = 0.4
    tau: float = option(1.0, "How far the targets move at each copy", above=0, at_most=1)
    target_period: int = option(25, "Updates between copies to the targets", at_least=1)
    embedding_size: int = option(64, "The width of the embeddings", at_least=1, fixed=True)
    exploration_noise: Scheduled = option(
        0.1, "The standard deviation of Gaussian exploration, in half action ranges", at_least=0
    )
    saturation_penalty: float = _saturation_penalty(0.0)
    saturation_limit: float = _saturation_limit()
    policy_delay: int = option(2, "Critic updates for each one of the policy", at_least=1)
    target_noise: float = option(
        0.2, "The standard deviation of noise on target actions, in half action ranges", at_least=0
    )
    target_noise_clip: float = option(0.5, "The limit of that noise", at_least=0)


@dataclass(frozen=True, kw_only=True)
class SACConfig(OffPolicyConfig):
    """The options of `SAC`."""

    initial_temperature: float = option(0.2, "The entropy's first weight", above=0, fixed=True)
    temperature_lr: Scheduled = option(
        1e-3, "The learning rate of the log temperature; 0 keeps it fixed", at_least=0
    )
    target_entropy: float | None = option(
        None, "The entropy to aim for, of actions scaled to [-1, 1]; minus their number by default"
    )
    sde_steps: int | None = option(None, _SDE, at_least=1)


@dataclass(frozen=True, kw_only=True)
class TQCConfig(SACConfig):
    """The options of `TQC`."""

    quantiles: int = option(
        25, "The quantiles of each critic", at_least=1, at_most=1000, fixed=True
    )
    dropped_quantiles: int = option(
        2, "How many of the highest are left out of the target, for each critic", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class XQCConfig(SACConfig):
    """The options of `XQC`."""

    normalize_observations: bool = False
    normalize_rewards: bool = True
    critic_hidden: tuple[int, ...] | None = (96, 96, 96, 96)
    critic_activation: str = "relu"
    layer_norm: bool = option(
        False, "Layer norm in the critics, in place of batch norm", fixed=True
    )
    policy_lr: Scheduled = LinearSchedule(1e-3, 1e-4, steps=100_000)
    critic_lr: Scheduled = LinearSchedule(1e-3, 1e-4, steps=100_000)
    tau: float = 0.02
    batch_size: int = 80
    updates_per_step: float = 2.0
    initial_temperature: float = 0.01
    target_entropy: float | None = option(
        None,
        "The entropy to aim for, of actions scaled to [-1, 1]; minus half their number by default",
    )
    atoms: int = option(
        64,
        "The values that a critic spreads its belief over",
        at_least=2,
        at_most=10_000,
        fixed=True,
    )
    policy_delay: int = option(3, "Critic updates for each one of the policy", at_least=1)


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AgentConfig):
    """The options of agents that learn from fresh rollouts."""

    critic_hidden: tuple[int, ...] | None = _critic_widths()
    critic_only: tuple[str, ...] = _critic_only()
    critic_lr: Scheduled = option(1e-3, "The critic's learning rate", at_least=0)
    initial_std: float = option(
        0.5, "The first deviation of continuous actions, in half ranges", above=0, fixed=True
    )
    rollout_steps: int | None = option(
        None,
        "Steps of each environment in an iteration; by default about 1,024 in all, and at least 16",
        at_least=1,
    )
    batch_size: int = option(256, "Transitions in each minibatch", at_least=1)
    epochs: int = option(10, "Passes over each rollout, in minibatches", at_least=1, at_most=10_000)
    gae_lambda: float = option(
        0.95, "The lambda of advantage estimation; 1 gives the reward-to-go", at_least=0, at_most=1
    )
    action_masks: bool = option(False, _MASKS, fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rollout_steps is None:
            object.__setattr__(self, "rollout_steps", max(16, 1024 // self.n_envs))

    @property
    def rollout_size(self) -> int:
        """Steps in an iteration, over all environments."""
        assert self.rollout_steps is not None
        return self.rollout_steps * self.n_envs


@dataclass(frozen=True, kw_only=True)
class PolicyGradientConfig(OnPolicyConfig):
    """The options of `PolicyGradient`."""

    policy_lr: Scheduled = 3e-3
    gae_lambda: float = 1.0
    baseline: bool = option(True, "Subtract a learned value from the reward-to-go", fixed=True)
    standardize: bool = option(True, "Bring each rollout's advantages to mean 0 and deviation 1")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.baseline and self.gae_lambda != 1:
            raise InvalidInputError("A gae_lambda below 1 contradicts baseline=False.")
        if not self.baseline and self.critic_only:
            raise InvalidInputError("critic_only needs a critic, so it contradicts baseline=False.")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    """The options of `PPO`."""

    SUITED: ClassVar = {
        CONTINUOUS: {
            "normalize_observations": True,
            "normalize_rewards": True,
            "policy_lr": LinearSchedule(5e-4, 3e-5, steps=1_000_000),
        },
        MEMORY: {"normalize_observations": True, "normalize_rewards": True, "hidden": (64,)},
        IMAGES: {
            "normalize_rewards": True,
            "policy_lr": 2.5e-4,
            "critic_lr": 2.5e-4,
            "epochs": 4,
            "entropy_weight": 0.01,
        },
        ONLY_IMAGES: {"normalize_observations": False, "hidden": ()},
    }
    clip_range: Scheduled = option(
        0.2, "How far the probability ratio may leave 1 and still be rewarded", above=0
    )
    entropy_weight: Scheduled = option(0.0, "The weight of the entropy bonus", at_least=0)
    max_grad_norm: float | None = option(0.5, "The limit on the policy's gradient norm", above=0)
    target_kl: float | None = option(
        None, "End a rollout's epochs at a minibatch whose approx_kl is 1.5 times this", above=0
    )
    sde_steps: int | None = option(None, _SDE, at_least=1)
    memory: str | None = option(
        None, "A recurrent layer before the MLP: lstm or gru", choices=("lstm", "gru"), fixed=True
    )
    memory_size: int = option(64, "The units of that layer", at_least=1, fixed=True)
    sequence_length: int = option(
        16, "The steps that a memory's gradients pass through", at_least=1, at_most=256
    )
    value_weight: float = option(
        0.5, "The weight of the critic's loss on the layers that it shares", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class PenaltyPPOConfig(OnPolicyConfig):
    """The options of `PenaltyPPO`."""

    penalty: float = option(0.5, "The weight of the KL penalty at the start", at_least=0)
    adapt_penalty: bool = option(True, "Move the penalty so that each KL nears target_kl")
    target_kl: float = option(0.01, "The KL to aim for", above=0)
    max_kl: float = option(0.04, "No step beyond this KL is accepted", above=0)
    lbfgs_iterations: int = option(20, "L-BFGS-B iterations a rollout", at_least=1, at_most=10_000)
    surrogate: str = option(
        "ratio",
        "ratio for mean(ratio * advantage), or log for mean(log probability * advantage)",
        choices=("ratio", "log"),
    )


@dataclass(frozen=True, kw_only=True)
class SHACConfig(OnPolicyConfig):
    """The options of `SHAC`."""

    gamma: float = 0.97
    n_envs: int = 4
    rollout_steps: int | None = option(
        16, "The steps that a gradient passes through, in each environment", at_least=1, at_most=128
    )
    policy_lr: Scheduled = 2e-3
    critic_lr: Scheduled = 2e-3
    batch_size: int = 64
    epochs: int = 2
    normalize_observations: bool = True
    normalize_rewards: bool = True
    tau: float = option(0.8, "How far the target critic moves at each rollout", above=0, at_most=1)
    max_grad_norm: float | None = option(1.0, "The limit on the policy's gradient norm", above=0)


@dataclass(frozen=True, kw_only=True)
class PGPEConfig(AgentConfig):
    """The options of `PGPE`."""

    hidden: tuple[int, ...] = ()
    gamma: float = 1.0
    policy_lr: Scheduled = option(0.1, "The learning rate of the search distribution", at_least=0)
    episodes_per_update: int = option(20, "Episodes, each with its own parameters", at_least=2)
    initial_std: float = option(0.5, "The search's first standard deviation", above=0, fixed=True)
    covariance: str = option(
        "diagonal",
        "What the search learns beside its mean: fixed, diagonal or cholesky",
        choices=("fixed", "diagonal", "cholesky"),
        fixed=True,
    )


CONFIGS: dict[str, type[AgentConfig]] = {
    config.__name__.removesuffix("Config"): config
    for config in (
        *(DDPGConfig, TD3Config, TD7Config, SACConfig, TQCConfig, XQCConfig, DQNConfig),
        *(PolicyGradientConfig, PPOConfig, PenaltyPPOConfig, PGPEConfig, SHACConfig),
    )
}
"""The built-in agents by name."""

__all__ = ["AgentConfig", "OffPolicyConfig", "OnPolicyConfig", "RunOptions"]
__all__ += [config.__name__ for config in CONFIGS.values()]
