"""symrl: a symbolic-graph DDPG and policy-gradient engine on TensorFlow.

Names are imported when they are first used, because TensorFlow takes seconds to start. Editors and
type checkers read `__init__.pyi`, which is generated from this file and the configs.
"""

import importlib
import os

from symrl.envs import twins

__version__ = "0.3.0"

# Hides TensorFlow's start-up messages, unless the user has chosen a level. Errors still raise.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

twins.register()

_HOMES = {
    "agents": "DDPG TD3 TD7 SAC TQC XQC DQN PolicyGradient PPO PenaltyPPO PGPE SHAC "
    "Agent OffPolicyAgent OnPolicyAgent Builder Batch load",
    "utils.options": "option",
    "utils.schedules": "CosineSchedule LinearSchedule Scheduled",
    "utils.spaces": "EnvSpec",
    "compiler.frontend.recording": "eager",
    "critics": "CategoricalQ ContinuousMLPQ QuantileQ ValueMLP",
    "envs.graph.env": "GraphEnv Setting",
    "envs.graph.mujoco": "MujocoEnv",
    "errors": "CheckpointError ConditionError DamagedCheckpointError DivergenceError "
    "InvalidInputError MissingCodeError MissingExtraError StorageError SymrlError UsageError "
    "WorkerError",
    "executors.compiled": "compile",
    "experience": "EpsilonExplorer Explorer ExponentialSmoothing GaussianNoise GaussianSmoothing "
    "NoiseProtocol OrnsteinUhlenbeckNoise PrioritizedReplayBuffer ReplayBuffer ReplayProtocol "
    "UniformSmoothing",
    "parts": "LearnedScalar Network ObservationNormalizer minimize",
    "policies": "AtariRAMPolicy CategoricalMLPPolicy DeterministicMLPPolicy GaussianMLPPolicy "
    "MixedMLPPolicy Policy StochasticPolicy",
    "checkpoint.checkpoints": "restore_state save_state",
    "training": "AgentProtocol Evaluation Player Recording Trainer TrainingEnvs evaluate",
    "updaters": "SGD Adam RMSProp UnitLength Updater",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
_SUBMODULES = (
    *("configs", "errors", "executors", "experience", "gradcheck", "graphs"),
    *("plots", "search", "sweeps"),
)
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"symrl.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'symrl' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"symrl.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES, "__version__"])
