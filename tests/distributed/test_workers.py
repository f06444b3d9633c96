"""Remote collection, on a real Ray cluster of two nodes."""

import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import tensorflow as tf
from gymnasium import spaces

import symrl
from symrl.graphs import dense
from tests.agents.own import OffPolicyAuditor, OnPolicyAuditor
from tests.distributed.nodes import two_nodes
from tests.envs import (
    KINDS,
    SMALL,
    Bandit,
    Choosy,
    Constant,
    Counter,
    Line,
    Panel,
    Telling,
    Witness,
    small,
    weights,
)


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as address:
        yield address


class Recorder(symrl.ReplayBuffer):
    """Notes, for each environment, the observation of each step and each cut."""

    def __init__(self):
        super().__init__(1000)
        self.events, self.actions = {}, []

    def add(self, step, worker=0, load=False):
        self.events.setdefault(worker, []).append(int(step["obs"][0]))
        self.actions.append(step["action"])
        super().add(step, worker)

    def end_episode(self, worker=None):
        self.events[worker].append("cut")
        super().end_episode(worker)


def is_gone(pid):
    for _ in range(300):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie":
            return True
        time.sleep(0.1)
    return False


def next_episodes(agent):
    (collector := agent._trainer.envs.open()).restart(agent.steps)
    collector.step()
    return [*collector.take_episodes().values()]


@pytest.mark.parametrize("name", [*KINDS, "XQC", "A2C"])
def test_every_kind_of_agent_trains_with_a_worker(cluster, name):
    env, options = Counter, {}
    if name in ("PPO", "DQN"):
        env, options = Choosy, {"action_masks": True}
    if name == "SAC":
        env, options = Line, {"hindsight": 4}  # whose rewards need the steps' info
    with small(name, env, workers=1, n_envs=2, **options) as agent:
        before = weights(agent)
        assert agent.train(64, progress=False).updates > 0 and (weights(agent) != before).any()


@pytest.mark.parametrize("kind", [OffPolicyAuditor, OnPolicyAuditor])
def test_extras_come_from_workers(cluster, kind):
    options = SMALL["DDPG" if kind is OffPolicyAuditor else "PPO"] | {"workers": 1, "n_envs": 2}
    with kind(Telling, **options) as agent:
        assert agent.train(64, progress=False).updates > 0 and agent.worst.value == 0


def test_workers_carry_a_memory_from_block_to_block(cluster):
    options = {"workers": 1, "n_envs": 2, "action_masks": True, "rollout_steps": 3, "policy_lr": 0}
    options |= {"memory": "gru", "normalize_observations": False}
    with small("PPO", Choosy, **options) as agent:
        seen, improve, player, states = [], agent.improve, agent.player(), [np.zeros(64)]
        agent.improve = lambda data: seen.append(data) or improve(data)
        agent.train(24, progress=False)
        for count in range(4):
            player([count], np.ones(4))
            states.append(player.state)
    for data in seen:
        expected = np.array(states)[data["obs"][:, 0].astype(int)]
        np.testing.assert_allclose(data["state"], expected, atol=1e-6)
    assert len(seen) == 4


def test_ddpg_learns_on_both_nodes_without_tensorflow_in_the_workers(cluster):
    options = {"workers": 2, "warmup_steps": 200, "hidden": (16,), "batch_size": 32}
    with symrl.DDPG(
        Witness, env_kwargs={"best": 0.5}, policy_lr=3e-3, critic_lr=1e-2, **options
    ) as agent:
        agent.train(1500, progress=False)
        assert (agent.steps, agent.updates, len(agent.replay)) == (1500, 1296, 1500)
        assert agent.predict([1]) == pytest.approx(0.5, abs=0.15)
        last = next_episodes(agent)
    infos = [episode.info for episode in last]
    assert [info["tensorflow"] for info in infos] == [0, 0]
    assert len({info["parent"] for info in infos}) == 2  # each node has a raylet of its own
    assert all(episode.total_reward > -0.5 for episode in last)  # they act with new weights
    assert all(is_gone(int(info["pid"])) for info in infos)


def test_ppo_learns_and_only_from_its_present_policy(cluster, monkeypatch):
    # Workers must use the script's registration, even of an id that they know already.
    kwargs = {"action_space": spaces.Discrete(4), "best": 3}
    spec = gym.envs.registration.EnvSpec("Acrobot-v1", Bandit, kwargs=kwargs)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    options = {"workers": 2, "n_envs": 3, "rollout_steps": 70, "policy_lr": 1e-2, "hidden": (8,)}
    with symrl.PPO("acrobot-v1", **options) as agent:
        for iteration in range(1, 7):
            agent.train(210, progress=False)
            assert agent.updates == iteration and not agent._trainer.envs.collector._rounds
        assert agent.policy([1], 3) > 0.8


