"""A model as a C header, checked by compiling and running it."""

import hashlib
import re
import shutil
import subprocess
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from symrl.compiler.backends import c
from symrl.compiler.backends.numpy import NumpyFunction
from symrl.compiler.frontend import tf_ops
from symrl.compiler.frontend.tf_ops.operation import numpy_type
from symrl.compiler.ir import nodes as ir
from symrl.errors import InvalidInputError
from symrl.export.model import Arrays, Model

_MAX_CONSTANT_BYTES, _MAX_STACK_BYTES = 64 * 2**20, 4 * 2**20


def compiler() -> str | None:
    """One for this machine. $CC is passed over, since it often names one for the target."""
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)


def to_header(model: Model, scratch: Path, stem: str) -> bytes:
    """Its names come from `stem`. Nothing else in it is the user's text but the inputs' names."""
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    name = name if name[:1].isalpha() else f"{model.kind}_{name}".rstrip("_")
    is_policy = model.kind == "policy"
    entry = f"{name}_act" if is_policy else f"{name}_run"
    inputs = {x.name: ir.placeholder(x.shape, numpy_type(x.dtype)) for x in model.inputs}
    given = dict(zip((x.name for x in model.concrete.inputs), inputs.values(), strict=False))
    read = tf_ops.read(model.concrete, [*inputs.values()], given)
    found = tf.nest.pack_sequence_as(model.concrete.structured_outputs, read.outputs)
    outputs = {key: found[key] for key in model.outputs}
    program = ir.Program(read.inputs, [*outputs.values()])
    ending = "" if is_policy else "_"  # a name of the user's may be one of C's
    function = c.Function(program, entry, *([key + ending for key in x] for x in (inputs, outputs)))
    if function.constant_bytes > _MAX_CONSTANT_BYTES or function.stack_bytes > _MAX_STACK_BYTES:
        raise InvalidInputError(
            f"A header may have 64 MiB of weights and 4 MiB of stack, but this one needs "
            f"{function.constant_bytes:,} and {function.stack_bytes:,} bytes."
        )
    text = _header(model, name, function, inputs | outputs)

    if (cc := compiler()) is None:
        warnings.warn(
            "There is no C compiler (cc, gcc or clang), so the header was not run. Only the "
            "program that it spells out was checked against the original.",
            stacklevel=6,
        )
        run = NumpyFunction(program, 0).bind()
        model.check("C", lambda fed: dict(zip(outputs, run(*fed.values()), strict=True)))
    else:
        binary = _build(cc, scratch, text, entry, [*inputs.values()], program.outputs)
        model.check("C", lambda fed: _run(binary, fed, outputs))
    return text.encode()


def _header(model: Model, name: str, function: c.Function, arguments: Mapping[str, ir.Node]) -> str:
    macro, width = name.upper(), max(map(len, arguments))
    table = [
        f"  {key:{width}}  {'out' if key in model.outputs else 'in '}  {c.c_type(x.dtype)}"
        + "".join(f"[{size}]" for size in x.shape[x.shape[0] == 1 :] or [1])
        + f": {model.ports[key].meaning}".rstrip(": ")
        for key, x in arguments.items()
    ]
    comment = [
        f"A {model.kind}, exported by symrl. Include this file in C99 or C++, and link with -lm.",
        "",
        f"  {function.signature};",
        "",
        *table,
        "",
        "The arrays are flat, in row-major order, and the _SIZE macros count their elements.",
        "Normalisation and scaling are inside. For an input with NaN or infinity, floats come",
        "out as NaN, and integers as no valid value. -ffast-math erases that test.",
        *(["A bad index, a zero divisor or a failed assertion does the same."] * model.can_fail),
        "It uses no heap and no mutable global, so threads may call it at once.",
        "",
        f"Flash: {function.constant_bytes:,} bytes of constants and the code, "
        "in each file that calls it.",
        f"Stack: {function.stack_bytes:,} bytes of arrays, and what the compiler and libm add.",
    ]
    sizes = [f"#define {macro}_{key.upper()}_SIZE {x.size}" for key, x in arguments.items()]
    body = function.text
    # Another header of the same name must clash with this one, and not be skipped in silence.
    guard = f"{macro}_{hashlib.sha256(body.encode()).hexdigest()[:8].upper()}_H"
    sections = [
        "/*\n" + "\n".join(f" * {line}".rstrip() for line in comment) + "\n */",
        f"#ifndef {guard}\n#define {guard}",
        "#include <math.h>\n#include <stdint.h>",
        "\n".join(sizes),
        body,
        "#endif\n",
    ]
    return "\n\n".join(sections)


def _build(
    cc: str, scratch: Path, header: str, name: str, inputs: list[ir.Node], outputs: list[ir.Node]
) -> Path:
    """A program that reads the inputs from a file, and then writes the outputs to it."""
    arrays = {f"x{i}": x for i, x in enumerate([*inputs, *outputs])}
    names = [*arrays]
    steps = [f"static {c.c_type(x.dtype)} {key}[{x.size}];" for key, x in arrays.items()]
    steps += ['FILE *file = fopen(argv[argc - 1], "rb");']
    steps += [
        f"if (!fread({key}, sizeof {key}, 1, file)) return 1;" for key in names[: len(inputs)]
    ]
    steps += [f"{name}({', '.join(names)});", 'file = freopen(argv[argc - 1], "wb", file);']
    steps += [f"fwrite({key}, sizeof {key}, 1, file);" for key in names[len(inputs) :]]
    main = textwrap.indent("\n".join([*steps, "return fclose(file);"]), "    ")
    source = f"{header}\n#include <stdio.h>\nint main(int argc, char **argv) {{\n{main}\n}}\n"
    (scratch / "check.c").write_text(source)
    _call([cc, "-std=c99", "-O1", "check.c", "-o", "check", "-lm"], scratch)
    return scratch / "check"


def _run(binary: Path, inputs: Arrays, outputs: Mapping[str, ir.Node]) -> Arrays:
    file = binary.with_name("arrays")
    file.write_bytes(b"".join(x.tobytes() for x in inputs.values()))
    _call([str(binary), file.name], binary.parent)
    with file.open("rb") as stream:
        return {
            key: np.fromfile(stream, x.dtype, x.size).reshape(x.shape) for key, x in outputs.items()
        }


def _call(words: Sequence[str], folder: Path) -> None:
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InvalidInputError(
            f"The header is not written, since its check failed: {Path(words[0]).name} ended "
            f"with status {done.returncode}. {' '.join(done.stderr.split()):.400}"
        )
