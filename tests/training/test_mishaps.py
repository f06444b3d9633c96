"""Nothing that was saved is lost, and a run can always go on."""

import copy
import csv
import errno
import fcntl
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest

import symrl
from symrl.checkpoint import checkpoints
from symrl.cli import main
from symrl.training.logs import read_metrics
from symrl.utils import checks
from tests.envs import SPEC, Counter, small, varied, weights

OPTIONS = {"log_every": 10, "eval_every": 20, "eval_episodes": 1, "progress": False}


def agent(name="DDPG"):
    return small(name, "Pendulum-v1", env_kwargs={"max_episode_steps": 5})


@pytest.fixture
def run(tmp_path):
    agent("PGPE").train(40, run_dir=tmp_path / "run", checkpoint_every=20, **OPTIONS)
    return tmp_path / "run"


def test_a_save_from_another_thread_falls_between_two_steps(tmp_path):
    learner, is_over, copies = agent(), threading.Event(), []
    options = {"progress": False, "log_every": 1, "callbacks": lambda *_: is_over.is_set()}
    training = threading.Thread(target=learner.train, args=[10**9], kwargs=options)
    training.start()
    while len(copies) < 3:
        learner.save(tmp_path)
        if (loaded := symrl.load(tmp_path)).steps > 20:
            copies.append(loaded)
    is_over.set()
    training.join()
    end = weights(learner).tobytes()
    for one in copies:
        assert weights(one.train(learner.steps - one.steps, progress=False)).tobytes() == end


def test_a_callback_may_wait_for_a_thread_that_saves(tmp_path):
    def save(learner, row):
        (thread := threading.Thread(target=learner.save, args=[tmp_path], daemon=True)).start()
        thread.join(120)

    agent("PGPE").train(5, callbacks=save, progress=False)
    assert symrl.load(tmp_path).steps == 5


def test_a_save_within_a_step_waits_for_its_end(tmp_path):
    learner = small("PGPE", Counter(faults={2: lambda _: learner.save(tmp_path)}))
    learner.train(3, progress=False)
    assert symrl.load(tmp_path).steps == 2


def test_training_on_keeps_as_many_checkpoints_as_the_run_did(tmp_path):
    options = {"run_dir": tmp_path, "checkpoint_every": 5, "progress": False}
    agent("PGPE").train(25, keep_checkpoints=9, **options).train(5, **options)
    assert len([*tmp_path.glob("checkpoints/*")]) == 7


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("{")])
def test_checkpoints_load_without_the_runs_record(run, harm):
    harm(run / "run.json")
    assert symrl.load(run).steps == 40


def test_metrics_that_are_resaved_during_the_run_keep_their_columns(tmp_path):
    def resave(learner, row):
        if row["steps"] == 20:
            lines = [x.split(",") for x in (tmp_path / "metrics.csv").read_text().split()]
            notes = ["note", *["007"] * len(lines)]
            turned = [",".join([note, *x[::-1]]) for note, x in zip(notes, lines, strict=False)]
            (tmp_path / "metrics.csv").write_text("\n".join(turned))

    agent("PGPE").train(40, run_dir=tmp_path, callbacks=resave, **OPTIONS)
    assert [row["steps"] for row in read_metrics(tmp_path / "metrics.csv")] == [10, 20, 30, 40]
    assert "\n007," in (tmp_path / "metrics.csv").read_text()


def test_best_cannot_displace_the_runs_replay(tmp_path):
    agent().train(20, run_dir=tmp_path, **OPTIONS)
    with pytest.raises(symrl.StorageError, match="best has no replay"):
        symrl.load(tmp_path / "best").train(5, run_dir=tmp_path, progress=False)
    assert len(symrl.load(tmp_path).train(5, run_dir=tmp_path, progress=False).replay) == 25


@pytest.mark.parametrize("victim", ["*/0.npy", "checkpoint.json"])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_goes_on(run, victim):
    whole = weights(symrl.load(run))
    next((run / "checkpoints/step_0000000040").glob(victim)).write_bytes(b"")
    with pytest.warns(UserWarning, match="damaged.*Going back to step_0000000020"):
        assert symrl.load(run).steps == 20
        assert main(["resume", str(run)]) == 0
    assert weights(symrl.load(run)).tobytes() == whole.tobytes()
    assert len([*run.glob("checkpoints/*.damaged-*")]) == 1


