import numpy as np
import onnx
import pytest
from scipy.special import log_softmax, softmax

import symrl
from symrl import SGD, CategoricalQ, UnitLength, Updater
from symrl.compiler.frontend.randomness import Streams
from symrl.graphs.initializers import normal
from symrl.utils.seeds import derive
from tests.agents.test_off_policy import BATCH
from tests.envs import SPEC, Constant, small

SUPPORT = np.linspace(-2, 2, 5)


def forward(p, x, running=None):
    """The output and the statistics used, which are the batch's unless `running` has them."""
    used = {}
    for name in ("bn0", "bn1"):
        x = x @ p["fc1_weight"] if name == "bn1" else x
        stats = {f"{name}_mean": x.mean(0), f"{name}_variance": x.var(0)}
        used |= stats if running is None else {key: running[key] for key in stats}
        x = (x - used[f"{name}_mean"]) / np.sqrt(used[f"{name}_variance"] + 1e-3)
        x = x * p[f"{name}_gamma"] + p[f"{name}_beta"]
    return np.maximum(x, 0) @ p["out_weight"] + p["out_bias"], used


def descended(loss, p):
    """A step of 0.1 down central differences, and then unit columns."""
    new = {name: value.copy() for name, value in p.items()}
    for name, value in p.items():
        for index in np.ndindex(value.shape):
            nudge = np.zeros_like(value)
            nudge[index] = 1e-6
            rise = loss(p | {name: value + nudge}) - loss(p | {name: value - nudge})
            new[name][index] -= 0.1 * rise / 2e-6
    return {k: x / np.linalg.norm(x, axis=0) if "weight" in k else x for k, x in new.items()}


def blend(old, new, share):
    return {name: (1 - share) * old[name] + share * new[name] for name in new}


def test_one_update_equals_plain_numpy():
    settings = {"hidden": (4,), "batch_norm": True, "dtype": "float64", "activation": "relu"}
    policy, critic = (
        part.define_exe(Updater(SGD(0.1), constraints={"*_weight": UnitLength()}), init=normal(0.5))
        for part in (
            symrl.GaussianMLPPolicy(SPEC, squash=True, **settings),
            CategoricalQ(SPEC, atoms=5, limit=2, **settings),
        )
    )
    options = {"gamma": 0.9, "tau": 0.3, "initial_temperature": 0.2, "normalize_rewards": False}
    agent = symrl.XQC(SPEC, policy=policy, critic=critic, temperature_lr=0.01, **options)
    rng = np.random.default_rng(1)
    for part in (agent.critics[1], *agent.target_critics):
        part.set_parameters_flat(rng.normal(0, 0.7, part.params.size))
        part.params["out_bias"] = np.zeros(5)  # so that neither is the lower one throughout
    networks = [agent.policy, *agent.critics, *agent.target_critics]
    pi, *qs = (dict(part.params) for part in networks)
    pi_running, *running = (part.params.get_state() for part in networks[:3])
    obs, action, reward, next_obs, terminated = BATCH.values()
    streams = Streams(derive(0, "update"))
    next_noise, noise = (
        streams.at(0, 1, place, "normal", (8, 2))[0].astype(float) for place in (0, 1)
    )

    def draw(p, obs, noise, running=None):
        mean, log_std = np.split(forward(p, obs, running)[0], 2, axis=1)
        action = np.tanh(mean + np.exp(log_std.clip(-20, 2)) * noise)
        density = -(noise**2) / 2 - log_std.clip(-20, 2) - np.log(2 * np.pi) / 2
        return action, (density - np.log(1 - action**2)).sum(axis=1)

    next_action, next_log_prob = draw(pi, next_obs, next_noise, pi_running)
    both = np.block([[obs, action], [next_obs, next_action]])
    beliefs = np.array([softmax(forward(p, both)[0][8:], axis=1) for p in qs[2:]])
    lower, wanted = (beliefs @ SUPPORT).argmin(axis=0), np.zeros((8, 5))
    for row, atom in np.ndindex(8, 5):
        later = 0 if terminated[row] else 0.9 * (SUPPORT[atom] - 0.2 * next_log_prob[row])
        nearness = 1 - abs(np.clip(reward[row] + later, -2, 2) - SUPPORT)
        wanted[row] += beliefs[lower[row], row, atom] * nearness.clip(0)

    def cross_entropy(p):
        return -(wanted * log_softmax(forward(p, both)[0][:8], axis=1)).sum(axis=1).mean()

    loss = cross_entropy(qs[0]) + cross_entropy(qs[1])
    for i in (0, 1):
        running[i] = blend(running[i], forward(qs[i], both)[1], 0.01)
        qs[i] = descended(cross_entropy, qs[i])
        qs[i + 2] = blend(qs[i + 2], qs[i], 0.3)

    def policy_loss(p):
        chosen, log_prob = draw(p, obs, noise)
        logits = [forward(qs[i], np.hstack([obs, chosen]), running[i])[0] for i in (0, 1)]
        return np.mean(0.2 * log_prob - (softmax(logits, axis=2) @ SUPPORT).min(axis=0))

    entropy = -draw(pi, obs, noise)[1].mean()
    pi_running, pi = blend(pi_running, forward(pi, obs)[1], 0.01), descended(policy_loss, pi)

    assert 0 < lower.sum() < 8
    assert agent.learn(**BATCH)["critic_loss"] == pytest.approx(loss)
    for part, expected in zip(networks, [pi, *qs], strict=True):
        for name, value in expected.items():
            np.testing.assert_allclose(part.params[name], value, atol=1e-7, err_msg=name)
    for part, expected in zip(networks, [pi_running, *running], strict=False):
        for name, value in expected.items():
            np.testing.assert_allclose(part.params[name], value, atol=1e-10, err_msg=name)
    first_adam_step = -0.01 * np.sign(entropy + 1)
    assert agent.log_temperature.value == pytest.approx(np.log(0.2) + first_adam_step, abs=1e-6)


