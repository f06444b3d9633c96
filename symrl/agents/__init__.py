"""The bases of agents, and the built-in ones, which use only what yours can."""

from symrl.agents.base.agent import Agent
from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.off_policy import OffPolicyAgent
from symrl.agents.base.on_policy import OnPolicyAgent
from symrl.agents.ddpg import DDPG
from symrl.agents.dqn import DQN
from symrl.agents.penalty_ppo import PenaltyPPO
from symrl.agents.pgpe import PGPE
from symrl.agents.policy_gradient import PolicyGradient
from symrl.agents.ppo import PPO
from symrl.agents.sac import SAC
from symrl.agents.shac import SHAC
from symrl.agents.td3 import TD3
from symrl.agents.td7 import TD7
from symrl.agents.tqc import TQC
from symrl.agents.xqc import XQC

load = Agent.load

__all__ = ["Agent", "Batch", "Builder", "OffPolicyAgent", "OnPolicyAgent", "load"]
__all__ += ["DDPG", "DQN", "SAC", "TD3", "TD7", "TQC", "XQC"]
__all__ += ["PGPE", "PPO", "SHAC", "PenaltyPPO", "PolicyGradient"]
