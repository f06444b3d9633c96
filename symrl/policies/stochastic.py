"""What policies with a distribution over actions offer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.compiler.frontend import tracing
from symrl.errors import InvalidInputError
from symrl.executors.methods import (
    Array,
    Operand,
    column,
    graph_method,
    is_tensor,
    operand,
    same_rows,
)
from symrl.executors.single import HostFunction
from symrl.graphs.distributions import Distribution
from symrl.graphs.recurrent import MEMORIES
from symrl.graphs.scope import Scope, Shape
from symrl.parts import minimize
from symrl.parts.observing import batch_of
from symrl.parts.part import gradients
from symrl.policies.policy import Policy
from symrl.utils import checks, nests
from symrl.utils.types import Observation

SURROGATES = ("ratio", "log")
_Leaves = tuple[tf.Tensor, ...]
_Pair = tuple[tf.Tensor, tf.Tensor]


@dataclass(eq=False, repr=False, kw_only=True)
class StochasticPolicy(Policy):
    """The base of policies that give a distribution over actions.

    `pdist`, `(B, P)`, holds a distribution's parameters: probabilities, or the means and then the
    standard deviations. Dropout acts only in updates, and where `training=True` asks for it.
    Stochastic policies take the arguments that `Policy` describes, and these.

    Args:
        surrogate: "ratio" for mean(π/π_old · advantage), or "log" for mean(log π · advantage).
        memory: "lstm" or "gru" puts such a layer before the MLP.
        memory_size: The units of that layer.
    """

    surrogate: str = "ratio"
    memory: str | None = None
    memory_size: int = 64
    noise_kind: ClassVar[str]
    """The draws that `_sampled` takes, `noise_size` for each row."""
    noise_size: int = field(init=False)
    pdist_size: int = field(init=False)

    def __post_init__(self) -> None:
        self.surrogate = self._surrogate_kind(None)
        if self.memory is not None:
            self.memory = checks.choice("memory", self.memory, MEMORIES)
            self.memory_size = checks.integer("memory_size", self.memory_size)
            if self.network is not None:
                raise InvalidInputError(
                    "memory shapes the default network, which yours replaces. Use "
                    f"graphs.{self.memory} in it."
                )
        super().__post_init__()

    def _encode(self, params: Scope, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        x = super()._encode(params, leaves)
        return MEMORIES[self.memory](params, self.memory, x, self.memory_size) if self.memory else x

    def _layer_names(self) -> list[str]:
        *names, last = super()._layer_names()
        if self.memory:
            names.append(f"{self.memory.upper()} {self.memory_size}")
        return [*names, last]

    def get_action(
        self, obs: Observation, *, sample: bool = False, mask: ArrayLike | None = None
    ) -> np.ndarray:
        """Returns the greedy action for one observation; with `sample`, a drawn one, clipped."""
        if not sample:
            return super().get_action(obs, mask=mask)
        self._require_no_memory()
        row = self.inputs(self._seen(obs), mask, False)
        noise = self.streams.draw(self.noise_kind, (1, self.noise_size))
        return self._for_env(self.actor(1, sampling=True)(*row, noise)[0][0])

    def distribution(
        self,
        obs: Observation,
        *,
        mask: "Operand | None" = None,
        state: "Operand | None" = None,
        follows: "Operand | None" = None,
    ) -> Distribution:
        """Returns the distribution over actions for a batch. Its methods return tensors.

        Args:
            obs: The observations, `(B, ...)`.
            mask: For a masked policy, the allowed choices, `(B, choices)`.
            state: For a recurrent policy, the memory before each row, `(B, size)`.
            follows: With this, `(T, B / T)`, the rows are sequences, all first steps first. A row
                where it is true goes on from its forerunner's state in place of its own, so that
                gradients pass through time.
        """
        inputs = self._observations(obs, mask, state)
        if follows is not None and state is not None:
            # As a tensor, since the graph for arrays could not know the sequences' length.
            inputs = (*inputs, tf.convert_to_tensor(operand("follows", follows, self.dtype)))
        outputs, shared, after = nests.apply(tf.convert_to_tensor, self._whole(inputs))
        distribution = self.from_outputs(outputs)
        distribution.draw = self._draw
        distribution.features = shared[0] if shared else None
        distribution.next_state = after[0] if after else None
        return distribution

    def get_pdist(self, obs: Observation, *, mask: "Operand | None" = None) -> Array:
        """Returns the parameters of the distribution for each row of `obs`, `(B, P)`."""
        return self._outputs(self._observations(obs, mask))["pdist"]

    def step(self, obs: Observation, *, mask: "Operand | None" = None) -> dict[str, Array]:
        """Samples an action for each row of `obs`.

        Returns:
            A dict with `action`, `(B, *action_shape)`, which is not clipped, and the `pdist` that
            it came from, `(B, P)`.
        """
        return self._step(self._observations(obs, mask))

    def update_params(
        self,
        obs: Observation,
        action: Operand,
        advantage: Operand,
        *,
        mask: "Operand | None" = None,
    ) -> Array:
        """Takes one step on mean(-log π · advantage).

        Args:
            obs, action: Batches of B rows.
            advantage: The weight of each row, `(B,)`.
            mask: For a masked policy, the allowed choices, `(B, choices)`.

        Returns:
            The loss as it was before the step.
        """
        return self._update_params(*self._experience(obs, action, advantage, mask))

    def compute_surr_kl(
        self,
        pdist: Operand,
        obs: Observation,
        action: Operand,
        advantage: Operand,
        *,
        surrogate: str | None = None,
        mask: "Operand | None" = None,
    ) -> tuple[Array, Array]:
        """Compares the present policy with the one that acted.

        Args:
            pdist: The parameters of the old distributions, `(B, P)`.
            obs, action, advantage, mask: As for `update_params`.
            surrogate: "ratio" or "log"; by default the policy's own.

        Returns:
            Two scalars: the surrogate, and the mean of KL(old ‖ new).
        """
        batch = self._batch(pdist, obs, action, advantage, mask)
        return self._surr_kl(*batch, surrogate=self._surrogate_kind(surrogate))

    def compute_gradient(
        self,
        pdist: Operand,
        obs: Observation,
        action: Operand,
        advantage: Operand,
        *,
        surrogate: str | None = None,
        training: bool = False,
    ) -> Array:
        """Returns the surrogate's flat gradient, `(params.size,)`.

        The arguments are those of `compute_lagrangian`.
        """
        return self.compute_grad_lagrangian(
            0.0, pdist, obs, action, advantage, surrogate=surrogate, training=training
        )

    def compute_grad_lagrangian(
        self,
        lam: Operand,
        pdist: Operand,
        obs: Observation,
        action: Operand,
        advantage: Operand,
        *,
        surrogate: str | None = None,
        training: bool = False,
    ) -> Array:
        """Returns the flat gradient of surrogate - lam · KL, `(params.size,)`.

        The arguments are those of `compute_lagrangian`.
        """
        return self.compute_lagrangian(
            lam, pdist, obs, action, advantage, surrogate=surrogate, training=training
        )[1]

    def compute_lagrangian(
        self,
        lam: Operand,
        pdist: Operand,
        obs: Observation,
        action: Operand,
        advantage: Operand,
        *,
        surrogate: str | None = None,
        training: bool = False,
        mask: "Operand | None" = None,
    ) -> tuple[Array, Array]:
        """Computes surrogate - lam · KL and its gradient in one pass.

        Args:
            lam: The weight of the KL.
            pdist, obs, action, advantage, surrogate, mask: As for `compute_surr_kl`.
            training: Whether the network runs in training mode, with dropout.

        Returns:
            The scalar, and its flat gradient, `(params.size,)`.
        """
        lam = operand("lam", lam if is_tensor(lam) else checks.number("lam", lam), self.dtype)
        batch = self._batch(pdist, obs, action, advantage, mask)
        kind = self._surrogate_kind(surrogate)
        return self._lagrangian(*batch, lam, surrogate=kind, training=bool(training))

    def compute_entropy(self, pdist: Operand) -> Array:
        """Returns the entropy, `(B,)`, of each row of `pdist`, `(B, P)`."""
        return self._entropy(self._pdist(pdist))

    def __call__(self, state: Observation, action: ArrayLike) -> float:
        """Returns the probability, or the density, of one `action` at the observation `state`."""
        return float(np.exp(self._score(*self._pair(state, action))[0]))

    def diff_log(self, state: Observation, action: ArrayLike) -> np.ndarray:
        """Returns the flat gradient of log `policy(state, action)`, `(params.size,)`."""
        return self._score(*self._pair(state, action))[1]

    def diff(self, state: Observation, action: ArrayLike) -> np.ndarray:
        """Returns the flat gradient of `policy(state, action)`, `(params.size,)`."""
        log_density, gradient = self._score(*self._pair(state, action))
        return np.exp(log_density) * gradient

    def from_outputs(self, outputs: tf.Tensor) -> Distribution:
        """The distribution, given the graph's outputs."""
        raise NotImplementedError

    def from_pdist(self, pdist: tf.Tensor) -> Distribution:
        """The distribution whose parameters are the rows of `pdist`."""
        raise NotImplementedError

    def _check_pdist(self, pdist: np.ndarray) -> None:
        raise NotImplementedError

    def _sampled(self, outputs: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return self.from_outputs(outputs).sample(noise)

    def _greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        return self._in_space(self.from_outputs(outputs).mode())

    def _exported(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return super()._exported(outputs) | {"pdist": self.from_outputs(outputs).pdist()}

    def _lower(self, rows: int, sampling: bool) -> HostFunction:
        if not sampling:
            return super()._lower(rows, sampling)

        def head(outputs: tf.Tensor, noise: tf.Tensor) -> list[tf.Tensor]:
            outputs, *state = self._parted(outputs)
            raw = self._sampled(outputs, noise)
            return [self._in_space(raw), tf.cast(raw, self.action_field.dtype), *state]

        noise = tf.TensorSpec([rows, self.noise_size])
        return HostFunction(self.params, rows, head, [noise], self._wanted_backend)

    def _draw(self, kind: str, shape: Shape) -> Array:
        trace = tracing.current()
        return self.streams.draw(kind, shape) if trace is None else trace.draw(kind, shape)

    def _surrogate_kind(self, surrogate: str | None) -> str:
        return checks.choice("surrogate", surrogate or self.surrogate, SURROGATES)

    def _pair(self, state: Observation, action: ArrayLike) -> tuple[_Leaves, np.ndarray]:
        self._require_no_memory()
        return tuple(self.inputs(state, None, False)), self.action_field.one(action)[None]

    def _experience(
        self, obs: Observation, action: Operand, advantage: Operand, mask: "Operand | None"
    ) -> tuple[_Leaves, Array, Array]:
        leaves, action = self._observations(obs, mask), batch_of(self.action_field, action)
        advantage = column("advantage", advantage, self.dtype)
        same_rows(obs=leaves[0], action=action, advantage=advantage)
        return leaves, action, advantage

    def _batch(
        self,
        pdist: Operand,
        obs: Observation,
        action: Operand,
        advantage: Operand,
        mask: "Operand | None",
    ) -> tuple[Array, _Leaves, Array, Array]:
        pdist, experience = self._pdist(pdist), self._experience(obs, action, advantage, mask)
        same_rows(pdist=pdist, action=experience[1])
        return pdist, *experience

    def _pdist(self, pdist: Operand) -> Array:
        pdist = operand("pdist", pdist, self.dtype)
        if tuple(pdist.shape[1:]) != (self.pdist_size,):
            raise InvalidInputError(
                f"pdist must have shape (batch, {self.pdist_size}), got {tuple(pdist.shape)}."
            )
        if not tf.is_symbolic_tensor(pdist):
            self._check_pdist(np.asarray(pdist))
        return pdist

    @graph_method
    def _raw(self, leaves: _Leaves) -> tf.Tensor:
        return self._forward(*leaves)

    @graph_method
    def _whole(self, inputs: _Leaves) -> tuple[tf.Tensor, _Leaves, _Leaves]:
        """The outputs, any shared features, and any next state."""
        shared: list[tf.Tensor] = []
        outputs, *state = self._parted(self._forward(*inputs, shared=shared))
        return outputs, tuple(shared), tuple(state)

    @graph_method
    def _step(self, leaves: _Leaves) -> dict[str, tf.Tensor]:
        outputs = self._forward(*leaves)
        noise = self._draw(self.noise_kind, (leaves[0].shape[0], self.noise_size))
        action = tf.cast(self._sampled(outputs, noise), self.action_field.dtype)
        return {"action": action, "pdist": self.from_outputs(outputs).pdist()}

    @graph_method
    def _update_params(self, leaves: _Leaves, action: tf.Tensor, advantage: tf.Tensor) -> tf.Tensor:
        return minimize(lambda: -tf.reduce_mean(self._log_prob(leaves, action) * advantage), self)

    @graph_method
    def _surr_kl(
        self, pdist: Array, leaves: _Leaves, action: Array, advantage: Array, *, surrogate: str
    ) -> _Pair:
        old, new = self.from_pdist(pdist), self.from_outputs(self._forward(*leaves))
        weight = new.log_prob(action)
        if surrogate == "ratio":
            weight = tf.exp(weight - old.log_prob(action))
        return tf.reduce_mean(weight * advantage), tf.reduce_mean(old.kl(new))

    @graph_method
    def _lagrangian(self, *batch_and_lam: tf.Tensor, surrogate: str, training: bool) -> _Pair:
        def loss() -> tf.Tensor:
            gain, kl = self._surr_kl(*batch_and_lam[:-1], surrogate=surrogate)
            return batch_and_lam[-1] * kl - gain

        value, (gradient,), penalty = gradients(loss, (self,), training=training)
        return -(value + penalty), -gradient

    @graph_method
    def _entropy(self, pdist: tf.Tensor) -> tf.Tensor:
        return self.from_pdist(pdist).entropy()

    @graph_method
    def _score(self, leaves: _Leaves, action: tf.Tensor) -> _Pair:
        found = gradients(lambda: self._log_prob(leaves, action)[0], (self,), training=False)
        return found[0], found[1][0]

    def _log_prob(self, leaves: _Leaves, action: tf.Tensor) -> tf.Tensor:
        return self.from_outputs(self._forward(*leaves)).log_prob(action)
