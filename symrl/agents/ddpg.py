"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.off_policy import OffPolicyAgent
from symrl.agents.base.saturation import with_inward_pull
from symrl.configs import DDPGConfig
from symrl.critics import CategoricalQ, ContinuousMLPQ
from symrl.executors import Context
from symrl.experience import NoiseProtocol
from symrl.policies import DeterministicMLPPolicy
from symrl.updaters import UnitLength
from symrl.utils.types import State


class DDPG(OffPolicyAgent):
    """Deep deterministic policy gradient (Lillicrap et al., 2016), for a bounded Box of actions.

    Its `policy` and `critic` have a `target_policy` and a `target_critic`, and it explores with
    `noise`.
    """

    config_type = DDPGConfig
    config: DDPGConfig
    policy: DeterministicMLPPolicy
    critic: ContinuousMLPQ
    noise: NoiseProtocol

    def build(self, builder: Builder) -> None:
        config, self.action_bounds = self.config, builder.action_bounds()
        self.policy = builder.policy(DeterministicMLPPolicy)
        atoms: State = {"atoms": config.atoms} if config.atoms else {}
        self.critic = builder.critic(
            CategoricalQ if config.atoms else ContinuousMLPQ,
            activation=config.critic_activation,
            layer_norm=config.layer_norm,
            batch_norm=config.batch_norm,
            constraints={"fc*_weight": UnitLength()} if config.unit_weights else None,
            **atoms,
        )
        self.target_policy = builder.target(self.policy)
        self.target_critic = builder.target(self.critic)
        self.noise = builder.noise()

    def update(self, ctx: Context, batch: Batch) -> Batch:
        obs, next_obs = batch["obs"], batch["next_obs"]

        # y = r + gamma * Q'(s', mu'(s')), where the discount is 0 after termination.
        next_q = self.target_critic.get_qvals(next_obs, self.target_policy.get_actions(next_obs))
        y = batch["reward"] + batch["discount"] * next_q

        # The critic takes a squared-error step towards y.
        metrics = self.critic.fit(batch, y)

        # The policy climbs the updated critic.
        self.update_policy(obs)

        # Both targets follow slowly.
        self.policy.sync_weights_to(self.target_policy, tau=self.config.tau)
        self.critic.sync_weights_to(self.target_critic, tau=self.config.tau)
        return metrics | {"target_q": tf.reduce_mean(y)}

    def update_policy(self, obs: tf.Tensor) -> None:
        """Takes one step of the policy up the critic, on the observations `obs`, `(B, ...)`.

        The gradient of -mean Q, and the pull away from the action bounds, go in through
        `update_params`.
        """
        action = self.policy.get_actions(obs)
        gradient = -self.critic.action_gradient(obs, action)
        gradient = with_inward_pull(gradient, action, self.action_bounds, self.config)
        self.policy.update_params(gradient / action.shape[0], obs=obs)
