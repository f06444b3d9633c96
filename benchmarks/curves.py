"""Draws the training curves that `learning.py --out FILE` kept: curves.py FILE PICTURE."""

import json
import sys

import numpy as np
from matplotlib.figure import Figure


def main(source, picture):
    with open(source) as file:
        results = [json.loads(line) for line in file]
    curves = {}
    for result in results:
        agent, env = result["task"].split("-")
        curves.setdefault(env, {}).setdefault(agent, []).append(np.array(result["curve"]).T)

    figure = Figure(figsize=(4.5 * len(curves), 3.4), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (env, agents) in zip(panels, sorted(curves.items()), strict=True):
        for agent, seeds in sorted(agents.items()):
            steps = seeds[0][0]
            returns = np.array([np.interp(steps, *seed) for seed in seeds])
            axes.plot(steps, returns.mean(axis=0), label=agent.upper())
            axes.fill_between(steps, returns.min(axis=0), returns.max(axis=0), alpha=0.2)
        axes.set(title=env, xlabel="steps", ylabel="mean of the last 20 training episodes")
        axes.legend()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
