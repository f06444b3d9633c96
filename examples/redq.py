"""REDQ (Chen et al., 2021): SAC with an ensemble of critics, as an agent of your own.

From this directory: symrl train redq:REDQ Pendulum-v1 --steps 10000 --n-critics 4 --out run
"""

import argparse
import dataclasses
import math

import tensorflow as tf

import symrl


@dataclasses.dataclass(frozen=True, kw_only=True)
class REDQConfig(symrl.configs.SACConfig):
    n_critics: int = symrl.option(10, "Critics in the ensemble", at_least=2, fixed=True)


class REDQ(symrl.OffPolicyAgent):
    config_type = REDQConfig

    def build(self, builder):
        config = self.config
        self.policy = builder.policy(symrl.GaussianMLPPolicy, squash=True, activation="relu")
        self.critic = builder.critic(
            symrl.ContinuousMLPQ, activation=config.critic_activation, layer_norm=config.layer_norm
        )
        self.critics = [self.critic]
        self.critics += [builder.sibling(self.critic, i) for i in range(1, config.n_critics)]
        self.targets = [builder.target(critic) for critic in self.critics]
        scalar = symrl.LearnedScalar(math.log(config.initial_temperature), dtype=builder.dtype)
        self.log_temperature = builder.add("log_temperature", scalar, rate="temperature_lr")

    def update(self, ctx, batch):
        config, obs, next_obs = self.config, batch["obs"], batch["next_obs"]
        temperature = tf.exp(self.log_temperature.value)

        # Every critic steps towards the smaller value of two targets, drawn anew each time.
        next_action, next_log_prob = self.policy.draw_actions(next_obs)
        values = tf.stack([target.get_qvals(next_obs, next_action) for target in self.targets])
        next_q = tf.reduce_min(tf.gather(values, ctx.permutation(config.n_critics)[:2]), axis=0)
        y = batch["reward"] + batch["discount"] * (next_q - temperature * next_log_prob)
        for critic, target in zip(self.critics, self.targets, strict=True):
            metrics = critic.fit(batch, y)
            critic.sync_weights_to(target, tau=config.tau)

        # The policy climbs the mean of all critics.
        def policy_loss():
            action, log_prob = self.policy.draw_actions(obs)
            q = sum(critic.get_qvals(obs, action) for critic in self.critics) / config.n_critics
            return tf.reduce_mean(temperature * log_prob - q), -tf.reduce_mean(log_prob)

        _, entropy = symrl.minimize(policy_loss, self.policy)
        wanted = -self.spec.action_dim if config.target_entropy is None else config.target_entropy
        excess = entropy - wanted
        symrl.minimize(lambda: self.log_temperature.value * excess, self.log_temperature)
        return metrics | {"entropy": entropy}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000)
    steps = parser.parse_args(argv).steps
    with REDQ("Pendulum-v1", n_critics=4, hidden=(64, 64), warmup_steps=1000) as agent:
        print(f"Evaluation, after {agent.backend} updates: {agent.train(steps).evaluate()}")


if __name__ == "__main__":
    main()
