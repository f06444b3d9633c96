import dataclasses
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import symrl
from symrl.configs import CONFIGS, RunOptions
from symrl.experiments import running
from symrl.experiments.records import Launch
from symrl.training.run_directory import RunDirectory

TRAIN = "train ppo CartPole-v1 --out run"


@pytest.fixture
def plan(cli, monkeypatch):
    """The record that a train command would start from."""
    records = []
    monkeypatch.setattr(running, "start", lambda path, record: records.append(record))

    def run(*words):
        result = cli(*words)
        assert result.status == 0, result.err
        return json.loads(json.dumps(records.pop()))

    return run


def test_help_and_version_import_nothing_slow():
    script = """
import sys
from symrl.cli import main
for words in ["--version", "--help", "resume -h", "eval -h", "export -h", "plot -h"]:
    assert main(words.split()) == 0
assert main(["train", "--help"]) == main(["train", "ddpg", "--help"]) == 0
assert main(["sweep", "ppo", "--help"]) == 0
assert not {"tensorflow", "ray", "mujoco", "llvmlite", "matplotlib", "scipy"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"symrl {symrl.__version__}\n")


@pytest.mark.parametrize("name", CONFIGS)
def test_every_field_is_a_flag_with_help(cli, name):
    text = " ".join(cli(f"train {name} --help").out.split())
    for field in (*dataclasses.fields(CONFIGS[name]), *dataclasses.fields(RunOptions)):
        flag = "--" + field.name.replace("_", "-")
        assert re.search(rf"{flag}(, --no-\S+| N| X| NAME| \[(N|KEY) \.\.\.\]) \w", text), flag
    assert ("--tau" in text) == hasattr(CONFIGS[name], "tau")
    assert ("none makes a linear policy. (default: none)" in text) == (name == "PGPE")


@pytest.mark.parametrize(("name", "tau", "noise"), [("DDPG", 0.005, 0.2), ("TD3", 0.01, 0.2)])
def test_help_gives_each_agent_its_own_defaults(cli, name, tau, noise):
    text = " ".join(cli(f"train {name} --help").out.split())
    assert f"at each update. (default: {tau})" in text
    assert f"exploration, in half action ranges. (default: {noise})" in text


@pytest.mark.parametrize("name", ["penalty-ppo", "PENALTY_PPO", "PenaltyPPO"])
def test_spellings_of_an_algorithm(plan, name):
    assert plan(f"train --out sac {name} X --steps 1")["launch"]["algo"] == "PenaltyPPO"


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--hidden 32 16", "hidden", [32, 16]),
        ("--hidden 32,16", "hidden", [32, 16]),
        ("--hidden [32, 16]", "hidden", [32, 16]),
        ("--hidden none", "hidden", []),
        ("--batch-size 1e3", "batch_size", 1000),
        ("--batch_size=1_000", "batch_size", 1000),
        ("--seed 9007199254740993", "seed", 9007199254740993),
        ("--max-grad-norm None", "max_grad_norm", None),
        ("--normalize-observations", "normalize_observations", True),
        ("--no-save-replay", "save_replay", False),
        ("--target-return -1e2", "target_return", -100),
        ("--target-return 5", "eval_every", 5000),
        ("--eval-every none", "eval_every", None),
        ("", "eval_every", 50_000),
        ("--steps 2e4", "eval_every", 2000),
        ("--steps 300", "eval_every", 300),
    ],
)
def test_flags(plan, words, name, value):
    record = plan(f"{TRAIN} --steps 1e6 {words}")
    assert (record["launch"]["config"] | record["options"])[name] == value


def test_environment_keywords(plan):
    words = "--env-kwargs a=1 b=.5 c=false d=False e=4x4 f=[1,2] --env-kwargs g-h='7' i=x=y"
    assert plan(f"{TRAIN} --steps 1 {words}")["launch"]["env_kwargs"] == {
        "a": 1,
        "b": 0.5,
        "c": False,
        "d": False,
        "e": "4x4",
        "f": [1, 2],
        "g_h": "7",
        "i": "x=y",
    }


def test_a_config_file_from_windows_and_flags_that_win(plan):
    text = (
        "steps = 1e6\nbatch-size = 1_024\ngamma = 0.5\nhidden = [8]\n[env-kwargs]\na = 1\nb = 2\n"
    )
    Path("é c.toml").write_text(text, "utf-8-sig", newline="\r\n")
    record = plan(f"{TRAIN} --gamma 0.9 --env-kwargs b=3 --config", "é c.toml")
    config = record["launch"]["config"]
    assert (config["batch_size"], config["gamma"], config["hidden"]) == (1024, 0.9, [8])
    assert record["target_steps"] == 10**6
    assert record["launch"]["env_kwargs"] == {"a": 1, "b": 3}
    assert plan(f"{TRAIN} --steps 7 --config", "é c.toml")["target_steps"] == 7


@pytest.mark.parametrize(("algo", "recency"), [("sac", 0), ("ppo", None)])
def test_a_run_that_was_planned_before_an_option_existed_starts_without_it(plan, algo, recency):
    record = plan(f"train {algo} Pendulum-v1 --out run --steps 1")
    record["launch"]["config"].pop("replay_recency", None)
    run = RunDirectory("run")
    run.create(**record)
    assert Launch.of_record(run).config.get("replay_recency") == recency


def test_the_config_file_of_the_manual(plan):
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text("utf-8")
    (text,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    Path("c.toml").write_text(text)
    record = plan("train sac Pendulum-v1 --out run --config c.toml")
    assert record["launch"]["config"]["hidden"] == tomllib.loads(text)["hidden"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"gama = 0.9", "c.toml: Unknown option 'gama'. Did you mean 'gamma'?"),
        (b"n-envs = 1\nn_envs = 2", "n_envs is given twice"),
        (b"gamma = 0,9\n", "line 1"),
        (b"env_kwargs = 3", "must be a table"),
        (b"tau = 0.1", "not of PPO"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_config_files(refused, content, message):
    Path("c.toml").write_bytes(content)
    assert message in refused(f"{TRAIN} --steps 1 --config c.toml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a command"),
        ("trian", "Did you mean 'train'?"),
        ("train DPPG X --steps 1 --out run", "Did you mean 'ddpg'?"),
        ("train ppo --steps 1", "ENV, --out"),
        (TRAIN, "--steps N"),
        (f"{TRAIN} --steps 1.5", "steps must be a whole number"),
        (f"{TRAIN} --steps 1 --gama 1", "Did you mean --gamma?"),
        (f"{TRAIN} --steps 1 --gamma 2", "at most 1, got 2"),
        (f"{TRAIN} --steps 1 --tau 1", "DDPG, TD3, TD7, SAC, TQC, XQC, DQN, SHAC, not of PPO"),
        (f"{TRAIN} --steps 1 --env-kwargs g", "KEY=VALUE"),
        (f"{TRAIN} --steps 1 --config absent.toml", "Cannot read absent.toml"),
        ("train ppo CartPol-v1 --steps 1 --out a/b/run", "CartPole"),
        ("train ppo absent_module:A-v0 --steps 1 --out run", "absent_module"),
        ("resume run", "does not exist"),
        ("eval run", "does not exist"),
        ("export run --out m --format pt", "litert"),
        ("plot .", "holds no run"),
    ],
)
def test_a_user_error_is_one_line_and_leaves_nothing(refused, words, message):
    assert message in refused(words)
    assert not list(Path().iterdir())
