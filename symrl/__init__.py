"""symrl: a symbolic-graph DDPG and policy-gradient engine on TensorFlow.

Names are imported when they are first used, because TensorFlow takes seconds to start.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from symrl.errors import (
    CheckpointError,
    DivergenceError,
    InvalidInputError,
    MissingExtraError,
    StorageError,
    SymrlError,
    UsageError,
    WorkerError,
)

__version__ = "0.1.0"

# Hides TensorFlow's start-up messages, unless the user has chosen a level. Errors still raise.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# On newer CPUs oneDNN's notice ignores that level. Compiled steps do not use it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

_HOMES = {
    "agents": "DDPG PGPE PPO SAC TD3 Agent PenaltyPPO PolicyGradient load",
    "checkpoints": "restore_state save_state",
    "critics": "ContinuousMLPQ ValueMLP",
    "executors.compiled": "compile",
    "compiler.tracing": "eager",
    "experience": "ExponentialSmoothing GaussianNoise GaussianSmoothing OrnsteinUhlenbeckNoise "
    "PrioritizedReplayBuffer ReplayBuffer UniformSmoothing",
    "parts": "LearnedScalar ObservationNormalizer minimize",
    "policies": "AtariRAMPolicy CategoricalMLPPolicy DeterministicMLPPolicy GaussianMLPPolicy "
    "Policy StochasticPolicy",
    "spaces": "EnvSpec",
    "training": "AgentProtocol Evaluation Trainer evaluate",
    "updaters": "SGD Adam CosineSchedule LinearSchedule RMSProp Updater",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
_SUBMODULES = ("configs", "executors", "experience", "gradcheck", "graphs", "search")

if TYPE_CHECKING:
    from symrl.agents import DDPG, PGPE, PPO, SAC, TD3, Agent, PenaltyPPO, PolicyGradient, load
    from symrl.checkpoints import restore_state, save_state
    from symrl.compiler.tracing import eager
    from symrl.critics import ContinuousMLPQ, ValueMLP
    from symrl.executors.compiled import compile
    from symrl.experience import (
        ExponentialSmoothing,
        GaussianNoise,
        GaussianSmoothing,
        OrnsteinUhlenbeckNoise,
        PrioritizedReplayBuffer,
        ReplayBuffer,
        UniformSmoothing,
    )
    from symrl.parts import LearnedScalar, ObservationNormalizer, minimize
    from symrl.policies import (
        AtariRAMPolicy,
        CategoricalMLPPolicy,
        DeterministicMLPPolicy,
        GaussianMLPPolicy,
        Policy,
        StochasticPolicy,
    )
    from symrl.spaces import EnvSpec
    from symrl.training import AgentProtocol, Evaluation, Trainer, evaluate
    from symrl.updaters import SGD, Adam, CosineSchedule, LinearSchedule, RMSProp, Updater

__all__ = [
    "DDPG",
    "PGPE",
    "PPO",
    "SAC",
    "SGD",
    "TD3",
    "Adam",
    "Agent",
    "AgentProtocol",
    "AtariRAMPolicy",
    "CategoricalMLPPolicy",
    "CheckpointError",
    "ContinuousMLPQ",
    "CosineSchedule",
    "DeterministicMLPPolicy",
    "DivergenceError",
    "EnvSpec",
    "Evaluation",
    "ExponentialSmoothing",
    "GaussianMLPPolicy",
    "GaussianNoise",
    "GaussianSmoothing",
    "InvalidInputError",
    "LearnedScalar",
    "LinearSchedule",
    "MissingExtraError",
    "ObservationNormalizer",
    "OrnsteinUhlenbeckNoise",
    "PenaltyPPO",
    "Policy",
    "PolicyGradient",
    "PrioritizedReplayBuffer",
    "RMSProp",
    "ReplayBuffer",
    "StochasticPolicy",
    "StorageError",
    "SymrlError",
    "Trainer",
    "UniformSmoothing",
    "Updater",
    "UsageError",
    "ValueMLP",
    "WorkerError",
    "compile",
    "eager",
    "evaluate",
    "load",
    "minimize",
    "restore_state",
    "save_state",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"symrl.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'symrl' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"symrl.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES, "__version__"])
