"""Ways to run a program of the IR on arrays, without the checks that a step makes."""

import ctypes
import mmap
import subprocess

import numpy as np
import pytest

from symrl.compiler import banks
from symrl.compiler.backends import c
from symrl.compiler.backends.native.linking import Module, Port
from symrl.compiler.backends.native.target import Target, host
from symrl.compiler.backends.numpy import NumpyFunction
from tests.runtimes import run_c

AARCH64 = Target.of("aarch64-unknown-linux-gnu", "generic", "+neon")

_DRIVER = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
int64_t run(void **table, int64_t steps, void *board);
int main(int count, char **sizes) {
    void **table = calloc(count, sizeof(void *));
    for (int i = 1; i < count; i++)
        fread(table[i - 1] = malloc(atol(sizes[i]) + 1), 1, atol(sizes[i]), stdin);
    run(table, 1, NULL);
    for (int i = 1; i < count; i++) fwrite(table[i - 1], 1, atol(sizes[i]), stdout);
}
"""


def prepared(program, inputs, target):
    """The module, the arrays of its table, and which of them are outputs."""
    arrays = [banks.allocate(x.shape, x.dtype) for x in (*program.inputs, *program.outputs)]
    for array, value in zip(arrays, inputs, strict=False):
        array[...] = value
    module = Module(program, [Port()] * len(arrays), target)
    return module, arrays + module.buffers, slice(len(inputs), len(arrays))


def natively(program, inputs, target=None):
    target = target or host()
    module, arrays, outputs = prepared(program, inputs, target)
    engine = target.load(module.text)
    table = np.array([array.ctypes.data for array in arrays])
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    kind(engine.get_function_address("run"))(table.ctypes.data, 1, None)
    return arrays[outputs]


def restricted(cpu, features):
    """As an older x86 processor would, or as the host where that cannot stand in for it."""

    def run(program, inputs):
        can = host().triple.startswith("x86_64") and {*features} <= {*host().features.split(",")}
        target = Target.of(host().triple, cpu, ",".join(features)) if can else host()
        return natively(program, inputs, target)

    return run


def guarded(at_end):
    """With each buffer against a page that cannot be touched, so that a stray access crashes."""

    def allocate(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
        memory.fill(0xFF)  # NaN, for what is read before it is written
        for start in (0, mmap.PAGESIZE + inside):
            page = ctypes.c_void_p(memory.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        start = mmap.PAGESIZE + (inside - size) * at_end
        return memory[start : start + size].view(dtype).reshape(shape)

    def run(program, inputs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(banks, "allocate", allocate)
            return natively(program, inputs)

    return run


def emulated(program, inputs, folder):
    module, arrays, outputs = prepared(program, inputs, AARCH64)
    (folder / "step.o").write_bytes(AARCH64.assemble(module.text))
    (folder / "driver.c").write_text(_DRIVER)
    link = ["aarch64-linux-gnu-gcc", "-w", "-static", "driver.c", "step.o", "-lm", "-o", "step"]
    subprocess.run(link, cwd=folder, check=True)
    command = ["qemu-aarch64", folder / "step", *(str(array.nbytes) for array in arrays)]
    memory = subprocess.check_output(command, input=b"".join(x.tobytes() for x in arrays))
    starts = np.cumsum([0, *(array.nbytes for array in arrays)])
    after = [np.ndarray(x.shape, x.dtype, memory, i) for x, i in zip(arrays, starts, strict=False)]
    return after[outputs]


def as_c(program, inputs):
    names = [
        [f"{side}{i}" for i in range(len(x))] for side, x in [("x", inputs), ("y", program.outputs)]
    ]
    text = "#include <math.h>\n#include <stdint.h>\n" + c.Function(program, "run", *names).text
    outputs = [np.empty((1, x.size), x.dtype) for x in program.outputs]
    run_c(text, "run", [x.reshape(1, -1) for x in inputs], outputs)
    return [x.reshape(node.shape) for x, node in zip(outputs, program.outputs, strict=True)]


MACHINES = {
    "c": as_c,
    "numpy": lambda program, inputs: NumpyFunction(program, 0).bind()(*inputs),
    "host, guarded behind": guarded(at_end=True),
    "host, guarded in front": guarded(at_end=False),
    "avx2": restricted("x86-64-v3", ["+avx2", "+fma"]),
    "128 bits": restricted("x86-64", ["+sse2"]),
}
