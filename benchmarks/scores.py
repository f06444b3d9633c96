"""Draws each seed's score from the file of `learning.py --out FILE`: scores.py FILE PICTURE."""

import json
import sys

import numpy as np
from matplotlib.figure import Figure


def main(source, picture):
    scores = {}
    with open(source) as file:
        for result in map(json.loads, file):
            agent, env = result["task"].split("-")
            scores.setdefault(env, {}).setdefault(agent.upper(), []).append(result["evaluation"])

    figure = Figure(figsize=(2.2 * len(scores), 2.8), layout="constrained")
    panels = figure.subplots(1, len(scores), squeeze=False)[0]
    for axes, (env, agents) in zip(panels, scores.items(), strict=True):
        for agent, seeds in sorted(agents.items()):
            axes.bar(agent, np.mean(seeds), color="lightsteelblue")
            axes.plot([agent] * len(seeds), seeds, "k.")
        axes.set_title(env)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("return: the mean and each seed")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
