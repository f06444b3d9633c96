"""Numerical gradients by central differences, and a check of autodiff against them.

A step of 1e-6 suits float64 and is noise in float32. So symrl's float32 networks are evaluated in
float64 where they allow it, and anything else that computes in float32 gets a fitting step.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import EllipsisType

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler.backends.calling import DirectCall
from symrl.errors import InvalidInputError
from symrl.executors import Executor, Parameters
from symrl.graphs import Graph
from symrl.parts import Part
from symrl.parts.observing import ObservingPart
from symrl.policies import StochasticPolicy
from symrl.utils import checks, nests
from symrl.utils.types import Observation

__all__ = [
    "GradientReport",
    "check_gradients",
    "numerical_diff_dist",
    "numerical_diff_function",
    "numerical_diff_policy",
]

_Density = Callable[..., ArrayLike]
_WIDER_STEPS = 1e-5 * 3.0 ** np.arange(9)


def numerical_diff_function(
    function: Callable[[np.ndarray], ArrayLike], params: ArrayLike, eps: float = 1e-6
) -> np.ndarray:
    """Differentiates a function by central differences.

    Args:
        function: A function of one array, which receives float64 copies.
        params: Where to differentiate.
        eps: The step. If the function turns out to be too noisy for it, as anything that passes
            through float32 is, each element gets the step with the least error instead.

    Returns:
        The gradient, `(*params.shape, *result.shape)`.
    """
    eps = checks.number("eps", eps, above=0)
    point = np.array(checks.finite("params", params), np.float64)
    scale = np.maximum(1, abs(point))

    def value(index: tuple[int, ...] | EllipsisType, shift: float | np.ndarray) -> np.ndarray:
        moved = point.copy()
        moved[index] += shift
        with np.errstate(all="ignore"):  # a probe may leave the function's domain
            return checks.array("The function's value", function(moved)).astype(np.float64)

    def slope(index: tuple[int, ...], step: float) -> np.ndarray:
        return (value(index, step) - value(index, -step)) / (2 * step)

    # Over tiny steps a smooth float64 function is a parabola, and is not constant. The steps are
    # uneven because evenly spaced ones can round to a perfect line.
    direction = 5e-6 * scale * np.random.default_rng(0).uniform(0.5, 1, point.shape)
    places = np.sqrt(np.arange(8) / 7)
    line = checks.finite("The function's value", [value(..., t * direction) for t in places])
    size = abs(line[0]).max(initial=0)
    powers, rise = np.vander(places, 3), (line - line[0]).reshape(8, -1)
    noise = abs(rise - powers @ np.linalg.lstsq(powers, rise)[0]).max(initial=0)
    is_noisy = noise > 1e-11 * abs(line).max(initial=0) or (line == line[0]).all()

    gradient = np.zeros(point.shape + line[0].shape)
    for index in np.ndindex(point.shape):
        if not is_noisy:
            gradient[index] = slope(index, eps)
            continue
        steps = scale[index] * _WIDER_STEPS
        slopes = np.array([slope(index, step) for step in steps])
        # Rounding shrinks with a wider step; curvature, which the next step reveals, grows.
        curvature = abs(np.diff(slopes, axis=0)).reshape(len(steps) - 1, -1).max(axis=1) / 8
        errors = curvature + max(noise, 1e-7 * size) / steps[:-1]
        gradient[index] = slopes[np.nan_to_num(errors, nan=np.inf).argmin()]
    return checks.finite("The function near params", gradient)


def numerical_diff_policy(
    policy: _Density, state: Observation, action: ArrayLike, eps: float = 1e-6
) -> np.ndarray:
    """Differentiates the density `policy(state, action)` by central differences of `eps`.

    `policy` is one of symrl's stochastic policies, or has `get_weights` and `set_weights`.

    Returns:
        The gradient with respect to the flat parameters, as a vector.
    """
    if isinstance(policy, StochasticPolicy):
        inputs = dict(zip(policy.graph.inputs, policy.observation_format.row(state), strict=True))
        actions = policy.action_field.one(action)[None]

        def density(outputs: tf.Tensor) -> tf.Tensor:
            return tf.exp(policy.from_outputs(outputs).log_prob(actions))[0]

        function = _FlatFunction(policy.params, inputs, density)
        return numerical_diff_function(function.value, function.point[: policy.params.size], eps)
    return _diff_object(policy, "weights", lambda: policy(state, action), eps)


def numerical_diff_dist(dist: _Density, theta: ArrayLike, eps: float = 1e-6) -> np.ndarray:
    """Differentiates the density `dist(theta)` by central differences of `eps`.

    `dist` has `get_parameters` and `set_parameters`, as those in `symrl.search` do.

    Returns:
        The gradient with respect to the distribution's parameters, as a vector.
    """
    return _diff_object(dist, "parameters", lambda: dist(theta), eps)


def _diff_object(
    owner: object, noun: str, density: Callable[[], ArrayLike], eps: float
) -> np.ndarray:
    if not (callable(owner) and hasattr(owner, f"get_{noun}") and hasattr(owner, f"set_{noun}")):
        raise InvalidInputError(
            f"Expected something that gives a density when called, and has get_{noun} and "
            f"set_{noun}; got {owner!r:.80}."
        )
    write = getattr(owner, f"set_{noun}")
    original = np.array(getattr(owner, f"get_{noun}")())

    def at(values: np.ndarray) -> np.ndarray:
        write(values.astype(original.dtype) if original.dtype.kind == "f" else values)
        return np.squeeze(density())

    try:
        return numerical_diff_function(at, original, eps)
    finally:
        write(original)


@dataclass(frozen=True)
class GradientReport:
    """The result of `check_gradients`, which is true if all gradients pass.

    `errors` has the worst relative error of each parameter's and each input's gradient, by name.
    """

    errors: dict[str, float]
    tolerance: float

    @property
    def worst(self) -> str:
        """The name with the largest error."""
        return max(self.errors, key=self.errors.__getitem__)

    @property
    def failed(self) -> list[str]:
        """The names whose error is above the tolerance."""
        return [name for name, error in self.errors.items() if error > self.tolerance]

    def __bool__(self) -> bool:
        return not self.failed

    def __str__(self) -> str:
        width = max(map(len, self.errors))
        rows = [
            f"{name:{width}}  {error:.1e}  {'WRONG' if name in self.failed else 'ok'}"
            for name, error in self.errors.items()
        ]
        return "\n".join([*rows, f"worst: {self.worst}; tolerance {self.tolerance:g}"])


def check_gradients(
    target: Graph | Executor | Part,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    eps: float = 1e-6,
    tolerance: float | None = None,
    samples: int = 64,
    seed: int = 0,
) -> GradientReport:
    """Compares autodiff with central differences, on a random projection of the outputs.

    It changes nothing. For a stochastic policy the outputs include the log-probability and the
    entropy.

    Args:
        target: A graph, an executor or a part.
        inputs: Batches by name; by default random ones.
        eps: The step of the differences.
        tolerance: The largest relative error that passes; by default 1e-4, or 5e-2 if only float32
            is possible.
        samples: The most elements to check of each parameter and float input.
        seed: The seed of the random choices.

    Returns:
        A `GradientReport`.
    """
    if isinstance(target, Graph):
        target = Executor(target, seed=seed)
    if not isinstance(target, Executor | Part):
        raise InvalidInputError(
            f"Expected a Graph, an Executor, a policy or a critic; got {target!r:.80}."
        )
    samples, eps = checks.integer("samples", samples), checks.number("eps", eps, above=0)
    graph, generator = target.graph, np.random.default_rng(seed)
    executor = target.executor if isinstance(target, Part) else target
    inputs = _random_inputs(target, generator) if inputs is None else inputs
    batches = executor.checked_inputs(inputs)
    batches_by_name = dict(zip(graph.inputs, map(np.asarray, batches), strict=True))
    if isinstance(target, StochasticPolicy):  # a clone, to leave the policy's own draws alone
        actions = target.clone().step(target.observation_format.join(list(batches)))["action"]

    def projection(outputs: object) -> tf.Tensor:
        if isinstance(target, StochasticPolicy):
            distribution = target.from_outputs(outputs)
            outputs = outputs, distribution.log_prob(actions), distribution.entropy()
        weights = np.random.default_rng(seed)
        floats = [x for _, x in nests.leaves(outputs) if x.dtype.is_floating]
        return sum(tf.reduce_sum(x * weights.standard_normal(tuple(x.shape))) for x in floats)

    function = _FlatFunction(executor.params, batches_by_name, projection)
    if tolerance is None:
        tolerance = 1e-4 if function.is_precise else 5e-2
    automatic, errors = function.gradient(), {}
    for name, span in function.spans.items():
        chosen = span.start + generator.permutation(span.stop - span.start)[:samples]
        along = functools.partial(function.value, where=chosen)
        # A kink, such as a ReLU's, may lie within a step; it will not within a smaller one too.
        steps = [eps, eps / 7] if function.is_precise else [eps]
        start = function.point[chosen]
        numerical = np.array([numerical_diff_function(along, start, h) for h in steps])
        size = 1 + abs(float(function.value(function.point)))
        floor = (1e-5 if function.is_precise else 1e-2) * size
        scale = max(abs(numerical).max(), abs(automatic[chosen]).max(), floor)
        error = abs(numerical - automatic[chosen]).min(axis=0).max() / scale
        errors[name] = float(error) if np.isfinite(error) else np.inf
    return GradientReport(errors, checks.number("tolerance", tolerance, above=0))


def _random_inputs(
    target: Executor | Part, generator: np.random.Generator
) -> dict[str, np.ndarray]:
    inputs = {
        name: generator.standard_normal((4, *spec.shape[1:])) * spec.dtype.is_floating
        for name, spec in target.graph.inputs.items()
    }
    if isinstance(target, ObservingPart):
        inputs |= dict(zip(inputs, target.typical_observations(4), strict=False))
    return inputs


class _FlatFunction:
    """`head(graph outputs)` as a function of one vector: the parameters, then the float inputs."""

    def __init__(
        self, params: Parameters, inputs: dict[str, np.ndarray], head: Callable[[object], tf.Tensor]
    ) -> None:
        self._params, self._inputs, self._head = params, inputs, head
        arrays = {name: params[name] for name in params}
        arrays |= {name: x for name, x in inputs.items() if x.dtype.kind == "f"}
        if not arrays:
            raise InvalidInputError("The graph has no parameters or float inputs to check.")
        self._shapes = {name: x.shape for name, x in arrays.items()}
        ends = np.cumsum([x.size for x in arrays.values()]).tolist()
        self.spans = dict(zip(arrays, map(slice, [0, *ends], ends), strict=True))
        self.point = np.concatenate([x.ravel() for x in arrays.values()]).astype(np.float64)
        try:
            self._trace(np.float64)
        except (TypeError, ValueError):  # the network has float32 written into it
            self._trace(params.dtype)
        operations = self._call.concrete.graph.get_operations()
        types = {x.dtype for op in operations if op.type != "Const" for x in op.outputs}
        self.is_precise = not types & {tf.float32, tf.float16, tf.bfloat16}

    def value(self, values: np.ndarray, where: np.ndarray | None = None) -> np.ndarray:
        """The value with the first elements of the vector, or those at `where`, replaced."""
        point = self.point.copy()
        point[slice(len(values)) if where is None else where] = values
        (result,) = self._call([tf.constant(point, self._dtype)])
        return result.numpy()

    def gradient(self) -> np.ndarray:
        point = tf.constant(self.point, self._dtype)
        with tf.GradientTape() as tape:
            tape.watch(point)
            (value,) = self._compute(point)
        return np.asarray(tape.gradient(value, point, unconnected_gradients="zero"), np.float64)

    def _trace(self, dtype: DTypeLike) -> None:
        self._dtype = dtype
        self._call = DirectCall(self._compute, [tf.TensorSpec(self.point.shape, dtype)], jit=False)

    def _compute(self, point: tf.Tensor) -> list[tf.Tensor]:
        values = {k: tf.reshape(point[span], self._shapes[k]) for k, span in self.spans.items()}
        for name, cell in self._params.state_cells.items():
            dtype = self._dtype if cell.dtype.kind == "f" else cell.dtype
            values[name] = tf.constant(cell.array().astype(dtype))
        inputs = [values.pop(k) if k in values else tf.constant(x) for k, x in self._inputs.items()]
        return [self._head(self._params.graph.apply(values, inputs, dtype=self._dtype)[0])]
