"""Adds the status to a traced graph, through its calls, branches and loops."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager.context import context

from symrl.compiler.frontend.conditions.rules import Condition, condition_of
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.graphs.concrete import concrete_function

_BEGIN, _END, _STATUS = "symrl_only_if", "symrl_end_if", "symrl_status"
_INT, _BOOL = tf.int32.as_datatype_enum, tf.bool.as_datatype_enum
_LOOPS = ("While", "StatelessWhile")
_CALLS_AND_BRANCHES = (
    *("PartitionedCall", "StatefulPartitionedCall"),
    *("If", "StatelessIf", "Case", "StatelessCase"),
)
_numbers = itertools.count()  # TensorFlow knows functions by name, all over the process


@contextlib.contextmanager
def only_if(flag: tf.Tensor) -> Iterator[None]:
    """The conditions of the operations that are traced inside count only if `flag` is true."""
    tf.identity(flag, name=_BEGIN)
    yield
    tf.no_op(name=_END)


class CheckedGraph:
    """`definition` has the tensor `status`, unless nothing can fail. `messages` explain it."""

    def __init__(self, graph: tf.Graph) -> None:
        self.definition, self._graph = graph.as_graph_def(), graph
        self.messages: list[str] = []
        self._functions = {f.signature.name: f for f in self.definition.library.function}
        self._checked: dict[str, str] = {}
        self.status: str | None = None
        if self._can_fail(self.definition.node):
            self.status = self._status(_Body(self.definition.node, in_function=False))

    def _can_fail(self, nodes: MutableSequence[NodeDef]) -> bool:
        constant = _Body(nodes).constant
        return any(condition_of(x, constant) or self._calls_what_can_fail(x) for x in nodes)

    def _calls_what_can_fail(self, node: NodeDef) -> bool:
        if node.op not in (*_CALLS_AND_BRANCHES, *_LOOPS):
            return False
        return any(self._can_fail(self._functions[x.name].node_def) for x in _callees(node))

    def _status(self, body: "_Body", earlier: str | None = None) -> str:
        """Nodes are in the order of their tracing, which is the one in which eager code fails."""
        statuses, flags = [earlier] if earlier else [], []
        for node in list(body.nodes):
            name = node.name.rpartition("/")[2]
            if name.startswith(_BEGIN):
                flags.append(node.input[0])
            elif name.startswith(_END):
                flags.pop()
            elif status := self._status_of(node, body):
                for flag in flags:
                    status = body.select(flag, status, body.integer(0))
                statuses.append(status)
        first = statuses.pop() if statuses else body.integer(0)
        for status in reversed(statuses):
            first = body.select(body.is_zero(status), first, status)
        return first

    def _status_of(self, node: NodeDef, body: "_Body") -> str | None:
        if condition := condition_of(node, body.constant):
            return self._test(node, condition, body)
        if not self._calls_what_can_fail(node):
            return None
        if node.op in _LOOPS:
            self._carry_status(node, body)
        else:
            for callee in _callees(node):
                callee.name = self._with_status(callee.name)
        types = node.attr["T" if node.op in _LOOPS else "Tout"].list.type
        types.append(_INT)
        if "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
            node.attr["output_shapes"].list.shape.add()
        node.attr.pop("_output_shapes", None)
        node.ClearField("experimental_type")
        return body.output(node, len(types) - 1)

    def _test(self, node: NodeDef, condition: Condition, body: "_Body") -> str:
        declared = self._graph.op_def_for_type(node.op).input_arg
        types = [
            declared[i].type or node.attr[declared[i].type_attr].type for i in condition.operands
        ]
        settings = {k: v for k, v in node.attr.items() if k.endswith(("_mask", "_dims", "_policy"))}
        key = NodeDef(op=node.op, attr=settings).SerializeToString(deterministic=True)
        function = _traced(condition, key, tuple(types)).function_def
        if function.signature.name not in self._functions:
            self._add(function)
        holds = body.add(
            "StatefulPartitionedCall" if function.signature.is_stateful else "PartitionedCall",
            [node.input[i] for i in condition.operands],
            Tin=AttrValue(list={"type": types}),
            Tout=AttrValue(list={"type": [_BOOL]}),
            f=AttrValue(func={"name": function.signature.name}),
        )
        said = body.texts(node.input[1:]) if node.op == "Assert" else []
        said += [node.attr["message"].s.decode()] if "message" in node.attr else []
        self.messages.append(
            ": ".join([f"in {node.op} ({node.name}), {condition.cause}", *said[:4]])
        )
        _disarm(node)
        return body.select(holds, body.integer(0), body.integer(len(self.messages)))

    def _with_status(self, name: str) -> str:
        """The name of a copy of the function whose last output is its status."""
        if name not in self._checked:
            function = self._copy(name)
            _return(function, self._status(_Body(function.node_def)))
            self._checked[name] = function.signature.name
        return self._checked[name]

    def _carry_status(self, loop: NodeDef, outside: "_Body") -> None:
        """The status becomes a variable of the loop, and ends it: what follows may never end."""
        if self._can_fail(self._functions[loop.attr["cond"].func.name].node_def):
            raise UnsupportedError("the test of a loop can fail")
        loop.input.insert(len(loop.attr["T"].list.type), outside.integer(0))
        test, turn = (self._copy(loop.attr[key].func.name) for key in ("cond", "body"))
        for key, function in (("cond", test), ("body", turn)):
            function.signature.input_arg.add(name=f"{_STATUS}_before", type=_INT)
            function.attr.pop("_input_shapes", None)
            loop.attr[key].func.name = function.signature.name
        _return(turn, self._status(_Body(turn.node_def), f"{_STATUS}_before"))
        body, result = _Body(test.node_def), test.signature.output_arg[0].name
        both = [test.ret[result], body.is_zero(f"{_STATUS}_before")]
        test.ret[result] = body.add("LogicalAnd", both)

    def _copy(self, name: str) -> FunctionDef:
        function = FunctionDef()
        function.CopyFrom(self._functions[name])
        function.signature.name = f"{name}_checked_{next(_numbers)}"
        return self._add(function)

    def _add(self, function: FunctionDef) -> FunctionDef:
        self.definition.library.function.append(function)
        added = self._functions[function.signature.name] = self.definition.library.function[-1]
        return added


class _Body:
    """The nodes of a graph or of a function, which name their tensors in different ways."""

    def __init__(self, nodes: MutableSequence[NodeDef], in_function: bool = True) -> None:
        self.nodes, self._in_function = nodes, in_function
        self._constants = {node.name: node for node in nodes if node.op == "Const"}

    def constant(self, tensor: str) -> np.ndarray | None:
        node = self._constants.get(tensor.partition(":")[0])
        return None if node is None else tf.make_ndarray(node.attr["value"].tensor)

    def texts(self, tensors: Iterable[str]) -> list[str]:
        """The constant strings among them, but for the labels of values, which are not there."""
        values = [x.item() for x in map(self.constant, tensors) if x is not None and x.size == 1]
        texts = [x.decode(errors="replace").strip() for x in values if isinstance(x, bytes)]
        return [text.rstrip(":") for text in texts if text and not text.endswith("=")]

    def output(self, node: NodeDef, index: int = 0) -> str:
        name = "z" if node.op in ("Equal", "LogicalAnd") else "output"
        return f"{node.name}:{name}:{index}" if self._in_function else f"{node.name}:{index}"

    def add(self, kind: str, inputs: Sequence[str], **attributes: AttrValue) -> str:
        node = NodeDef(name=f"{_STATUS}_{len(self.nodes)}", op=kind, input=inputs, attr=attributes)
        self.nodes.append(node)
        return self.output(node)

    def integer(self, value: int) -> str:
        tensor = AttrValue(tensor=tf.make_tensor_proto(value, tf.int32))
        return self.add("Const", [], value=tensor, dtype=AttrValue(type=_INT))

    def is_zero(self, status: str) -> str:
        return self.add("Equal", [status, self.integer(0)], T=AttrValue(type=_INT))

    def select(self, flag: str, a: str, b: str) -> str:
        """On a scalar it is read as a branch, so what a skipped part would test is not computed."""
        return self.add("Select", [flag, a, b], T=AttrValue(type=_INT))


@functools.cache
def _traced(
    condition: Condition, settings: bytes, types: tuple[int, ...]
) -> "tf.types.experimental.ConcreteFunction":
    op = NodeDef.FromString(settings)

    def holds(*operands: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(tf.reshape(condition.holds(op, *operands), [-1]), 0)

    with tf.init_scope():
        specs = [tf.TensorSpec(None, tf.as_dtype(x)) for x in types]
        return concrete_function(holds, specs)


def _callees(node: NodeDef) -> list["tf.compat.v1.NameAttrList"]:
    keys = [key for key in ("f", "then_branch", "else_branch", "cond", "body") if key in node.attr]
    branches = node.attr["branches"].list.func if "branches" in node.attr else []
    return [*(node.attr[key].func for key in keys), *branches]


def _return(function: FunctionDef, status: str) -> None:
    function.signature.output_arg.add(name=_STATUS, type=_INT)
    function.ret[_STATUS] = status


def _disarm(node: NodeDef) -> None:
    """An operation that does nothing but check has handed its job to the status."""
    if node.op == "Assert":
        node.op = "NoOp"
        node.ClearField("input")
        node.ClearField("attr")
    elif node.op.startswith("CheckNumerics"):
        node.op = "Identity"
        del node.attr["message"]


class CheckedCall:
    """`function`, with the status as a last result, for graphs. It has to outlive them."""

    def __init__(
        self, function: Callable[..., Sequence[tf.Tensor]], specs: Sequence[tf.TensorSpec]
    ) -> None:
        self._traced = concrete_function(function, specs)
        checked = CheckedGraph(self._traced.graph)
        self._graph, self.messages = checked.definition, checked.messages
        self._status = checked.status or _Body(self._graph.node, in_function=False).integer(0)
        # Importing a graph does not make its functions known to what runs it.
        for one in self._graph.library.function:
            if not context().has_function(one.signature.name):
                context().add_function_def(one)
                weakref.finalize(self, context().remove_function, one.signature.name).atexit = False

    def __call__(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        traced = self._traced
        values = map(tf.identity, [*arguments, *traced.captured_inputs])
        given = {x.name: value for x, value in zip(traced.inputs, values, strict=True)}
        names = [*(x.name for x in traced.outputs), self._status]
        results = tf.graph_util.import_graph_def(self._graph, given, names)
        return [*map(tf.ensure_shape, results, [*(x.shape for x in traced.outputs), ()])]
