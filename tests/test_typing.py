"""What an editor and a type checker see, and the files that come from the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools import generate

SCRIPT = """
from typing import assert_type
import symrl

agent = symrl.SAC("Pendulum-v1", hidden=(64, 64), policy_lr=symrl.LinearSchedule(1, 0, steps=9))
assert_type(agent.train(1000, eval_every=500, run_dir="run").evaluate().mean, float)
loaded = symrl.SAC.load("run", tau=0.1, reset=["replay"])
assert_type(loaded, symrl.SAC)
assert_type(loaded.config.initial_temperature, float)
assert_type(loaded.policy, symrl.GaussianMLPPolicy)
assert_type(symrl.PPO("CartPole-v1", clip_range=0.1).critic, symrl.ValueMLP)

class Mine(symrl.OffPolicyAgent):
    def build(self, builder: symrl.Builder) -> None:
        assert_type(builder.critic(symrl.ContinuousMLPQ), symrl.ContinuousMLPQ)

symrl.SAC("Pendulum-v1", gama=0.9)  # wrong
symrl.SAC("Pendulum-v1", clip_range=0.9)  # wrong
symrl.TD3("Pendulum-v1", policy_delay="2")  # wrong
agent.train(1000, eval_evry=5)  # wrong
symrl.PPO.load("run", epoch=3)  # wrong
print(agent.config.taus)  # wrong
"""


def test_strict_mypy_accepts_a_script_and_rejects_each_misspelling(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", script]
    output = subprocess.run(command, cwd=generate.ROOT, capture_output=True, text=True).stdout
    wrong = {str(n) for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}
    assert {*re.findall(r"script\.py:(\d+): error", output)} == wrong, output


@pytest.mark.parametrize("name", generate.FILES)
def test_generated_files_are_not_stale(name):
    assert Path(generate.ROOT, name).read_text("utf-8") == generate.FILES[name](), "make generate"
