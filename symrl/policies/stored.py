"""A policy as a TensorFlow graph, so that a checkpoint can act without its network's code."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from symrl.errors import MissingCodeError
from symrl.experience.masks import Mask
from symrl.graphs import Scope
from symrl.policies.policy import Policy
from symrl.utils.spaces import EnvSpec
from symrl.utils.types import State

# A graph is a program. Operations without state only compute, except for the first of these;
# the second have state only for the sake of their bodies, which are looked at too.
_REACHING_OUT = ("ImmutableConst", "Abort", "MatchingFiles", "PyFunc", "Debug")
_HARMLESS = ("While", "If", "StatefulPartitionedCall", "Assert")


class StoredPolicy(Policy):
    """Acts and exports by what `Policy.frozen` gave. It has nothing to train."""

    def __init__(self, spec: EnvSpec, frozen: State, *, is_trusted: bool) -> None:
        self._frozen = frozen
        self._definition = tf.compat.v1.GraphDef.FromString(frozen["graph"].tobytes())
        nodes = [*self._definition.node]
        nodes += [node for body in self._definition.library.function for node in body.node_def]
        doubtful = set() if is_trusted else {node.op for node in nodes}.difference(_HARMLESS)
        for op in doubtful:
            if tf.Graph().op_def_for_type(op).is_stateful or any(x in op for x in _REACHING_OUT):
                raise MissingCodeError(
                    f"its policy uses {op}, which may do more than compute. If you trust it, pass "
                    "allow_import=True, or --allow-import on the command line."
                )
        self.mask_field = Mask(spec.action_space) if frozen.get("masked") else None
        super().__init__(spec, network=self._run, ignore=frozen.get("ignore", ()))

    def _encode(self, params: Scope, leaves: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return leaves

    def _compute(self, params: Scope, obs: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        if not (size := self._frozen.get("state_size")):
            return self._run(params, *obs, *inputs)

        def step(_: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            outputs = self._run(params, *obs, *inputs, state)
            return outputs, tf.ensure_shape(outputs.pop("next_state"), [None, size])

        return params.recur("stored", size, obs[0], step)

    def _run(self, params: Scope, *leaves: tf.Tensor) -> dict[str, tf.Tensor]:
        frozen = self._frozen
        inputs = [*leaves, *(tf.constant(np.array(value)) for value in frozen["values"])]
        outputs = tf.graph_util.import_graph_def(
            self._definition,
            input_map=dict(zip(frozen["inputs"], inputs, strict=True)),
            return_elements=list(frozen["outputs"].values()),
        )
        return dict(zip(frozen["outputs"], outputs, strict=True))

    def _greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs["action"]

    def _exported(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return outputs