def test_a_killed_worker_is_replaced_and_its_episodes_are_truncated(cluster, tmp_path):
    def mortal():
        def die(result):
            try:
                (tmp_path / "died").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

        return Counter(1000, faults={40: die})

    replay = Recorder()
    with (
        small("DDPG", mortal, workers=2, replay=replay) as agent,
        pytest.warns(UserWarning, match="died .* is being replaced"),
    ):
        agent.train(144, progress=False)
    assert len(replay) == agent.steps == 144
    killed, spared = sorted(replay.events.values(), key=lambda events: "cut" not in events)
    assert killed == [*range(32), "cut", *range(32)] and spared == list(range(80))


def test_a_hanging_worker_is_replaced_and_statistics_outlive_it(cluster, tmp_path):
    def sleepy():
        def hang(result):
            if not (tmp_path / "hung").exists():
                (tmp_path / "hung").touch()
                time.sleep(600)

        return Counter(1000, faults={20: hang})

    wrappers = ["NormalizeObservation", lambda env: gym.wrappers.DtypeObservation(env, np.float32)]
    options = {"workers": 1, "worker_timeout": 5, "wrappers": wrappers}
    with (
        small("PPO", sleepy, **options) as agent,
        pytest.warns(UserWarning, match="within worker_timeout=5 seconds, and is being replaced"),
    ):
        agent.train(32, progress=False)
    assert agent.steps == 32 and round(agent.wrapper_statistics[0]["count"]) == 2 * 17


def test_workers_do_not_share_the_draws_of_a_users_noise(cluster):
    class Mine:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def sample(self, shape):
            return self.rng.uniform(-0.5, 0.5, shape)

        def reset(self, worker=None):
            pass

    options = {"workers": 2, "warmup_steps": 0, "policy_lr": 0, "replay": Recorder()}
    with small("DDPG", lambda: Counter(1000), noise=Mine(), **options) as agent:
        actions = np.reshape(agent.train(16, progress=False).replay.actions, (8, 2))
    assert (actions[:, 0] != actions[:, 1]).all()


def test_runs_repeat_and_a_checkpoint_goes_on_without_workers(cluster, tmp_path):
    options = {"workers": 1, "n_envs": 2, "normalize_observations": True}
    with (
        small("DDPG", "Pendulum-v1", **options) as one,
        small("DDPG", "Pendulum-v1", **options) as two,
    ):
        one.train(90, progress=False)
        two.train(22, progress=False).train(68, progress=False)
        assert np.array_equal(weights(one), weights(two))
        one.save(tmp_path / "agent")
    local = symrl.load(tmp_path / "agent", workers=0).train(2, progress=False)
    assert local.steps == 92
    assert symrl.load(tmp_path / "agent", workers=3).config.n_envs == 3
    assert symrl.load(tmp_path / "agent", env=gym.make("Pendulum-v1")).config.workers == 0
    # The workers' episodes were cut, so no return spans the gap.
    assert local.replay._ring.link.array[86:90].tolist() == [2, 2, 0, 0]


def test_pgpe_workers_follow_the_search_and_a_noise_may_anneal_itself(cluster):
    with symrl.PGPE(Witness, env_kwargs={"best": 0.5}, workers=1, episodes_per_update=4) as agent:
        size = agent.search.parameters_size

        def spread_of_rewards(log_std):
            agent.search.set_parameters(np.full(size, log_std))
            return np.std([next_episodes(agent)[0].total_reward for _ in range(4)])

        assert spread_of_rewards(-20.0) < 1e-6 and spread_of_rewards(0.0) > 0.01
        agent._scale = 1e-9  # as imitate narrows it
        assert spread_of_rewards(0.0) < 1e-6

    class Fading(symrl.GaussianNoise):
        def sample(self, shape):
            self.sigma, self.left[0] = self.sigma / 2, 0  # its arrays are writable, too
            return super().sample(shape)

    noise, replay = Fading(1.0), Recorder()
    noise.left = np.ones(1)
    options = {"noise": noise, "replay": replay, "warmup": "policy", "updates_per_step": 0}
    with symrl.DDPG(Constant, workers=1, normalize_observations=False, **options) as agent:
        agent.train(32, progress=False)
    assert np.std(replay.actions[:16]) > 0.01 and np.std(replay.actions[16:]) < 1e-4


