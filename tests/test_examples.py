import importlib
import re
import subprocess
from pathlib import Path

import pytest

import symrl
from tests.runtimes import STRICT

ROOT = Path(__file__).parents[1]

# name -> (arguments, what the output must hold)
EXAMPLES = {
    "demo": ("--steps 5100", r"SavedModel episode 3: return -\d+"),
    "ddpg_from_parts": ("--steps 1100", r"steps: -\d+"),
    "outside_critic": ("--steps 300", r"299: the hand misses by 0\.0"),
    "policy_gradient_cartpole": ("--steps 1100", r"over 10 episodes"),
    "atari_ram": ("--steps 1024 --n-envs 1", r"Greedy score: -?\d+"),
    "check_gradients": ("", r"(?s)fc1_weight +\S+ +WRONG.*Corrected:(?!.*WRONG)"),
    "td3_from_parts": ("--steps 1100", r"Evaluation: -\d+"),
    "redq": ("--steps 1100", r"after native updates: -\d+"),
    "own_loss": ("--steps 600", r"Evaluation: \d+"),
    "keras_images": ("--steps 1050", r"(?s)Conv2D.*After: +-\d"),
    "reward_smoothing": ("--steps 100 --seeds 1 --points 1", r"(?s)uniform, delta 9 +final.*Wrote"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    arguments, expected = EXAMPLES[name]
    importlib.import_module(name).main(arguments.split())
    assert re.search(expected, capsys.readouterr().out)


def test_every_example_is_run():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {*EXAMPLES, "savedmodel_inference"}


def test_a_c_program_balances_pendulum_once_the_policy_has_learned(tmp_path):
    agent = symrl.SAC("Pendulum-v1", hidden=(64, 64), warmup_steps=1000)
    build = ["cc", "-std=c99", *STRICT, "-I.", ROOT / "examples/pendulum.c", "-lm"]
    for steps, verdict in [(1, "Fallen"), (15_000, "Balanced")]:
        agent.train(steps, progress=False).export(tmp_path / "pendulum.h")
        subprocess.run(build, cwd=tmp_path, check=True)
        assert verdict in subprocess.run(tmp_path / "a.out", capture_output=True, text=True).stdout
