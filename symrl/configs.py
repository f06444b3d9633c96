"""The options of each agent and of a training run. Every field is also a command-line flag."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from symrl import checks
from symrl.errors import InvalidInputError
from symrl.randomness import check_seed

__all__ = [
    "DDPGConfig",
    "PGPEConfig",
    "PPOConfig",
    "PenaltyPPOConfig",
    "PolicyGradientConfig",
    "RunOptions",
    "SACConfig",
    "TD3Config",
]

Check = Callable[[str, Any], Any]


def _number(**limits: Any) -> Check:
    return functools.partial(checks.number, **limits)


def _integer(at_least: int = 1, at_most: int = 2**62) -> Check:
    return functools.partial(checks.integer, at_least=at_least, at_most=at_most)


def _choice(*options: str) -> Check:
    return functools.partial(checks.choice, options=options)


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _each(check: Check, names: str) -> dict[str, Check]:
    return dict.fromkeys(names.split(), check)


# An option means the same in every agent that has it, so it has one check.
_CHECKS: dict[str, Check] = {
    "seed": lambda name, value: check_seed(value),
    "hidden": checks.widths,
    "device": lambda name, value: str(value).strip().lower(),
    "backend": _choice("auto", "native", "xla"),
    "threads": _optional(_integer(1, 4096)),
    "n_envs": _integer(1, 4096),
    "workers": _integer(0, 4096),
    "warmup_steps": _integer(0),
    "updates_per_step": _number(at_least=0, at_most=1000),
    "tau": _number(above=0, at_most=1),
    "warmup": _choice("random", "policy"),
    "critic_activation": _choice("relu", "silu", "elu", "tanh"),
    "surrogate": _choice("ratio", "log"),
    "covariance": _choice("fixed", "diagonal", "cholesky"),
    "max_grad_norm": _optional(_number(above=0)),
    **_each(_number(at_least=0, at_most=1), "gamma gae_lambda"),
    **_each(_number(at_least=0), "policy_lr critic_lr temperature_lr entropy_weight penalty"),
    **_each(_number(at_least=0), "exploration_noise target_noise target_noise_clip"),
    **_each(_number(at_least=0), "saturation_penalty replay_recency"),
    **_each(_number(above=0), "clip_range max_kl target_kl initial_std initial_temperature"),
    **_each(_optional(_number()), "target_entropy target_return"),
    **_each(_integer(), "batch_size replay_capacity update_every policy_delay log_every"),
    **_each(_integer(), "eval_episodes keep_checkpoints"),
    **_each(_integer(1, 10_000), "n_step epochs lbfgs_iterations"),
    "episodes_per_update": _integer(2),
    **_each(_optional(_integer()), "rollout_steps eval_every checkpoint_every"),
    **_each(checks.flag, "normalize_observations layer_norm baseline standardize"),
    **_each(checks.flag, "adapt_penalty save_replay tensorboard progress"),
}


def check_option(name: str, value: Any) -> Any:
    """The value of an option in its plain form."""
    return _CHECKS[name](name, value)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks its fields, and brings them to their plain form."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = check_option(field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """As the constructor, but a misspelt name gets the nearest one as a hint."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                raise checks.unknown("option", name, known)
        return cls(**keywords)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The options of `train`."""

    progress: bool = True
    """Show a progress bar, or plain lines where the output is no terminal."""
    log_every: int = 1000
    """Steps between rows of metrics."""
    eval_every: int | None = None
    """Steps between evaluations. By default none, or 5,000 with eval_env or target_return."""
    eval_episodes: int = 10
    """Episodes in each evaluation."""
    target_return: float | None = None
    """Stop when an evaluation's mean return reaches this."""
    checkpoint_every: int | None = None
    """Steps between checkpoints in the run directory; 50,000 by default."""
    keep_checkpoints: int = 3
    """How many of the newest checkpoints to keep."""
    save_replay: bool = True
    """Put the replay in checkpoints, which an exact resume needs."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Options):
    seed: int = 0
    """Seeds the weights, the exploration and the environments."""
    hidden: tuple[int, ...] = (64, 64)
    """The widths of the hidden layers."""
    gamma: float = 0.99
    """The discount."""
    policy_lr: float = 1e-3
    """The policy's learning rate."""
    n_envs: int = 1
    """Environments that are stepped together; with workers, one for each by default."""
    workers: int = 0
    """Ray actors that share the environments; 0 steps them in this process."""
    normalize_observations: bool = False
    """Standardise observations by running statistics, inside the policy."""
    device: str = "cpu"
    """Where to learn: cpu, gpu or gpu:N. Acting stays on the host."""
    backend: str = "auto"
    """What runs the steps: native, xla, or auto for the first of those that can."""
    threads: int | None = None
    """The most threads for a native step; by default the cores at hand, up to 4."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers > self.n_envs:
            raise InvalidInputError(
                f"workers is {self.workers}, but n_envs is {self.n_envs}: each worker needs an "
                "environment. Raise n_envs."
            )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        workers = check_option("workers", keywords.get("workers", 0))
        return super().from_keywords({"n_envs": max(workers, 1), **keywords})


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig):
    hidden: tuple[int, ...] = (128, 128)
    """The widths of the hidden layers."""
    normalize_observations: bool = True
    """Standardise observations by running statistics, inside the policy."""
    critic_lr: float = 1e-3
    """The critic's learning rate."""
    tau: float = 0.01
    """How far the targets move towards their networks at each update."""
    batch_size: int = 128
    """Transitions in each update."""
    replay_capacity: int = 1_000_000
    """The most transitions that the replay keeps."""
    replay_recency: float = 1.0
    """How strongly the replay favours new steps: 0 draws uniformly, 1 in proportion to newness."""
    warmup_steps: int = 5000
    """Steps before the first update."""
    warmup: str = "random"
    """How to act during warm-up: random (uniformly) or policy (with exploration)."""
    update_every: int = 16
    """Steps between blocks of updates; 1 gives the papers' schedule."""
    updates_per_step: float = 1.0
    """Updates for each environment step; may be a fraction."""
    n_step: int = 1
    """Rewards that are summed before bootstrapping."""
    layer_norm: bool = False
    """Layer norm in the critics."""
    critic_activation: str = "silu"
    """The critics' activation: relu, silu, elu or tanh."""


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(OffPolicyConfig):
    # A single critic overestimates; slower targets and less noise steady it.
    tau: float = 0.005
    exploration_noise: float = 0.1
    """The standard deviation of Gaussian exploration, in half action ranges."""
    saturation_penalty: float = 0.1
    """The pull away from the action bounds, against the critic's mean gradient; 0 for none."""


