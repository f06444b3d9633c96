import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import execute

from symrl.compiler.backends import xla
from symrl.compiler.backends.calling import DirectCall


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


@pytest.mark.stacks
def test_a_failing_operation_is_traced_to_its_line():
    def faulty_network(x):
        return [tf.debugging.check_numerics(x / x, "ratio")]

    call = DirectCall(faulty_network, [tf.TensorSpec([])], jit=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="in faulty_network"):
        call([tf.constant(0.0)])


@pytest.mark.skipif(
    not tf.__version__.startswith(xla._RELEASES_WITH_SCHEDULER_FLAG),
    reason="this TensorFlow is not known to have the flag",
)
def test_xla_gets_the_serial_schedule_beside_the_users_flags_and_the_variable_is_restored(tmp_path):
    step = "symrl.compile(lambda ctx, x: x + 1, backend='xla')"
    code = f"import os, symrl; {step}(1.0); print(os.environ['XLA_FLAGS'])"
    flags = "--xla_dump_to=dump"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"XLA_FLAGS": flags}, cwd=tmp_path, text=True
    )
    assert printed.strip() == flags
    (options,) = tmp_path.glob("dump/*_pure_*.debug_options")
    assert "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED" in options.read_text()
