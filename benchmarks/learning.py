"""Learning runs: what does each agent score after a budget of steps?

Runs go one after another; start one process for each core to use them all. The score is a
fresh evaluation, on starting states that no decision was based on.
"""

import argparse
import ast
import json
import sys
import time
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

import symrl


@dataclass
class Task:
    agent: str
    env: str
    steps: int
    options: dict = field(default_factory=dict)
    episodes: int = 20
    goal: float | None = None
    stop: str = "evaluation"
    """What ends a run at its goal: an "evaluation", or the last 20 "training" episodes."""


class Strict(gym.Wrapper):
    """Ends the run if an action is one that the mask forbids."""

    def reset(self, **options):
        obs, self.info = self.env.reset(**options)
        return obs, self.info

    def step(self, action):
        if not self.info["action_mask"][action]:
            raise SystemExit(f"The forbidden action {action} was taken.")
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info


def without_velocities(env):
    keep = np.float32({"CartPole-v1": [1, 0, 1, 0], "Pendulum-v1": [1, 1, 0]}[env.spec.id])
    return gym.wrappers.TransformObservation(env, lambda obs: obs * keep, env.observation_space)


BLIND = {"memory": "lstm", "wrappers": [without_velocities]}
ATARI = {
    "env_kwargs": {"frameskip": 1},
    "wrappers": ["AtariPreprocessing", "FrameStackObservation(4)"],
    "n_envs": 8,
}
ROBOTS = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"
GOALS = "gymnasium_robotics:"
TAXI = {"action_masks": True, "wrappers": [Strict]}
PPO_TAXI = {
    "n_envs": 8,
    "normalize_rewards": True,
    "entropy_weight": 0.01,
    "policy_lr": "linear:1e-3:0:4e5",
}
RAM = {
    "env_kwargs": {"obs_type": "ram"},
    "n_envs": 8,
    "gamma": 0.98,
    "epochs": 4,
    "normalize_observations": True,
}
SLOW = {"episodes": 3, "stop": "training"}
REPLAY_AGENTS = "DDPG", "TD3", "SAC", "TQC", "XQC", "TD7"


def each(agents, envs, steps, **task):
    return {
        f"{agent}-{env.partition('-')[0]}".lower(): Task(agent, env, steps, **task)
        for agent in agents
        for env in envs
    }


TASKS = {
    **each(REPLAY_AGENTS, ROBOTS, 100_000, episodes=10),
    **each(REPLAY_AGENTS, ["InvertedPendulum-v5"], 30_000, episodes=10),
    **each(REPLAY_AGENTS, ["InvertedDoublePendulum-v5", "Reacher-v5"], 50_000),
    **each(REPLAY_AGENTS, ["Pendulum-v1"], 15_000, episodes=50),
    **each(["PPO"], ROBOTS, 1_000_000, episodes=10),
    **each(["PPO", "DQN"], ["CartPole-v1"], 50_000),
    **each(["PPO", "DQN"], ["Acrobot-v1"], 100_000, episodes=50),
    **each(["DQN"], ["LunarLander-v3", "MountainCar-v0"], 150_000, episodes=50),
    "ddpg-mountaincar": Task("DDPG", "MountainCarContinuous-v0", 100_000, goal=90),
    "penalty-cartpole": Task("PenaltyPPO", "CartPole-v1", 150_000),
    "pg-cartpole": Task("PolicyGradient", "CartPole-v1", 400_000, goal=475),
    "pgpe-cartpole": Task("PGPE", "CartPole-v1", 400_000, goal=475),
    "ppo-boxing": Task(
        "PPO", "ALE/Boxing-v5", 500_000, RAM | {"entropy_weight": 0.01}, goal=35, **SLOW
    ),
    "penalty-boxing": Task(
        "PenaltyPPO",
        "ALE/Boxing-v5",
        500_000,
        RAM | {"rollout_steps": 512, "target_kl": 0.02},
        goal=15,
        **SLOW,
    ),
    "memory-cartpole": Task("PPO", "CartPole-v1", 200_000, BLIND),
    "memory-pendulum": Task("PPO", "Pendulum-v1", 300_000, BLIND, episodes=50),
    "ppo-pong": Task("PPO", "ALE/Pong-v5", 1_000_000, ATARI, goal=0, **SLOW),
    "dqn-taxi": Task("DQN", "Taxi-v4", 100_000, TAXI, episodes=200),
    "ppo-taxi": Task("PPO", "Taxi-v4", 400_000, TAXI | PPO_TAXI, episodes=200),
    # Fetch needs a MuJoCo before 4.2.
    "sac-fetchreach": Task("SAC", f"{GOALS}FetchReach-v4", 20_000, {"hindsight": 4}, 100),
    "sac-umaze": Task("SAC", f"{GOALS}PointMaze_UMaze-v3", 100_000, {"hindsight": 4}, 100),
}


def run(name, seed, overrides, unit):
    task, start, cpu = TASKS[name], time.perf_counter(), time.process_time()
    options = task.options | overrides
    if unit != 1:
        options["wrappers"] = [lambda env: gym.wrappers.TransformReward(env, lambda r: r * unit)]
    if "boxing" in name:
        options["policy"] = symrl.AtariRAMPolicy(18)
    if name == "ddpg-mountaincar":
        options["noise"] = symrl.OrnsteinUhlenbeckNoise()
    returns = []

    def watch(agent, row):
        if "episode_return" in row:
            returns.extend([row["episode_return"] / unit] * (row["episodes"] - len(returns)))
            if task.stop == "training":  # these take minutes
                print(name, seed, row["steps"], np.mean(returns[-20:]).round(1), file=sys.stderr)
        return (
            task.stop == "training" and len(returns) >= 20 and np.mean(returns[-20:]) >= task.goal
        )

    stop = {"target_return": task.goal, "eval_every": task.steps // 20, "eval_episodes": 20}
    with getattr(symrl, task.agent)(task.env, seed=seed, **options) as agent:
        agent.train(
            task.steps,
            progress=False,
            callbacks=[watch],
            **(stop if task.goal and task.stop == "evaluation" else {}),
        )
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        final = agent.evaluate(task.episodes, seed=1000 + seed)
    result = {"task": name, "seed": seed, "overrides": overrides, "steps": agent.steps}
    return result | {
        **({} if unit == 1 else {"unit": unit}),
        "seconds": round(seconds),
        "cpu": round(cpu),
        "training": round(float(np.mean(returns[-20:])), 1),
        "evaluation": round(final.mean / unit, 2),
        **({} if final.success_rate is None else {"success": final.success_rate}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS, metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--set", default="{}", help="options as a Python dict, in place of the defaults"
    )
    parser.add_argument("--unit", type=float, default=1, help="multiply the rewards by this")
    parser.add_argument("--out", help="append each result to this file as JSON")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        for seed in arguments.seeds:
            result = run(name, seed, ast.literal_eval(arguments.set), arguments.unit)
            print(*(f"{key} {value}" for key, value in result.items()), sep="  ", flush=True)
            if arguments.out:
                with open(arguments.out, "a") as file:
                    print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
