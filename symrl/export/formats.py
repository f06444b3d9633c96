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
from symrl.utils.types import State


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
        handlers: State = {
            "Erfc": (_erfc, []),
            "FloorDiv": (_floored, []),
            "FloorMod": (_floored, []),
            "OneHot": (_one_hot, []),
        }
        proto, _ = tf2onnx.convert.from_function(
            model.function, model.inputs, opset=17, custom_op_handlers=handlers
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


def _floored(graph: Any, node: Any, name: str, arguments: object) -> None:
    """tf2onnx's own round integers towards zero."""

    def add(kind: str, *inputs: str) -> str:
        return graph.make_node(kind, [*inputs]).output[0]

    (x, y), onnx = node.input, checks.optional_module("onnx", extra="onnx")
    if onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(x)).kind == "f":
        quotient = add("Floor", add("Div", x, y))
    else:
        quotient = add("Div", add("Sub", x, add("Mod", x, y)), y)
    inputs = [quotient] if node.type == "FloorDiv" else [x, add("Mul", quotient, y)]
    node.type = "Identity" if node.type == "FloorDiv" else "Sub"
    graph.replace_inputs(node, inputs)


def _one_hot(graph: Any, node: Any, name: str, arguments: object) -> None:
    """A negative index gives zeros, where ONNX would count it from the end."""
    wide = {"to": checks.optional_module("onnx", extra="onnx").TensorProto.INT64}
    index, depth = (graph.make_node("Cast", [x], wide).output[0] for x in node.input[:2])
    zero = graph.make_const(f"{name}_zero", np.array(0, np.int64)).output[0]
    is_negative = graph.make_node("Less", [index, zero]).output[0]
    index = graph.make_node("Where", [is_negative, depth, index]).output[0]
    graph.replace_input(node, node.input[0], index, 0)
    checks.optional_module("tf2onnx.onnx_opset.tensor", extra="onnx").OneHot.version_13(graph, node)


def _with_safe_softplus(model: Model) -> Model:
    """As relu(x) + softplus(-|x|), since LiteRT's log(1 + exp(x)) overflows from 89."""
    graph = model.concrete.graph.as_graph_def()
    nodes = [node for node in graph.node if node.op == "Softplus"]
    for node in nodes:
        sources = {"Relu": node.input[0], "Abs": node.input[0]}
        sources |= {"Neg": f"{node.name}/Abs", "Softplus": f"{node.name}/Neg"}
        for op, source in sources.items():
            graph.node.add(name=f"{node.name}/{op}", op=op, input=[source], attr=node.attr)
        node.op, node.input[:] = "AddV2", [f"{node.name}/Relu", f"{node.name}/Softplus"]
    return model.with_graph(graph) if nodes else model


def to_litert(model: Model, scratch: Path) -> bytes:
    runtime = checks.optional_module("ai_edge_litert.interpreter", extra="litert")
    # The converter keeps a signature's names only on this route.
    to_saved_model(_with_safe_softplus(model), scratch)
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
