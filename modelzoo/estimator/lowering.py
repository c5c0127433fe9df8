"""From a TensorFlow graph to the device's `Graph`, and the rules that only an estimator has."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph, Node, Source, Value
from modelzoo.device.emulator.ops import kind_of
from modelzoo.estimator.building import Built, ancestors, ops_of
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.spec import ModeKeys

_LIBRARIES = ("/tensorflow/", "/keras/", f"{Path(__file__).parent}/", "/contextlib.py", "/optree/")
# A compiler that knows every shape works these out itself.
_ABOUT_SHAPES = ("Const", "Shape", "ShapeN", "Size", "Rank", "NoOp", "Assert", "VarHandleOp", "ReadVariableOp")


def source_of(op: Any) -> Source:
    """A gradient's op takes the place of the op that it differentiates."""
    op = op._original_op or op
    frames = [frame for frame in op.traceback if not any(part in frame.filename for part in _LIBRARIES)]
    scope = op.name.split("/")[:-1]
    return Source(".".join(scope[:1]), *((frames[-1].filename, frames[-1].lineno) if frames else ()))


def _defined_at(function: Callable[..., Any]) -> Source:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return Source("", code.co_filename, code.co_firstlineno) if code else Source()


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(1 if size is None else size for size in tensor.shape) if tensor.shape.rank else ()


def _flops(op: Any) -> int:
    if op.type.startswith(("MatMul", "BatchMatMul")):
        transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return 2 * math.prod(_shape(op.outputs[0])) * (_shape(op.inputs[0]) or (1, 1))[-2 if transposed else -1]
    if op.type.startswith("Conv2D"):
        kernel = op.outputs[0] if op.type.endswith("Filter") else op.inputs[1]
        result = op.outputs[0] if op.type == "Conv2D" else op.inputs[2]
        return 2 * math.prod(_shape(result)) * math.prod(_shape(kernel)[:3])
    if op.type == "Einsum":
        sizes: dict[str, int] = {}
        for term, tensor in zip(op.get_attr("equation").decode().split("->")[0].split(","), op.inputs, strict=True):
            head, _, tail = term.partition("...")
            shape = _shape(tensor)
            middle = math.prod(shape[len(head) : len(shape) - len(tail)])
            sizes |= dict(zip(head, shape, strict=False)) | dict(zip(tail[::-1], shape[::-1], strict=False))
            sizes["."] = max(middle, sizes.get(".", 1))
        return 2 * math.prod(sizes.values())
    return 0


def lower(built: Built, mode: str) -> tuple[Graph, float]:
    """The forward and backward pass; and the optimizer, which runs beside the weights, as its state for each weight."""
    graph, index, spec = Graph(), {}, built.spec
    results = [
        tensor
        for tensor in tf.nest.flatten(spec.predictions if mode == ModeKeys.PREDICT else spec.loss)
        if tf.is_tensor(tensor)
    ]
    forward = ancestors(ops_of(results), stop=ops_of(built.batch))

    def add(tensor: Any, like: Any = None, storage: int | None = None) -> int:
        like, number = tensor if like is None else like, len(graph.values)
        graph.values.append(Value(_shape(like), like.dtype.base_dtype.name, (), number if storage is None else storage))
        index[tensor.ref()] = number
        return number

    graph.inputs = [add(tensor) for tensor in built.batch]
    weights = {variable.op.name: variable for variable in v1.trainable_variables()}
    for variable in v1.global_variables():
        if variable.op.name in weights or variable.op in forward:
            (graph.parameters if variable.op.name in weights else graph.state)[variable.op.name] = add(
                variable.handle, variable
            )
    gradients = {}
    if mode == ModeKeys.TRAIN and weights:
        seed = v1.placeholder(spec.loss.dtype, spec.loss.shape)
        graph.loss_scale = add(seed)
        made = tf.gradients(spec.loss, list(weights.values()), seed)
        gradients = {
            name: tf.convert_to_tensor(one) for name, one in zip(weights, made, strict=True) if one is not None
        }

    needed = forward | ancestors(ops_of(gradients), stop=ops_of(built.batch))
    for op in filter(needed.__contains__, v1.get_default_graph().get_operations()):
        inputs = [index[tensor.ref()] for tensor in op.inputs if tensor.ref() in index]
        if op.type == "ReadVariableOp" and inputs:
            index[op.outputs[0].ref()] = inputs[0]
        makes_numbers = any(tensor.dtype.is_floating for tensor in op.outputs) and op.inputs
        if op.type in _ABOUT_SHAPES or not (inputs or makes_numbers):
            continue
        node = Node(
            f"tf.{op.type}.default",
            [{"value": value} for value in inputs],
            {"flops": _flops(op)},
            [],
            op not in forward,
            source_of(op),
        )
        storage = graph.values[inputs[0]].storage if inputs and kind_of(node) == "view" else None
        node.outputs.extend(add(tensor, storage=storage) for tensor in op.outputs)
        graph.nodes.append(node)
    graph.outputs = [index[tensor.ref()] for tensor in results if tensor.ref() in index]
    graph.gradients = {name: index[tensor.ref()] for name, tensor in gradients.items() if tensor.ref() in index}
    known = graph.parameters | graph.state
    slots = sum(math.prod(_shape(one)) for one in v1.global_variables() if one.op.name not in known and one.shape.rank)
    return graph, slots / max(1, graph.parameter_count)


