"""What each release stored opens whole, in this version and every later one."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import symrl
from symrl.cli import main
from symrl.sweeps import runner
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


def test_an_unfinished_sweep_is_finished(own_copy):
    trials = sorted(Path("sweep").glob("*/seed-*"))
    begun = {trial: rows_of(trial / "metrics.csv") for trial in trials if any(trial.glob("*.csv"))}
    assert sorted(symrl.load(trial).steps for trial in begun) == [16, 48] and len(trials) == 4
    for trial in trials:  # as the sweep would on Ray, which is slow to start
        assert main(["resume", str(trial)]) == 0
    assert main(SWEEP.split()) == 0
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
