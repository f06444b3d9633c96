"""Does a critic that sees more than the policy help? A pendulum with poor sensors, on five seeds.

The policy is the same in both: it sees only the sensors. One critic also sees the true state.
"""

import numpy as np
from gymnasium import spaces

import symrl
from symrl.envs.twins.pendulum import Pendulum

NOISE = np.float32([0.3, 0.3, 1.5])
STEPS = {"PPO": 100_000, "SAC": 20_000}


class NoisyPendulum(Pendulum):
    def __init__(self, keys):
        super().__init__()
        self.observation_space = spaces.Dict(dict.fromkeys(keys, spaces.Box(-np.inf, np.inf, (3,))))

    def initial(self, ctx, n):
        return super().initial(ctx, n) | {"noise": NOISE * ctx.normal((n, 3))}

    def observe(self, state):
        truth = super().observe(state)
        both = {"sensors": truth + state["noise"], "truth": truth}
        return {key: both[key] for key in self.observation_space}

    def transition(self, ctx, state, action):
        after, *outcome = super().transition(ctx, state, action)
        return after | {"noise": NOISE * ctx.normal(tuple(state["noise"].shape))}, *outcome


def score(name, hidden, seed):
    env, options = NoisyPendulum(["sensors", *hidden]), {"n_envs": 8} if name == "PPO" else {}
    agent = getattr(symrl, name)(env, critic_only=hidden, seed=seed, **options)
    return agent.train(STEPS[name], progress=False).evaluate(50, seed=1000 + seed).mean


if __name__ == "__main__":
    for name in STEPS:
        for hidden in ((), ("truth",)):
            scores = np.round([score(name, hidden, seed) for seed in range(5)])
            print(f"{name}, critic_only={hidden}: {scores.mean():.0f}, {scores}", flush=True)
