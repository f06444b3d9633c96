"""Optimisers. They hold settings and no state, and follow Keras's formulas."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import is_traced
from symrl.compiler.frontend.recording import Buffer
from symrl.errors import InvalidInputError, UsageError
from symrl.utils import checks
from symrl.utils.recipes import HasRecipe
from symrl.utils.schedules import Schedule

LearningRate = float | Callable[[int], float]

_LIMITS: dict[str, dict[str, float]] = {
    "learning_rate": {"at_least": 0},
    "weight_decay": {"at_least": 0},
    "epsilon": {"above": 0},
    **{name: {"at_least": 0, "below": 1} for name in ("momentum", "rho", "beta_1", "beta_2")},
}


@dataclass(eq=False)
class Optimizer(HasRecipe, ABC):
    """`learning_rate` is a number or a schedule, and can be set at any time without recompiling.

    `weight_decay` is decoupled from the gradient. It leaves `*_bias`, `*_gamma` and `*_beta`
    alone unless `decay_biases` is set.
    """

    learning_rate: LearningRate = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    decay_biases: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "learning_rate" and name in vars(self):
            raise UsageError(f"{name} is compiled into the update; only learning_rate can change.")
        if name not in (known := [field.name for field in fields(self)]):
            raise checks.unknown("setting", name, known)
        if isinstance(value, Schedule) and value.steps:
            raise InvalidInputError(
                f"An optimiser counts updates, not steps. Give {value} to an agent as an option, "
                "such as policy_lr=, or give the schedule updates=."
            )
        if name not in _LIMITS:
            value = checks.flag(name, value)
        elif name != "learning_rate" or not (callable(value) or is_traced(value)):
            value = checks.number(name, value, **_LIMITS[name])
        if name == "learning_rate" and not callable(value):
            # Compiled code reads it, and may set it.
            held = vars(self).get(name)
            held = held if isinstance(held, Buffer) else Buffer.zeros((), np.float64)
            held.set(value)
            value = held
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        return replace(self)

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        return value.get() if type(value) is Buffer else value

    @property
    def is_steady(self) -> bool:
        """Whether the learning rate is a number."""
        recording.fixed(self, "learning_rate")
        return type(vars(self)["learning_rate"]) is Buffer

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of the arrays that it keeps for each parameter."""

    def rate_at(self, count: int) -> float:
        """The learning rate of update number `count`."""
        rate = self.learning_rate
        if callable(rate):
            rate = checks.number(
                f"The learning rate at update {count}", float(rate(count)), at_least=0
            )
        return rate

    def step_size(self, rate: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """What `step` takes in update number `count`."""
        return rate

    @abstractmethod
    def step(
        self, grad: tf.Tensor, slots: Sequence[tf.Tensor], step_size: tf.Tensor
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        """The change to add to the parameters, and the new slots."""

    def _recipe(self) -> dict[str, Any]:
        # A schedule may be code, so it travels in the updater's state and only its start here.
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        return settings | {"learning_rate": self.rate_at(0)}


@dataclass(eq=False)
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum (Polyak, 1964).

    Args:
        learning_rate, weight_decay, decay_biases: As for `Adam`.
        momentum: The share of the last step that the next one keeps.
        nesterov: Whether to use Nesterov's momentum, in the form of Sutskever et al. (2013).
    """

    learning_rate: LearningRate = 1e-2
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def step(
        self, grad: tf.Tensor, slots: Sequence[tf.Tensor], step_size: tf.Tensor
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        change = -step_size * grad
        if not self.momentum:
            return change, ()
        velocity = self.momentum * slots[0] + change
        return self.momentum * velocity + change if self.nesterov else velocity, (velocity,)


@dataclass(eq=False, kw_only=True)
class RMSProp(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012) divides the gradient by its running root mean square.

    Args:
        learning_rate, weight_decay, decay_biases: As for `Adam`.
        rho: The decay of the mean square.
        epsilon: A small number that is added under the root.
    """

    rho: float = 0.9
    epsilon: float = 1e-7

    @property
    def slots(self) -> tuple[str, ...]:
        return ("square",)

    def step(
        self, grad: tf.Tensor, slots: Sequence[tf.Tensor], step_size: tf.Tensor
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        square = self.rho * slots[0] + (1 - self.rho) * grad * grad
        return -step_size * grad / tf.sqrt(square + self.epsilon), (square,)


@dataclass(eq=False, kw_only=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015); with `weight_decay`, AdamW (Loshchilov and Hutter, 2019).

    Args:
        learning_rate: A number, or a function of the number of updates so far. It can be set at any
            time without recompiling; the other settings cannot change.
        weight_decay: A decay that is decoupled from the gradient.
        decay_biases: Whether `*_bias`, `*_gamma` and `*_beta` decay too.
        beta_1, beta_2: The decays of the gradient's mean and of its mean square.
        epsilon: A small number that is added to the root of the mean square.
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mean", "square")

    def step_size(self, rate: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        # 1 - beta ** (count + 1), without the cancellation that float32 could not afford.
        logs = np.log(np.maximum([self.beta_1, self.beta_2], 1e-30)).astype(rate.dtype.name)
        first, second = tf.unstack(-tf.math.expm1(tf.cast(count + 1, rate.dtype) * logs))
        return rate * tf.sqrt(second) / first

    def step(
        self, grad: tf.Tensor, slots: Sequence[tf.Tensor], step_size: tf.Tensor
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        mean = self.beta_1 * slots[0] + (1 - self.beta_1) * grad
        square = self.beta_2 * slots[1] + (1 - self.beta_2) * grad * grad
        return -step_size * mean / (tf.sqrt(square) + self.epsilon), (mean, square)
