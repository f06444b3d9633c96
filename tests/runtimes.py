"""Runs an export in its own runtime, knowing only its JSON description."""

import functools
import json
import operator
from pathlib import Path

import numpy as np

FORMATS = ["savedmodel", "onnx", "litert"]


def describe(path):
    return json.loads(
        (path / "description.json" if path.is_dir() else Path(f"{path}.json")).read_text()
    )


def run_export(path, format, obs, mask=None, state=None):
    further = {"action_mask": mask, "state": state}
    inputs = {
        name: np.asarray(
            further[name]
            if entry["key"] is None
            else functools.reduce(operator.getitem, entry["key"], obs),
            entry["dtype"],
        )
        for name, entry in describe(path)["inputs"].items()
    }
    if format == "onnx":
        import onnxruntime

        names = list(describe(path)["outputs"])
        return dict(zip(names, onnxruntime.InferenceSession(path).run(names, inputs), strict=True))
    if format == "litert":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(model_path=str(path)).get_signature_runner("serving_default")(**inputs)
    import tensorflow as tf

    model = tf.saved_model.load(str(path))
    outputs = model.signatures["serving_default"](**{k: tf.constant(x) for k, x in inputs.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}
