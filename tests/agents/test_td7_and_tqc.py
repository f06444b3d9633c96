import gymnasium as gym
import numpy as np
import pytest

import symrl
from tests.envs import SPEC, UNIT, Bandit, small

RNG = np.random.default_rng(0)
BATCH = {
    key: RNG.uniform(-1, 1, (8, n)) for key, n in {"obs": 3, "action": 2, "next_obs": 3}.items()
}
BATCH |= {"reward": np.arange(8.0) - 2, "terminated": np.arange(8) == 0}


def test_td7s_copies_are_one_and_two_periods_old():
    agent, history = small("TD7", SPEC), []
    for _ in range(12):
        history.append(agent.encoder.get_parameters_flat())
        agent.learn(**BATCH)
    np.testing.assert_array_equal(agent.fixed_encoder.get_parameters_flat(), history[10])
    np.testing.assert_array_equal(agent.target_encoder.get_parameters_flat(), history[5])
    for policy, encoder in (
        (agent.policy, agent.fixed_encoder),
        (agent.target_policy, agent.target_encoder),
    ):
        np.testing.assert_array_equal(
            policy.params["state1_weight"], encoder.params["state1_weight"]
        )
    assert (history[5] != history[10]).any()


def test_td7_clips_values_to_the_targets_of_earlier_periods():
    agent = small("TD7", SPEC, gamma=0.5)
    for name in ("first_out_bias", "second_out_bias"):
        agent.critics.params[name] = [100.0]
    targets = [agent.learn(**BATCH)["target_q"] for _ in range(6)]
    assert targets == pytest.approx([1.5] * 5 + [1.5 + 7 / 8 * 0.5 * 5])


def test_td7_nears_a_bound_but_keeps_a_gradient_there():
    def distance(**options):
        agent = small("TD7", Bandit(UNIT, 5), policy_lr=0.03, critic_lr=0.01, **options)
        return 1 - agent.train(600, progress=False).predict([1]).item()

    assert distance() < 1e-4 < distance(saturation_penalty=0.1) < 0.02


def test_td7s_critics_may_be_linear():
    names = small("TD7", SPEC, critic_hidden=()).critics.params.keys()
    assert "first_out_weight" in names and "first1_weight" not in names


def test_td7_refuses_what_its_encoder_cannot_serve():
    with pytest.raises(symrl.InvalidInputError, match="holds its encoder"):
        symrl.TD7(SPEC, policy=symrl.DeterministicMLPPolicy(SPEC))
    with pytest.raises(symrl.InvalidInputError, match="images"):
        symrl.TD7("Spot-v0", wrappers=[Continuous])


class Continuous(gym.Wrapper):
    action_space = SPEC.action_space


def test_the_quantile_loss_as_worked_by_hand():
    critic = symrl.QuantileQ(SPEC, quantiles=2)
    loss = critic.loss(np.float32([[0, 1]]), np.float32([[0.5, 3]]))
    assert loss.numpy() == pytest.approx(
        [(0.25 * 0.125 + 0.25 * 0.125 + 0.25 * 2.5 + 0.75 * 1.5) / 4]
    )


def test_tqc_drops_the_highest_of_the_pooled_quantiles_natively():
    agent = small("TQC", SPEC, gamma=1.0, initial_temperature=1e-9, backend="native")
    values = [9, 1, 2, 8, 3], [4, 5, 0, 7, 6]
    for target, quantiles in zip(
        (agent.target_critic, agent.target_twin_critic), values, strict=True
    ):
        target.set_parameters_flat(np.zeros(target.params.size))
        target.params["out_bias"] = quantiles
    assert agent.learn(**BATCH)["target_q"] == pytest.approx(1.5 + 7 / 8 * 3.5)
    with pytest.raises(symrl.InvalidInputError, match="below 5"):
        small("TQC", SPEC, dropped_quantiles=5)