@pytest.mark.parametrize(
    ("values", "probs", "expected"),
    [
        ([0.25, -1.5], [0.8, 0.2], [0.1, 0.1, 0.6, 0.2, 0]),
        ([1, 1], [0.5, 0.5], [0, 0, 0, 1, 0]),
        ([-2, 2], [0.3, 0.7], [0.3, 0, 0, 0, 0.7]),
        ([-1e9, 2.5], [0.4, 0.6], [0.4, 0, 0, 0, 0.6]),
    ],
    ids=["between atoms", "on an atom", "on the edges", "beyond the edges"],
)
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_the_projection_against_worked_numbers(values, probs, expected, backend):
    critic = CategoricalQ(SPEC, atoms=5, limit=2)
    step = symrl.compile(lambda ctx, *both: critic.project(*both), backend=backend)
    mirrored = step(np.float32([values, np.negative(values)]), np.float32([probs, probs]))
    np.testing.assert_allclose(mirrored, [expected, expected[::-1]], atol=1e-7)


def test_weights_have_unit_length_from_the_start_and_the_policy_waits_its_turn():
    agent, steps = symrl.XQC(SPEC, hidden=(4, 6), critic_hidden=(5,), policy_delay=3), []
    assert agent.critics[1].params["fc1_weight"].shape == (5, 5)
    for _ in range(5):
        for part in (agent.policy, *agent.critics):
            for name in (name for name in part.params if name.endswith("_weight")):
                np.testing.assert_allclose(np.linalg.norm(part.params[name], axis=0), 1, rtol=1e-5)
        agent.learn(**BATCH)
        steps.append((agent.policy.updater.count, agent.log_temperature.updater.count))
    assert steps == [(1, 1)] * 3 + [(2, 2)] * 2


def test_an_export_has_no_batch_norm_between_its_layers(tmp_path):
    def operations(hidden):
        agent = small("XQC", "Pendulum-v1", hidden=hidden).train(20, progress=False)
        path = agent.export(tmp_path / f"{len(hidden)}.onnx")
        return len(onnx.load(path).graph.node)

    assert operations((8, 8, 8)) - operations((8, 8)) <= 3  # product, bias and activation


def test_values_fit_the_support_when_a_short_time_limit_hides_their_size():
    options = {"gamma": 0.98, "tau": 0.2, "updates_per_step": 4, "critic_lr": 0.01, "n_step": 1}
    options |= {"batch_size": 32, "initial_temperature": 1e-6, "temperature_lr": 0}
    agent = small("XQC", Constant(5), **options).train(1500, progress=False)
    assert agent.critic.get_qvals([[1]], [[0]]) * agent.reward_scale == pytest.approx(50, rel=0.05)


def test_what_would_not_work_is_said():
    with pytest.raises(symrl.InvalidInputError, match="cut values off at ±5"):
        symrl.XQC(SPEC, normalize_rewards=False)
    with pytest.raises(symrl.InvalidInputError, match="needs a CategoricalQ"):
        symrl.XQC(SPEC, critic=symrl.ContinuousMLPQ(SPEC))
    for option in ({"atoms": 7}, {"critic_hidden": (3,)}):
        with pytest.raises(symrl.InvalidInputError, match="contradicts the critic"):
            symrl.XQC(SPEC, critic=CategoricalQ(SPEC), **option)
    assert symrl.XQC(SPEC, critic=CategoricalQ(SPEC), hidden=(3,)).config.atoms == 101


@pytest.mark.parametrize("name", ["DDPG", "TD3"])
def test_its_pieces_are_options_of_other_critics(name, tmp_path):
    options = {"batch_norm": True, "unit_weights": True, "atoms": 51, "normalize_rewards": True}
    options |= {"gamma": 0.9, "tau": 0.2, "updates_per_step": 2, "critic_lr": 0.01}
    agent = small(name, Constant(5), batch_size=32, **options).train(1000, progress=False)
    agent.save(tmp_path)
    critic = symrl.load(tmp_path, env=Constant(5)).critic
    assert (critic.atoms, critic.batch_norm) == (51, True)
    np.testing.assert_allclose(np.linalg.norm(critic.params["fc1_weight"], axis=0), 1, rtol=1e-5)
    value = critic.get_qvals([[1]], [agent.predict([1])]) * agent.reward_scale
    assert value == pytest.approx(10, rel=0.1)
