"""What symrl 0.2 stored opens whole, in this version and every later one."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import symrl
from symrl.cli import main
from tests.stored.facts import FACTS, QUIET, SWEEP, load

ARCHIVE = Path(__file__).parent / "stored/release-0.2.zip"


@pytest.fixture(autouse=True)
def without_compiling():
    with symrl.eager():
        yield


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(ARCHIVE).extractall(folder)
    return folder


@pytest.fixture
def own_copy(tmp_path, monkeypatch):
    zipfile.ZipFile(ARCHIVE).extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(("name", "fact"), [(k, fact) for k in FACTS for fact in FACTS[k]])
def test_an_agent_is_as_the_release_recorded_it(release, name, fact):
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


@pytest.mark.parametrize("name", FACTS)
def test_an_agent_trains_on_and_is_saved_anew(release, tmp_path, name):
    agent = load(release / name)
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
