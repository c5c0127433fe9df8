"""Walking a TensorFlow graph, and tracing its ops back to the user's code."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from modelzoo.device.emulator.graph import Source
from modelzoo.estimator import tf_internals
from modelzoo.estimator.framework import tf

_LIBRARIES = ("/tensorflow/", "/keras/", f"{Path(__file__).parent}/", "/contextlib.py", "/optree/")
_GRADIENT_SCOPES = ("gradients", "gradient_tape")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp")


class NamedGraph(tf.Graph):
    """Remembers the name that each scope asked for.

    Keras opens a layer's scope once to build it and again to call it, so the ops of `dense` land in `dense_1`.
    """

    def __init__(self) -> None:
        self.asked_names: dict[str, str] = {}
        super().__init__()

    def unique_name(self, name: str, mark_as_used: bool = True) -> str:
        unique = super().unique_name(name, mark_as_used)
        self.asked_names[unique] = name
        return unique


def ancestors(ops: Iterable[Any], stop: Iterable[Any] = (), *, control: bool = True) -> set[Any]:
    """The ops and all that must run before them. Without `control`, only those whose results they are computed from."""
    found, pending, stop = set(), list(ops), set(stop)
    while pending:
        if (op := pending.pop()) not in found and op not in stop:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
            pending += op.control_inputs if control else []
    return found


def in_order(ops: set[Any]) -> list[Any]:
    """In the order of their making, which is one in which they can run."""
    return [op for op in next(iter(ops)).graph.get_operations() if op in ops] if ops else []


def ops_of(nest: Any) -> list[Any]:
    return [
        getattr(item, "op", item)
        for item in tf.nest.flatten(nest)
        if isinstance(item, tf.Tensor | tf.Operation | tf.Variable)
    ]


def origin(resource: Any) -> Any:
    """The tensor that first gave this handle of a variable or a table."""
    while resource.op.type == "Identity":
        resource = resource.op.inputs[0]
    return resource


def resources_of(op: Any) -> list[Any]:
    """The ops that made the variables and tables which this one takes."""
    return [origin(tensor).op for tensor in op.inputs if tensor.dtype == tf.resource]


def only_reads(op: Any) -> bool:
    return op.type in _READS


def frames_of(op: Any) -> list[Any]:
    """The calls that made the op, from the outermost. TensorFlow may keep none for an op inside a function."""
    return list(op.traceback or ())


def was_made_in(op: Any, *folders: str) -> bool:
    return any(folder in frame.filename for frame in frames_of(op) for folder in folders)


def made_at(op: Any) -> Source:
    """The last line of the user's code that led to the op."""
    frames = [frame for frame in frames_of(op) if not any(part in frame.filename for part in _LIBRARIES)]
    return Source("", frames[-1].filename, frames[-1].lineno) if frames else Source()


def source_of(op: Any) -> Source:
    """The op's layer and line. A gradient's op takes the place of the op that it differentiates."""
    op = tf_internals.differentiated_op(op)
    scopes = [scope for scope in op.name.split("/")[:-1] if not scope.startswith(_GRADIENT_SCOPES)]
    module = scopes[0] if scopes else ""
    if was_made_in(op, "/keras/src/layers/"):
        module = op.graph.asked_names.get(module, module)
    return made_at(op)._replace(module=module)
