"""The inputs of a part's export, and how they reach its graph."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from symrl.executors.exporting import Tensors, input_names
from symrl.experience.masks import MASK
from symrl.export.model import Port, port_names
from symrl.graphs import Graph
from symrl.parts.view import View

_MEANINGS = {MASK: "1 for each choice that is allowed, and else 0"}


class ModelInputs:
    """The leaves that the part sees and the graph's other inputs, each with a `typical` batch.

    A mask within the observation is one input for both.
    """

    def __init__(self, graph: Graph, view: View, typical: Sequence[np.ndarray]) -> None:
        format, count = view.format, len(view.whole.paths)
        self._specs = [*graph.inputs.values()]
        further = dict([*enumerate(graph.inputs)][count:])
        paths = [
            x if x == (MASK,) and MASK in further.values() else ("observation", *x)
            for x in format.paths
        ]
        seen = port_names(paths)
        self._names = dict(
            zip(
                [*view.seen, *further],
                seen + input_names(further.values(), {*seen} - {MASK}),
                strict=True,
            )
        )
        self.examples: dict[str, np.ndarray] = {}
        self.ports: dict[str, Port] = {}
        for place, name in self._names.items():
            like = self.examples.get(name, typical[place])
            self.examples[name] = typical[place].astype(like.dtype).reshape(like.shape)
            self.ports[name] = Port(_MEANINGS.get(name, ""), {"key": None})
        for name, path, field in zip(seen, format.paths, format.fields, strict=True):
            meaning = _MEANINGS.get(name, "raw, as the environment gives it")
            self.ports[name] = Port(meaning, {"key": [*path], "space": str(field.space)})

    def feed(self, inputs: Tensors) -> list[tf.Tensor]:
        def fed(place: int, spec: tf.TensorSpec) -> tf.Tensor:
            if place not in self._names:  # no output depends on it
                rows = tf.shape(next(iter(inputs.values())))[0]
                return tf.zeros([rows, *spec.shape[1:]], spec.dtype)
            x = inputs[self._names[place]]
            return x if x.shape[1:] == spec.shape[1:] else tf.reshape(x, [-1, *spec.shape[1:]])

        return [fed(*each) for each in enumerate(self._specs)]
