"""Converts a model to each format, and runs the result in that format's own runtime."""

import contextlib
import io
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from symrl.export.model import Model
from symrl.utils import checks


def to_saved_model(model: Model, directory: Path) -> None:
    module = tf.Module()
    module.serve = model.function
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(directory), {"serving_default": model.concrete}, options)
    loaded = tf.saved_model.load(str(directory))
    run = loaded.signatures["serving_default"]
    model.check("SavedModel", lambda fed: run(**tf.nest.map_structure(tf.constant, fed)))


def to_onnx(model: Model, scratch: Path) -> bytes:
    runtime = checks.optional_module("onnxruntime", extra="onnx")
    tf2onnx = checks.optional_module("tf2onnx", extra="onnx")
    with _quiet():
        proto, _ = tf2onnx.convert.from_function(
            model.function, model.inputs, opset=17, custom_op_handlers={"Erfc": (_erfc, [])}
        )
    content = proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    model.check("ONNX", lambda fed: dict(zip(names, session.run(names, fed), strict=True)))
    return content


def _erfc(graph: Any, node: Any, name: str, arguments: object) -> None:
    """1 - erf(x), for GELU."""
    one = graph.make_const(f"{name}_one", np.array(1, np.float32))
    erf = graph.make_node("Erf", [node.input[0]])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def to_litert(model: Model, scratch: Path) -> bytes:
    runtime = checks.optional_module("ai_edge_litert.interpreter", extra="litert")
    to_saved_model(model, scratch)  # the converter keeps a signature's names only on this route
    with _quiet():
        converter = tf.lite.TFLiteConverter.from_saved_model(str(scratch))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        content = converter.convert()
        run = runtime.Interpreter(model_content=content).get_signature_runner("serving_default")
        model.check("LiteRT", lambda fed: run(**fed))
    return content


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the converters' chatter, some of which C++ writes straight to standard error."""
    sys.stderr.flush()
    kept, disabled = os.dup(2), logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with tempfile.TemporaryFile() as sink, contextlib.redirect_stdout(io.StringIO()):
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        logging.disable(disabled)
        os.dup2(kept, 2)
        os.close(kept)
