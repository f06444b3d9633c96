"""What each release stored opens whole, in this version and every later one."""

import csv
import json
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import symrl
from symrl.cli import main
from symrl.experiments import running
from symrl.experiments.records import Launch
from symrl.plots import curves
from symrl.sweeps import runner
from symrl.training.run_directory import RunDirectory
from tests.stored.facts import QUIET, RELEASES, SEARCH, SWEEP, load
from tests.stored.write_release import one_by_one

AGENTS = [(version, name) for version, facts in RELEASES.items() for name in facts]


@pytest.fixture(autouse=True)
def without_compiling():
    with symrl.eager():
        yield


def unpack(version, folder):
    zipfile.ZipFile(Path(__file__).parent / f"stored/release-{version}.zip").extractall(folder)
    return folder


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {version: unpack(version, tmp_path_factory.mktemp("release")) for version in RELEASES}


@pytest.fixture(params=RELEASES)
def own_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(request.param, tmp_path))


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("version", "name", "fact"), [(v, k, fact) for v, k in AGENTS for fact in RELEASES[v][k]]
)
def test_an_agent_is_as_the_release_recorded_it(releases, version, name, fact):
    release = releases[version]
    prefix, recorded = f"{name}:{fact.__name__}:", np.load(release / "expected.npz")
    expected = {k.removeprefix(prefix): recorded[k] for k in recorded if k.startswith(prefix)}
    found = fact(release / name)
    assert expected
    for key, value in expected.items():
        if (name, fact.__name__) == ("frames", "replay") and len(found[key]) == len(value) + 1:
            # The release never drew its rarest step, to which the weights are relative.
            found[key] = np.delete(found[key], found[key][:, -1].argmax(), axis=0)
            found[key][:, -1] /= found[key][:, -1].max()
        np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-4, err_msg=key)


@pytest.mark.parametrize(("version", "name"), AGENTS)
def test_an_agent_trains_on_and_is_saved_anew(releases, tmp_path, version, name):
    agent = load(releases[version] / name)
    steps, updates, before = agent.steps, agent.updates, agent.policy.get_parameters_flat().copy()
    agent.train(18, **QUIET).save(tmp_path / name)
    again = load(tmp_path / name)
    assert again.steps == steps + 18 and again.updates > updates
    after = again.policy.get_parameters_flat()
    np.testing.assert_array_equal(after, agent.policy.get_parameters_flat())
    assert 0 < abs(after - before).max() < 0.1


def test_a_run_goes_on_with_its_metrics_and_its_best(own_copy):
    before, best = rows_of("run/metrics.csv"), json.loads(Path("run/run.json").read_text())
    assert symrl.load("run/best").evaluate(1).mean == pytest.approx(best["best_return"], abs=1e-3)
    assert main(["resume", "run", "--steps", "8"]) == 0
    *earlier, last = rows_of("run/metrics.csv")
    assert [{key: row[key] for key in before[0]} for row in earlier] == before
    assert last["steps"] == "32" and symrl.load("run").steps == 32
    highest = max(best["best_return"], float(last["eval_return"]))
    assert symrl.load("run/best").evaluate(1).mean == pytest.approx(highest, abs=1e-3)


@pytest.fixture
def release_0_2(tmp_path, monkeypatch):
    def without_ray(sweep, path, runs, *rest):
        for run in runs.values():
            running.resume(run.path, None, False)

    monkeypatch.chdir(unpack("0.2", tmp_path))
    monkeypatch.setattr(runner, "_train", without_ray)


def edit(path, key, **fields):
    record = json.loads(Path(path).read_text())
    (record[key] if key else record).update(fields)
    Path(path).write_text(json.dumps(record))