def test_a_network_that_cannot_be_lowered_acts_through_tensorflow(cluster):
    table = tf.constant(np.linspace(0, 1, 200, dtype=np.float32))

    def network(params, obs):
        return dense(params, "out", tf.sinh(obs * table / 9), 1)

    policy = symrl.DeterministicMLPPolicy(Counter(), network=network)
    assert policy.backend == "tensorflow"
    options = {"workers": 1, "warmup": "policy", "exploration_noise": 0.0}
    with symrl.DDPG(Counter, policy=policy, **options) as agent:
        batch = agent.train(3, progress=False).replay.sample(16)
    assert np.allclose(batch["action"], policy.get_actions(batch["obs"]), atol=1e-5)


def unpicklable_error():
    class SensorError(Exception):
        def __init__(self, sensor, reading):
            super().__init__(f"sensor {sensor} reads {reading}")

    def fault(out):
        raise SensorError(3, -1)

    return fault


@pytest.mark.filterwarnings("ignore:Worker 0 died")
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (
            lambda out: out.update(reward=np.nan),
            symrl.InvalidInputError,
            "worker 0.*step 2.*reward",
        ),
        (lambda out: 1 / 0, symrl.WorkerError, "ZeroDivisionError"),
        (unpicklable_error(), symrl.WorkerError, "sensor 3"),
        (lambda out: os._exit(1), symrl.WorkerError, "keeps dying"),
        (threading.Lock(), symrl.InvalidInputError, "pickled"),
    ],
)
def test_faults_in_a_worker_are_named(cluster, fault, error, words):
    agent = small("DDPG", lambda: Counter(faults={2: fault}), workers=1)
    with agent, pytest.raises(error, match=words):
        agent.train(10, progress=False)
    assert len(agent.replay) == 0


def test_bad_options_are_refused_before_ray_starts():
    with pytest.raises(symrl.InvalidInputError, match="each worker needs an environment"):
        symrl.PPO("CartPole-v1", workers=3, n_envs=2)
    with pytest.raises(symrl.InvalidInputError, match="needs an id, or a function"):
        symrl.DDPG(Counter(), workers=2)
    with pytest.raises(symrl.InvalidInputError, match="workers"):
        symrl.DDPG(Counter, workers=-1)
    assert symrl.configs.PPOConfig.from_keywords({"workers": 4}).rollout_steps == 256


def test_ctrl_c_saves_the_run_and_leaves_no_process(tmp_path):
    command = [sys.executable, "-m", "symrl", "train", "ddpg", "Pendulum-v1", "--workers", "2"]
    command += ["--steps", "1e8", "--warmup-steps", "1e8", "--out", str(tmp_path)]
    environment = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"}
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    )
    metrics = tmp_path / "metrics.csv"
    while not (metrics.exists() and metrics.read_text().count("\n") > 1):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    family = psutil.Process(process.pid).children(recursive=True)
    assert sum("ray::Worker" in " ".join(child.cmdline()) for child in family) == 2
    os.killpg(process.pid, signal.SIGINT)
    assert "Resume with" in process.communicate()[1] and process.returncode == 130
    assert all(is_gone(child.pid) for child in family)


def test_a_curriculum_reaches_the_workers_and_outlives_them(cluster, tmp_path):
    with small("PPO", "Levelled-v0", workers=2, n_envs=3, critic_only="wind") as agent:
        envs = agent.training_envs
        envs.set_attr("colour", ["red", "green", "blue"])
        agent.train(60, progress=False, callbacks=lambda agent, row: envs.call("promote", 2))
        with pytest.raises(symrl.InvalidInputError, match=r"In worker 0.*'level'"):
            envs.get_attr("levle")
        agent.save(tmp_path)
        agent.close()
        assert envs.get_attr("level") == (3, 3, 3)
    envs = symrl.load(tmp_path, workers=0).training_envs
    with pytest.warns(match="not exact"):
        assert envs.get_attr("level") == (3, 3, 3)
    assert envs.get_attr("colour") == ("red", "green", "blue")


def test_an_object_that_a_curriculum_set_outlives_the_workers(cluster):
    with small("PPO", "Levelled-v0", workers=1) as agent:
        agent.training_envs.set_attr("colour", abs)
        agent.train(32, progress=False).close()
        assert agent.training_envs.get_attr("colour") == (abs,)


def test_workers_take_mixed_actions(cluster):
    with small("PPO", Panel, workers=1, action_masks=True) as agent:
        assert agent.train(32, progress=False).updates == 2
