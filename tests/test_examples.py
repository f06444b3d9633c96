import ctypes
import importlib
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import symrl
from symrl.training.logs import read_metrics
from tests.runtimes import STRICT

ROOT = Path(__file__).parents[1]

# name -> (arguments, the words before each score, what each score must exceed)
# A random policy scores about -1,200 on Pendulum, 23 on CartPole, -4 on the dot, and 0.2 on the
# delayed goal.
LEARNERS = {
    "demo": ("--steps 9000", r"(?:After training:|episode 3: return)", -500),
    "ddpg_from_parts": ("--steps 10000", "steps:", -500),
    "td3_from_parts": ("--steps 14000", "Evaluation:", -500),
    "redq": ("--steps 6000", "after native updates:", -500),
    "policy_gradient_cartpole": ("--steps 40000", "After .* steps:", 150),
    "own_loss": ("--steps 10000", "Evaluation:", 150),
    "keras_images": ("--steps 2500", "After:", -1.5),
    "quadrotor": ("--steps 200000", "stayed up:", 17),
    "reward_smoothing": ("--steps 6000 --seeds 1 --points 1", "final", 0.7),
}
FILES = {"demo": "runs/demo-model/saved_model.pb", "reward_smoothing": "runs/reward-smoothing.png"}
FILES["quadrotor"] = "runs/quadrotor.h"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return lambda name, arguments="": importlib.import_module(name).main(arguments.split())


def numbers_after(words, text):
    return [float(x) for x in re.findall(rf"{words} +(\S+)", text)]


@pytest.mark.parametrize("name", LEARNERS)
def test_it_learns(name, example, capsys):
    arguments, words, goal = LEARNERS[name]
    example(name, arguments)
    scores = numbers_after(words, capsys.readouterr().out)
    assert len(scores) == {"demo": 2, "reward_smoothing": 4}.get(name, 1)
    assert all(score > goal for score in scores), scores
    assert name not in FILES or Path(FILES[name]).exists()


def test_outside_critic_brings_the_hand_to_the_target(example, capsys):
    example("outside_critic", "--steps 300")
    misses = numbers_after("misses by", capsys.readouterr().out)
    assert misses[-1] < misses[0] / 10


def test_check_gradients_blames_only_what_is_wrong(example, capsys):
    example("check_gradients")
    wrong, corrected = capsys.readouterr().out.split("Corrected:")
    assert re.findall(r"(\w+) +\S+ +WRONG", wrong) == ["fc1_weight", "fc1_bias", "obs"]
    assert corrected.count(" ok") == 5


def test_atari_ram_trains_every_layer(example, capsys):
    """A better score would take minutes."""
    trained = example("atari_ram", "--steps 1024 --n-envs 1")
    assert re.search(r"Greedy score: -?\d+", capsys.readouterr().out)
    untrained = importlib.import_module("atari_ram").make_agent(n_envs=1)
    for name, start in untrained.policy.params.items():
        assert 0 < abs(trained.policy.params[name] - start).max() < 0.1, name


def test_the_lander_is_killed_and_resumed_exactly_and_its_header_flies_it(example):
    command = [sys.executable, ROOT / "examples/lander.py", "--steps", "50000", "--out", "killed"]
    with subprocess.Popen(command) as process:
        while not any(Path("killed").glob("checkpoints/*30000/checkpoint.json")):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert not Path("killed/lander.h").exists()
    for out in ("killed", "whole"):
        example("lander", f"--steps 50000 --out {out}")
    assert Path("killed/lander.h").read_text() == Path("whole/lander.h").read_text()
    assert read_metrics(Path("killed/metrics.csv"))[-1]["level"] > 2

    Path("fly.c").write_text(
        '#include "killed/lander.h"\n'
        "void act(const float *x, float *force, int64_t *mode) { lander_act(x, force, mode); }\n"
    )
    subprocess.run(["cc", *STRICT, "-shared", "-fPIC", "fly.c", "-o", "fly.so", "-lm"], check=True)
    act = ctypes.CDLL(str(Path("fly.so").absolute())).act

    def predict(obs):
        force, mode = np.zeros(1, np.float32), np.zeros((), np.int64)
        act(np.float32(obs["sensors"]).ctypes, force.ctypes, mode.ctypes)
        return {"force": force, "mode": mode}

    pilots = SimpleNamespace(predict=predict), symrl.load("killed")
    header, agent = (symrl.evaluate(x, gym.make("Lander-v0", level=4)).returns for x in pilots)
    np.testing.assert_allclose(header, agent, atol=0.01)
    assert header.mean() > 60  # an untrained one gets about 5


def test_every_example_is_run():
    others = {"lander", "outside_critic", "check_gradients", "atari_ram", "savedmodel_inference"}
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {*LEARNERS, *others}


def test_a_c_program_balances_pendulum_once_the_policy_has_learned(tmp_path):
    agent = symrl.SAC("Pendulum-v1", hidden=(64, 64), warmup_steps=1000)
    build = ["cc", "-std=c99", *STRICT, "-I.", ROOT / "examples/pendulum.c", "-lm"]
    for steps, verdict in [(1, "Fallen"), (15_000, "Balanced")]:
        agent.train(steps, progress=False).export(tmp_path / "pendulum.h")
        subprocess.run(build, cwd=tmp_path, check=True)
        assert verdict in subprocess.run(tmp_path / "a.out", capture_output=True, text=True).stdout
