"""A controller from start to finish: a simulator of your own, a curriculum, and a C header.

A lander has to hover at a height of 1. Its action is a mode, the main engine or the weak trim
thruster, and a force. Its mass is drawn for each episode, and only the critic sees it. Kill the
script at any time and start it again: it goes on as if nothing had happened.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import symrl

DT, GRAVITY, STEPS, TOP_LEVEL = 0.05, 9.81, 100, 4
TRIM, MAIN = 0, 1


class Lander(gym.Env):
    """With each `level` it starts higher and falls faster."""

    observation_space = spaces.Dict(
        sensors=spaces.Box(-np.inf, np.inf, (3,)), mass=spaces.Box(0.5, 1.5, (1,))
    )
    action_space = spaces.Dict(mode=spaces.Discrete(2), force=spaces.Box(0, 1, (1,)))

    def __init__(self, level=0):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw, reach = self.np_random.uniform, 0.2 + self.level
        self.body = np.array([1 + draw(0, reach), -draw(0, reach / 2), 0])
        self.mass = draw(0.8, 1.2)
        return self.observation(), {}

    def step(self, action):
        is_main, force = action["mode"] == MAIN, float(action["force"][0])
        thrust = 12 + 18 * force if is_main else 14 * force  # the main engine cannot idle
        height, speed, _ = self.body
        speed += DT * (acceleration := thrust / self.mass - GRAVITY)
        self.body = np.array([height + DT * speed, speed, acceleration])
        miss = abs(self.body[0] - 1)
        reward = 1 / (1 + 2 * miss) - 0.1 * is_main
        return self.observation(), reward, bool(self.body[0] < 0), False, {"miss": miss}

    def observation(self):
        return {"sensors": np.float32(self.body), "mass": np.float32([self.mass])}

    def get_state(self):
        return {"level": self.level, "body": self.body, "mass": self.mass}

    def set_state(self, state):
        vars(self).update(state)


gym.register("Lander-v0", Lander, max_episode_steps=STEPS)


def curriculum(agent, episode):
    """A lander that has flown well moves up a level. What this returns is logged."""
    levels = list(agent.training_envs.get_attr("level"))
    if episode["return"] > 0.6 * STEPS:
        levels[episode["env"]] = min(levels[episode["env"]] + 1, TOP_LEVEL)
        agent.training_envs.set_attr("level", levels)
    return {"level": np.mean(levels)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--out", type=Path, default=Path("runs/lander"))
    arguments = parser.parse_args(argv)
    if any(arguments.out.glob("checkpoints/*/checkpoint.json")):
        agent = symrl.load(arguments.out)
    else:
        agent = symrl.PPO("Lander-v0", n_envs=8, critic_only=("mass",), gamma=0.95)
    run = {"run_dir": arguments.out, "log_every": 2000, "checkpoint_every": 10_000}
    agent.train(max(arguments.steps - agent.steps, 0), on_episode=curriculum, **run)
    result = agent.evaluate(20, env=gym.make("Lander-v0", level=TOP_LEVEL))
    print(f"Return at the top level: {result}, {result.info['miss']:.2f} m off at the end")
    print("Wrote", agent.export(arguments.out / "lander.h"))


if __name__ == "__main__":
    main()
