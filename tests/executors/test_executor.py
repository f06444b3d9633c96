import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl import SGD, Updater
from symrl.executors import Executor
from symrl.graphs import Graph, dense, dropout

X = np.random.default_rng(0).normal(size=(4, 3))
LINEAR = Graph(lambda params, obs: dense(params, "out", obs, 2), {"obs": (3,)})
INTEGERS = Graph(lambda params, x: x, {"x": tf.TensorSpec([1], tf.int32)})


def test_backward_gives_the_gradients_that_were_asked_for():
    executor = Executor(LINEAR, grad_req={"obs": "write", "*_bias": "null"})
    top = np.arange(8.0).reshape(4, 2)
    executor.forward({"obs": X})
    grads = executor.backward(top)
    assert set(grads) == set(executor.grads) == {"obs", "out_weight"}
    np.testing.assert_allclose(grads["out_weight"], X.T @ top, rtol=1e-5)
    np.testing.assert_allclose(grads["obs"], top @ executor.params["out_weight"].T, rtol=1e-5)


@pytest.mark.parametrize(("request_", "total"), [("write", 4), ("add", 8)])
def test_write_replaces_and_add_accumulates(request_, total):
    executor = Executor(LINEAR, grad_req=request_)
    for _ in range(2):
        executor.forward({"obs": X})
        executor.backward()
    assert executor.grads["out_bias"].tolist() == [total, total]
    executor.zero_grads()
    assert executor.backward()["out_bias"].tolist() == [4, 4]


def test_backward_sees_the_dropout_mask_of_forward():
    executor = Executor(
        Graph(lambda p, x: dropout(p, x, 0.5), {"x": (50,)}), grad_req={"x": "write"}
    )
    ones = {"x": np.ones((3, 50))}
    first = executor.forward(ones, training=True)
    np.testing.assert_array_equal(executor.backward()["x"], first)
    assert set(first.ravel()) == {0, 2}
    assert (executor.forward(ones, training=True) != first).any()
    assert (executor.forward(ones) == 1).all()


def test_forward_backward_and_apply_work_inside_compile():
    one, other = Executor(LINEAR), Executor(LINEAR)

    def learn(executor, updater, x):
        executor.backward(executor.forward({"obs": x}, training=True))
        updater.apply(executor.grads, executor.params)

    updater = Updater(SGD(0.1))
    symrl.compile(lambda ctx, x: learn(one, updater, x))(X)
    learn(other, Updater(SGD(0.1)), X)
    np.testing.assert_allclose(one.params.get_flat(), other.params.get_flat(), atol=1e-6)
    assert one.grads == {}


def test_executors_share_parameters_and_reads_are_read_only():
    first = Executor(LINEAR, init={"*_weight": 0})
    second, single = Executor(LINEAR, params=first.params), first.single()
    before = first.params["out_bias"]
    assert single.forward({"obs": X[0]}).tolist() == [0, 0]
    first.params["out_bias"] = [1, 2]
    assert (
        second.forward({"obs": X})[0].tolist() == single.forward({"obs": X[0]}).tolist() == [1, 2]
    )
    assert before.tolist() == [0, 0]
    with pytest.raises(ValueError, match="read-only"):
        before[0] = 1


def test_state_is_outside_the_flat_vector_and_inside_sync():
    def network(params, x):
        total = params.state("total", ())
        params.set_state("total", total + tf.reduce_sum(x))
        return dense(params, "out", x, 1) + total

    graph = Graph(network, {"x": (1,)})
    source, target = Executor(graph), Executor(graph)
    source.forward({"x": [[1], [3]]}, training=True)
    source.backward()
    source.forward({"x": [[9]]})
    source.params.sync_to(target.params, 0.25)
    assert (source.params.size, source.params["total"], target.params["total"]) == (2, 4, 1)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda e: e.forward({"obs": X[0]}), r"shape \(batch, 3\), got \(3,\)"),
        (lambda e: e.forward({"ob": X}), "inputs"),
        (lambda e: e.forward({"obs": X * np.nan}), "finite"),
        (lambda e: e.forward({"obs": X[:0]}), "nonzero"),
        (lambda e: e.forward({"obs": "text"}), "numbers"),
        (lambda e: Executor(INTEGERS).forward({"x": [[1.9]]}), "int32 values"),
        (lambda e: e.backward(), "forward before"),
        (lambda e: (e.forward({"obs": X}), e.backward(np.ones((4, 1)))), "out_grads"),
        (lambda e: e.single().forward({"obs": X}), "shape"),
        (lambda e: e.params["out_wieght"], "Did you mean 'out_weight'"),
        (lambda e: e.params.__setitem__("out_weight", np.ones((2, 3))), r"\(in, out\)"),
        (lambda e: e.params.set_flat(np.ones(7)), r"\(8,\)"),
        (lambda e: e.params.set_flat(np.full(8, np.inf)), "finite"),
        (lambda e: Executor(LINEAR, grad_req="wirte"), "Did you mean 'write'"),
        (lambda e: Executor(LINEAR, grad_req={"fc*": "add"}), "matches none"),
        (lambda e: Executor(LINEAR, device="tpu"), "sees only"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(action, message):
    executor = Executor(LINEAR)
    before = executor.params.get_flat()
    with pytest.raises(symrl.SymrlError, match=message):
        action(executor)
    np.testing.assert_array_equal(executor.params.get_flat(), before)
