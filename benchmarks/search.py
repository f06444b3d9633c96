"""A search of ranges against a grid over the same ranges, with the same number of steps.

The grid has the ends and the middle of three ranges, so 27 trials. The search draws for as long as
another whole trial fits into their steps. Each one's best setting is then trained on new seeds.
"""

import sys
import tempfile

import numpy as np

import symrl

ENV, STEPS, FIXED = "symrl/Pendulum-v1", 40_000, {"n_envs": 16, "threads": 1}
RANGES = {
    "policy_lr": ("log", 1e-5, 1e-1),
    "gamma": ("uniform", 0.8, 1),
    "initial_std": ("log", 0.05, 2),
}
GRID = {"policy_lr": [1e-5, 1e-3, 1e-1], "gamma": [0.8, 0.9, 1], "initial_std": [0.05, 0.32, 2]}
BUDGET = 27 * STEPS


def sweep(out, seed, **varied):
    run = {"steps": STEPS, "eval_every": STEPS // 5, "progress": False}
    return symrl.sweeps.sweep("ppo", ENV, out=out, seed=seed, seeds=1, **FIXED | run | varied)


def search(out, seed):
    rows = []
    while more := (BUDGET - sum(row["steps"] or STEPS for row in rows)) // STEPS:
        rows = sweep(out, seed, ranges=RANGES, draws=len(rows) + more)
    return rows


def confirmed(row):
    agents = (
        symrl.PPO(ENV, seed=seed, **FIXED, **{name: row[name] for name in RANGES})
        for seed in range(100, 103)
    )
    return np.mean([x.train(STEPS, progress=False).evaluate(20).mean for x in agents])


if __name__ == "__main__":
    for seed in [*map(int, sys.argv[1:])] or range(3):
        with tempfile.TemporaryDirectory() as out:
            found = {"grid": sweep(f"{out}/a", seed, grid=GRID), "search": search(f"{out}/b", seed)}
        for name, rows in found.items():
            print(f"seed {seed}, {name} of {len(rows)}: {confirmed(rows[0]):.0f} with {rows[0]}")
