import math
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from symrl.plots import curves
from symrl.training.logs import CsvLog
from symrl.training.run_directory import RunDirectory


def write_run(path, returns, algo="PPO", env="Maze-v0", env_kwargs=None, pace=1, **config):
    run = RunDirectory(path)
    run.create(launch={"algo": algo, "env": env, "env_kwargs": env_kwargs or {}, "config": config})
    log = CsvLog(run.metrics, 0)
    for i, value in enumerate(returns, start=1):
        log.write(
            {"steps": 100 * i, "seconds": pace * i, "eval_return": value, "episode_return": 0}
        )


def test_seeds_become_a_mean_over_the_runs_that_got_there(tmp_path):
    write_run(tmp_path / "a", [0, 10, 20], seed=0)
    write_run(tmp_path / "deep/b", [2, 30], seed=1, pace=2)
    runs = curves.find_runs([tmp_path, tmp_path / "a"])
    (curve,) = curves.make_curves(runs, "eval_return")
    assert curve.x.tolist() == [100, 200, 300]
    assert curve.mean.tolist() == [1, 20, 20]
    assert curve.std.tolist() == [1, 10, 0]
    assert curve.count.tolist() == [2, 2, 1]
    (timed,) = curves.make_curves(runs, "eval_return", "seconds")
    assert timed.mean.tolist() == [0, 6, 18, 30]


def test_labels_name_what_differs(tmp_path):
    write_run(tmp_path / "a", [1], gamma=0.9, tau=1, seed=0)
    write_run(tmp_path / "b", [1], gamma=0.5, tau=1, seed=1)
    write_run(tmp_path / "c", [1], "SAC", gamma=0.1, tau=2, env_kwargs={"g": 3})
    write_run(tmp_path / "d", [1], env="Other-v0", gamma=0.2, tau=3)
    found = curves.make_curves(curves.find_runs([tmp_path]), "eval_return")
    assert [c.label for c in found] == ["PPO, gamma=0.9", "PPO, gamma=0.5", "SAC, env.g=3", "PPO"]


def test_the_default_metric_needs_two_evaluations_of_each_run(tmp_path):
    write_run(tmp_path / "a", [1, 2])
    assert curves.choose_metric(curves.find_runs([tmp_path]), None) == "eval_return"
    write_run(tmp_path / "b", [1, math.nan])
    assert curves.choose_metric(curves.find_runs([tmp_path]), None) == "episode_return"


def test_text_stays_text_and_tensorflow_stays_out(cli):
    write_run("mes runs/é", [1, 2], env="$a_{$", env_kwargs={"price": r"$\oops$"})
    write_run("mes runs/b", [3, 4], env="$a_{$")
    write_run("mes runs/new", [])
    script = """
import sys
from symrl.cli import main
assert main(["plot", "mes runs", "--out", "new/c.svg"]) == 0
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Left out" in done.stdout
    texts = {text.strip() for text in ElementTree.parse("new/c.svg").getroot().itertext()}
    assert {"$a_{$", r"PPO, env.price=$\oops$", "Evaluation return"} <= texts


def test_an_overview_names_a_column_that_it_cannot_draw(cli):
    write_run("a", [1, 2.5])
    path = Path("a/metrics.csv")
    path.write_text(path.read_text().replace("2.5", "#REF!"))
    assert "Left out eval_return, in which '#REF!' is no number" in cli("plot a --overview").out


def test_plots_that_cannot_be_made(refused, monkeypatch):
    write_run("empty", [])
    assert "nothing to plot" in refused("plot empty")
    write_run("a", [1, 2])
    assert "Did you mean 'eval_return'?" in refused("plot a --metric eval_retrun")
    assert ".png" in refused("plot a --out c.txt")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "symrl[plot]" in refused("plot a")
    assert not list(Path().glob("c*"))
