"""Stores a small checkpoint of each agent in the present format: python -m tests.stored.write

Run it once for each new format. Those of released formats must never be written again.
"""

from pathlib import Path

import numpy as np

import symrl
from symrl import checkpoints
from tests.envs import SMALL, varied, weights

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{checkpoints.VERSION}")
    folder.mkdir()
    for name in SMALL:
        with symrl.eager(), varied(name) as agent:
            agent.train(48, progress=False).save(folder / name)
            obs = np.random.default_rng(0).normal(size=(5, agent.spec.observation_dim))
            now = {"obs": obs, "action": agent.predict(obs), "weights": weights(agent)}
            later = weights(agent.train(16, progress=False))
            np.savez(folder / f"{name}.npz", **now, weights_later=later)
