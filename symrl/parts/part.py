"""`Part`: a graph together with its parameters and its updater."""

import copy
from collections.abc import Callable, Mapping
from typing import ClassVar, Self, TypeVar

import numpy as np
import tensorflow as tf

from symrl.compiler import devices
from symrl.compiler.frontend.randomness import Streams
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Executor, Parameters
from symrl.executors.methods import Array, Operand, active_trace, is_tensor, run_now
from symrl.graphs import Graph
from symrl.graphs.initializers import Initializer, constant
from symrl.updaters import Updater
from symrl.updaters.optimizers import Optimizer
from symrl.utils.recipes import HasRecipe
from symrl.utils.seeds import check_seed, derive
from symrl.utils.types import State

GradReq = str | Mapping[str, str]
T = TypeVar("T")


class Part(HasRecipe):
    """The base of policies, critics and other trainable networks.

    Its methods take arrays and return arrays, at any batch size. Inside `symrl.compile` and
    `symrl.minimize` they take and return tensors.
    """

    _REBUILT: ClassVar[tuple[str, ...]] = ("_executor", "_plans")

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._reset()

    def _reset(self, executor: Executor | None = None) -> None:
        """Forgets everything that belongs to one set of parameters."""
        self._executor: Executor | None = None
        self._updater: Updater | None = None
        self._is_defined = False
        self._seed = 0
        self._plans: dict[object, object] = {}
        if executor is not None:
            self._adopt(executor)

    def define_exe(
        self,
        updater: Updater | Optimizer | None = None,
        *,
        seed: int | None = 0,
        init: object = None,
        device: str = "cpu",
        grad_req: GradReq = "write",
    ) -> Self:
        """Makes the parameters, once, and sets the updater that trains them.

        A part that was used before has made its own parameters, with seed 0, and keeps them.

        Args:
            updater: An `Updater`, or a bare optimiser. Without one the part cannot learn.
            seed, init, device, grad_req: As for an `Executor`.

        Returns:
            The part.
        """
        name, made = type(self).__name__, self._executor
        if self._is_defined:
            raise UsageError(
                f"define_exe was already called on this {name}; clone() makes another."
            )
        seed = check_seed(seed)
        if made and (
            seed != 0 or init is not None or devices.find_device(device) != made.params.device
        ):
            raise UsageError(
                f"This {name} has made its parameters already, so seed, init and device cannot "
                "apply. Call define_exe before its first use, or leave those out."
            )
        options: State = {"params": made.params} if made else {"init": init, "device": device}
        executor = Executor(self.graph, seed=seed, grad_req=grad_req, **options)
        if updater is not None:
            updater = updater if isinstance(updater, Updater) else Updater(updater)
            updater.bind(executor.params)
        self._adopt(executor)
        self._updater, self._is_defined, self._seed = updater, True, seed
        return self

    def equip(
        self, updater: Updater, *, seed: int, device: str, grad_req: GradReq = "write"
    ) -> None:
        """As `define_exe`, for whichever of parameters and updater it still lacks."""
        if self._executor is None:
            self.define_exe(updater, seed=seed, device=device, grad_req=grad_req)
        elif self._updater is None:
            updater.bind(self.params)
            self._updater = updater

    def restorer(self) -> Callable[[], None]:
        """A function that takes back the weights, updater or state that it gets from now on."""
        attributes, state = dict(vars(self)), self._executor and self.get_state()

        def restore() -> None:
            vars(self).update(attributes)
            if state:
                self.set_state(state)

        return restore

    @property
    def has_parameters(self) -> bool:
        """Whether they have been made, after which its graph cannot change."""
        return self._executor is not None

    @property
    def executor(self) -> Executor:
        """The `Executor` that runs the part on batches."""
        if self._executor is None:
            self._adopt(Executor(self.graph))
        assert self._executor is not None
        return self._executor

    @property
    def params(self) -> Parameters:
        """The part's `Parameters`, by name."""
        return self.executor.params

    @property
    def updater(self) -> Updater | None:
        """The `Updater` that trains the part, or None."""
        return self._updater

    @property
    def dtype(self) -> np.dtype:
        return self.graph.dtype

    def get_parameters_flat(self) -> Array:
        """Returns a copy of all trainable values as one vector, `(params.size,)`."""
        return self.params.get_flat()

    def set_parameters_flat(self, values: Operand) -> None:
        """Replaces all trainable values by the vector `values`, `(params.size,)`."""
        self.params.set_flat(values)

    def descend(self, gradient: Array) -> None:
        """One step of its updater down a flat gradient, `(params.size,)`."""
        _updater_of(self).apply(self.executor.requested(self.params.named(gradient)), self.params)

    def sync_weights_to(self, target: "Part", tau: float = 1.0) -> None:
        """Sets the weights of the part `target` to (1 - tau) * target + tau * self.

        If it has another normaliser, that one's statistics move in the same way.
        """
        if not isinstance(target, Part):
            raise InvalidInputError(f"The target must be a policy or critic, got {target!r:.80}.")
        self.params.sync_to(target.params, tau)

    def clone(self) -> Self:
        """Returns a part with a copy of the weights and no updater, such as a target network."""
        seed = derive(self._seed, "clone")
        zeros = dict.fromkeys(self.graph.parameters, constant(0))  # drawing can take seconds
        twin = self._blank(Executor(self.graph, seed=seed, init=zeros, device=self.params.device))
        self.sync_weights_to(twin)
        return twin

    def sibling(self, *, seed: int) -> Self:
        """Returns a part with the same network and kind of updater, and weights from `seed`."""

        def shuffled(init: Initializer) -> Initializer:  # Keras's are the same for every seed
            return lambda rng, shape: rng.permuted(np.asarray(init(rng, shape)), axis=None)

        return self._blank().define_exe(
            self._updater and self._updater.clone(),
            seed=seed,
            init={
                k: shuffled(d.init) for k, d in self.graph.parameters.items() if len(d.shape) > 1
            },
            device=self.params.device,
            grad_req=self.executor.grad_req,
        )

    def get_state(self) -> State:
        updater = self._updater and self._updater.get_state()
        return {"executor": self.executor.get_state(), "updater": updater}

    def adapt_to(self, state: State) -> None:
        """Takes on what a saved state implies about its network, before any step is compiled."""

    def renamed(self, state: State, source: State) -> State:
        """A saved state in this part's names. For a target, `source` is its original's state."""
        return state

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> State:
        """Its settings and numbers. What was traced or compiled is made again."""
        made = self._executor and (self.get_state(), self.executor.grad_req, self.params.device)
        settings = {key: x for key, x in vars(self).items() if key not in self._REBUILT}
        return settings | {"_made": made}

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        made = vars(self).pop("_made")
        self._rebuild()
        self._updater, self._is_defined, self._seed = (
            state[k] for k in ("_updater", "_is_defined", "_seed")
        )
        if made:
            self._adopt(Executor(self.graph, grad_req=made[1], device=made[2]))
            if self._updater is not None:
                self._updater.bind(self.params)
            self.set_state(made[0])

    def _rebuild(self) -> None:
        self._reset()

    def set_state(self, state: State) -> None:
        state = self.renamed(state, state)
        self.executor.set_state(state["executor"])
        if self._updater is not None and state["updater"] is not None:
            self._updater.set_state(state["updater"])

    def _blank(self, executor: Executor | None = None) -> Self:
        twin = copy.copy(self)
        twin._reset(executor)  # noqa: SLF001
        return twin

    def _adopt(self, executor: Executor) -> None:
        self._executor = executor

    @property
    def streams(self) -> Streams:
        """The generators of its dropout and its samples, outside a compiled step."""
        return self.executor.streams

    def _forward(
        self, *inputs: tf.Tensor, training: bool = False, shared: list[tf.Tensor] | None = None
    ) -> tf.Tensor:
        """The graph's outputs, inside a graph method. It trains if `minimize` is stepping it."""
        trace = active_trace()
        training = training or self.params in trace.penalties
        return self.params.forward(inputs, trace, training, shared=shared)


