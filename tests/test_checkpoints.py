import errno
import hashlib
import json
import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

import symrl
from symrl.checkpoint import checkpoints, files
from tests.envs import Line, small

STATE = {
    "a": np.arange(12.0).reshape(3, 4)[:, ::2],
    "b": [1, 2**100, None, "é", {"$array": np.array(True)}],
}


@pytest.fixture
def path(tmp_path):
    checkpoints.write(tmp_path / "my checkpoint é", "parts", STATE)
    return tmp_path / "my checkpoint é"


def edit(path, change, sign=False):
    manifest = json.loads((path / "checkpoint.json").read_text())
    change(manifest)
    if sign:
        body = {k: v for k, v in manifest.items() if k not in ("format", "version", "sha256")}
        manifest["sha256"] = checkpoints._digest(body)
    (path / "checkpoint.json").write_text(json.dumps(manifest))


def first_array(path):
    return next(path.glob("arrays-*/0.npy"))


def plant(path, write):
    """Replaces an array, and mends the checksums as a forger would."""
    with first_array(path).open("wb") as file:
        write(file)
    content = first_array(path).read_bytes()
    record = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit(path, lambda manifest: manifest["arrays"][0].update(record), sign=True)


def test_it_comes_back_whole_and_a_second_save_leaves_no_litter(path):
    checkpoints.write(path, "parts", checkpoints.read(path, "parts"))
    manifest = path / "checkpoint.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_equal(checkpoints.read(path, "parts"), STATE)
    assert len(list(path.iterdir())) == 2


HUGE = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: os.truncate(p / "checkpoint.json", 90), "damaged or truncated"),
        (lambda p: os.truncate(first_array(p), 140), "truncated"),
        (lambda p: first_array(p).unlink(), "missing"),
        (lambda p: first_array(p).write_bytes(first_array(p).read_bytes()[:-1] + b"\1"), "altered"),
        (lambda p: edit(p, lambda m: m["state"]["b"].pop()), "altered"),
        (lambda p: edit(p, lambda m: m.update(version=checkpoints.VERSION + 1)), "newer symrl"),
        (lambda p: (p / "checkpoint.json").write_text("[1]"), "another program"),
        (lambda p: (p / "checkpoint.json").write_text("[" * 10**6), "damaged"),
        (lambda p: (p / "checkpoint.json").unlink(), "no checkpoint.json"),
        (lambda p: edit(p, lambda m: m.update(folder="../.."), sign=True), "no name for a folder"),
        (lambda p: edit(p, lambda m: m.update(kind="agent"), sign=True), r"symrl\.load"),
        (lambda p: edit(p, lambda m: m.pop("arrays"), sign=True), "do not fit"),
        (lambda p: plant(p, lambda f: np.lib.format.write_array_header_1_0(f, HUGE)), "damaged"),
        (lambda p: plant(p, lambda f: np.save(f, np.array(["text"]))), "not numbers"),
    ],
)
def test_damage_is_refused_with_its_cause(path, damage, message):
    damage(path)
    with pytest.raises(symrl.CheckpointError, match=message):
        checkpoints.read(path, "parts")


def test_nothing_is_unpickled(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for write in (
        lambda f: np.save(f, np.array([Trap()]), allow_pickle=True),
        lambda f: pickle.dump(Trap(), f),
    ):
        plant(path, write)
        with pytest.raises(symrl.CheckpointError, match="damaged"):
            checkpoints.read(path, "parts")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("limit", [150, 400])
def test_a_write_that_the_system_refuses_leaves_the_earlier_checkpoint(path, limit):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))  # stops an array, or the manifest
    try:
        with pytest.raises(symrl.StorageError, match="Cannot write") as caught:
            checkpoints.write(path, "parts", {"a": np.zeros(20), "text": "x" * 500})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert caught.value.errno == errno.EFBIG and len(list(path.iterdir())) == 2
    np.testing.assert_equal(checkpoints.read(path, "parts"), STATE)


@pytest.mark.parametrize("name", ["thesis.tex", "checkpoint.json"])
def test_a_directory_that_is_not_ours_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(symrl.StorageError, match="no checkpoint"):
            checkpoints.write(target, "parts", STATE)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [(name, "mine")]


def test_what_a_killed_first_save_left_is_replaced(tmp_path):
    (tmp_path / "arrays-0123456789ab").mkdir()
    (tmp_path / f"checkpoint.json{files.PARTIAL}").write_text("{")
    checkpoints.write(tmp_path, "parts", 1)
    assert checkpoints.read(tmp_path, "parts") == 1 and len(list(tmp_path.iterdir())) == 2


