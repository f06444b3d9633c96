"""Does reward smoothing help DDPG with a sparse, delayed reward? Needs the `plot` extra."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import symrl

KINDS = {
    "none": lambda replay: replay,
    "Gaussian, sigma 3": lambda replay: symrl.GaussianSmoothing(replay, sigma=3),
    "exponential, alpha 0.33": lambda replay: symrl.ExponentialSmoothing(replay, alpha=0.33),
    "uniform, delta 9": lambda replay: symrl.UniformSmoothing(replay, delta=9),
}


class DelayedGoal(gym.Env):
    """Steer a point into a small goal. The only reward comes 1 to 4 steps after touching it."""

    observation_space = gym.spaces.Box(-1, 1, (3,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        self.time, self.pays_at = 0, None
        return self.observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.15 * action, -1, 1)
        self.time += 1
        if self.pays_at is None and np.linalg.norm(self.position - 0.5) < 0.2:
            self.pays_at = self.time + self.np_random.integers(1, 5)
        return self.observe(), float(self.time == self.pays_at), False, self.time == 30, {}

    def observe(self):
        is_paid = self.pays_at is not None and self.time >= self.pays_at
        return np.float32([*self.position, is_paid])


def learning_curve(smooth, seed, steps, points):
    replay = smooth(symrl.ReplayBuffer(100_000, seed))
    options = {"hidden": (64, 64), "batch_size": 64, "gamma": 0.95, "exploration_noise": 0.3}
    options |= {"warmup_steps": 2000, "tau": 0.005, "normalize_observations": False}
    options |= {"critic_activation": "relu", "saturation_penalty": 0}
    options |= {"n_step": 1, "averaged_updates": 0}  # so that only the smoothing spreads rewards
    agent = symrl.DDPG(DelayedGoal, replay=replay, seed=seed, **options)
    return [agent.train(steps // points, progress=False).evaluate(40).mean for _ in range(points)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--points", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/reward-smoothing.png"))
    arguments = parser.parse_args(argv)

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    steps = arguments.steps // arguments.points * np.arange(1, arguments.points + 1)
    for name, smooth in KINDS.items():
        curves = np.array(
            [
                learning_curve(smooth, s, arguments.steps, arguments.points)
                for s in range(arguments.seeds)
            ]
        )
        mean, error = curves.mean(axis=0), curves.std(axis=0) / max(1, arguments.seeds - 1) ** 0.5
        axes.plot(steps, mean, label=name)
        axes.fill_between(steps, mean - error, mean + error, alpha=0.15)
        print(f"{name:24} final {mean[-1]:.2f} ± {error[-1]:.2f}, whole run {mean.mean():.2f}")
    axes.set(xlabel="environment steps", ylabel="success rate (raw reward)", ylim=(0, 1.02))
    axes.set_title(
        f"DDPG with a delayed reward: mean and standard error of {arguments.seeds} seeds"
    )
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out, dpi=110)
    print("Wrote", arguments.out)


if __name__ == "__main__":
    main()
