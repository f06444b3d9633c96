"""The built-in agents, each made of the public parts."""

from symrl.agents.agent import Agent
from symrl.agents.ddpg import DDPG
from symrl.agents.loading import load
from symrl.agents.penalty_ppo import PenaltyPPO
from symrl.agents.pgpe import PGPE
from symrl.agents.policy_gradient import PolicyGradient
from symrl.agents.ppo import PPO
from symrl.agents.sac import SAC
from symrl.agents.td3 import TD3

__all__ = ["DDPG", "PGPE", "PPO", "SAC", "TD3", "Agent", "PenaltyPPO", "PolicyGradient", "load"]
