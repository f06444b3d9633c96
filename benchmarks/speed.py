"""Steps per second of symrl, SBX, Stable-Baselines3, RLtools and rejax, with the same settings.

The libraries take turns, so that a noisy machine slows them alike. Each peer runs on one core and
on all, and the better counts. Ratios are of symrl as it comes; a further line shows it on one core.
Run it on an idle machine: `make bench`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

PEERS = ["sbx", "sb3"]
LABELS = {"sbx": "SBX", "sb3": "Stable-Baselines3", "rltools": "RLtools", "rejax": "rejax"}
PICTURED = {
    "DDPG Pendulum-v1 64 every 1": "DDPG, Pendulum, width 64",
    "SAC Pendulum-v1 64 every 1": "SAC, Pendulum, width 64",
    "SAC HalfCheetah-v5 256 every 1": "SAC, HalfCheetah, width 256",
    "DQN CartPole-v1 64 every 1": "DQN, CartPole",
    "PPO CartPole-v1": "PPO, CartPole",
    "PPO Pong": "PPO, Pong's pixels",
    "SAC UnitPendulum-v1 64 every 1 against RLtools": "SAC, Pendulum, against C++",
    "TD3 symrl/Pendulum-v1 64 every 1": "TD3, Pendulum as a graph",
    "PPO symrl/CartPole-v1, 64 environments": "PPO, CartPole as a graph",
}


def cases():
    """name -> (kind, settings, the fewest steps in a turn, the contestants beside symrl)."""
    found = {}

    def add(algorithm, env, width, block, others, note=""):
        settings = {"algorithm": algorithm, "env": env, "width": width, "batch": width}
        name = f"{algorithm} {env} {width} every {block}{note}"
        found[name] = "off_policy", settings | {"block": block}, 8192 // width, others

    for env, width in [("Pendulum-v1", 64), ("HalfCheetah-v5", 256)]:
        for algorithm in ("DDPG", "TD3", "SAC"):
            for block in (1, 16):
                add(
                    algorithm,
                    env,
                    width,
                    block,
                    [*PEERS, "bound"] + ["parts"] * (algorithm == "DDPG"),
                )
    add("SAC", "HalfCheetah-v5", 128, 16, PEERS)
    add("SAC", "UnitPendulum-v1", 64, 1, ["rltools", "bound"], " against RLtools")
    for algorithm in ("TD3", "SAC"):
        add(algorithm, "symrl/Pendulum-v1", 64, 1, ["rejax"])
    for env, others in {"CartPole-v1": ["rejax"], "HalfCheetah-v5": []}.items():
        case = "many", {"env": f"symrl/{env}"}, 2048, [*others, "gymnasium"]
        found[f"PPO symrl/{env}, 64 environments"] = case
    for block in (1, 16):
        found[f"DQN CartPole-v1 64 every {block}"] = "dqn", {"block": block}, 128, PEERS
    found["PPO CartPole-v1"] = "ppo", {}, 2048, [*PEERS, "bound"]
    found["PPO with an LSTM"] = "recurrent", {}, 1024, ["sb3"]
    found["PPO Pong"] = "pixels", {}, 1024, ["sb3"]
    found["get_action 256-256"] = "acting", {}, 2000, [*PEERS, "numpy"]
    found["An outside gradient, batch 64"] = "outside", {}, 200, []
    return found


class Contestant:
    def __init__(self, python, library, cores=None, checkout=None):
        self.library = library + " before" * bool(checkout)
        self.name = self.library if cores is None else f"{library}, {cores} cores"
        command = [python, str(Path(__file__).with_name("contestant.py")), library]
        self._process = subprocess.Popen(
            command + ([] if cores is None else [str(cores)]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | ({"PYTHONPATH": checkout} if checkout else {}),
        )
        self.import_seconds = self.ask()

    def ask(self, **request):
        """The seconds that the request took."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def race(name, case, contestants, rounds):
    """Returns the ratios of symrl to each peer, round by round."""
    kind, settings, steps, others = case
    field = [c for c in contestants if c.library.split()[0] in ("symrl", *others)]
    if "symrl/" in name:  # an earlier checkout may have no twins
        field = [c for c in field if "before" not in c.library]
    first, turn = {}, {}
    for one in field:
        # The first steps include warm-up and compilation; the next ones size the turns.
        first[one] = one.ask(case=kind, settings=settings) + one.ask(
            steps=576 if kind in ("off_policy", "dqn", "acting", "outside") else 2048
        )
        turn[one] = steps * max(1, round(0.5 / one.ask(steps=steps)))
    rates = {one: [] for one in field}
    for _ in range(rounds):
        for one in field:
            time.sleep(0.3)  # lets the last contestant's threads stop spinning
            rates[one].append(turn[one] / one.ask(steps=turn[one]))

    print(f"\n{name}")
    ours = rates[field[0]]
    rivals, found = {}, {}
    for one in field:  # a peer's thread settings share a line; symrl's do not
        rivals.setdefault(one.name if one.library == "symrl" else one.library, []).append(one)
    for group in rivals.values():
        best = max(group, key=lambda c: statistics.median(rates[c]))
        ratios = [a / b for a, b in zip(ours, rates[best], strict=True)]
        against = "" if best is field[0] else f"  symrl/this {spread(ratios, '.2f')}"
        print(
            f"  {best.name:16} {spread(rates[best]):>28} /s  set-up {first[best]:4.1f} s{against}"
        )
        found[best.library] = ratios
    return {peer: found[peer] for peer in LABELS if peer in found}


