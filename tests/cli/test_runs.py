import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest

import symrl
from symrl.cli import main
from symrl.training.run_directory import RunDirectory

OPTIONS = "--steps 600 --episodes-per-update 4 --eval-every 200 --eval-episodes 2"
TRAIN = f"train pgpe CartPole-v1 {OPTIONS}"

MODULE = """
import os
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Cart(CartPoleEnv):
    signal_at, signal, steps = None, None, 0

    def step(self, action):
        self.steps += 1
        if self.steps == Cart.signal_at:
            os.kill(os.getpid(), Cart.signal)
        return super().step(action)

    def render(self):
        return None

gym.register("OwnCart-v0", Cart, max_episode_steps=500)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "première course"
    assert main([*TRAIN.split(), "--out", str(path)]) == 0
    return path


@pytest.fixture
def own_module(cli):
    """An environment's module in the current directory. Gives a function that unloads it."""
    Path("own_cart.py").write_text(MODULE)

    def forget():
        sys.modules.pop("own_cart", None)
        gym.registry.pop("OwnCart-v0", None)

    yield forget
    forget()


def weights(path):
    return symrl.load(path).policy.get_parameters_flat().tolist()


def test_train_equals_the_library(run):
    agent = symrl.PGPE("CartPole-v1", episodes_per_update=4).train(600, progress=False)
    assert agent.updates > 0
    assert weights(run) == agent.policy.get_parameters_flat().tolist()


def test_resume_can_move_a_run_to_another_back_end(cli, refused):
    cli("train pgpe CartPole-v1 --steps 50 --out run --backend xla --eval-every none")
    assert "Did you mean 'native'" in refused("resume run --steps 5 --backend nativ")
    assert cli("resume run --steps 5 --backend native --threads 1").status == 0
    config = symrl.load("run").config
    assert (config.backend, config.threads) == ("native", 1)


def test_train_evaluates_by_default_and_writes_plain_lines(cli):
    result = cli("train pgpe CartPole-v1 --steps 50 --out run --env-kwargs max_episode_steps=5")
    assert "Best mean return: 5.0, at step 50." in result.out
    assert "50/50 steps" in result.err and "\x1b" not in result.err + result.out
    assert "Return: 5.00" in cli("eval run").out
    assert "Return: 3.00" in cli("eval run --env-kwargs max_episode_steps=3").out


def test_train_overwrites_and_removes_nothing_of_others(run, refused):
    before = (run / "run.json").read_bytes()
    assert "another run" in refused(f"{TRAIN} --out", run)
    assert (run / "run.json").read_bytes() == before
    Path("mine").mkdir()
    assert "spaces" in refused(f"{TRAIN} --out mine --eval-env Pendulum-v1")
    assert list(Path("mine").iterdir()) == []
    Path("mine/notes").write_text("keep")
    assert "not empty" in refused(f"{TRAIN} --out mine")
    assert os.listdir("mine") == ["notes"]


def test_a_run_killed_while_tensorflow_starts_resumes(cli, run):
    Path("tensorflow.py").write_text("import os\nos.kill(os.getpid(), 9)")
    command = [sys.executable, "-m", "symrl", *TRAIN.split(), "--out", "run"]
    assert subprocess.run(command).returncode == -9
    Path("tensorflow.py").unlink()
    assert os.listdir("run") == ["run.json"]
    assert cli("resume run").status == 0
    assert weights("run") == weights(run)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_run_resumes_exactly(cli, refused, own_module, run, number, status):
    Path("own_cart.py").write_text(f"{MODULE}\nCart.signal_at, Cart.signal = 150, {int(number)}")
    result = cli(f"train pgpe own_cart:OwnCart-v0 {OPTIONS} --out run")
    assert result.status == status
    assert "step 150. Resume with: symrl resume run --allow-import" in result.err
    own_module()
    Path("own_cart.py").write_text(MODULE)
    assert "--allow-import" in refused("resume run")
    assert "--allow-import" in refused("eval run")
    assert cli("eval run --env CartPole-v1 --episodes 1").status == 0
    assert "own_cart" not in sys.modules
    assert cli("resume run --allow-import").status == 0
    assert weights("run") == weights(run)


