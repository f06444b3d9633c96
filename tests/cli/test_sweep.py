import contextlib
import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from symrl.experiments import running
from symrl.sweeps import directory, runner
from symrl.sweeps.search import Search
from symrl.training.logs import read_metrics
from symrl.training.run_directory import RunDirectory

SWEEP = "sweep ppo Pendulum-v1 --steps 2000 --out sweep"

ENVIRONMENT = """
import os, time
from pathlib import Path
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Fickle(CartPoleEnv):
    def __init__(self, mood="calm"):
        super().__init__()
        self.count = 0
        if "RAY_JOB_ID" in os.environ:  # in a trial, so after the sweep's own checks
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1"
            if mood == "dies":
                os._exit(1)
            if mood == "raises":
                raise ZeroDivisionError("a bad mood")

    def step(self, action):
        self.count += 1
        if self.count >= 150 and not Path("hurry").exists():
            Path("under-way").touch()
            time.sleep(1)  # so that the run cannot end before it is stopped
        return super().step(action)

gym.register("Fickle-v0", Fickle, max_episode_steps=20)
"""

PAYING = """
import os
from pathlib import Path
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

class Paying(PendulumEnv):
    def __init__(self, fee=0.0):
        super().__init__()
        self.fee = fee

    def step(self, action):
        Path(f"trial-{os.getpid()}").touch()
        return super().step(action)[0], -self.fee, True, False, {}

gym.register("Paying-v0", Paying)
"""


@pytest.fixture
def plan(cli, monkeypatch):
    """The sweep that a command would run."""
    sweeps = []
    monkeypatch.setattr(runner, "conduct", lambda sweep, *rest: sweeps.append(sweep))

    def run(*words):
        result = cli(*words)
        assert result.status == 0, result.err
        return sweeps.pop()

    return run


def finish(sweep, scores):
    """Leaves what finished trials would. Each was better halfway than at its end."""
    with directory.claim(Path("sweep"), sweep):
        runs = directory.runs_of(Path("sweep"), sweep.trials)
        for run, score in zip(runs.values(), scores, strict=True):
            run.metrics.write_text(f"steps,eval_return\n1000,99\n2000,{score}\n")
            run.checkpoint_path(2000).mkdir(parents=True)
            (run.checkpoint_path(2000) / "checkpoint.json").write_text("{}")


@pytest.fixture
def finished(cli, monkeypatch):
    def run(words, scores):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "conduct", lambda sweep, *rest: finish(sweep, scores))
            assert cli(*words).status == 0

    return run