def test_a_scripts_parts_are_restored_together_or_not_at_all(tmp_path):
    def make():
        scalar = symrl.LearnedScalar().define_exe(symrl.Updater(symrl.Adam(0.1)))
        step = symrl.compile(
            lambda ctx: symrl.minimize(lambda: (scalar.value - ctx.normal(())) ** 2, scalar)
        )
        return {"rng": np.random.default_rng(0), "scalar": scalar, "step": step}

    def advance(parts):
        with symrl.eager():
            return [(parts["step"](), parts["rng"].random()) for _ in range(3)]

    old, new = make(), make()
    advance(old)
    symrl.save_state(tmp_path, **old)
    with pytest.raises(symrl.CheckpointError, match="Did you mean 'scalar'"):
        symrl.restore_state(tmp_path, scaler=new["scalar"])
    with pytest.raises(symrl.CheckpointError, match="step"):
        symrl.restore_state(tmp_path, **new | {"step": symrl.GaussianNoise()})
    assert advance(new) == advance(make())
    symrl.restore_state(tmp_path, **new)
    assert advance(new) == advance(old)


def test_a_writer_killed_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    code = """
import itertools, sys, numpy as np
from symrl.checkpoint import checkpoints
for n in itertools.count():
    checkpoints.write(sys.argv[1], "parts", [n, *(np.full(1000, n) for _ in range(5))])
    print(flush=True)
"""
    for delay in np.random.default_rng(0).uniform(0, 0.03, 5):
        with subprocess.Popen(
            [sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE
        ) as writer:
            assert writer.stdout.readline()
            time.sleep(delay)
            writer.kill()
        number, *arrays = checkpoints.read(tmp_path, "parts")
        assert len(arrays) == 5 and (np.array(arrays) == number).all()


BULK = {
    "texts": [f"room {i} is dark" for i in range(20_000)],
    "one text": "é" * 200_000,
    "numbers": [2**70, *range(50_000), 0.5, None],
    "table": {f"state {i}": {"visits": i} for i in range(20_000)},
    "nested": {"$dict": [[i, {"$array": str(i)}] for i in range(10_000)]},
    "small arrays": [np.full((i % 3, 2), i, np.int16) for i in range(4000)],
}


@pytest.mark.parametrize("name", BULK)
def test_bulk_comes_back_and_fills_neither_the_json_nor_the_folder(tmp_path, name):
    checkpoints.write(tmp_path, "parts", {"part": {"data": BULK[name], "count": 3}})
    found = checkpoints.read(tmp_path, "parts")
    assert repr(found) == repr({"part": {"data": BULK[name], "count": 3}})
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    assert len(json.dumps(manifest["state"])) < 100 and len(manifest["arrays"]) <= 1001


def test_damage_to_bulk_is_found(tmp_path):
    checkpoints.write(tmp_path, "parts", BULK["texts"])
    first_array(tmp_path).write_bytes(first_array(tmp_path).read_bytes().replace(b"dark", b"damp"))
    with pytest.raises(symrl.CheckpointError, match="altered"):
        checkpoints.read(tmp_path, "parts")


def test_the_huge_json_that_an_earlier_release_wrote_opens(path):
    edit(path, lambda manifest: manifest["state"].update(b="x" * 65 * 2**20), sign=True)
    assert len(checkpoints.read(path, "parts")["b"]) == 65 * 2**20


def test_what_would_not_load_does_not_replace_a_checkpoint(path):
    # JSON joins the two halves of this character, so one key would swallow the other.
    with pytest.raises(symrl.StorageError, match="would not load"):
        checkpoints.write(path, "parts", {"\ud83d\ude00": 1, "\U0001f600": 2})
    np.testing.assert_equal(checkpoints.read(path, "parts"), STATE)
    assert len(list(path.iterdir())) == 2


class Wordy(Line):
    """Its toll is told in words, as many as it costs."""

    def step(self, action):
        obs, _, *ends, info = super().step(action)
        info = {"words": "toll " * self.np_random.integers(200, 400)}
        return (
            obs,
            self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info),
            *ends,
            info,
        )

    def compute_reward(self, reached, wanted, info):
        return float(reached[0] == wanted[0]) - len(info.get("words", ""))


def test_the_text_in_hindsight_infos_is_kept_outside_the_json(tmp_path):
    agent = small("DDPG", Wordy, hindsight=4, warmup_steps=999).train(300, progress=False)
    agent.save(tmp_path)
    assert (tmp_path / "checkpoint.json").stat().st_size < 50_000
    loaded = symrl.load(tmp_path, env=Wordy)
    rewards = loaded.replay.sample(99)["reward"]
    assert (rewards <= -999).all() and (rewards == agent.replay.sample(99)["reward"]).all()


def test_plain_values_are_saved_beside_parts(tmp_path):
    table, generator = np.arange(6.0).reshape(2, 3), np.random.default_rng(0)
    plain = {"step": 7, "best": np.float32(0.1), "returns": [1.5, None], "table": table}
    symrl.save_state(tmp_path, generator=generator, **plain)
    place, other = np.zeros((2, 3)), np.random.default_rng(1)
    restored = symrl.restore_state(tmp_path, table=place, generator=other)
    np.testing.assert_equal(restored, plain)
    assert (place == table).all() and other.random() == generator.random()
    assert type(restored["best"]) is np.float32 and restored["table"].flags.writeable
    with pytest.raises(symrl.CheckpointError, match="saved with shape"):
        symrl.restore_state(tmp_path, table=np.zeros(3))
    with pytest.raises(symrl.InvalidInputError, match="restore_state returns"):
        symrl.restore_state(tmp_path, step=0)
