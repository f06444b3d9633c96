"""Greedy return against the seconds of training on one core, each agent at its own defaults.

    wall_clock.py run FILE LIBRARY ALGORITHM    appends a curve; run sbx with the peers' Python
    wall_clock.py draw FILE PICTURE

Imports and compilation count. Evaluations do not.
"""

import json
import os
import sys
import time

ENV, STEPS, PERIOD, EPISODES = "Ant-v5", 100_000, 5000, 5


def run(file, library, algorithm, seed="0"):
    start = time.perf_counter()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # before any library counts the cores
    import gymnasium as gym
    from time_to_target import make, score

    train, act = make(library, algorithm, ENV, int(seed))
    env, seconds, curve = gym.make(ENV), 0.0, []
    for _ in range(STEPS // PERIOD):
        train(PERIOD)
        seconds += time.perf_counter() - start
        curve.append((round(seconds, 1), round(score(env, act, EPISODES), 1)))
        start = time.perf_counter()
    with open(file, "a") as stream:
        print(json.dumps({"name": f"{library} {algorithm}", "curve": curve}), file=stream)


def draw(file, picture):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    with open(file) as stream:
        for result in map(json.loads, stream):
            seconds, returns = zip(*result["curve"], strict=True)
            axes.plot([x / 60 for x in seconds], returns, ".-", label=result["name"])
    title = f"{ENV}, {STEPS:,} steps each"
    axes.set(title=title, xlabel="minutes on one core", ylabel="greedy return", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    {"run": run, "draw": draw}[sys.argv[1]](*sys.argv[2:])
