"""The environment gets the keywords that the user meant, however they travel."""

import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import symrl
import symrl.sweeps
from symrl.experiments import running
from symrl.plots import curves
from symrl.sweeps import runner
from tests.envs import Counter, small

MADE = []
TRAIN = "train pgpe Fussy-v0 --steps 6 --eval-episodes 1 --out run"
RICH = {
    "file": Path("models/arm é.xml"),
    "masses": np.float32([[0.1, np.nan]]),
    "names": np.array(["hip", "knee"]),
    "size": (4, 4),
    "step": np.float32(0.1),
    "nest": {(0, 1): [Path("a"), {2}], "$recipe": range(3), "raw": b"\xff"},
    "terrain": np.arange(9000),
}


class Base(Counter):
    def __init__(self, windy=True, mass=1.0, level="a", limit: "int | None" = None, **others):
        super().__init__()
        MADE.append({"windy": windy, "mass": mass, "level": level, "limit": limit} | others)


class Fussy(Base):
    def __init__(self, goal=(0.0, 0.0), **others):
        super().__init__(goal=goal, **others)

    def reset(self, **options):
        self.actions, self.resets = [], 0  # or a resume could not be exact
        return super().reset(**options)

    def reward(self, action):
        return float(np.sum(MADE[-1].get("pay", 1)))


gym.register("Fussy-v0", Fussy)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    def without_ray(sweep, path, runs, *rest):
        for run in runs.values():
            running.resume(run.path, None, False)

    monkeypatch.setattr(runner, "_train", without_ray)
    MADE.clear()
    with symrl.eager():
        yield


def assert_all_got(keywords):
    assert MADE
    for made in MADE:
        assert repr({key: made[key] for key in keywords}) == repr(keywords)
        if "terrain" in keywords:
            assert (made["terrain"] == keywords["terrain"]).all()
    MADE.clear()


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("windy", '"false"', False),
        ("windy", '"No"', False),
        ("mass", '"9.5"', 9.5),
        ("limit", '"3"', 3),
        ("limit", '"none"', None),
        ("goal", '["1","2.5"]', [1, 2.5]),
        ("level", '"1"', "1"),
        ("level", '"false"', "false"),
        ("other", '"FALSE"', False),
        ("other", '"1.10"', "1.10"),
        ("other", "2020-01-02", "2020-01-02"),
    ],
)
def test_text_is_read_as_the_environment_takes_it(cli, key, typed, meant):
    Path("c.toml").write_text(f"[env_kwargs]\n{key} = {typed}")
    assert cli(f"{TRAIN} --config c.toml").status == 0
    assert_all_got({key: meant})
    assert cli(f"{TRAIN}2 --env-kwargs {key}={typed}").status == 0
    assert_all_got({key: meant})


def test_text_is_read_so_in_an_evaluation_and_in_a_grid(cli, refused):
    assert "windy is true or false" in refused(f"{TRAIN} --env-kwargs windy=maybe")
    Path("c.toml").write_text('[grid]\nenv.windy = ["false"]\nenv.mass = ["9.5"]')
    assert cli(TRAIN.replace("train", "sweep"), "--seeds", 1, "--config", "c.toml").status == 0
    assert_all_got({"windy": False, "mass": 9.5})
    trial = next(Path("run").glob("*/seed-0"))
    assert "Mean length: 2.0" in cli("eval", trial, "--env-kwargs", 'max_episode_steps="2"').out


def test_paths_arrays_and_nests_come_back_in_every_command(cli):
    small("PGPE", "Fussy-v0", env_kwargs=RICH).train(4, run_dir="first", progress=False)
    MADE.clear()
    assert symrl.load("first").evaluate(1).mean == 3
    assert_all_got(RICH)
    for command in ("resume first --steps 3", "eval first", "train --from first --steps 3 --out b"):
        assert cli(command).status == 0
        assert_all_got(RICH)
    assert cli("resume b --steps 3").status == cli("plot first b").status == 0
    assert_all_got(RICH)


def test_a_sweep_takes_paths_and_varies_arrays(tmp_path):
    def sweep(**keywords):
        grid = {"env.pay": [np.array([1, 1]), np.array([1, 2])]}
        options = {"steps": 6, "seeds": 1, "eval_episodes": 1, "out": tmp_path, "grid": grid}
        return symrl.sweeps.sweep("pgpe", "Fussy-v0", env_kwargs=RICH | keywords, **options)

    for _ in range(2):  # the second finds the same sweep, and finished
        assert [(row["env.pay"].tolist(), row["mean"]) for row in sweep()] == [
            ([1, 2], 9),
            ([1, 1], 6),
        ]
    assert_all_got(RICH)
    rows = csv.DictReader((tmp_path / "summary.csv").read_text().splitlines())
    assert [row["env.pay"] for row in rows] == ["[1 2]", "[1 1]"]
    labels = [x.label for x in curves.make_curves(curves.find_runs(tmp_path), "eval_return")]
    assert labels == ["PGPE, env.pay=[1 1]", "PGPE, env.pay=[1 2]"]
    with pytest.raises(symrl.StorageError, match="another sweep"):
        sweep(file=Path("leg.xml"))
    with pytest.raises(symrl.InvalidInputError, match="cannot hold file=<built-in"):
        sweep(file=print)


def test_a_run_that_saves_no_replay_collects_before_it_updates_again(cli):
    options = {"save_replay": False, "progress": False}
    updates = small("DDPG", "Fussy-v0").train(20, run_dir="run", **options).updates
    assert "collects steps anew" in cli("resume run --steps 9").out
    assert symrl.load("run").updates == updates > 0