@pytest.mark.parametrize("what", ["best", "."])
def test_a_run_that_moves_on_while_it_is_read(run, what, monkeypatch):
    live, read_array = symrl.load(run), checkpoints._read_array

    def overtaken(*arguments):
        monkeypatch.setattr(checkpoints, "_read_array", read_array)
        live.train(10, run_dir=run, keep_checkpoints=1, progress=False).save(run / "best")
        return read_array(*arguments)

    monkeypatch.setattr(checkpoints, "_read_array", overtaken)
    assert symrl.load(run / what).steps == 50


@pytest.mark.parametrize("step", [20, 40])
def test_an_evaluation_that_a_full_disk_cut_short_is_made_up_for(run, step, tmp_path, monkeypatch):
    learner = agent("PGPE")
    replace = symrl.checkpoint.files.replace

    def full(path, *rest):
        if learner.steps == step and "best" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(symrl.StorageError, match="No space"):
        patch.setattr(symrl.checkpoint.files, "replace", full)
        patch.setattr(symrl.training.Evaluation, "mean", property(lambda _: learner.steps))
        learner.train(40, run_dir=tmp_path / "broken", **OPTIONS)
    assert main(["resume", str(tmp_path / "broken")]) == 0
    rows = [read_metrics(one / "metrics.csv") for one in (run, tmp_path / "broken")]
    scores = [{x["steps"]: x["eval_return"] for x in one if "eval_return" in x} for one in rows]
    assert scores[1].keys() == {20, 40} and scores[1][step] == scores[0][step]


@pytest.mark.parametrize("litter", [".DS_Store", "Thumbs.db", "lost+found", "._run.json"])
def test_what_systems_leave_about_blocks_nothing(litter, tmp_path):
    for folder in ("run", "agent", "model"):
        (tmp_path / folder / litter).mkdir(parents=True)
    learner = agent("PGPE").train(5, run_dir=tmp_path / "run", progress=False)
    (tmp_path / "run/checkpoints/step_0000000010" / litter).mkdir(parents=True)
    learner.train(5, run_dir=tmp_path / "run", progress=False).save(tmp_path / "agent")
    learner.export(tmp_path / "model")
    assert symrl.load(tmp_path / "run").steps == 10 and len([*tmp_path.rglob(litter)]) == 4


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_locks(number, run, monkeypatch):
    def refuse(*arguments):
        raise OSError(number, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert symrl.load(run).train(5, run_dir=run, progress=False).steps == 45


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
        lambda text: text.replace(",", ", ").replace("\n", ",,\n") + ",,,\n\n",
        lambda text: text.replace("\n", ',"good, I think"\n').replace('"good, I think"', "note", 1),
        lambda text: text + "50,1",
        lambda text: text.replace("steps,", "STEPS,").replace("eval_return", "Eval Return"),
    ],
)
def test_resaved_metrics_lose_no_row(run, resave):
    file = run / "metrics.csv"
    before = read_metrics(file)
    file.write_bytes(resave(file.read_text()).encode())
    notes = [row.get("note") for row in read_metrics(file)]
    symrl.load(run).train(10, run_dir=run, **OPTIONS)
    *rows, last = read_metrics(file)
    assert [row.pop("note", None) for row in rows] == notes and rows == before and len(rows) == 4
    with file.open(newline="") as stream:
        assert len({len(row) for row in csv.reader(stream)}) == 1 and last["steps"] == 50


@pytest.mark.parametrize(
    ("resave", "cause"),
    [
        (lambda text: text.replace("\n20,", '\n"2,0",').encode(), "steps of row 3"),
        (lambda text: text.replace("\n20,", '\n"20,').encode(), "unexpected end"),
        (lambda text: text.replace("\n20,", "\n20" + ",1" * 9 + ",").encode(), "row 3 has"),
    ],
)
def test_metrics_that_cannot_be_read_are_named_and_left_alone(run, resave, cause):
    file = run / "metrics.csv"
    file.write_bytes(content := resave(file.read_text()))
    with pytest.raises(symrl.StorageError, match=cause):
        symrl.load(run).train(10, run_dir=run, **OPTIONS)
    assert file.read_bytes() == content