@dataclass(frozen=True, kw_only=True)
class TD3Config(DDPGConfig):
    tau: float = 0.01
    exploration_noise: float = 0.2
    policy_delay: int = 2
    """Critic updates for each update of the policy and the targets."""
    target_noise: float = 0.2
    """The standard deviation of the noise on target actions, in half action ranges."""
    target_noise_clip: float = 0.5
    """The limit of that noise."""


@dataclass(frozen=True, kw_only=True)
class SACConfig(OffPolicyConfig):
    initial_temperature: float = 0.2
    """The weight of the entropy at the start."""
    temperature_lr: float = 1e-3
    """The learning rate of the log temperature; 0 keeps it fixed."""
    target_entropy: float | None = None
    """The entropy to aim for, of actions scaled to [-1, 1]; minus their number by default."""


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AgentConfig):
    critic_lr: float = 1e-3
    """The critic's learning rate."""
    rollout_steps: int | None = None
    """Steps of each environment in an iteration. By default they make about 1,024 together."""
    batch_size: int = 256
    """Transitions in each minibatch."""
    epochs: int = 10
    """Passes over each rollout, in minibatches."""
    gae_lambda: float = 0.95
    """The lambda of generalised advantage estimation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rollout_steps is None:
            object.__setattr__(self, "rollout_steps", max(1, 1024 // self.n_envs))

    @property
    def rollout_size(self) -> int:
        """Steps in an iteration, over all environments."""
        assert self.rollout_steps is not None
        return self.rollout_steps * self.n_envs


@dataclass(frozen=True, kw_only=True)
class PolicyGradientConfig(OnPolicyConfig):
    policy_lr: float = 3e-3
    """The policy's learning rate."""
    gae_lambda: float = 1.0
    """1 gives the reward-to-go; less mixes in the baseline's estimates."""
    baseline: bool = True
    """Subtract a learned value from the reward-to-go."""
    standardize: bool = True
    """Bring the advantages of each rollout to mean 0 and deviation 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.baseline and self.gae_lambda != 1:
            raise InvalidInputError("A gae_lambda below 1 contradicts baseline=False.")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    clip_range: float = 0.2
    """How far the probability ratio may leave 1 and still be rewarded."""
    entropy_weight: float = 0.0
    """The weight of the entropy bonus."""
    max_grad_norm: float | None = 0.5
    """The limit on the norm of the policy's gradient."""


@dataclass(frozen=True, kw_only=True)
class PenaltyPPOConfig(OnPolicyConfig):
    penalty: float = 0.5
    """The weight of the KL penalty at the start."""
    adapt_penalty: bool = True
    """Move the penalty so that the KL of each iteration nears target_kl."""
    target_kl: float = 0.01
    """The KL to aim for."""
    max_kl: float = 0.04
    """No step beyond this KL is accepted."""
    lbfgs_iterations: int = 20
    """L-BFGS-B iterations for each rollout."""
    surrogate: str = "ratio"
    """ratio for mean(ratio * advantage), or log for mean(log probability * advantage)."""


@dataclass(frozen=True, kw_only=True)
class PGPEConfig(AgentConfig):
    hidden: tuple[int, ...] = ()
    """The widths of the hidden layers; none makes a linear policy."""
    gamma: float = 1.0
    """The discount."""
    policy_lr: float = 0.1
    """The learning rate of the search distribution."""
    episodes_per_update: int = 20
    """Episodes, each with parameters of its own, in an update."""
    initial_std: float = 0.5
    """The standard deviation of the search at the start."""
    covariance: str = "diagonal"
    """What the search learns beside its mean: fixed, diagonal or cholesky."""


CONFIGS: dict[str, type[AgentConfig]] = {
    "DDPG": DDPGConfig,
    "TD3": TD3Config,
    "SAC": SACConfig,
    "PolicyGradient": PolicyGradientConfig,
    "PPO": PPOConfig,
    "PenaltyPPO": PenaltyPPOConfig,
    "PGPE": PGPEConfig,
}

# How an agent behaved before it had these options.
_IF_ABSENT = {
    "saturation_penalty": 0.0,
    "critic_activation": "relu",
    "replay_recency": 0.0,
    "backend": "xla",
    "threads": None,
}


def stored_options(agent: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a checkpoint or a run, with the options that its agent has gained since."""
    absent = {name: value for name, value in _IF_ABSENT.items() if name not in stored}
    return {**stored} | {k: value for k, value in absent.items() if hasattr(CONFIGS.get(agent), k)}
