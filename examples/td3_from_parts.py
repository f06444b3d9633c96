"""TD3 from the public parts, as a class that `symrl.Trainer` can train."""

import argparse

import gymnasium as gym
import numpy as np
import tensorflow as tf

import symrl


class MyTD3:
    def __init__(self, spec, hidden=(64, 64), batch_size=128, warmup=1000):
        self.space, self.batch_size, self.warmup = spec.action_space, batch_size, warmup
        self.radius = (self.space.high - self.space.low) / 2
        self.policy = symrl.DeterministicMLPPolicy(spec, hidden=hidden)
        self.policy.define_exe(symrl.Updater(symrl.Adam(1e-3)), seed=0)
        critic = symrl.ContinuousMLPQ(spec, hidden=hidden)
        critic.define_exe(symrl.Updater(symrl.Adam(1e-3)), seed=1)
        self.critics = [critic, critic.sibling(seed=2)]
        self.targets = {part: part.clone() for part in [self.policy, *self.critics]}
        self.replay, self.noise = symrl.ReplayBuffer(100_000), symrl.GaussianNoise(0.1)
        self.compiled_update = symrl.compile(self.update, repeat=True, seed=0)
        self.owed = -warmup

    def update(self, ctx, batch):
        obs, action, next_obs = batch["obs"], batch["action"], batch["next_obs"]
        noise = self.radius * tf.clip_by_value(0.2 * ctx.normal(action.shape), -0.5, 0.5)
        next_action = self.targets[self.policy].get_actions(next_obs) + noise
        next_action = tf.clip_by_value(next_action, self.space.low, self.space.high)
        next_q = tf.minimum(
            *(self.targets[c].get_qvals(next_obs, next_action) for c in self.critics)
        )
        y = batch["reward"] + batch["discount"] * next_q
        losses = [critic.update_params(obs, action, y) for critic in self.critics]

        def delayed():
            dq_da = self.critics[0].action_gradient(obs, self.policy.get_actions(obs))
            self.policy.update_params(-dq_da / self.batch_size, obs=obs)
            for part, target in self.targets.items():
                part.sync_weights_to(target, tau=0.005)

        ctx.every(2, delayed)  # a Python `if` would be decided once, while tracing
        return {"critic_loss": losses[0]}

    def predict(self, obs):
        return self.policy.get_action(obs)

    def sample(self, obs):
        actions = np.array([self.predict(row) for row in obs])
        scale = 10 if len(self.replay) < self.warmup else 1
        actions += scale * self.radius * self.noise.sample(actions.shape)
        return actions.clip(self.space.low, self.space.high)

    def observe(self, obs, action, reward, next_obs, terminated, truncated, *, worker=0):
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        self.replay.add(step | {"terminated": terminated, "truncated": truncated}, worker)
        self.owed += 1

    def learn(self):
        if self.owed < 16:
            return {}
        self.owed -= 16
        return self.compiled_update(self.replay.sample(self.batch_size, blocks=16))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    agent = MyTD3(symrl.EnvSpec.from_env(gym.make("Pendulum-v1")))
    symrl.Trainer(agent, "Pendulum-v1").train(parser.parse_args(argv).steps)
    print("Evaluation:", symrl.evaluate(agent, "Pendulum-v1"))


if __name__ == "__main__":
    main()
