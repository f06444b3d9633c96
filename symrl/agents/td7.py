"""TD3 on learned embeddings of states and actions (Fujimoto et al., 2023)."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.off_policy import OffPolicyAgent
from symrl.agents.base.saturation import with_inward_pull
from symrl.configs import TD7Config
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.graphs import Scope, dense
from symrl.graphs.layers import ACTIVATIONS, flatten
from symrl.parts import LearnedScalar, Network, minimize
from symrl.policies import DeterministicMLPPolicy
from symrl.utils.images import image_leaves


class TD7(OffPolicyAgent):
    """TD7 (Fujimoto et al., 2023), for a bounded Box of actions.

    Its `encoder` learns to predict the embedding of the next state. The policy and the twin
    `critics` read a copy of it that is a period old, and their targets one that is two periods old.
    """

    config_type = TD7Config
    config: TD7Config
    policy: DeterministicMLPPolicy

    def build(self, builder: Builder) -> None:
        config, self.action_bounds = self.config, builder.action_bounds()
        if builder.has_given("policy"):
            raise InvalidInputError("TD7's policy holds its encoder, so it cannot be one of yours.")
        if image_leaves(self.spec.observation_space, config.encoder):
            raise InvalidInputError(
                'TD7 has no convolutions for images. Use SAC, or encoder="flat".'
            )
        action, embedding = {"action": self.action_bounds.low.shape}, (config.embedding_size,)
        actor = functools.partial(_actor, config, self.spec.action_dim)
        self.policy = builder.policy(DeterministicMLPPolicy, network=actor)
        encoder = functools.partial(_encoder, config)
        self.encoder = builder.network(
            "encoder",
            Network,
            rate="critic_lr",
            network=encoder,
            inputs=action,
            ignore=self.policy.ignore,
        )
        critics, inputs = functools.partial(_critics, config), {"zs": embedding, "zsa": embedding}
        self.critics = builder.network(
            "critics", Network, rate="critic_lr", network=critics, inputs=action | inputs
        )
        self.fixed_encoder = builder.keep("fixed_encoder", self.encoder.clone())
        self.target_encoder = builder.target(self.encoder)
        self.target_policy = builder.target(self.policy)
        self.target_critics = builder.target(self.critics)
        self._extremes = [
            builder.add(name, LearnedScalar(dtype=builder.dtype), rate="critic_lr")
            for name in ("lowest", "highest")
        ]
        self._limits = [*map(builder.target, self._extremes)]
        self._copy_networks()
        self.noise = builder.noise()

    def update(self, ctx: Context, batch: Batch) -> Batch:
        config, obs, next_obs = self.config, batch["obs"], batch["next_obs"]
        ctx.every(config.target_period, self._copy_networks)
        action = self._unit(batch["action"])

        next_zs = self.encoder(next_obs, action)[0]
        encoder_loss = minimize(
            lambda: tf.reduce_mean(tf.square(self.encoder(obs, action)[1] - next_zs)), self.encoder
        )

        noise = config.target_noise * ctx.normal(action.shape)
        noise = tf.clip_by_value(noise, -config.target_noise_clip, config.target_noise_clip)
        then = tf.clip_by_value(self._unit(self.target_policy.get_actions(next_obs)) + noise, -1, 1)
        next_q = self.target_critics(next_obs, then, *self.target_encoder(next_obs, then))
        # Clipping to the targets seen so far keeps an embedding's outliers from spreading.
        next_q = tf.clip_by_value(tf.reduce_min(next_q, axis=1), *(x.value for x in self._limits))
        y = batch["reward"] + batch["discount"] * next_q
        lowest, highest = self._extremes
        lowest.params["value"] = tf.minimum(lowest.value, tf.reduce_min(y))
        highest.params["value"] = tf.maximum(highest.value, tf.reduce_max(y))

        def critic_loss() -> tuple[tf.Tensor, tf.Tensor]:
            errors = tf.abs(self._values(obs, action) - y[:, None])
            huber = tf.where(errors < 1, errors**2 / 2, errors - 0.5)
            return 2 * tf.reduce_mean(huber), tf.reduce_max(errors, axis=1)

        loss, errors = minimize(critic_loss, self.critics)
        ctx.every(config.policy_delay, lambda: self._update_policy(obs))
        # With Huber's loss and priorities of at least 1, the draws need no importance weights.
        return ({"td_error": tf.maximum(errors, 1)} if "weight" in batch else {}) | {
            "critic_loss": loss,
            "encoder_loss": encoder_loss,
            "target_q": tf.reduce_mean(y),
        }

    def _update_policy(self, obs: tf.Tensor) -> None:
        action = self.policy.get_actions(obs)
        with tf.GradientTape() as tape:
            tape.watch(action)
            loss = -tf.reduce_mean(self._values(obs, self._unit(action)))
        gradient = tape.gradient(loss, action)
        gradient = with_inward_pull(gradient, action, self.action_bounds, self.config)
        self.policy.update_params(gradient, obs=obs)

    def _values(self, obs: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return self.critics(obs, action, *self.fixed_encoder(obs, action))

    def _unit(self, action: tf.Tensor) -> tf.Tensor:
        radius = self.action_bounds.radius
        return (action - self.action_bounds.center) / (radius + (radius == 0))

    def _copy_networks(self) -> None:
        sources = self.policy, self.critics, self.fixed_encoder, self.encoder
        targets = self.target_policy, self.target_critics, self.target_encoder, self.fixed_encoder
        for source, target in zip(sources, targets, strict=True):
            source.sync_weights_to(target, tau=self.config.tau)
        for extreme, limit in zip(self._extremes, self._limits, strict=True):
            extreme.sync_weights_to(limit)
        for name in self.policy.params.keys() & self.fixed_encoder.params.keys():
            self.policy.params[name] = self.fixed_encoder.params[name]


def _layers(
    params: Scope, name: str, x: tf.Tensor, hidden: Sequence[int], outputs: int, activation: str
) -> tf.Tensor:
    for depth, width in enumerate(hidden, start=1):
        x = ACTIVATIONS[activation](dense(params, f"{name}{depth}", x, width))
    return dense(params, f"{name}_out", x, outputs)


def _mean_one(x: tf.Tensor) -> tf.Tensor:
    """AvgL1Norm: each row at a mean size of 1, so that embeddings neither collapse nor grow."""
    return x / tf.maximum(tf.reduce_mean(tf.abs(x), axis=1, keepdims=True), 1e-8)


def _state_embedding(config: TD7Config, params: Scope, obs: tf.Tensor) -> tf.Tensor:
    return _mean_one(_layers(params, "state", obs, config.hidden, config.embedding_size, "elu"))


def _encoder(
    config: TD7Config, params: Scope, obs: tf.Tensor, action: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    zs = _state_embedding(config, params, obs)
    both = tf.concat([zs, flatten(action)], axis=1)
    return zs, _layers(params, "pair", both, config.hidden, config.embedding_size, "elu")


def _actor(config: TD7Config, size: int, params: Scope, obs: tf.Tensor) -> tf.Tensor:
    zs = tf.stop_gradient(_state_embedding(config, params, obs))
    x = tf.concat([_mean_one(dense(params, "actor0", obs, config.embedding_size)), zs], axis=1)
    return _layers(params, "actor", x, config.hidden, size, config.activation or "relu")


def _critics(
    config: TD7Config, params: Scope, obs: tf.Tensor, action: tf.Tensor, *embeddings: tf.Tensor
) -> tf.Tensor:
    """Both values, `(B, 2)`."""
    pair = tf.concat([flatten(obs), flatten(action)], axis=1)
    hidden = config.hidden if config.critic_hidden is None else config.critic_hidden

    def value(name: str) -> tf.Tensor:
        x = [_mean_one(dense(params, f"{name}0", pair, config.embedding_size)), *embeddings]
        return _layers(params, name, tf.concat(x, axis=1), hidden, 1, config.critic_activation)

    return tf.concat([value("first"), value("second")], axis=1)
