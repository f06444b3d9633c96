"""Policies over Discrete, MultiDiscrete and MultiBinary actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from numpy.typing import DTypeLike

from symrl import graphs
from symrl.errors import InvalidInputError
from symrl.executors import Executor
from symrl.executors.methods import Array, Operand
from symrl.graphs import Categorical, Scope
from symrl.graphs.distributions import safe_log
from symrl.graphs.initializers import normal, orthogonal
from symrl.parts import ObservationNormalizer
from symrl.policies.choosing import ChoosingPolicy
from symrl.utils import checks
from symrl.utils.actions import action_field
from symrl.utils.spaces import EnvSpec, as_spec
from symrl.utils.types import Observation


@dataclass(eq=False, repr=False, kw_only=True)
class CategoricalMLPPolicy(ChoosingPolicy):
    """An MLP with a logit for each choice of each component; a binary component has two.

    It takes the arguments that `StochasticPolicy` describes, and these.

    Args:
        output: What a `network` gives: "logits", or "probabilities", as is assumed if it ends in a
            softmax.
        masked: Whether it takes a `mask` with each observation, and never chooses what that
            forbids.
        dueling: Whether the MLP's logits are a value plus advantages of mean 0, as suits Q-values
            (Wang et al., 2016).
    """

    activation: str | Callable[[tf.Tensor], tf.Tensor] = "tanh"
    output: str = "logits"
    dueling: bool = False
    _ENDINGS: ClassVar = {None: "logits", "Softmax": "probabilities"}
    noise_kind = "gumbel"  # its logarithms are cheaper in bulk than in each call

    def __post_init__(self) -> None:
        action = action_field(space := as_spec(self.spec).action_space)
        if action.counts is None:
            raise InvalidInputError(
                "A categorical policy needs Discrete, MultiDiscrete or MultiBinary actions, got "
                f"{space}. A Box needs a GaussianMLPPolicy, and a Dict or Tuple a MixedMLPPolicy."
            )
        self._layout = {
            "counts": action.counts.reshape(action.shape),
            "start": action.start.reshape(action.shape),
        }
        self.noise_size = self.pdist_size = int(action.counts.sum())
        kinds = ["logits", "probabilities"] if self.network else ["logits"]
        self.output = checks.choice("output", self.output, kinds)
        if checks.flag("dueling", self.dueling) and self.network is not None:
            raise InvalidInputError("dueling shapes the default MLP, which a network replaces.")
        super().__post_init__()
        if self.output == "probabilities":
            leaves = self.typical_observations()
            masks = [np.ones((len(leaves[0]), self.pdist_size))] if self.masked else []
            state = [np.zeros((len(leaves[0]), self.graph.state_size))]
            inputs = dict(zip(self.graph.inputs, leaves + masks + state, strict=False))
            with tf.init_scope():
                logits = self._parted(Executor(self.graph).forward(inputs))[0]
            self._check_pdist(np.exp(logits), "The network's output")

    def get_logits(self, obs: Observation, *, mask: "Operand | None" = None) -> Array:
        """Returns the scores of all choices, `(B, P)`, for the batch `obs`.

        For DQN they are the Q-values. A choice that `mask` forbids gets -1e20.
        """
        return self._raw(self._observations(obs, mask))

    def get_probs(self, obs: Observation, *, mask: "Operand | None" = None) -> Array:
        """Returns the probabilities, `(B, P)`, for the batch `obs`, component after component."""
        return self.get_pdist(obs, mask=mask)

    def _compute(self, params: Scope, obs: tf.Tensor, *mask: tf.Tensor) -> tf.Tensor:
        # Masked last, or the duelling mean would be ruined.
        return self._allowed(self._logits(params, obs), *mask)

    def _logits(self, params: Scope, obs: tf.Tensor) -> tf.Tensor:
        if self._network is not None:
            output = self._run_network(params, [self.pdist_size], obs)
            return output if self.output == "logits" else safe_log(output)
        features = self._mlp(params, obs, None, orthogonal(2**0.5), None)
        logits = graphs.dense(params, "out", features, self.pdist_size, init=orthogonal(0.01))
        if not self.dueling:
            return logits
        value = graphs.dense(params, "value", features, 1, init=orthogonal(0.01))
        return value + logits - tf.reduce_mean(logits, axis=1, keepdims=True)

    def from_outputs(self, outputs: tf.Tensor) -> Categorical:
        return Categorical(outputs, **self._layout)

    def _sampled(self, outputs: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return self.from_outputs(outputs + tf.cast(noise, outputs.dtype)).mode()

    def from_pdist(self, pdist: tf.Tensor) -> Categorical:
        return Categorical.from_probs(pdist, **self._layout)

    def _check_pdist(self, pdist: np.ndarray, name: str = "pdist") -> None:
        counts = self.action_field.counts
        sums = np.add.reduceat(pdist, np.cumsum(counts) - counts, axis=1)
        if (pdist < 0).any() or (abs(sums - 1) > 1e-3).any():
            raise InvalidInputError(
                f"{name} must be probabilities that sum to one, but the sums run from "
                f"{sums.min():.4g} to {sums.max():.4g} and the least value is {pdist.min():.4g}."
            )


class AtariRAMPolicy(CategoricalMLPPolicy):
    """The classic policy for the 128 bytes of an Atari's RAM: 64 ReLU, 64 ReLU, softmax.

    Args:
        n_actions: The number of the game's actions.
        dropout: The rate of dropout on the input and the first hidden layer, in training only.
        surrogate, dtype: As for any `StochasticPolicy`.
        normalizer: Without one, the bytes are scaled by (x - 128) / 128. With one, PPO learns much
            sooner.
    """

    def __init__(
        self,
        n_actions: int,
        *,
        dropout: float = 0.0,
        surrogate: str = "ratio",
        normalizer: ObservationNormalizer | None = None,
        dtype: DTypeLike = "float64",
    ) -> None:
        self._n_actions = checks.integer("n_actions", n_actions)
        self._dropout = checks.number("dropout", dropout, at_least=0, below=1)
        spec = EnvSpec(spaces.Box(0, 255, (128,), np.uint8), spaces.Discrete(self._n_actions))
        super().__init__(
            spec, network=self._layers, surrogate=surrogate, normalizer=normalizer, dtype=dtype
        )
        field = self.observation_format.fields[0]
        field.hint = ' This policy reads RAM, not pixels: use obs_type="ram".'

    def _layers(self, params: Scope, obs: tf.Tensor) -> tf.Tensor:
        x = (obs - 128) / 128 if self.normalizer is None else obs
        for name in ("fc1", "fc2"):
            x = graphs.dropout(params, x, self._dropout)
            x = tf.nn.relu(graphs.dense(params, name, x, 64, init=normal(0.1)))
        return graphs.dense(params, "out", x, self._n_actions, init=normal(0.01))

    def _recipe(self) -> dict[str, object]:
        return {
            "n_actions": self._n_actions,
            "dropout": self._dropout,
            "surrogate": self.surrogate,
            "dtype": self.graph.dtype.name,
        }
