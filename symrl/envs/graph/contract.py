"""Holds what a graph environment returns to its spaces, while it is traced and as it runs."""

import contextlib
import pickle
import random
import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from symrl.compiler.frontend.staging import Stage
from symrl.errors import InvalidInputError
from symrl.utils import nests
from symrl.utils.fields import Field
from symrl.utils.spaces import ObservationFormat

Tensors = dict[str, tf.Tensor]
_STATEFUL_DRAW = re.compile("Random|Rng|Multinomial|(Parameterized)?TruncatedNormal")


class Contract:
    """Its methods name what is wrong, and return tensors of the right dtypes with `count` rows."""

    def __init__(self, name: str, format: ObservationFormat, count: int) -> None:
        self._name, self._format, self._count = name, format, count

    def rows(self, what: str, value: object, shape: tuple[int, ...] | None = None) -> tf.Tensor:
        try:
            tensor = tf.convert_to_tensor(value)
        except (TypeError, ValueError):
            raise self._error(f"{what} must be a tensor, got {value!r:.80}") from None
        wanted = (self._count, *(tensor.shape[1:] if shape is None else shape))
        if shape == () and tensor.shape == ():  # one number for all, such as a constant reward
            tensor = tf.broadcast_to(tensor, wanted)
        if tuple(tensor.shape) != wanted or None in wanted or tensor.dtype == tf.string:
            shown = ", ".join(map(str, ("n", *wanted[1:])))
            raise self._error(
                f"{what} must have shape ({shown}), but for n = {self._count} has {tensor.shape}"
            )
        return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor

    def state(self, method: str, state: object, like: Tensors | None = None) -> Tensors:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise self._error(f"{method} must give a dict of tensors by name, got {state!r:.80}")
        if like is not None and state.keys() != like.keys():
            raise self._error(
                f"{method} gives the keys {sorted(state)}, but initial {sorted(like)}"
            )
        checked = {}
        for key in sorted(state):
            shape = None if like is None else tuple(like[key].shape[1:])
            checked[key] = x = self.rows(f"{method}'s state {key!r}", state[key], shape)
            if like is not None and x.dtype != like[key].dtype:
                kinds = f"{x.dtype.name}, but in initial {like[key].dtype.name}"
                raise self._error(f"{method}'s state {key!r} is {kinds}")
        return checked

    def observation(self, obs: object) -> Tensors:
        leaves = {}
        for field, leaf in zip(self._format.fields, self._format.split(obs), strict=True):
            leaf = self.rows(field.name, leaf, field.shape)
            if leaf.dtype.is_floating and not field.is_float:
                raise self._error(
                    f"{field.name} must be whole numbers in {field.space}, got floats"
                )
            leaves[field.name] = tf.cast(leaf, tf.float32 if field.is_float else tf.int64)
        return leaves

    def outcome(self, method: str, result: object, before: int) -> tuple[Tensors, Tensors]:
        """`reward` and `terminated`, and the infos, which follow `before` other results."""
        if not isinstance(result, tuple) or len(result) - before not in (2, 3):
            names = "state, " * before + "reward, terminated"
            raise self._error(f"{method} must return ({names}), and may add a dict of infos")
        values: list[object] = [*result[before:], {}]
        reward, terminated, infos = values[:3]
        if (terminated := self.rows("terminated", terminated, ())).dtype != tf.bool:
            raise self._error(f"terminated must be bool, got {terminated.dtype.name}")
        if not isinstance(infos, Mapping):
            raise self._error(f"{method}'s fourth result must be a dict of infos; symrl truncates")
        reward = tf.cast(self.rows("reward", reward, ()), tf.float32)
        told = {
            nests.label(path): self.rows(f"info {nests.label(path)!r}", x)
            for path, x in nests.leaves(infos)
        }
        return {"reward": reward, "terminated": terminated}, told

    def screened(
        self, groups: dict[str, Tensors]
    ) -> tuple[dict[str, Tensors], tf.Tensor, list[str]]:
        """Without NaN; for each row, 0 or the number of its first fault; and what each means."""
        fields = {field.name: field for field in self._format.fields}
        faults, messages = tf.zeros(self._count, tf.int32), []
        clean: dict[str, Tensors] = {group: dict(tensors) for group, tensors in groups.items()}
        for group, name, x in (
            (g, k, x) for g, tensors in groups.items() for k, x in tensors.items()
        ):
            label = f"{group} {name!r}" if group in ("state", "info") else name
            if x.dtype.is_floating:
                is_sound = tf.math.is_finite(x)
                clean[group][name] = tf.where(is_sound, x, 0.0)
                messages.append(f"{label} must be finite, but holds NaN or infinity")
            elif group == "obs":
                low, high = _range_of(fields[name])
                is_sound = (x >= low) & (x <= high)
                messages.append(f"{label} must lie in {fields[name].space}")
            else:
                continue
            is_sound = tf.reduce_all(tf.reshape(is_sound, [self._count, -1]), axis=1)
            faults = tf.where((faults == 0) & ~is_sound, len(messages), faults)
        return clean, faults, messages

    def traced(self, function: Callable[[], object], *, twice: bool) -> object:
        """The specs of its results. Refuses randomness that is not seeded and saved."""
        before = _global_generators()
        with self._tracing():
            first, *others = (Stage(function, [], np.float32) for _ in range(1 + twice))
        graph = first.traced.graph
        is_random = any(_STATEFUL_DRAW.match(op.type) for op in graph.get_operations())
        is_random |= twice and before != _global_generators()
        if is_random or any(_constants(other) != _constants(first) for other in others):
            raise self._error(
                "it draws from tf.random, NumPy or Python, whose numbers would not be seeded and "
                "fresh at each step. Draw with ctx.uniform or ctx.normal"
            )
        return first.outputs

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OperatorNotAllowedInGraphError as error:
            raise self._error(
                "Python cannot decide on a tensor, as in `if`, `and`, `or`, min() or a loop over "
                "it. Use tf.where, & and |"
            ) from error
        except NotImplementedError as error:
            if "symbolic" not in str(error).lower():
                raise
            raise self._error(
                "NumPy cannot compute with a tensor. Use tf.sin for np.sin, and so on"
            ) from error

    def _error(self, text: str) -> InvalidInputError:
        return InvalidInputError(f"{self._name}: {text}.")


def _range_of(field: Field) -> tuple[np.ndarray, np.ndarray]:
    if field.counts is None:
        limits = np.iinfo(np.int64 if field.dtype == np.uint64 else field.dtype)
        return np.array(limits.min, np.int64), np.array(limits.max, np.int64)
    return field.start.reshape(field.shape), (field.start + field.counts - 1).reshape(field.shape)


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002


def _constants(stage: Stage) -> list[bytes]:
    operations = (op for op in stage.traced.graph.get_operations() if op.type == "Const")
    return [op.get_attr("value").SerializeToString() for op in operations]
