"""Keeps a cloned policy while the agent's critics are still worthless."""

import contextlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from symrl.agents.base.batches import Batch, take
from symrl.agents.base.cloning import cloning_loss
from symrl.compiler.frontend import recording
from symrl.errors import CheckpointError
from symrl.parts.part import gradients
from symrl.policies import Policy
from symrl.updaters import Updater
from symrl.utils import checks, nests
from symrl.utils.seeds import generator_from
from symrl.utils.types import State

# Every checkpoint holds the kept rows for as long as they guide.
_MAX_ROWS, _MAX_BYTES = 50_000, 32 * 2**20
_TOLERANCE = 0.02  # half-way through; in squared half ranges, or in nats


class CloningRegularizer:
    """Blends each update of the policy with a step of cloning.

    That step's share is loss / (loss + tolerance), so it pulls harder the further the policy has
    strayed. The tolerance grows from 0 to infinity over `duration` updates.

    It blends steps and not losses. So it needs to know nothing of the algorithm, and since each
    side has moments of its own, the unit of reward does not decide which of them wins.
    """

    def __init__(self, policy: Policy, duration: int, seed: int) -> None:
        self._policy, self._duration = policy, duration
        self._generator = np.random.default_rng(seed)
        self._data: Batch | None = None
        self._updater: Updater | None = None
        self._done = 0
        self.has_begun = False

    @property
    def remaining(self) -> int:
        """The updates that it has yet to guide."""
        return 0 if self._data is None else self._duration - self._done

    def require_no_tracing(self) -> None:
        recording.fixed(self, "_data")
        if self._data is not None:
            recording.on_host("demonstrations still guide its updates")

    def begin(self, data: Batch) -> None:
        if not self._duration:
            return
        size = len(data["action"])
        row_bytes = sum(leaf.nbytes for _, leaf in nests.leaves(data)) // size
        kept = max(1, min(_MAX_ROWS, _MAX_BYTES // row_bytes))
        self._data = take(data, self._generator.permutation(size)[:kept])
        self._done, self.has_begun = 0, True
        self._own_updater().reset()

    def sample(self, shape: tuple[int, int]) -> Batch | None:
        """What `blend` needs for `(blocks, batch_size)`; None once there is nothing to blend."""
        if (data := self._data) is None:
            return None
        done = self._done + np.arange(shape[0])
        tolerance = _TOLERANCE * (done / (self._duration - done)) ** 2
        rows = self._generator.random(shape) * len(data["action"])
        self._done += shape[0]
        if not self.remaining:
            self._data = None
        return take(data, rows.astype(np.intp)) | {"tolerance": tolerance}

    def blank(self, shape: tuple[int, int]) -> Batch | None:
        """Like a sample, to compile against."""
        if self._data is None:
            return None
        return take(self._data, np.zeros(shape, np.intp)) | {"tolerance": np.zeros(shape[0])}

    def blend(self, update: Callable[[], Batch], shown: Batch) -> Batch:
        """Runs `update` in a compiled step, and gives its metrics with the `cloning_loss`."""
        policy, updater = self._policy, self._own_updater()
        params, weights = policy.params, policy.params.flat_cell
        before = weights.get()
        averages = {k: params[k] for k in params.own_state() if params[k].dtype.is_floating}
        metrics = update()
        learned = weights.get()

        weights.set(before)
        loss, (gradient,), _ = gradients(
            lambda: cloning_loss(policy, shown), (policy,), training=False
        )
        updater.apply(policy.executor.requested(params.named(gradient)), params)
        cloned = weights.get()

        share = loss / tf.maximum(loss + shown["tolerance"], 1e-12)
        weights.set(updater.constrained(learned + share * (cloned - learned)))
        for name, held in averages.items():  # batch norm's, which a young replay would drag away
            params[name] += tf.cast(share, held.dtype) * (held - params[name])
        return metrics | {"cloning_loss": loss}

    def get_state(self) -> State:
        if self._data is None:
            return {"has_begun": self.has_begun, "done": None}
        return {
            "has_begun": True,
            "done": self._done,
            "obs": [*self._policy.observation_format.split(self._data["obs"])],
            "others": {name: x for name, x in self._data.items() if name != "obs"},
            "generator": self._generator.bit_generator.state,
            "updater": self._own_updater().get_state() | {"learning_rates": []},
        }

    def set_state(self, state: State) -> None:
        self.has_begun, self._data = bool(state["has_begun"]), None
        done = self._duration if state["done"] is None else state["done"]
        self._done = checks.integer("done", done, at_least=0)
        if self._done < self._duration:
            obs = self._policy.observation_format.join(state["obs"])
            self._data = nests.apply(np.array, {"obs": obs} | state["others"])
            self._generator = generator_from(state["generator"])
            with contextlib.suppress(CheckpointError):  # loaded with another optimiser
                self._own_updater().set_state(state["updater"])

    def _own_updater(self) -> Updater:
        """With the policy's rates, constraints and frozen layers."""
        if self._updater is None:
            assert self._policy.updater is not None
            weights = self._policy.get_parameters_flat()
            self._updater = self._policy.updater.clone()
            self._updater.bind(self._policy.params)
            self._policy.set_parameters_flat(weights)  # constraints would round them anew
        return self._updater
