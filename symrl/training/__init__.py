"""The environment loop, evaluation and logs. It knows agents only by `AgentProtocol`."""

from symrl.training.driver import AgentProtocol
from symrl.training.evaluation import Evaluation, evaluate
from symrl.training.players import Player
from symrl.training.recordings import Recording
from symrl.training.trainer import Trainer
from symrl.training.training_envs import TrainingEnvs

__all__ = [
    "AgentProtocol",
    "Evaluation",
    "Player",
    "Recording",
    "Trainer",
    "TrainingEnvs",
    "evaluate",
]