def findings(
    built: Built, graph: Graph, mode: str, input_fn: Callable[..., Any], model_fn: Callable[..., Any], hooks: bool
) -> Iterator[Finding]:
    at_input, spec = _defined_at(input_fn), built.spec
    if loose := [tensor for tensor in built.batch if not tensor.shape.is_fully_defined()]:
        message = f"The batch has a tensor of shape {loose[0].shape}, and the device needs every size fixed."
        fix = "Use batch(batch_size, drop_remainder=True), and pad or tf.ensure_shape the other axes."
        yield Finding.at(at_input, "dynamic-batch", message, fix)
    if mode != ModeKeys.TRAIN:
        return
    yield from _repetition(built.dataset, at_input)
    totals = v1.get_collection(v1.GraphKeys.METRIC_VARIABLES)
    keras = [op for op in built.updates if any("/keras/src/metrics/" in frame.filename for frame in op.traceback)]
    if totals or keras or spec.eval_metric_ops:
        source = source_of([*ops_of(totals), *keras][0]) if totals or keras else _defined_at(model_fn)
        fix = "Make metrics only when mode is ModeKeys.EVAL."
        yield Finding.at(source, "train-metrics", "The Metrics API does not run on the device in training.", fix)
    if hooks or spec.training_hooks or spec.training_chief_hooks:
        message = "Hooks run here, but the real device refuses them in training."
        yield Finding.at(
            _defined_at(model_fn), "train-metrics", message, "Use tf.compat.v1.summary instead.", "warning"
        )
    for variable in v1.trainable_variables():
        if variable.op.name not in graph.gradients:
            message, fix = (
                f"No gradient reaches {variable.op.name}.",
                "Use it in the loss, or make it with trainable=False.",
            )
            yield Finding.at(source_of(variable.op), "no-gradient", message, fix, "warning")


def _repetition(dataset: Any, source: Source) -> Iterator[Finding]:
    with v1.Session() as session:
        batches = session.run(dataset.cardinality())
    repeats = any(
        op.type == "RepeatDataset" and tf.get_static_value(op.inputs[1]) == -1
        for op in v1.get_default_graph().get_operations()
    )
    if batches >= 0:
        message = f"The training set ends after {batches:,} batches, and the device needs one without end."
        yield Finding.at(source, "finite-dataset", message, "Add .repeat() before .batch().")
    elif batches == tf.data.UNKNOWN_CARDINALITY and not repeats:
        message = "The training set has no repeat(), and the device needs one without end."
        yield Finding.at(
            source, "finite-dataset", message, "Add .repeat() before .batch(), even after an endless generator."
        )