def test_a_saved_evaluation_environment_needs_permission_too(cli, refused, own_module):
    assert cli(f"{TRAIN} --steps 200 --out run --eval-env own_cart:OwnCart-v0").status == 0
    own_module()
    assert "--allow-import" in refused("resume run --steps 10")
    assert "own_cart" not in sys.modules
    assert cli("resume run --steps 10 --allow-import").status == 0


def test_resume_extends_the_run_of_a_script(cli, run):
    symrl.PGPE("CartPole-v1", episodes_per_update=4).train(250, run_dir="run", progress=False)
    result = cli("resume run")
    assert (result.status, "is finished, at step 250" in result.out) == (0, True)
    assert "Finished at step 600" in cli("resume run --steps 3.5e2").out
    assert weights("run") == weights(run)
    assert "the latest checkpoint" in cli("eval run --episodes 1").out
    assert "episode_return of 2 runs" in cli("plot run", run).out


def test_a_run_that_reached_its_target_return(cli):
    assert "Reached the target return at step 200" in cli(f"{TRAIN} --out r --target-return 1").out
    result = cli("resume r")
    assert (result.status, "stopped early, at step 200" in result.out) == (0, True)
    assert "Finished at step 700" in cli("resume r --steps 500").out


def test_a_run_whose_environment_was_an_object(cli, refused):
    symrl.PGPE(gym.make("CartPole-v1")).train(20, run_dir="run", progress=False)
    assert "symrl.load" in refused("resume run --steps 1")
    assert "--env" in refused("eval run")
    assert cli("eval run --env CartPole-v1 --episodes 1").status == 0


@pytest.mark.parametrize(("flag", "which"), [("", "best"), ("--latest", "latest")])
def test_eval_equals_the_library(cli, run, flag, which):
    expected = symrl.load(run if flag else run / "best").evaluate(3, seed=5)
    out = cli(f"eval --episodes 3 --seed 5 {flag}", run).out
    assert f"the {which} checkpoint" in out
    assert f"Return: {expected.mean:.2f} ± {expected.std:.2f} over 3 episodes" in out


@pytest.mark.parametrize("name", ["vidéo 1.mp4", "new/clip.gif"])
def test_video_has_a_frame_for_each_reset_and_step(cli, run, name):
    result = cli("eval --env-kwargs max_episode_steps=4 --episodes 2 --video", name, run)
    assert result.status == 0, result.err
    if name.endswith(".gif"):
        frames = iio.imread(name, index=None, mode="RGB")
    else:
        _, *raw = imageio_ffmpeg.read_frames(name)
        frames = np.array([np.frombuffer(one, np.uint8).reshape(400, 600, 3) for one in raw])
    assert frames.shape == (10, 400, 600, 3)
    assert frames[-1, :100].min() > 240  # the sky
    assert frames[-1, 295:305].min(axis=0).max() < 200  # the track, from edge to edge
    assert not list(Path().rglob("*.partial"))


def test_videos_that_cannot_be_made(cli, refused, own_module, run, monkeypatch):
    assert ".mp4 or .gif" in refused("eval --video v.avi", run)
    assert "RGB image" in refused("eval --env own_cart:OwnCart-v0 --video v.mp4", run)
    Path("v.mp4").write_text("earlier")
    assert "spaces" in refused("eval --env MountainCar-v0 --video v.mp4", run)
    assert [path.read_text() for path in Path().glob("v.*")] == ["earlier"]
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert "symrl[video]" in refused("eval --video v.mp4", run)
    assert cli("eval --episodes 1 --env-kwargs max_episode_steps=2 --video v.gif", run).status == 0


