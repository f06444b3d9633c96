"""Runs an export in its own runtime, knowing only its JSON description."""

import functools
import io
import json
import operator
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

FORMATS = ["savedmodel", "onnx", "litert", "c"]
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}


def describe(path):
    return json.loads(
        (path / "description.json" if path.is_dir() else Path(f"{path}.json")).read_text()
    )


def run_export(path, format, obs, mask=None, state=None, **further):
    further |= {"action_mask": mask, "state": state}
    inputs = {
        name: np.asarray(
            further[name]
            if entry["key"] is None
            else functools.reduce(operator.getitem, entry["key"], obs),
            entry["dtype"],
        )
        for name, entry in describe(path)["inputs"].items()
    }
    if format == "c":
        return run_header(path, inputs)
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


def run_header(path, inputs):
    outputs = describe(path)["outputs"]
    batch = next(iter(outputs.values()))["shape"][0]
    calls = [x.reshape(len(x) // batch, -1) for x in inputs.values()]
    results = [np.empty((len(calls[0]), *x["shape"]), x["dtype"]) for x in outputs.values()]
    name = re.search(r"void (\w+)\(", text := path.read_text())[1]
    run_c(text, name, calls, results)
    return {name: np.concatenate(x) for name, x in zip(outputs, results, strict=True)}


def run_c(text, name, inputs, outputs):
    """Calls the function for each row, under the sanitisers, and fills the rows of `outputs`."""
    arrays = {f"x{i}": x for i, x in enumerate([*inputs, *outputs])}
    names = [*arrays]
    declarations = [
        f"static {C_TYPES.get(x.dtype.name, f'{x.dtype}_t')} {key}[{x[0].size}];"
        for key, x in arrays.items()
    ]
    reads = " && ".join(f"fread({x}, sizeof {x}, 1, stdin)" for x in names[: len(inputs)])
    writes = " ".join(f"fwrite({x}, sizeof {x}, 1, stdout);" for x in names[len(inputs) :])
    main = f"int main(void) {{ while ({reads}) {{ {name}({', '.join(names)}); {writes} }} }}"
    source = "\n".join([text, "#include <stdio.h>", *declarations, main]).encode()
    sanitizers = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-std=c99", *STRICT, *sanitizers, "-xc", "-", "-o", "run", "-lm"]
        subprocess.run(command, input=source, cwd=folder, check=True)
        given = b"".join(x.tobytes() for row in zip(*inputs, strict=True) for x in row)
        written = io.BytesIO(subprocess.check_output(f"{folder}/run", input=given))
    for row in zip(*outputs, strict=True):
        for x in row:
            assert written.readinto(x) == x.nbytes
