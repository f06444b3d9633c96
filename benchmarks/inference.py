"""An exported 64-64 policy: its C header against ONNX Runtime and LiteRT, and on a Cortex-M4.

Each runtime makes one action for one call from Python, on one thread. The header and LiteRT have
their arrays beforehand; ONNX Runtime is tried both ways. The Cortex-M4 needs Debian's
gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import timeit
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import symrl

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/pendulum.c"
ENTRY = '#include "pendulum.h"\nvoid act(const float *x, float *y) { pendulum_act(x, y); }\n'
CORTEX_M4 = "arm-none-eabi-gcc -std=c99 -Os -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -I."
# The top of the stack and the reset handler, which switches the floating-point unit on.
VECTORS = """
void _start(void);
static void reset(void) { *(volatile unsigned *)0xE000ED88 |= 15u << 20; _start(); }
__attribute__((section(".vectors"))) void *const vectors[] = {(void *)0x20400000, reset};
"""


def shell(command, *more):
    return subprocess.check_output([*command.split(), *more], text=True)


def header(flags, obs, action):
    shell(f"cc -std=c99 {flags} -shared -fPIC entry.c -lm -o", name := f"./{flags}.so")
    pointers = (ctypes.c_void_p(x.ctypes.data) for x in (obs, action))
    return functools.partial(ctypes.PyDLL(name).act, *pointers), lambda: action


def onnx(is_bound, obs, action):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("pendulum.onnx", options)
    if not is_bound:
        run = functools.partial(session.run, ["action"], {"observation": obs})
        return run, lambda: run()[0]
    binding = session.io_binding()
    binding.bind_cpu_input("observation", obs)
    binding.bind_ortvalue_output("action", onnxruntime.OrtValue.ortvalue_from_numpy(action))
    return functools.partial(session.run_with_iobinding, binding), lambda: action


def litert(obs, action):
    model = Interpreter("pendulum.tflite", num_threads=1)
    model.allocate_tensors()
    model.set_tensor(model.get_input_details()[0]["index"], obs)
    return model.invoke, lambda: model.get_tensor(model.get_output_details()[0]["index"])


def race(agent, rounds=15, calls=10_000):
    obs = np.float32([[0.99, 0.14, -0.5]])
    makers = {f"C, {x}": functools.partial(header, x) for x in ("-O2", "-O3 -march=native")}
    makers |= {"ONNX Runtime" + ", bound" * x: functools.partial(onnx, x) for x in (False, True)}
    makers |= {"LiteRT": litert}
    runs = {name: make(obs, np.zeros((1, 1), np.float32)) for name, make in makers.items()}
    seconds = np.array(
        [[timeit.timeit(run, number=calls) for run, _ in runs.values()] for _ in range(rounds)]
    )
    for (name, (_, result)), own in zip(runs.items(), seconds.T, strict=True):
        np.testing.assert_allclose(result(), agent.predict(obs), atol=1e-5)
        low, ratio, high = np.quantile(seconds[:, 2:].min(axis=1) / own, [0, 0.5, 1])
        micros = np.median(own) / calls * 1e6
        print(f"{name:21} {micros:5.2f} µs, {ratio:.2f}x ({low:.2f}-{high:.2f}) the better runtime")


def cortex_m4():
    shell(f"{CORTEX_M4} -fstack-usage -c entry.c")
    shell(f"{CORTEX_M4} entry.o -nostartfiles -Wl,-e,act,--gc-sections -lm -o alone")
    print("Cortex-M4, without and with libm:", shell("arm-none-eabi-size entry.o alone"), sep="\n")
    print("Stack:", Path("entry.su").read_text())
    Path("vectors.c").write_text(VECTORS)
    link = "vectors.c --specs=rdimon.specs -Wl,--section-start=.vectors=0 -lm -o balance"
    shell(CORTEX_M4, EXAMPLE, *link.split())
    print(shell("qemu-system-arm -M mps2-an386 -display none -semihosting -kernel balance"))


def main():
    agent = symrl.SAC("Pendulum-v1", hidden=(64, 64)).train(15_000, progress=False)
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        for ending in ("h", "onnx", "tflite"):
            agent.export(f"pendulum.{ending}", batch=1, outputs=["action"])
        Path("entry.c").write_text(ENTRY)
        race(agent)
        if all(map(shutil.which, ("arm-none-eabi-gcc", "qemu-system-arm"))):
            cortex_m4()
        else:
            print("The Cortex-M4 is left out: its compiler or its emulator is missing.")


if __name__ == "__main__":
    main()