def test_render_shows_each_step_if_there_is_a_display(cli, refused, run, monkeypatch):
    from gymnasium.envs.classic_control import CartPoleEnv

    modes = []
    monkeypatch.setattr(CartPoleEnv, "render", lambda env: modes.append(env.render_mode))
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.setenv("DISPLAY", "")
    assert "no display" in refused("eval --render", run)
    assert "not allowed with" in refused("eval --render --video v.gif", run)
    monkeypatch.setenv("DISPLAY", "unused, since nothing is drawn")
    assert cli("eval --episodes 1 --env-kwargs max_episode_steps=4 --render", run).status == 0
    assert modes == ["human"] * 6  # a first reset finds a broken renderer early


def test_an_overview_and_episodes_are_drawn(cli, refused, run):
    for flags, expected in {
        "--overview": {
            "Evaluation return",
            "Training return",
            "search_entropy",
            "Steps per second",
        },
        "--episodes 2": {"Observation", "Action", "Reward", "What followed"},
    }.items():
        assert cli(f"plot --out p.svg {flags}", run).status == 0
        assert expected <= {x.strip() for x in ElementTree.parse("p.svg").getroot().itertext()}
    assert "one DIR" in refused("plot --episodes 1", run, run)
    assert "at most 6" in refused("plot --episodes 7", run)
    assert "go with --episodes" in refused("plot --latest", run)


def test_a_flag_beats_a_default_that_suits_the_task_and_the_record_has_the_outcome(cli):
    cli("train ppo Pendulum-v1 --steps 8 --hidden 4 --no-normalize-observations --out run")
    config = symrl.load("run").config
    assert "off; with continuous actions, on" in " ".join(cli("train ppo --help").out.split())
    assert (config.normalize_observations, config.normalize_rewards) == (False, True)
    assert RunDirectory("run").record["launch"]["config"] == json.loads(json.dumps(config.record()))


def test_export_takes_a_header_a_batch_and_outputs(cli, run):
    assert cli("export --out cart.h --batch 2 --outputs action,pdist", run).status == 0
    assert "int64_t *action, float *pdist)" in Path("cart.h").read_text()
    assert "#define CART_OBSERVATION_SIZE 8" in Path("cart.h").read_text()


def test_export_writes_the_best_policy(cli, run):
    result = cli("export --format ONNX --out", "mon modèle.bin", run)
    assert f"step {RunDirectory(run).record['best_steps']}" in result.out
    obs = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    session = onnxruntime.InferenceSession("mon modèle.bin")
    (actions,) = session.run(["action"], {"observation": obs})
    assert actions.tolist() == symrl.load(run / "best").predict(obs).tolist()


def test_a_damaged_record_is_one_line(refused):
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"format": "symrl-run", "version": 1}))
    assert "run.json" in refused("resume run")


def test_wrappers_go_through_every_command(cli, refused):
    Path("own_wrappers.py").write_text(
        "import gymnasium as gym\ndef scaled(env, by): "
        "return gym.wrappers.TransformReward(env, lambda r: r * by)"
    )
    Path("c.toml").write_text('wrappers = ["NormalizeObservation", "own_wrappers.scaled(by=10)"]')
    flags = "--wrapper NormalizeObservation --wrapper own_wrappers.scaled(10) --normalize-rewards"
    task = f"{TRAIN} --env-kwargs max_episode_steps=5"
    assert cli(f"{task} {flags} --out whole").status == 0
    assert cli(f"{task} --config c.toml --normalize-rewards --steps 203 --out run").status == 0
    del sys.modules["own_wrappers"]
    for words in ("resume run --steps 1", "eval run", "train --from run --steps 1 --out x"):
        assert "--allow-import" in refused(words) and "own_wrappers" not in sys.modules
    assert "Return: 5.00" in cli("eval run --wrapper NormalizeObservation").out
    assert cli("resume run --steps 397 --allow-import").status == 0
    assert weights("run") == weights("whole")
    assert "Return: 5.00" in cli("eval run --allow-import").out
    assert (
        "return: 5.0,"
        in cli("train --from run --steps 9 --allow-import --eval-every 3 --out x").out
    )
