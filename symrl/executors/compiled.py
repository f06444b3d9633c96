"""`symrl.compile`: a whole learning step as one call of compiled code."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from symrl.compiler.frontend import conditions, recording, tracing
from symrl.compiler.frontend.guards import Guards
from symrl.compiler.frontend.numpy_ops import is_traced
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import is_eager
from symrl.compiler.frontend.staging import Stage, as_tensors, fill, present
from symrl.compiler.frontend.tracing import T
from symrl.compiler.runtime.plans import BlockPlan
from symrl.configs import AgentConfig
from symrl.errors import DivergenceError, InvalidInputError, UsageError
from symrl.executors.methods import active_trace
from symrl.graphs.scope import static_shape
from symrl.utils import checks, nests
from symrl.utils.types import State

# Each shape costs a compilation and megabytes. Beyond this many, the oldest is dropped.
_MAX_PLANS = 16
# A Python value may change this often at once, and after that once in so many steps.
_FREE_CHANGES, _STEPS_FOR_A_CHANGE = 20, 200
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class Context:
    """The first argument of a compiled function: what Python would freeze at trace time."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = dtype

    @property
    def count(self) -> tf.Tensor:
        """The number of steps before this one, over all calls, as an int64 scalar."""
        return active_trace().count()

    def every(self, period: int, function: Callable[[], T]) -> T:
        """Returns `function()` when `count` is a multiple of `period`, and otherwise zeros."""
        period = checks.integer("period", period)
        if period == 1:
            return function()
        results = active_trace().every(period, function)
        active_trace().notes.update({id(x): (x, period) for x in nests.flatten(results)})
        return results

    def is_due(self, result: object) -> "tf.Tensor | None":
        """Whether a result of `every` was computed in this step; None for any other value."""
        _, period = active_trace().notes.get(id(result), (None, None))
        return period and tf.equal(self.count % period, 0)

    def normal(self, shape: Sequence[int]) -> tf.Tensor:
        """Returns standard normal draws of a static `shape`."""
        return tf.cast(active_trace().draw("normal", static_shape(shape)), self._dtype)

    def uniform(self, shape: Sequence[int]) -> tf.Tensor:
        """Returns uniform draws in [0, 1) of a static `shape`."""
        return tf.cast(active_trace().draw("uniform", static_shape(shape)), self._dtype)

    def permutation(self, size: int) -> tf.Tensor:
        """Returns the numbers below `size` in random order, as int32 of shape `(size,)`."""
        return active_trace().draw("permutation", static_shape(size))


