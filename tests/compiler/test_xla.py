import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import execute

from symrl.compiler.backends.calling import DirectCall
from symrl.compiler.runtime import process


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_direct_call_survives_a_change_of_tensorflows_private_entry(jit, is_changed, monkeypatch):
    offset, entry, calls = tf.Variable(10.0), execute.quick_execute, []

    def present(op_name, num_outputs, inputs, attrs, ctx, name=None):
        calls.append(op_name)
        return entry(op_name, num_outputs, inputs, attrs, ctx, name)

    monkeypatch.setattr(execute, "quick_execute", (lambda: None) if is_changed else present)
    specs = [tf.TensorSpec([2])] * 2
    call = DirectCall(lambda x, y: [x + offset, x * y], specs, jit=jit)
    results = call([tf.constant([1.0, 2.0]), tf.constant([3.0, 4.0])])
    np.testing.assert_array_equal(results, [[11, 12], [3, 8]])
    assert len(calls) == (0 if is_changed else 1)


def test_a_failing_operation_is_traced_to_its_line():
    def faulty_network(x):
        return [tf.debugging.check_numerics(x / x, "ratio")]

    call = DirectCall(faulty_network, [tf.TensorSpec([])], jit=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="in faulty_network"):
        call([tf.constant(0.0)])


@pytest.mark.parametrize("is_own", [False, True])
def test_only_the_owner_of_a_process_chooses_its_settings(is_own, tmp_path):
    code = f"""
import os, symrl.compiler.runtime.process
{"symrl.compiler.runtime.process.configure()" * is_own}
symrl.compile(lambda ctx, x: x + 1, backend="xla")(1.0)
print(os.environ.get("TF_ENABLE_ONEDNN_OPTS"))
"""
    variables = {name: x for name, x in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    variables["XLA_FLAGS"] = f"--xla_dump_to={tmp_path}"
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert printed.strip() == ("0" if is_own else "None")
    (options,) = tmp_path.glob("*_pure_*.debug_options")
    is_serial = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED" in options.read_text()
    assert is_serial == (is_own and process.has_scheduler_flag())
