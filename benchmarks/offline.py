"""Cloning and TD3+BC on steps of a half-trained SAC, which go through a Minari dataset.

The steps are sampled, as D4RL's "medium" ones are. Scores are of 10 greedy episodes.
"""

import argparse
import os
import tempfile
import warnings

import gymnasium as gym
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

import symrl

ENV, NAME, EPISODES = "HalfCheetah-v5", "halfcheetah/medium-v0", 100


def episode(env, teacher, seed):
    observations, actions, outcomes = [env.reset(seed=seed)[0]], [], []
    while not (outcomes and any(outcomes[-1][1:])):
        actions.append(teacher.sample(observations[-1]))
        obs, *outcome, _ = env.step(actions[-1])
        observations.append(obs)
        outcomes.append(outcome)
    names = ("rewards", "terminations", "truncations")
    columns = dict(zip(names, map(np.array, zip(*outcomes, strict=True)), strict=True))
    return EpisodeBuffer(observations=np.array(observations), actions=np.array(actions), **columns)


def run(seed, teacher_steps, updates, threads):
    options = {"seed": seed, "threads": threads}
    teacher, env = symrl.SAC(ENV, **options).train(teacher_steps, progress=False), gym.make(ENV)
    buffers = [episode(env, teacher, 5000 + number) for number in range(EPISODES)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        with warnings.catch_warnings(action="ignore"):  # of the missing description
            minari.create_dataset_from_buffers(NAME, buffers, env)
        agents = {
            "teacher": teacher,
            "cloning": symrl.TD3(ENV, **options).imitate(NAME, progress=False),
            "TD3+BC": symrl.TD3(ENV, bc_weight=0.4, **options).fit(NAME, updates, progress=False),
        }
    scores = {"data": np.mean([buffer.rewards.sum() for buffer in buffers])}
    scores |= {name: agent.evaluate(10, seed=1000 + seed).mean for name, agent in agents.items()}
    print("seed", seed, *(f"{name} {x:,.0f}" for name, x in scores.items()), sep="  ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--teacher-steps", type=int, default=40_000)
    parser.add_argument("--updates", type=int, default=50_000)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        run(seed, arguments.teacher_steps, arguments.updates, arguments.threads)
