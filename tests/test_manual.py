"""Runs the code of the manual, with fewer steps, and looks at what it made."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import symrl
from symrl.cli import main
from symrl.sweeps import runner

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}

# What must hold after a page's Python, beyond its own assertions.
OUTCOMES = {
    "README.md": """
assert agent.updates > 0 and Path("pendulum-model/saved_model.pb").exists()
pilot = SimpleNamespace(predict=lambda obs: actor.forward({"obs": obs}))
assert symrl.evaluate(pilot, env).mean > -500 and Path("pendulum.h").exists()
""",
    "index.md": "assert abs(action - 0.5) < 0.05",
    "tutorial.md": """
Path("main.c").write_text(blocks("tutorial.md", "c")[0])
place = subprocess.check_output("cc main.c -lm && ./a.out", shell=True).split()[-1]
assert abs(float(place)) < 0.1 and result.info["miss"] < 0.1 and fast.updates
""",
    "controllers.md": """
assert "distance" in Path("runs/sledge/metrics.csv").read_text()
assert Path("runs/robot/best").exists()
""",
    "defaults.md": "assert plain.greedy_policy is plain.policy and plain.policy.normalizer is None",
    "agents.md": """
assert result.mean > 50
assert (agent.steps, agent.updates) == (150, 38) and scheduled.config.clip_range(10**6) == 0.05
""",
    "backends.md": "assert agent.backend_reason is None",
    "concepts.md": """
assert updater.count == policy.updater.count == 1
assert (policy.get_actions([[0, 0, 0]]) > actions).all()
""",
    "deployment.md": "np.testing.assert_allclose(action, agent.predict(obs), atol=1e-5)",
    "discrete.md": 'assert qvals.shape == (1, 2) and dqn.updates and info["action_mask"][action]',
    "goals.md": "assert 0 <= rate <= 1 and agent.replay.sample(256)['reward'].mean() > 0.2",
    "recorded-data.md": """
gap = lambda agent: abs(agent.predict(data["obs"]) - data["action"]).mean()
assert gap(pupil) < gap(symrl.PPO("Pendulum-v1")) / 2 and offline.updates == 2000
""",
    "environments.md": "assert stacked.predict(np.zeros((4, 3))).shape == (1,)",
    "graph-environments.md": "assert agent.steps > 10_000 and env.wind == np.float32(0.3)",
    "images.md": 'assert agent.policy.params["cnn_conv1_weight"].shape == (8, 8, 4, 32)',
    "memory.md": "assert steps > 30 and own.updates == 1 and own.policy.graph.state_size == 32",
    "keras.md": """
o, a = np.ones((1, 3)), np.zeros((1, 1))
np.testing.assert_allclose(agent.critic.get_qvals(o, a), model([a, o])[:, 0], atol=1e-5)
""",
    "watching.md": 'assert len([*Path().glob("*.png")]) == 3 and Path("pendulum.gif").exists()',
    "workers.md": "assert agent.updates == 4",
    "own-agent.md": """
assert ensemble.updates > 0 and ensemble.critics[3].updater.optimizer.learning_rate == 3e-4
assert frugal.updates > 0 and (frugal.replay.sample(9)["reward_ctrl"] < 0).all()
assert losses[-1] < losses[0] and update.count > 4000
""",
    "replay.md": 'assert batch["weight"].shape == (16, 64) and sum(episode["reward_raw"]) == 12',
    "runs.md": """
assert latest.steps >= agent.steps + 1000 and tuned.steps == best.steps
assert tuned.policy.updater.count == 0 and tuned.config.n_envs == 4
""",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page):
    """Its `symrl` commands. A shell loop stands for its first turn."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "").replace("$seed", "0").replace("-*", "-0")
    text = re.sub(r"--steps \S+", "--steps 300", text).replace("--episodes 3", "--episodes 1")
    text = re.sub(r"--workers \d+", "--workers 0", text)  # Ray has tests of its own
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    return [words[1:] for words in lines if words[:1] == ["symrl"]]


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_its_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in blocks(page, "python"):
        block = re.sub(r"workers=\d+", "workers=0", block)
        exec(compile(re.sub(r"\.train\(\d+_000", ".train(5_100", block), page, "exec"), namespace)
    exec(
        OUTCOMES[page],
        globals()
        | namespace
        | {"np": np, "symrl": symrl, "SimpleNamespace": SimpleNamespace, "subprocess": subprocess},
    )


@pytest.mark.parametrize("page", sorted(filter(commands, PAGES)))
def test_its_commands_and_config_files(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    planned, lines = [], commands(page)
    monkeypatch.setattr(runner, "conduct", lambda sweep, *rest: planned.append(sweep))
    for number, text in enumerate(blocks(page, "toml")):
        Path(f"{number}.toml").write_text(text)
        command = "sweep" if "[grid]" in text else "train"
        lines.append(
            f"{command} sac Pendulum-v1 --config {number}.toml --steps 9 --out {number}".split()
        )
    for words in lines:
        assert main(words) == 0, words
        if words[0] == "sweep":
            assert planned[-1].draws * len(planned.pop().seeds) >= 10
        elif "--out" in words:
            assert Path(words[words.index("--out") + 1]).exists()