def minimize(loss_fn: Callable[[], T], *parts: Part) -> T:
    """Steps each part's updater down the gradient of a loss.

    Outside `symrl.compile` it runs eagerly, which is slow.

    Args:
        loss_fn: A function without arguments that returns a scalar, or a tuple that begins with
            one. The parts' networks run in training mode inside it.
        *parts: The policies, critics or other parts to step.

    Returns:
        What `loss_fn` returned.
    """
    if not callable(loss_fn):
        raise InvalidInputError("minimize needs a function that computes the loss, not its value.")
    parts = tuple(dict.fromkeys(parts))
    if not parts or not all(isinstance(part, Part) for part in parts):
        raise InvalidInputError(
            f"minimize needs the policies or critics to step, got {parts!r:.80}."
        )
    for part in parts:
        _updater_of(part)

    def step() -> T:
        result, grads, _ = gradients(loss_fn, parts, training=True)
        for part, grad in zip(parts, grads, strict=True):
            part.descend(grad)
        return result

    return run_now("minimize", step, parts[0].streams, as_arrays=True)


def gradients(
    loss_fn: Callable[[], T], parts: tuple[Part, ...], *, training: bool
) -> tuple[T, list[tf.Tensor], tf.Tensor]:
    """Inside a trace: what `loss_fn` returns, each part's flat gradient, and their own penalties.

    The gradients are of the loss and those penalties. A network that runs twice pays once.
    """
    trace = active_trace()
    flats = [trace.read(part.params.flat_cell) for part in parts]
    before = trace.penalties
    own: dict[object, list[tf.Tensor]] = {part.params: [] for part in parts if training}
    trace.penalties = before | own
    try:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(flats)
            result = loss_fn()
            penalties = [tf.add_n(passes) / len(passes) for passes in own.values() if passes]
    finally:
        trace.penalties = before
    loss: tf.Tensor = result[0] if isinstance(result, tuple) else result
    if not is_tensor(loss) or loss.shape.rank != 0:
        raise InvalidInputError(
            f"The loss must be a scalar tensor, such as tf.reduce_mean(...); got {loss!r:.80}."
        )
    grads = tape.gradient([loss, *penalties], flats)
    for part, grad in zip(parts, grads, strict=True):
        if grad is None:
            raise InvalidInputError(
                f"The loss does not depend on the {type(part).__name__}. Call it inside loss_fn."
            )
    return result, [tf.convert_to_tensor(grad) for grad in grads], sum(penalties)


def _updater_of(part: Part) -> Updater:
    if part.updater is None:
        raise UsageError(
            f"This {type(part).__name__} has no updater: call define_exe(Updater(Adam(1e-3)))."
        )
    return part.updater
