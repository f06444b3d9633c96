"""A deterministic policy, trained by gradients from outside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NoReturn

import tensorflow as tf

from symrl.compiler.frontend import tracing
from symrl.errors import UsageError
from symrl.executors import Executor
from symrl.executors.methods import Array, Operand, graph_method, same_rows
from symrl.executors.single import HostFunction
from symrl.graphs import Scope, inject_gradient
from symrl.graphs.initializers import uniform
from symrl.graphs.keras_network import KerasNetwork
from symrl.parts import minimize
from symrl.parts.observing import batch_of
from symrl.policies.policy import Policy
from symrl.utils import checks
from symrl.utils.fields import Field
from symrl.utils.spaces import ActionBounds, as_spec, continuous_bounds
from symrl.utils.types import Observation


@dataclass(eq=False, repr=False, kw_only=True)
class DeterministicMLPPolicy(Policy):
    """An MLP whose output is squashed by tanh and scaled to a bounded Box.

    It takes the arguments that `Policy` describes, and one more.

    Args:
        output: What a `network` gives: "linear" values, "unit" if it ends in tanh, or "action" if
            it scales that too. symrl finds this out for a Keras model.
    """

    hidden: Sequence[int] | None = (128, 128)
    output: str = "linear"
    _ENDINGS: ClassVar = {None: "linear", "Tanh": "unit", "ScaledTanh": "action"}

    def __post_init__(self) -> None:
        continuous_bounds("DeterministicMLPPolicy", as_spec(self.spec).action_space, float)
        kinds = ["linear", "unit", "action"] if self.network else ["linear"]
        self.output = checks.choice("output", self.output, kinds)
        super().__post_init__()
        self._gradient = Field("grad_from_top", self.action_space, self.dtype)

    def _note_ending(self, operation: str) -> None:
        if isinstance(self._network, KerasNetwork):
            super()._note_ending(operation)

    def _reset(self, executor: Executor | None = None) -> None:
        super()._reset(executor)
        self._recent: tuple[int, int, tuple[Array, ...]] = (0, 0, ())
        """The parameters' version, the batches seen with it, and the last of them."""

    def get_actions(self, obs: Observation, *, mask: "Operand | None" = None) -> Array:
        leaves = self._observations(obs, mask)
        if tracing.current() is None:
            version = self.params.flat_cell.version
            self._recent = version, self._batches_since_update() + 1, leaves
        return self._actions(leaves)

    def update_params(self, grad_from_top: Operand, obs: "Observation | None" = None) -> None:
        """Takes one step down a loss, given its gradient with respect to `get_actions(obs)`.

        Args:
            grad_from_top: That gradient, `(B, *action_shape)`. It may come from anywhere, and its
                rows are summed as they are.
            obs: The batch that it is for. Outside `compile` it may be left out if exactly one
                `get_actions` batch came since the last update.
        """
        if obs is None and tracing.current() is not None:
            raise UsageError("Inside symrl.compile, update_params needs obs=.")
        if obs is None and (count := self._batches_since_update()) != 1:
            raise UsageError(
                f"update_params cannot tell which observations the gradient is for: {count} "
                "get_actions batches came since the last update. Pass obs=."
            )
        leaves = self._recent[2] if obs is None else self._observations(obs)
        gradient = batch_of(self._gradient, grad_from_top)
        same_rows(obs=leaves[0], grad_from_top=gradient)
        self._update_params(leaves, gradient)

    def define_loss(self, *args: object, **kwargs: object) -> NoReturn:
        raise UsageError(
            "A deterministic policy has no loss of its own. Give the gradient of yours to "
            "update_params, or use symrl.minimize."
        )

    def _batches_since_update(self) -> int:
        version, count, _ = self._recent
        return count if version == self.params.flat_cell.version else 0

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        if self._network is None:
            output = self._mlp(params, obs, self.action_field.size, None, uniform(3e-3))
        else:
            output = self._run_network(params, [self.action_field.size], obs)
        actions = tf.tanh(output) if self.output == "linear" else output
        if len(self.action_field.shape) != 1:
            actions = tf.reshape(actions, [-1, *self.action_field.shape])
        if self.output == "action":
            return self._in_space(actions)
        bounds = ActionBounds(self.action_field.space, params.dtype)
        actions = actions * bounds.radius if (bounds.radius != 1).any() else actions
        return self._in_space(actions + bounds.center if bounds.center.any() else actions)

    def _greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs

    def _lower(self, rows: int, sampling: bool) -> HostFunction:
        if not sampling:
            return super()._lower(rows, sampling)
        radius = ActionBounds(self.action_field.space, self.dtype).radius

        def head(actions: tf.Tensor, noise: tf.Tensor) -> list[tf.Tensor]:
            return [self._in_space(actions + radius * noise)]

        noise = tf.TensorSpec([rows, *self.action_field.shape], self.dtype)
        return HostFunction(self.params, rows, head, [noise], self._wanted_backend)

    @graph_method
    def _update_params(self, leaves: tuple[tf.Tensor, ...], gradient: tf.Tensor) -> None:
        minimize(lambda: tf.reduce_sum(inject_gradient(self._forward(*leaves), gradient)), self)
