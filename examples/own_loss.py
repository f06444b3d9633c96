"""An agent with its own loss: advantage-weighted regression (Peng et al., 2019) on CartPole."""

import argparse

import gymnasium as gym
import numpy as np
import tensorflow as tf

import symrl


class AdvantageWeightedRegression:
    """Imitates its own past actions, weighted by how much better than expected they turned out."""

    def __init__(self, spec, temperature=1.0):
        self.policy = symrl.CategoricalMLPPolicy(spec).define_exe(symrl.Updater(symrl.Adam(1e-3)))
        self.value = symrl.ValueMLP(spec).define_exe(symrl.Updater(symrl.Adam(1e-3)), seed=1)
        self.replay, self.fresh = symrl.ReplayBuffer(5000), 0

        @symrl.compile(repeat=True)
        def update(ctx, batch):
            target = batch["reward"] + batch["discount"] * self.value.get_values(batch["next_obs"])

            def loss():
                advantage = target - self.value.get_values(batch["obs"])
                weight = tf.stop_gradient(tf.exp(tf.minimum(advantage / temperature, 3.0)))
                log_prob = self.policy.distribution(batch["obs"]).log_prob(batch["action"])
                return tf.reduce_mean(advantage**2 - weight * log_prob)

            return {"loss": symrl.minimize(loss, self.policy, self.value)}

        self.update = update

    def predict(self, obs):
        return self.policy.get_action(obs)

    def sample(self, obs):
        return np.array([self.policy.get_action(row, sample=True) for row in obs])

    def observe(self, obs, action, reward, next_obs, terminated, truncated, *, worker=0):
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        self.replay.add(step | {"terminated": terminated, "truncated": truncated}, worker)
        self.fresh += 1

    def learn(self):
        if self.fresh < 500:
            return {}
        self.fresh = 0
        return self.update(self.replay.sample(256, blocks=50, n_step=10))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    agent = AdvantageWeightedRegression(symrl.EnvSpec.from_env(gym.make("CartPole-v1")))
    symrl.Trainer(agent, "CartPole-v1").train(parser.parse_args(argv).steps)
    print("Evaluation:", symrl.evaluate(agent, "CartPole-v1"))


if __name__ == "__main__":
    main()
