"""Stores a small checkpoint of each agent in the present format: python -m tests.stored.write

Run it once for each new format. Those of released formats must never be written again.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import symrl
from symrl.checkpoint import checkpoints
from tests.envs import varied, weights

if __name__ == "__main__":
    archive = Path(__file__).with_name(f"format-{checkpoints.VERSION}.zip")
    archive.touch(exist_ok=False)
    with tempfile.TemporaryDirectory() as folder:
        for name in symrl.configs.CONFIGS:
            with symrl.eager(), varied(name) as agent:
                agent.train(48, progress=False).save(Path(folder, name))
                obs = np.random.default_rng(0).normal(size=(5, agent.spec.observation_dim))
                now = {"obs": obs, "action": agent.predict(obs), "weights": weights(agent)}
                later = weights(agent.train(16, progress=False))
                np.savez(Path(folder, f"{name}.npz"), **now, weights_later=later)
        shutil.make_archive(archive.with_suffix(""), "zip", folder)