def test_ever_new_names_in_info_are_limited(tmp_path):
    class Levels(Counter):
        def step(self, action):
            return *super().step(action)[:4], {f"level {self.resets}": 1}

    with pytest.warns(UserWarning, match="first 100 names"):
        small("PGPE", lambda: Levels(1), episodes_per_update=999).train(
            150, run_dir=tmp_path, log_every=30, progress=False
        )
    assert (tmp_path / "metrics.csv").read_text().count("info/") == 100


@pytest.mark.parametrize("name", ["TD3", "REDQ", "DQN", "PPO", "PGPE"])
def test_a_copy_and_a_pickle_train_on_like_their_original(name):
    """Both are checkpoints in memory, from which the conformance suite resumes every agent."""
    original = varied(name).train(30, progress=False)
    policy = pickle.loads(pickle.dumps(original.policy))
    obs = np.ones(original.spec.observation_dim)
    np.testing.assert_array_equal(policy.get_action(obs), original.policy.get_action(obs))
    assert policy.updater.count == original.policy.updater.count
    twin = copy.deepcopy(original) if len(name) % 2 else pickle.loads(pickle.dumps(original))
    ends = [weights(one.train(30, progress=False)).tobytes() for one in (original, twin)]
    assert ends[0] == ends[1] and type(twin) is type(original)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_a_keras_network_and_an_environment_and_share_nothing(duplicate):
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    policy = symrl.DeterministicMLPPolicy(Counter(), network=network)
    original = small("DDPG", Counter(), policy=policy).train(18, progress=False)
    before, twin = weights(original), duplicate(original)
    np.testing.assert_array_equal(weights(twin), before)
    with pytest.warns(UserWarning, match="not exact"):
        assert (weights(twin.train(8, progress=False)) != before).any()
    np.testing.assert_array_equal(weights(original), before)
    assert duplicate(small("SAC", SPEC)).spec == SPEC
    scalar = duplicate(symrl.LearnedScalar(2).define_exe(symrl.SGD(1)))
    symrl.minimize(lambda: scalar.value, scalar)
    assert scalar.value == 1


def test_a_forked_child_acts_and_is_told_of_spawn_where_it_would_hang():
    code = """
import multiprocessing, symrl
agent = symrl.PGPE("CartPole-v1")
rows = iter([2, 3])  # a new shape is compiled, but TensorFlow runs nothing
def work():
    print(agent.predict([0] * 4), flush=True)
    agent.predict([[0] * 4] * next(rows))
    symrl.compile(lambda ctx, x: 2 * x, backend="xla")(1.0)
work()
(child := multiprocessing.get_context("fork").Process(target=work)).start()
child.join()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert len(done.stdout.split()) == 2 and '"spawn"' in done.stderr


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/jobs/mine", {"jobs/memory.max": "700", "jobs/mine/memory.max": "max"}),
        ("0::/", {"memory.max": "700\n"}),
        ("7:cpu:/x\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": "700"}),
    ],
)
def test_a_containers_memory_limit_is_found(groups, limits, tmp_path):
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": x for k, x in limits.items()}
    for name, text in texts.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(text)
    assert [*checks.container_limits(tmp_path)] == [700]


def test_the_memory_guard_heeds_that_limit(monkeypatch):
    monkeypatch.setattr(checks, "container_limits", lambda: [2**29])
    with pytest.raises(symrl.InvalidInputError, match=r"has 0\.5 GiB"):
        symrl.DDPG(SPEC, replay_capacity=3e7)


@pytest.mark.parametrize("name", ["policy.pt", "policy.ONXX", "policy.h5", "policy.safetensors"])
def test_an_ending_that_names_no_format_is_refused(name, tmp_path):
    with pytest.raises(symrl.InvalidInputError, match="names no format"):
        agent("PGPE").export(tmp_path / name)
    assert not [*tmp_path.iterdir()]
