"""The commands on a user's agent and networks, from a directory outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import symrl
from symrl.graphs import dense
from tests.envs import small, weights
from tests.runtimes import run_export

REDQ = "mine:REDQ Pendulum-v1 --n-critics 3 --hidden 8 --batch-size 8 --warmup-steps 20"
OBS = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
KILLS_ITSELF = """
import os, symrl.cli, symrl.checkpoint.checkpoints as checkpoints
write = checkpoints.write
checkpoints.write = lambda to, *x: os.kill(os.getpid(), 9) if "200" in to.name else write(to, *x)
symrl.cli.main()
"""


@pytest.fixture
def mine(cli):
    shutil.copy(Path(__file__).parents[2] / "examples" / "redq.py", "mine.py")
    yield
    sys.modules.pop("mine", None)


def test_a_copy_of_redq_is_trained_killed_resumed_evaluated_and_exported(cli, refused, mine):
    train = f"train {REDQ} --steps 300 --checkpoint-every 100 --eval-episodes 1 --out"
    assert (
        subprocess.run([sys.executable, "-c", KILLS_ITSELF, *train.split(), "run"]).returncode == -9
    )
    assert "--allow-import" in refused("resume run") and "mine" not in sys.modules
    alone = cli("eval run --episodes 1")
    assert alone.status == 0 and "mine" not in sys.modules
    assert "from step 100" in cli("resume run --allow-import").out
    assert cli(train, "whole").status == 0
    resumed, whole = symrl.load("run"), symrl.load("whole")
    assert type(resumed) is sys.modules["mine"].REDQ and resumed.updates == 272
    assert weights(resumed).tobytes() == weights(whole).tobytes()
    assert f"Return: {whole.evaluate(1).mean:.2f}" in cli("eval run --episodes 1").out
    assert cli("export run --out policy.onnx").status == 0
    exported = run_export(Path("policy.onnx"), "onnx", OBS)["action"]
    np.testing.assert_allclose(exported, whole.predict(OBS), atol=1e-5)
    assert "Critics in the ensemble. (default: 10)" in cli("train mine:REDQ --help").out
    assert "at least 2" in refused(f"train {REDQ} --n-critics 1 --steps 5 --out other")


def test_a_copy_of_redq_is_swept(mine):
    words = f"sweep {REDQ} --steps 40 --seeds 1 --grid tau 0.5 --eval-episodes 1 --out sweep"
    subprocess.run([sys.executable, "-m", "symrl", *words.split()], check=True)
    agent = symrl.load("sweep/1_tau=0.5/seed-0", acting_only=True)
    assert (agent.steps, agent.updates) == (40, 16)


def test_a_new_run_begins_from_a_checkpoint(cli, refused):
    small("SAC", "Pendulum-v1", env_kwargs={"g": 3}).train(30, progress=False).save("start")
    flags = "--steps 20 --policy-lr linear:0.1:0:100 --reset replay optimizer --eval-every none"
    assert cli(f"train --from start {flags} --out run").status == 0
    rate, reset = symrl.LinearSchedule(0.1, 0, steps=100), ["replay", "optimizer"]
    expected = symrl.load("start", policy_lr=rate, reset=reset).train(20, progress=False)
    agent = symrl.load("run")
    assert (agent.steps, len(agent.replay), agent.config) == (50, 20, expected.config)
    assert weights(agent).tobytes() == weights(expected).tobytes()
    assert "hidden cannot change" in refused("train --from start --steps 5 --hidden 9 --out other")
    assert "--reset needs --from" in refused(
        "train sac Pendulum-v1 --reset replay --steps 5 --out x"
    )
    assert "--rollout-steps" in refused("train ppo CartPole-v1 --n-steps 5 --steps 5 --out x")


@pytest.mark.parametrize(
    "network",
    [
        lambda: keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]),
        lambda: lambda params, obs: dense(params, "out", obs * obs, 1),
    ],
    ids=["keras", "function"],
)
def test_a_run_with_a_network_of_the_users_is_evaluated_and_exported(cli, network):
    spec = symrl.DDPG("Pendulum-v1", hidden=4).spec
    policy = symrl.DeterministicMLPPolicy(spec, network=network())
    agent = small("DDPG", "Pendulum-v1", policy=policy, normalize_observations=True)
    agent.train(30, run_dir="run", progress=False)
    score = cli("eval run --episodes 1").out.partition("Return: ")[2].split()[0]
    assert float(score) == pytest.approx(agent.evaluate(1).mean, abs=0.1)
    assert cli("export run --out policy.tflite").status == 0
    exported = run_export(Path("policy.tflite"), "litert", OBS)["action"]
    np.testing.assert_allclose(exported, agent.predict(OBS), atol=1e-5)
