"""Learning runs: does each agent reach its goal within its budget of steps?

Runs go one after another; start one process for each core to use them all. The last column of
the table is a fresh evaluation, on starting states that no decision was based on.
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
    goal: float
    options: dict = field(default_factory=dict)
    episodes: int = 20
    stop: str | None = None
    """What ends a long run early at the goal: "evaluation", or the last 20 "training" episodes."""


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
ROBOTS, GOALS = ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid"), "gymnasium_robotics:"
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
    "normalize_observations": True,
}
TASKS = {
    "ddpg-pendulum": Task("DDPG", "Pendulum-v1", 15_000, -200, episodes=50),
    "td3-pendulum": Task("TD3", "Pendulum-v1", 15_000, -200, episodes=50),
    "sac-pendulum": Task("SAC", "Pendulum-v1", 15_000, -200, episodes=50),
    "ddpg-mountaincar": Task("DDPG", "MountainCarContinuous-v0", 100_000, 90, stop="evaluation"),
    "ppo-cartpole": Task("PPO", "CartPole-v1", 60_000, 475),
    "penalty-cartpole": Task("PenaltyPPO", "CartPole-v1", 150_000, 475),
    "pg-cartpole": Task("PolicyGradient", "CartPole-v1", 400_000, 475, stop="evaluation"),
    "pgpe-cartpole": Task("PGPE", "CartPole-v1", 400_000, 475, stop="evaluation"),
    "ppo-acrobot": Task("PPO", "Acrobot-v1", 150_000, -100),
    "ppo-invertedpendulum": Task("PPO", "InvertedPendulum-v5", 100_000, 950),
    "ppo-boxing": Task(
        "PPO",
        "ALE/Boxing-v5",
        500_000,
        35,
        RAM | {"epochs": 4, "entropy_weight": 0.01},
        episodes=3,
        stop="training",
    ),
    "penalty-boxing": Task(
        "PenaltyPPO",
        "ALE/Boxing-v5",
        500_000,
        15,
        RAM | {"rollout_steps": 512, "epochs": 4, "target_kl": 0.02},
        episodes=3,
        stop="training",
    ),
    **{  # no defaults were chosen on these, except DDPG's on InvertedPendulum
        f"{agent.lower()}-{env.lower()}": Task(agent, f"{env}-v5", 30_000, goal)
        for agent in ("DDPG", "TD3", "SAC")
        for env, goal in {
            "InvertedPendulum": 950,
            "InvertedDoublePendulum": 9100,
            "Reacher": -3.75,
        }.items()
    },
    **{
        f"{agent.lower()}-{env.lower()}": Task(agent, f"{env}-v5", 100_000, goal, episodes=10)
        for agent, goals in {"TD3": (5500, 1200), "SAC": (6500, 2000)}.items()
        for env, goal in zip(("HalfCheetah", "Hopper"), goals, strict=True)
    },
    **{
        f"{agent.lower()}-{env.lower()}": Task(agent, f"{env}-v5", 100_000, goal, episodes=10)
        for agent, goals in {
            "TD7": (9800, 2800, 3900, 3200, 3000),
            "DDPG": (6300, 2500, 0, 0, 0),
        }.items()
        for env, goal in zip(ROBOTS, goals, strict=True)
    },
    "td7-invertedpendulum": Task("TD7", "InvertedPendulum-v5", 30_000, 950),
    "td7-pendulum": Task("TD7", "Pendulum-v1", 15_000, -200, episodes=50),
    "tqc-pendulum": Task("TQC", "Pendulum-v1", 15_000, -200, episodes=50),
    "tqc-halfcheetah": Task("TQC", "HalfCheetah-v5", 100_000, 6500, episodes=10),
    "xqc-pendulum": Task("XQC", "Pendulum-v1", 15_000, -200, episodes=50),
    "xqc-inverteddoublependulum": Task("XQC", "InvertedDoublePendulum-v5", 50_000, 9100),
    "xqc-reacher": Task("XQC", "Reacher-v5", 50_000, -3.75, episodes=100),
    **{
        f"xqc-{env.lower()}": Task("XQC", f"{env}-v5", 100_000, goal, episodes=10)
        for env, goal in zip(ROBOTS, (8500, 3000, 3600, 3000, 3000), strict=True)
    },
    **{
        f"ppo-{env.lower()}": Task("PPO", f"{env}-v5", 1_000_000, goal, episodes=10)
        for env, goal in zip(ROBOTS, (3000, 2300, 3000), strict=False)
    },
    "memory-cartpole": Task("PPO", "CartPole-v1", 200_000, 475, BLIND),
    "memory-pendulum": Task("PPO", "Pendulum-v1", 300_000, -250, BLIND, episodes=50),
    "ppo-pong": Task("PPO", "ALE/Pong-v5", 1_000_000, 0, ATARI, episodes=3, stop="training"),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 50_000, 475),
    "dqn-acrobot": Task("DQN", "Acrobot-v1", 100_000, -85, episodes=50),
    "dqn-lunarlander": Task("DQN", "LunarLander-v3", 150_000, 200, episodes=50),
    "dqn-mountaincar": Task("DQN", "MountainCar-v0", 150_000, -110, episodes=50),
    "dqn-taxi": Task("DQN", "Taxi-v4", 100_000, 7, TAXI, episodes=200),
    "ppo-taxi": Task("PPO", "Taxi-v4", 400_000, 7, TAXI | PPO_TAXI, episodes=200),
    # Their goal is a success rate. Fetch needs a MuJoCo before 4.2.
    "sac-fetchreach": Task("SAC", f"{GOALS}FetchReach-v4", 20_000, 0.9, {"hindsight": 4}, 100),
    "sac-umaze": Task("SAC", f"{GOALS}PointMaze_UMaze-v3", 100_000, 0.9, {"hindsight": 4}, 100),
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
    returns, curve = [], []

    def watch(agent, row):
        if "episode_return" in row:
            returns.extend([row["episode_return"] / unit] * (row["episodes"] - len(returns)))
            curve.append((row["steps"], round(float(np.mean(returns[-20:])), 1)))
            if task.stop == "training":  # these take minutes
                print(name, seed, *curve[-1], file=sys.stderr)
        return task.stop == "training" and len(returns) >= 20 and curve[-1][1] >= task.goal

    stop = {"target_return": task.goal, "eval_every": task.steps // 20, "eval_episodes": 20}
    with getattr(symrl, task.agent)(task.env, seed=seed, **options) as agent:
        agent.train(
            task.steps,
            progress=False,
            callbacks=[watch],
            **(stop if task.stop == "evaluation" else {}),
        )
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        final = agent.evaluate(task.episodes, seed=1000 + seed)
    result = {"task": name, "seed": seed, "overrides": overrides, "steps": agent.steps}
    return result | {
        **({} if unit == 1 else {"unit": unit}),
        "seconds": round(seconds),
        "cpu": round(cpu),
        "training": curve[-1][1],
        "evaluation": round(final.mean / unit, 2),
        **({} if final.success_rate is None else {"success": final.success_rate}),
        "curve": curve,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS, metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--set", default="{}", help="options as a Python dict, in place of the defaults"
    )
    parser.add_argument("--unit", type=float, default=1, help="multiply the rewards by this")
    parser.add_argument("--out", help="append each result, with its curve, to this file as JSON")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        for seed in arguments.seeds:
            result = run(name, seed, ast.literal_eval(arguments.set), arguments.unit)
            print(
                *(f"{key} {value}" for key, value in result.items() if key != "curve"),
                sep="  ",
                flush=True,
            )
            if arguments.out:
                with open(arguments.out, "a") as file:
                    print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
