"""Deep Q-learning (Mnih et al., 2015), with double Q and a duelling network."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.critic_values import in_parts
from symrl.agents.base.off_policy import OffPolicyAgent
from symrl.configs import DQNConfig
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.experience import EpsilonExplorer
from symrl.experience.masks import MASK
from symrl.parts import minimize
from symrl.policies import CategoricalMLPPolicy


class DQN(OffPolicyAgent):
    """Deep Q-learning (Mnih et al., 2015), for Discrete actions.

    It uses double Q-learning (van Hasselt et al., 2016) and a duelling head (Wang et al., 2016).
    The Q-values are the logits of its `policy`, which has a `target_policy`.
    """

    config_type = DQNConfig
    config: DQNConfig
    policy: CategoricalMLPPolicy

    def build(self, builder: Builder) -> None:
        config, space = self.config, self.spec.action_space
        if not isinstance(space, spaces.Discrete):
            raise InvalidInputError(f"DQN needs Discrete actions, got {space}. PPO takes any.")
        self.policy = builder.policy(
            CategoricalMLPPolicy, activation="relu", dueling=config.dueling
        )
        if self.policy.output != "logits":
            raise InvalidInputError("DQN's network must give Q-values, so not end in a softmax.")
        self.target_policy = builder.target(self.policy)
        builder.explore(EpsilonExplorer(space, config.epsilon))

    def update(self, ctx: Context, batch: Batch) -> Batch:
        next_obs, next_mask = batch["next_obs"], batch.get("next_action_mask")

        # The network chooses the next action, and its target values it.
        next_action = self.policy.get_actions(next_obs, mask=next_mask)
        next_q = self._of(next_action, self.target_policy.get_logits(next_obs, mask=next_mask))
        y = batch["reward"] + batch["discount"] * next_q

        def loss() -> tuple[tf.Tensor, tf.Tensor]:
            qvals = self.policy.get_logits(batch["obs"], mask=batch.get("action_mask"))
            error = y - self._of(batch["action"], qvals)
            slope = tf.stop_gradient(tf.clip_by_value(error, -1, 1))
            huber = slope * (error - slope / 2)
            return tf.reduce_mean(batch.get("weight", 1.0) * huber), error

        huber, error = minimize(loss, self.policy)
        self.policy.sync_weights_to(self.target_policy, tau=self.config.tau)
        metrics = {"q_loss": huber, "target_q": tf.reduce_mean(y)}
        return metrics | ({"td_error": error} if "weight" in batch else {})

    def critic_values(self, episode: Batch) -> np.ndarray:
        def qvals(steps: Batch) -> np.ndarray:
            return self._of(
                steps["action"], self.policy.get_logits(steps["obs"], mask=steps.get(MASK))
            )

        return in_parts(qvals, episode) * self.reward_scale

    def _of(self, action: tf.Tensor, qvals: tf.Tensor) -> tf.Tensor:
        """Each row's value of its action, `(B,)`."""
        index = tf.cast(action, tf.int64) - self.policy.action_field.start[0]
        return tf.reduce_sum(qvals * tf.one_hot(index, qvals.shape[1], dtype=qvals.dtype), axis=1)
