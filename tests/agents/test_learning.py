"""Each agent learns a task in which an action matters for many steps."""

import pytest

import symrl

SLIM = {"hidden": (64, 64), "batch_size": 64, "warmup_steps": 1000}
PENDULUM_STEPS = {"DDPG": 10_000, "TD3": 15_000, "SAC": 10_000, "XQC": 7000}
PENDULUM_STEPS |= {"TD7": 7000, "TQC": 7000}
CARTPOLE_STEPS = {
    "DQN": 20_000,
    "PolicyGradient": 40_000,
    "PPO": 20_000,
    "PenaltyPPO": 12_000,
    "PGPE": 60_000,
}


@pytest.mark.parametrize("name", PENDULUM_STEPS)
def test_it_swings_the_pendulum_up(name):
    """A random policy scores about -1,200."""
    options = {"critic_hidden": (64, 64), "atoms": 51} if name == "XQC" else {}
    agent = getattr(symrl, name)("Pendulum-v1", **SLIM, **options)
    assert agent.train(PENDULUM_STEPS[name], progress=False).evaluate(10).mean > -500


@pytest.mark.parametrize("name", CARTPOLE_STEPS)
def test_it_balances_the_pole(name):
    """A random policy scores about 23."""
    agent, rows = getattr(symrl, name)("CartPole-v1", **SLIM if name == "DQN" else {}), []
    steps = CARTPOLE_STEPS[name]
    agent.train(
        steps, progress=False, log_every=steps // 5, callbacks=lambda _, row: rows.append(row)
    )
    assert agent.evaluate(10).mean > 120
    # Some untrained networks balance it when they act greedily, but none while it explores.
    assert rows[-1]["episode_return"] > 120
