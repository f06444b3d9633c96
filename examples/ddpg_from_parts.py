"""DDPG written from symrl's parts. The built-in agent is made the same way, and no faster."""

import argparse

import gymnasium as gym
import numpy as np

import symrl
from symrl import Adam, Updater


def make_ddpg(env, hidden=(64, 64), batch_size=64, block=16, warmup=1000):
    """The policy, and a function that trains it for some more steps."""
    spec = symrl.EnvSpec.from_env(env)
    policy = symrl.DeterministicMLPPolicy(spec, hidden=hidden)
    policy.define_exe(Updater(Adam(1e-3)), seed=0)
    critic = symrl.ContinuousMLPQ(spec, hidden=hidden)
    critic.define_exe(Updater(Adam(1e-3)), seed=1)
    target_policy, target_critic = policy.clone(), critic.clone()
    replay = symrl.ReplayBuffer(1_000_000, seed=0)
    noise = symrl.GaussianNoise(0.1, seed=0)

    @symrl.compile(repeat=True)  # one call makes a whole block of updates
    def update(ctx, batch):
        obs, next_obs = batch["obs"], batch["next_obs"]
        next_q = target_critic.get_qvals(next_obs, target_policy.get_actions(next_obs))
        loss = critic.update_params(
            obs, batch["action"], batch["reward"] + batch["discount"] * next_q
        )
        dq_da = critic.action_gradient(obs, policy.get_actions(obs))
        policy.update_params(-dq_da / batch_size, obs=obs)
        policy.sync_weights_to(target_policy, tau=0.005)
        critic.sync_weights_to(target_critic, tau=0.005)
        return {"critic_loss": loss}

    space, generator = env.action_space, np.random.default_rng(0)
    radius = (space.high - space.low) / 2
    obs, _ = env.reset(seed=0)

    def train(steps):
        nonlocal obs
        for _ in range(steps):
            if len(replay) < warmup:
                action = generator.uniform(space.low, space.high)
            else:
                action = policy.get_action(obs) + radius * noise.sample(space.shape)
            action = action.clip(space.low, space.high).astype(space.dtype)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            replay.add(step | {"terminated": terminated, "is_last": terminated or truncated})
            obs = env.reset()[0] if terminated or truncated else next_obs
            if len(replay) > warmup and len(replay) % block == 0:
                update(replay.sample(batch_size, blocks=block, gamma=0.99))

    return policy, train


def play(policy, env, seed):
    obs, _ = env.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        obs, reward, terminated, truncated, _ = env.step(policy.get_action(obs))
        total, over = total + reward, terminated or truncated
    return total


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15_000)
    steps = parser.parse_args(argv).steps

    policy, train = make_ddpg(gym.make("Pendulum-v1"))
    train(steps)
    returns = [play(policy, gym.make("Pendulum-v1"), seed) for seed in range(10)]
    print(f"Mean return after {steps:,} steps: {np.mean(returns):.0f}")


if __name__ == "__main__":
    main()