def table():
    with open("sweep/summary.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_flags_and_a_file_give_the_same_trials(plan):
    Path("s.toml").write_text(
        "seeds = 2\nseed = 7\n[grid]\nhidden = [[8, 8], []]\nenv.g = [-1e1, 2]\n"
    )
    sweep = plan(f"{SWEEP} --seeds 2 --seed 7 --grid env.g -1e1 2 --grid Hidden 8,8 none")
    from_file = plan(f"{SWEEP} --config s.toml")
    assert (sweep.identity, sweep.settings) == (from_file.identity, from_file.settings)
    launches = [record["launch"] for record in sweep.trials.values()]
    assert [
        (x["config"]["seed"], x["env_kwargs"]["g"], x["config"]["hidden"]) for x in launches
    ] == [(seed, g, hidden) for seed in (7, 8) for g in (-10, 2) for hidden in ((8, 8), ())]
    assert next(iter(sweep.trials)) == "1_env.g=-10.0_hidden=8,8/seed-7"

    fewer = plan(f"{SWEEP} --config s.toml --seeds 1 --hidden 4 --grid env.g 5")
    assert list(fewer.trials) == ["1_env.g=5/seed-7"]


def test_any_text_makes_a_plain_directory_of_its_own(plan):
    sweep = plan(f"{SWEEP} --seeds 1 --grid env.map", "../../a", "..\\..\\a", "é" + "x" * 300)
    names = list(sweep.trials)
    assert names[:2] == ["1_env.map=.._.._a/seed-0", "2_env.map=.._.._a/seed-0"]
    assert len(names[2]) < 100


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--grid gamma 0.9 1.5", "With gamma=1.5: gamma must be"),
        ("--grid gama 0.9", "Did you mean 'gamma'"),
        ("--grid tau 0.1", "not of PPO"),
        ("--grid gamma=0.9,0.99", "Write --grid gamma 0.9 0.99"),
        ("--grid gamma 0.9 9e-1", "has gamma=0.9 twice"),
        ("--grid gamma 0.9 --grid gamma 0.8", "varies gamma twice"),
        ("--grid gamma 0.9 --gamma 0.8", "both as one value and in --grid"),
        ("--grid seed 1 2", "Use --seeds"),
        ("--grid log-every 1 2", "not log_every"),
        ("--grid env.gravity 1 2", "Cannot make the environment"),
        ("--grid gamma 0.8 0.9 --seeds 501", "may have 1,000 trials, but this one has 1,002"),
        ("--range gamma 0.9 0.99", "needs one of uniform, log, int, choice"),
        ("--range gamma normal 0.9 0.99", "kind of range"),
        ("--range gamma uniform 0.99 0.9", "the lower first"),
        ("--range gamma uniform 0.9 1.5", "With gamma=1.5: gamma must be"),
        ("--range policy-lr log 0 1", "Each end of the log range"),
        ("--range epochs uniform 1 9", "needs an int or a choice range"),
        ("--range activation int 1 9", "needs a choice range"),
        ("--range env.gravity uniform 1 2", "Cannot make the environment"),
        ("--range epochs int 1 9 --grid gamma 0.9", "either a grid, or ranges"),
        ("--range epochs int 1 9 --epochs 3", "both as one value and in --range"),
        ("--draws 5", "either a grid, or ranges"),
        ("--seeds 0", "seeds must be"),
        ("--parallel 0", "parallel must be"),
        ("--eval-every none", "compares evaluations"),
        ("--eval-every 2001", "compares evaluations"),
        ("--eval-env CartPole-v1", "The evaluation environment"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_made(refused, words, message):
    assert message in refused(f"{SWEEP} {words}")
    assert not os.listdir()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\ngamma = [0.9]\nseeds = 3", "move it above [grid]"),
        ("[ranges]\nepochs = ['int', 1, 9]\ndraws = 3", "move it above [ranges]"),
        ("[grid]\nseeds = [1, 2]", "seeds = N at the top"),
        ("[grid.env_kwargs]\ng = [1, 2]", "as env.KEY, not as env_kwargs"),
    ],
)
def test_a_key_in_the_wrong_table_is_told_where_it_belongs(refused, text, message):
    Path("s.toml").write_text(text)
    assert message in refused(f"{SWEEP} --config s.toml")


def test_an_agent_must_fit_the_environment(refused):
    assert "needs continuous actions" in refused("sweep sac CartPole-v1 --steps 9 --out sweep")
    assert not os.listdir()