def compile(
    function: Callable[..., object] | None = None,
    *,
    repeat: bool = False,
    shared: Sequence[str] = (),
    seed: int | None = 0,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Compiles a function, with every update that it makes, to a single call.

    A result that is not finite raises `DivergenceError`. An index out of range, an integer division
    by zero or a failed `tf.debugging` check raises `ConditionError`. The whole call then changes
    nothing.

    Args:
        function: A function `(ctx, *arguments)`, where `ctx` is a `Context`. Its arguments and
            results are arrays, or dicts and tuples of arrays. Floats are converted to the dtype of
            the parameters.
        repeat: Whether the arguments have a leading block axis. The function then runs once for
            each row, and its outputs are stacked.
        shared: The names of arguments that have no block axis, and go whole to every step.
        seed: The seed of its random draws.
        backend: "native" (machine code for this CPU), "xla", or "auto" for the first of those that
            can run the function.
        threads: The most threads that native code may use.

    Returns:
        A `Compiled`; or, without `function`, a decorator that makes one.
    """
    make = functools.partial(
        Compiled, repeat=repeat, shared=shared, seed=seed, backend=backend, threads=threads
    )
    return make if function is None else make(function)


class Compiled:
    """A function that `symrl.compile` has compiled."""

    def __init__(
        self,
        function: Callable[..., object],
        *,
        repeat: bool,
        shared: Sequence[str],
        seed: int | None,
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        params = [*inspect.signature(function).parameters.values()] if callable(function) else []
        if not params:
            raise InvalidInputError(f"compile needs a function (ctx, ...), got {function!r:.80}.")
        self._signature = inspect.Signature(params[1:])
        self._names = list(self._signature.parameters)
        self._is_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in params)
        shared = [shared] if isinstance(shared, str) else shared
        self._shared = [checks.choice("argument", name, self._names) for name in shared]
        self._function, self._repeat = function, checks.flag("repeat", repeat)
        self.__name__ = getattr(function, "__qualname__", "step").rpartition("<locals>.")[2]
        self.__doc__ = function.__doc__
        self.streams = Streams(seed)
        self._float: DTypeLike = np.float32
        known = AgentConfig.options()
        self._options = known["backend"].checked(backend), known["threads"].checked(threads)
        self._plans: dict[Hashable, BlockPlan] = {}
        self._latest: BlockPlan | None = None
        self._repeat_of: tuple[object, Any, int] = None, None, 0
        """The form of the last call's arguments, with its plan and its number of steps."""
        self._guards: Guards | None = None
        self._changes = 0

    @property
    def count(self) -> int:
        """The number of steps that it has run."""
        return self.streams.count

    @property
    def backend(self) -> str | None:
        """Where the latest shapes run: "native", "xla" or "eager". None before any are known."""
        if is_eager():
            return "eager"
        return None if self._latest is None else self._latest.backend.name

    @property
    def backend_reason(self) -> str | None:
        """Why `backend` is not "native", or None."""
        if is_eager():
            return "symrl.eager is on"
        return None if self._latest is None else self._latest.reason

    @property
    def written_cells(self) -> set[tracing.Cell]:
        """All that its compiled shapes change."""
        return {cell for plan in self._plans.values() for cell in plan.written_cells}

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Runs the function on its arguments after `ctx`, and returns its results as arrays."""
        if recording.current() is not None:
            return self._record(self._bind(args, kwargs))
        if is_eager() or tracing.current() is not None:  # `_bind` refuses the second
            call = self._bind(args, kwargs)
            outputs = self._with_float_type(lambda: self._run_eagerly(call))
            self.streams.count += call.steps
            return outputs
        self._forget_if_stale()
        # Looking closely at the arguments takes as long as a small update, so repeats skip it.
        arrays, form = _flattened(args)
        known, plan, steps = self._repeat_of
        if kwargs or form is None or form != known:
            call = self._bind(args, kwargs)
            arrays, plan, steps = call.arrays, self._plan(call), call.steps
            self._repeat_of = None if kwargs else form, plan, steps
        self._latest = plan
        try:
            stacked = plan.run(arrays, steps, self.streams)
        except DivergenceError as error:
            failure = error
        else:
            return fill(plan.template, stacked if self._repeat else [row[0] for row in stacked])
        self._bind(args, kwargs).check_finite(self._float)
        raise failure

    def prepare(self, *args: object, **kwargs: object) -> None:
        """Compiles now for arguments shaped like these, or with fewer blocks. Changes nothing."""
        if not is_eager():
            self._forget_if_stale()
            self._latest = self._plan(self._bind(args, kwargs))

    def get_state(self) -> State:
        return self.streams.get_state()

    def set_state(self, state: State) -> None:
        self.streams.set_state(state)

    def _record(self, call: "_Call") -> object:
        with recording.into(None):
            self._forget_if_stale()
            self._latest = plan = self._plan(call)
        if self._guards and (routine := recording.current()):
            recording.fixed(self, "_changes")
            routine.doubts[self._guards.changed] = None
        stacked = plan.record(call.arrays, call.steps, self.streams)
        return fill(plan.template, stacked if self._repeat else [row[0] for row in stacked])

    def _forget_if_stale(self) -> None:
        """What was compiled holds the Python values that the function read as constants."""
        if self._guards is None or (name := self._guards.changed()) is None:
            return
        if self._changes >= _FREE_CHANGES + self.count // _STEPS_FOR_A_CHANGE:
            raise UsageError(
                f"{self.__name__} reads {name}, which keeps changing, and each change compiles it "
                "again. Pass it as an argument, hold it in a LearnedScalar, or work it out from "
                "ctx.count or builder.scheduled."
            )
        self.forget()

    def forget(self) -> None:
        self._changes += 1
        self._plans, self._guards, self._repeat_of = {}, None, (None, None, 0)

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> "_Call":
        if tracing.current() is not None:
            raise UsageError(f"{self.__name__} is compiled, so it cannot run inside another trace.")
        if self._is_plain and not kwargs and len(args) == len(self._names):
            return _Call(dict(zip(self._names, args, strict=True)), self._repeat, self._shared)
        try:
            arguments = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInputError(
                f"{self.__name__} takes {self._signature} after its first argument, ctx: {error}."
            ) from None
        return _Call(dict(arguments), self._repeat, self._shared)

    def _on_tensors(
        self, template: dict[str, object], *tensors: tf.Tensor, step: int | None = None
    ) -> object:
        bound = inspect.BoundArguments(self._signature, fill(template, tensors))
        try:
            return self._function(Context(self._float), *bound.args, **bound.kwargs)
        except tf.errors.InvalidArgumentError as error:  # eagerly, or for what tracing knows
            raise conditions.refusal(self.__name__, error.message, step) from error

    def _with_float_type(self, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except tracing.NeedsFloat64:
            self._float = np.float64
            return attempt()

    def _plan(self, call: "_Call") -> BlockPlan:
        found = self._plans.get(call.kind)
        if found is not None and found.capacity >= call.steps:
            return found
        function = functools.partial(self._on_tensors, call.template())
        stage = self._with_float_type(lambda: Stage(function, call.specs(self._float), self._float))
        # Doubling bounds the number of compilations when the blocks keep growing.
        capacity = call.steps if found is None else max(call.steps, 2 * found.capacity)
        plan = BlockPlan(self.__name__, stage, call.blocked, capacity, *self._options)
        if found is None and len(self._plans) == _MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        self._plans[call.kind], self._repeat_of = plan, (None, None, 0)
        self._guards = Guards(self._function)
        return plan

    def _run_eagerly(self, call: "_Call") -> object:
        call.check_finite(self._float)
        trace = tracing.EagerTrace(self.streams, self._float)
        columns = list(zip(call.arrays, call.blocked, call.specs(self._float), strict=True))
        rows = []
        with trace.activated():
            for i in range(call.steps):
                tensors = [
                    tf.constant(np.asarray(x[i] if blocked else x, spec.dtype.name))
                    for x, blocked, spec in columns
                ]
                step = i if self._repeat else None
                outputs = as_tensors(self._on_tensors(call.template(), *tensors, step=step))
                rows.append(tuple(tensor.numpy() for tensor in present(outputs)))
                trace.next_step()
        outputs = fill(outputs, nests.stack(rows) if self._repeat else rows[0])
        trace.commit(self.__name__, outputs)
        return outputs


def _flattened(args: tuple[Any, ...]) -> tuple[list[np.ndarray], list[object] | None]:
    """The arrays, and their form: None unless each is a bare array or in a plain dict."""
    arrays: list[np.ndarray] = []
    form: list[list[str] | None] = []
    for argument in args:
        is_dict = type(argument) is dict
        arrays += argument.values() if is_dict else [argument]
        form.append([*argument] if is_dict else None)
    if {*map(type, arrays)} != {np.ndarray}:
        return arrays, None
    return arrays, [form, *map(_shape_and_dtype, arrays)]


class _Call:
    """The arguments of one call, flattened. `kind` is all that a plan depends on."""

    def __init__(self, arguments: dict[str, object], repeat: bool, shared: Sequence[str]) -> None:
        self._arguments = arguments
        self.paths, self.arrays, self.blocked, kind = [], [], [], []
        lengths = set()
        for path, leaf in nests.leaves(arguments):
            if leaf is None:
                continue
            if not is_traced(leaf):
                leaf = checks.array(nests.label(path), leaf)
            blocked = repeat and path[0] not in shared
            if blocked:
                lengths.add(leaf.shape[:1])
            self.paths.append(path)
            self.arrays.append(leaf)
            self.blocked.append(blocked)
            kind.append((path, leaf.shape[blocked:], leaf.dtype.kind == "f" or leaf.dtype.char))
        self.kind = tuple(kind)
        if repeat and (len(lengths) != 1 or lengths & {(), (0,)}):
            shapes = {nests.label(p): x.shape for p, x in zip(self.paths, self.arrays, strict=True)}
            raise InvalidInputError(
                "With repeat=True the arguments need a leading block axis of the same length, as "
                f"from replay.sample(batch_size, blocks=k); got {shapes}."
            )
        self.steps: int = lengths.pop()[0] if repeat else 1

    def template(self) -> dict[str, object]:
        """The structure of the arguments, without keeping their data alive."""
        return nests.apply(lambda leaf: None if leaf is None else 0, self._arguments)

    def specs(self, float_dtype: DTypeLike) -> list[tf.TensorSpec]:
        """What one step receives."""
        return [
            tf.TensorSpec(x.shape[blocked:], float_dtype if x.dtype.kind == "f" else x.dtype)
            for x, blocked in zip(self.arrays, self.blocked, strict=True)
        ]

    def check_finite(self, float_dtype: DTypeLike) -> None:
        for path, array in zip(self.paths, self.arrays, strict=True):
            checks.finite(nests.label(path), array, float_dtype)
