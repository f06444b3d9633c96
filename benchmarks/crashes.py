"""Kills a run with SIGKILL at random moments, resumes it each time, and compares the end.

Each attempt is forked from a process that has imported TensorFlow but not started it, which saves
the import. Most kills fall just after a checkpoint, where the next save is under way. POSIX only.
Further flags go to `symrl train`.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import symrl
import symrl.agents
from symrl.cli import main as command
from symrl.training.run_directory import RunDirectory

TRAIN = "train ddpg Pendulum-v1 --hidden 16 --batch-size 16 --warmup-steps 64 --n-step 3 --n-envs 2"
TRAIN += (
    " --normalize-observations --no-progress --log-every 100 --eval-every 1000 --eval-episodes 1"
)


def start(*arguments):
    process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(command([*map(str, arguments)]))
    )
    process.start()
    return process


def newest(run):
    return max(RunDirectory(run).checkpoints(), default=-1)


def is_mid_save(run):
    return any(not (path / "checkpoint.json").exists() for path in run.glob("checkpoints/*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    arguments, more = parser.parse_known_args()
    kills, generator = arguments.kills, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        broken, unbroken = Path(folder, "broken"), Path(folder, "unbroken")
        train = [*TRAIN.split(), *more, "--steps", 100 * kills]
        process, mid_save = start(*train, "--out", broken, "--checkpoint-every", 14), 0
        while not (broken / "run.json").exists():
            time.sleep(0.001)
        for kill in range(kills):
            if kill % 5 == 0:  # while it loads or compiles
                time.sleep(generator.uniform(0, 1.5))
            else:
                before = newest(broken)
                while newest(broken) == before and process.is_alive():
                    time.sleep(0.01)
                time.sleep(generator.uniform(0, 0.25))
            assert process.is_alive(), f"The run ended by itself with status {process.exitcode}."
            process.kill()
            process.join()
            mid_save += is_mid_save(broken)
            process = start("resume", broken)
        process.join()
        start(*train, "--out", unbroken).join()
        agents = [symrl.load(run) for run in (broken, unbroken)]
        states = [
            (a.steps, *(p.get_parameters_flat().tobytes() for p in (a.policy, a.critic)))
            for a in agents
        ]
    print(f"{kills} kills, {mid_save} of them leaving an unfinished checkpoint.")
    print(
        f"After {agents[0].steps:,} steps the weights are",
        "equal." if states[0] == states[1] else "DIFFERENT.",
    )
    return states[0] != states[1]


if __name__ == "__main__":
    sys.exit(main())