def test_the_table_has_students_interval_of_the_last_evaluations(cli, finished):
    words = [f"{SWEEP} --seeds 3 --grid gamma 0.9 0.99"]
    finished(words, [1, 10, 2, 20, 3, 60])
    result = cli(*words)
    assert result.status == 0, result.err
    best, worst = ({key: float(x) for key, x in row.items()} for row in table())
    margin = 4.302653 / 3**0.5  # the t table's entry for two degrees of freedom
    assert worst == pytest.approx(
        {"gamma": 0.9, "mean": 2, "ci_low": 2 - margin, "ci_high": 2 + margin, "n": 3}, rel=1e-5
    )
    assert (best["gamma"], best["mean"]) == (0.99, 30)
    assert "0.9 2.000 -0.484 to 4.484 3" in " ".join(result.out.split())
    assert Path("sweep/curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_trial_is_scored_at_the_sweeps_steps_whatever_its_own_target(cli, finished, monkeypatch):
    words = f"{SWEEP} --seeds 1 --grid gamma 0.9 0.99"
    finished([words], [1, 2])
    longer, shorter = map(RunDirectory, sorted(Path("sweep").glob("*/seed-0")))
    longer.metrics.write_text("steps,eval_return\n1000,99\n2048,1\n3000,50\n")
    longer.update(target_steps=9000)
    shorter.checkpoint_path(2000).rename(shorter.checkpoint_path(1000))
    shorter.update(target_steps=1000)

    def train(sweep, path, runs, *rest):
        (run,) = runs.values()
        run.checkpoint_path(1000).rename(run.checkpoint_path(run.record["target_steps"]))

    monkeypatch.setattr(runner, "_train", train)
    assert cli(words).status == 0 and [*shorter.checkpoints()] == [2000]
    assert [(row["gamma"], row["mean"]) for row in table()] == [("0.99", "2.0"), ("0.9", "1.0")]


def test_a_setting_with_a_failed_seed_comes_last(cli, monkeypatch):
    def train(sweep, path, runs, search, *rest):
        for setting in search:
            fee, runs = setting.values["env.g"], directory.runs_of(path, setting.trials)
            for run in [*runs.values()][: 1 if fee == 2 else None]:
                run.metrics.write_text(f"steps,eval_return\n2000,{fee}\n")
                run.checkpoint_path(2000).mkdir(parents=True)
                (run.checkpoint_path(2000) / "checkpoint.json").write_text("{}")

    monkeypatch.setattr(runner, "_train", train)
    assert cli(f"{SWEEP} --seeds 2 --draws 2 --range env.g choice 1 2").status == 0
    assert [(row["mean"], row["n"]) for row in table()] == [("1.0", "2"), ("2.0", "1")]


def test_text_stays_text_in_the_results(cli, finished):
    Path("sweep_text_env.py").write_text(ENVIRONMENT.replace("Fickle-v0", "Text-v0"))
    moods = ["=1+x", "[red]$\\x$:smile:"]
    words = ["sweep ppo sweep_text_env:Text-v0 --steps 2000 --out sweep --seeds 1 --grid env.mood"]
    finished([*words, *moods], [2, 1])
    result = cli(*words, *moods)
    assert all(mood in result.out for mood in moods), result.err
    assert [(row["env.mood"], row["ci_low"]) for row in table()] == [("'=1+x", ""), (moods[1], "")]


def test_a_directory_takes_only_its_own_sweep(cli, refused, finished):
    words = f"{SWEEP} --seeds 1 --grid gamma 0.9"
    finished([words], [1])
    assert "its seeds is 1, not 2" in refused(f"{words} --seeds 2")
    assert "its grid is" in refused(f"{words} 0.8")
    assert "its epochs is" in refused(f"{words} --epochs 77")
    assert "stated options" in refused(f"{words} --no-normalize-rewards")
    assert "its env_kwargs is" in refused(f"{words} --env-kwargs g=1")
    assert "holds another sweep" in refused(f"{SWEEP} --seeds 1 --range gamma choice 0.9 0.8")
    assert "is not empty" in refused(f"{words} --out .")
    assert "holds a sweep" in refused("resume sweep")
    with directory._locked(Path("sweep")):
        assert "Another process" in refused(words)
    assert cli(f"{words} --parallel 3 --no-progress").status == 0

    record = Path("sweep/sweep.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    assert "newer symrl" in refused(words)


def searched(sweep, folder, score):
    """Leaves the runs that trials would, given their `score` from a setting's values."""
    for setting in (search := Search(sweep, Path(folder))):
        for run in directory.runs_of(Path(folder), setting.trials).values():
            last = score(setting.values)
            run.metrics.write_text(f"steps,eval_return\n200,-9\n1000,{last - 1}\n2000,{last}\n")
            run.checkpoint_path(2000).mkdir(parents=True)
            (run.checkpoint_path(2000) / "checkpoint.json").write_text("{}")
    return search, [setting.values for setting in sweep.settings]


def test_a_search_closes_in_on_the_best_and_goes_on_where_it_was_cut(plan):
    def score(values):
        return -abs(np.log10(values["policy_lr"] / 3e-4))

    Path("s.toml").write_text(
        "[ranges]\npolicy_lr = ['log', 1e-7, 1]\nepochs = ['int', 1, 9]\n"
        "hidden = ['choice', [8, 8], []]\nenv.g = ['uniform', 5, 15]\n"
    )
    flags = (
        f"{SWEEP} --range policy-lr log 1e-7 1 --range epochs int 1 9 "
        "--range hidden choice 8,8 none --range env.g uniform 5 15"
    )
    os.mkdir("whole"), os.mkdir("cut")
    search, drawn = searched(plan(f"{flags} --draws 24"), "whole", score)
    searched(plan(f"{SWEEP} --config s.toml --draws 9"), "cut", score)
    assert searched(plan(f"{flags} --draws 24"), "cut", score)[1] == drawn

    assert {x["hidden"] for x in drawn} == {(8, 8), ()}
    assert all(5 <= x["env.g"] <= 15 and x["epochs"] in range(1, 10) for x in drawn)
    scores = [*map(score, drawn)]
    assert np.mean(scores[12:]) > -1  # blind draws average -1.75
    assert search.bars() == [[1000, pytest.approx(np.median(scores) - 1)]]


def test_a_search_avoids_repeats_and_options_that_exclude_each_other(plan):
    ranges = "--range baseline choice true false --range gae-lambda choice 1 0.9 --draws 3"
    sweep = plan(f"{SWEEP.replace('ppo', 'policy-gradient')} {ranges}")
    drawn = searched(sweep, ".", lambda values: 0)[1]
    assert {(*x.values(),) for x in drawn} == {(True, 1), (True, 0.9), (False, 1)}


def test_a_search_reuses_its_process_and_stops_poor_trials(cli, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("paying.py").write_text(PAYING)
    process = start(
        "sweep pgpe paying:Paying-v0 --steps 40 --eval-every 10 --eval-episodes 1 --parallel 1 "
        "--range env.fee uniform 0 1 --draws 7 --out sweep"
    )
    err = process.communicate()[1]
    assert process.returncode == 0, err
    assert len([*Path().glob("trial-*")]) == 1
    fees = [x["env.fee"] for x in json.loads(Path("sweep/draws.json").read_text())["draws"]]
    steps = {float(row["env.fee"]): int(row["steps"]) for row in table()}
    assert {*steps.values()} == {10, 40} and next(iter(steps)) == min(fees)
    for number, fee in enumerate(fees):
        assert (steps[fee] == 10) == (number >= 3 and fee > np.median(fees[:number]))


def test_trials_have_the_scripts_registrations_and_paths(cli, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    os.mkdir("lib")
    Path("lib/paying.py").write_text(PAYING)
    script = (
        "import sys; sys.path.insert(0, 'lib')\n"
        "import gymnasium as gym, paying, symrl.sweeps\n"
        "gym.register('Paying-v0', 'paying:Paying', kwargs={'fee': 3})\n"
        "symrl.sweeps.sweep('pgpe', 'paying:Paying-v0', steps=2, seeds=1, out='sweep')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert float(table()[0]["mean"]) == -3


def test_the_ray_address_is_set_and_not_stored(cli, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "earlier")
    records = []
    monkeypatch.setattr(running, "start", lambda path, record: records.append(record))
    cli("train ppo CartPole-v1 --steps 1 --out run --ray-address 127.0.0.1:1")
    assert os.environ["RAY_ADDRESS"] == "127.0.0.1:1" and "127.0" not in json.dumps(records[0])
    cli("resume run --ray-address 127.0.0.1:2")
    assert os.environ["RAY_ADDRESS"] == "127.0.0.1:2"


def start(words):
    """The command in a process group of its own, as a shell would start it."""
    script = (
        "import signal, sys; from symrl.cli import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(main())"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", script, *words.split()]
    return subprocess.Popen(command, start_new_session=True, **pipes)


def test_a_sweep_that_never_trained_frees_its_directory(cli):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        process = start(f"{SWEEP} --grid gamma 0.9 --ray-address 127.0.0.1:{deaf.getsockname()[1]}")
        assert "Cannot join the Ray cluster" in process.communicate()[1]
    assert process.returncode == 1 and not os.listdir("sweep")


def test_a_sweep_saves_on_ctrl_c_goes_on_and_outlives_failed_trials(cli, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("fickle.py").write_text(ENVIRONMENT)
    words = (
        "sweep pgpe fickle:Fickle-v0 --steps 400 --log-every 100 --eval-episodes 1 --seeds 1 "
        "--parallel 1 --grid env.mood calm dies raises --out sweep"
    )
    calm = Path("sweep/1_env.mood=calm/seed-0")

    with start(words) as process:
        while not Path("under-way").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        err = process.communicate()[1]
    assert process.returncode == 130 and "same command again" in err and "Traceback" not in err, err
    for survivor in psutil.wait_procs(family, timeout=30)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert survivor.status() == psutil.STATUS_ZOMBIE
    saved = max(RunDirectory(calm).checkpoints())
    assert 150 <= saved < 400

    Path("hurry").touch()
    process = start(words)
    out, err = process.communicate()
    print(out, err)  # for when an assertion fails
    assert process.returncode == 1 and "2 of 3 trials failed" in err
    assert "2_env.mood=dies/seed-0 failed: Its process died" in err and "a bad mood" in err
    assert f"from step {saved}." in (calm / "output.log").read_text()
    score = read_metrics(calm / "metrics.csv")[-1]["eval_return"]
    assert [(row["env.mood"], row["mean"], row["n"]) for row in table()] == [
        ("calm", str(float(score)), "1"),
        ("dies", "", "0"),
        ("raises", "", "0"),
    ]
    assert out.startswith("env.mood") and not Path("sweep/.tune").exists()
    assert "is finished, at step 400" in cli("resume", calm).out
