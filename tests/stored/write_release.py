"""Writes `release-VERSION.zip` for this version of symrl: python -m tests.stored.write_release

What a release stored must never be written again, so an existing archive is refused.
"""

import shutil
import signal
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import numpy as np

import symrl
from symrl.cli import main
from symrl.experiments import running
from symrl.sweeps import directory, runner
from symrl.training.run_directory import RunDirectory
from tests.stored import own
from tests.stored.facts import QUIET, RELEASES, SEARCH, SWEEP

VERSION = symrl.__version__.rpartition(".")[0]
WALK, DISCRETE = "StoredWalk-v0", {"env_kwargs": {"is_discrete": True}}
OFF = {"hidden": (4,), "batch_size": 4, "warmup_steps": 8, "update_every": 2, "replay_capacity": 99}
ON = {"hidden": (4,), "batch_size": 16, "rollout_steps": 8, "epochs": 1, "n_envs": 2}
WRAPPERS = {"wrappers": ["NormalizeObservation", "NormalizeReward"]}


def agents():
    """Each with its name, and the steps after which it is saved."""
    yield "xqc", symrl.XQC(WALK, critic_hidden=(4,), atoms=11, **OFF), 24
    masks = {"action_masks": True, "replay_priority": 0.6}
    yield "masks-and-priorities", symrl.DQN("StoredMasked-v0", **masks, **DISCRETE, **OFF), 24
    yield "hindsight", symrl.DQN("StoredGoal-v0", hindsight=4, **DISCRETE, **OFF), 24
    memory = {"memory": "lstm", "memory_size": 4, "sequence_length": 4}
    yield "lstm", symrl.PPO(WALK, **memory, **ON), 46
    stacked = {"env_kwargs": {"side": 32}, "wrappers": ["FrameStackObservation(2)"]}
    flat = OFF | {"encoder": "flat", "hidden": (2,), "replay_recency": 0, "replay_capacity": 16}
    yield "frames", symrl.DQN("StoredPicture-v0", **stacked, **flat), 24
    small = {"env_kwargs": {"side": 3}, "encoder": "cnn"}
    yield "convolutions", symrl.PPO("StoredPicture-v0", **small, **ON), 36
    yield "wrappers-sac", symrl.SAC(WALK, **WRAPPERS, **OFF), 24
    yield "wrappers-ppo", symrl.PPO(WALK, **WRAPPERS, **ON), 36
    both = {"normalize_observations": True, "normalize_rewards": True}
    yield "normalizers", symrl.SAC(WALK, **both, **OFF), 24
    rates = {"policy_lr": "linear:0.01:0:100", "clip_range": "cosine:0.3:0.1:100"}
    yield "schedules", symrl.PPO(WALK, **rates, **ON), 40
    data = symrl.SAC(WALK, hidden=(4,)).record(1)
    yield "fitted", symrl.TD3(WALK, **OFF).fit(data, 10, **QUIET), 0
    mine = own.Tolled(WALK, **OFF)
    mine.notes = 5
    yield "own-agent", mine, 24
    yield "own-noise", symrl.DDPG(WALK, noise=own.Wave(), **OFF), 24
    smoothed = symrl.GaussianSmoothing(symrl.ReplayBuffer(99), 1)
    yield "smoothing", symrl.DDPG(WALK, replay=smoothed, n_envs=2, **OFF), 26
    noise = symrl.OrnsteinUhlenbeckNoise()
    wrapped_round = OFF | {"replay_capacity": 24}
    yield "mid-episode", symrl.TD3(WALK, noise=noise, n_envs=3, n_step=3, **wrapped_round), 33
    yield "mid-rollout", symrl.PPO(WALK, normalize_observations=True, **ON), 46
    yield "td7", symrl.TD7(WALK, embedding_size=2, target_period=5, **OFF), 24
    yield "tqc", symrl.TQC(WALK, quantiles=3, **OFF), 24
    controller = symrl.PPO("StoredPanel-v0", critic_only="secret", **ON)
    controller.training_envs.set_attr("length", [5, 6])
    controller.training_envs.call("promote")
    yield "controller", controller, 46
    yield "graph", symrl.SHAC("symrl/Pendulum-v1", hidden=(4,), rollout_steps=2, n_envs=2), 10


def cut_short(sweep, path, runs, *rest):
    """In the place of Ray: one trial finishes, the next gets Ctrl-C, and two never begin."""
    first, second, *_ = runs.values()
    running.resume(first.path, None, False)
    prune = RunDirectory.prune

    def interrupt(run, keep):
        prune(run, keep)
        if max(run.checkpoints()) == 16:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(RunDirectory, "prune", interrupt):
        running.resume(second.path, None, False)


def one_by_one(sweep, path, runs, search, *rest):
    """In the place of Ray, for a search."""
    for setting in search:
        for run in directory.runs_of(path, setting.trials).values():
            running.resume(run.path, None, False)


def write():
    for name, agent, steps in agents():
        (agent.train(steps, **QUIET) if steps else agent).save(name)
    options = {"eval_every": 8, "eval_episodes": 1, "log_every": 8, "checkpoint_every": 16}
    symrl.SAC(WALK, **OFF).train(24, run_dir="run", **options, **QUIET)
    with mock.patch.object(runner, "_train", cut_short), suppress(KeyboardInterrupt):
        main(SWEEP.split())
    with mock.patch.object(runner, "_train", one_by_one):
        main([*SEARCH.split(), "--draws", "2"])
    symrl.save_state("script", policy=agent.policy, step=7, table=np.arange(3.0))
    expected = {
        f"{name}:{fact.__name__}:{key}": np.asarray(value, np.float32)
        for name, facts in RELEASES[VERSION].items()
        for fact in facts
        for key, value in fact(Path(name)).items()
    }
    np.savez_compressed("expected", **expected)
    for lock in Path().rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name(f"release-{VERSION}.zip")
    archive.touch(exist_ok=False)
    with tempfile.TemporaryDirectory() as folder:
        with chdir(folder), symrl.eager():
            write()
        shutil.make_archive(str(archive).removesuffix(".zip"), "zip", folder)