class Doubling(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, 2 * reward, *rest


@pytest.mark.filterwarnings("ignore:The resume is not exact")
@pytest.mark.parametrize("how", ["plain", "wrappers", "function"])
def test_a_best_stays_unless_it_may_be_in_other_units(release_0_2, how):
    def make():
        return gym.wrappers.TransformReward(gym.make(name), lambda reward: 2 * reward)

    edit("run/run.json", None, best_return=1e9)
    name = Launch.of_checkpoint("run/best").env
    given = {"plain": {}, "wrappers": {"wrappers": [Doubling]}, "function": {"env": make}}[how]
    symrl.load("run", **given).train(8, run_dir="run", progress=False)
    assert (symrl.load("run/best", **given).steps == 32) == (how != "plain")


@pytest.mark.parametrize(
    ("wrapper", "flags", "steps"),
    [
        ("ClipReward(0,0.1)", "", None),
        ("tests.test_stored:Doubling", "--allow-import", None),
        ("ClipReward(0,0.1)", "--target-return 1e6", 48),
        ("ClipReward(0,0.1)", "--target-return none", 48),
        ("FrameStackObservation(2)", "", 16),
    ],
)
def test_a_target_return_is_not_read_in_other_units(release_0_2, capsys, wrapper, flags, steps):
    run = Path("sweep/1_gamma=0.9/seed-1")
    edit(run / "run.json", "launch", wrappers=[wrapper])
    edit(run / "run.json", "options", target_return=-99)
    assert main(["resume", str(run), *flags.split()]) == (steps is None)
    assert max(RunDirectory(run).checkpoints(), default=None) == steps
    assert steps or "--target-return X" in capsys.readouterr().err


def test_a_sweep_does_not_rank_scores_of_two_units(release_0_2, capsys):
    command = [*SWEEP.split(), "--wrapper", "ClipReward(0,0.1)"]
    edit("sweep/sweep.json", "sweep", wrappers=command[-1:])
    assert main(command) == 1 and "wrapper ClipReward" in capsys.readouterr().err
    finished = Path("sweep/1_gamma=0.9/seed-0")
    for trial in {*Path("sweep").glob("*/seed-*")} - {finished}:
        shutil.copytree(finished, trial, dirs_exist_ok=True)
    assert main(command) == 0  # all of its scores are 0.2's
    edit(finished / "run.json", "options", eval_in_place=False)  # as a resume leaves it
    assert main(command) == 1


def test_a_sweep_is_finished_with_the_defaults_that_it_began_with(release_0_2, monkeypatch):
    command = "sweep ddpg StoredWalk-v0 --steps 4 --seeds 2 --hidden 4 --eval-episodes 1 --out old"
    with monkeypatch.context() as patch:
        patch.setattr(runner, "_train", mock.Mock(side_effect=KeyboardInterrupt))
        main(command.split())
    former = {"n_step": 1, "exploration_noise": 0.1}
    lacked = {"averaged_updates": 0, "guided_updates": 0, "saturation_limit": 0}
    sweep, trial = Path("old/sweep.json"), Path("old/seed-0/run.json")
    for file in (sweep, trial):
        record = json.loads(file.read_text())
        config = record["sweep"] if file == sweep else record["launch"]["config"]
        config |= former
        for name in (*lacked, "loop", "critic_only"):
            del config[name]
        file.write_text(json.dumps(record))
    shutil.rmtree("old/seed-1")
    for other in ("--n-step 3", "--averaged-updates 1000"):
        assert main(f"{command} {other}".split()) == 1
    for same in ("", "--n-step 1"):
        assert main(f"{command} {same}".split()) == 0
    for seed in "01":
        assert (former | lacked).items() <= Launch.of_checkpoint(f"old/seed-{seed}").config.items()


def test_an_unfinished_sweep_is_finished(own_copy):
    trials = sorted(Path("sweep").glob("*/seed-*"))
    begun = {trial: rows_of(trial / "metrics.csv") for trial in trials if any(trial.glob("*.csv"))}
    assert sorted(symrl.load(trial).steps for trial in begun) == [16, 48] and len(trials) == 4
    for trial in trials:  # as the sweep would on Ray, which is slow to start
        assert main(["resume", str(trial)]) == 0
    assert main(SWEEP.split()) == 0
    assert len(curves.group_runs(curves.find_runs("sweep"))) == 2
    for trial, rows in begun.items():
        assert rows_of(trial / "metrics.csv")[0]["eval_return"] == rows[0]["eval_return"]
    scores = [float(rows_of(trial / "metrics.csv")[-1]["eval_return"]) for trial in trials]
    means = {row["gamma"]: float(row["mean"]) for row in rows_of("sweep/summary.csv")}
    assert means == pytest.approx({"0.9": np.mean(scores[:2]), "0.99": np.mean(scores[2:])})


def test_a_search_goes_on_from_its_draws(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack("0.3", tmp_path))
    monkeypatch.setattr(runner, "_train", one_by_one)
    before = rows_of("search/summary.csv")
    assert main([*SEARCH.split(), "--draws", "3"]) == 0
    after = rows_of("search/summary.csv")
    assert (len(before), len(after)) == (2, 3) and all(row in after for row in before)


def test_a_scripts_parts_and_plain_values_come_back(releases):
    policy = load(releases["0.3"] / "graph").policy
    expected = policy.get_parameters_flat()
    policy.set_parameters_flat(0 * expected)
    plain = symrl.restore_state(releases["0.3"] / "script", policy=policy)
    np.testing.assert_equal(plain, {"step": 7, "table": np.arange(3.0)})
    np.testing.assert_array_equal(policy.get_parameters_flat(), expected)