def draw(results, path):
    from matplotlib.figure import Figure

    shown = {title: results[name] for name, title in PICTURED.items() if name in results}
    figure = Figure(figsize=(8.5, 0.8 + 0.5 * len(shown)), layout="constrained")
    axes, colors = figure.subplots(), {peer: f"C{i}" for i, peer in enumerate(LABELS)}
    for row, ratios in enumerate(shown.values()):
        for place, (peer, values) in enumerate(ratios.items()):
            y, ratio = row + 0.38 * (place - (len(ratios) - 1) / 2), statistics.median(values)
            axes.barh(y, ratio - 1, 0.34, left=1, color=colors[peer])
            axes.text(
                max(ratio, 1) * 1.04, y, f"{ratio:.1f} times {LABELS[peer]}", va="center", size=8
            )
    axes.set_yticks(range(len(shown)), shown, size=9)
    axes.set(
        xscale="log", xlim=(1, 150), xlabel="symrl's steps a second, as a multiple of the peer's"
    )
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def spread(values, form=",.0f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has the peers")
    parser.add_argument("--libraries", nargs="*", default=[*PEERS, "rltools", "rejax"])
    parser.add_argument("--before", help="another checkout of symrl, to race against too")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--picture", help="a file to draw the main ratios in")
    parser.add_argument("only", nargs="*", help="run the cases whose names contain one of these")
    arguments = parser.parse_args()

    ours = ("symrl", "parts", "numpy", "bound", "gymnasium")
    contestants = [Contestant(sys.executable, name) for name in ours]
    for name in ("symrl", "parts") if arguments.before else ():
        contestants.append(Contestant(sys.executable, name, checkout=arguments.before))
    contestants.append(Contestant(sys.executable, "symrl", 1))
    cores = sorted({1, len(os.sched_getaffinity(0))})
    contestants += [
        Contestant(arguments.peers, name, n) for name in arguments.libraries for n in cores
    ]
    imports = {
        one.library: one.import_seconds
        for one in reversed(contestants)
        if one.library in ("symrl", *arguments.libraries)
    }
    print("Import:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in imports.items()))
    print("Medians, with the range over the rounds. Set-up covers building, warm-up and compiling.")
    results = {
        name: race(name, case, contestants, arguments.rounds)
        for name, case in cases().items()
        if not arguments.only or any(part in name for part in arguments.only)
    }
    for one in contestants:
        one.close()
    if arguments.picture:
        draw(results, arguments.picture)


if __name__ == "__main__":
    main()
