"""What TensorFlow computes before the device runs a step: the batch, and whatever else comes from outside the model."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from modelzoo.estimator.dtypes import DEVICE_TYPES
from modelzoo.estimator.framework import tf
from modelzoo.estimator.graphs import ancestors, in_order, ops_of, resources_of
from modelzoo.estimator.ops import LOWERINGS
from modelzoo.estimator.translator import KNOWN_OPS


class Stages(NamedTuple):
    """A step, cut in two."""

    first: list[Any]  # the ops to run in TensorFlow beforehand
    given: list[Any]  # those of their results that are needed later
    rest: list[Any]  # the ops to lower, in order


def cut(targets: list[Any], reading: list[Any], variables: Collection[Any], fed: Sequence[Any] = ()) -> Stages:
    """`reading` are the ops that give the batch, and `variables` those of the variables that the device holds.

    `fed` are the tensors that the caller has values for.
    """
    fed_ops = {tensor.op for tensor in fed}
    needed = in_order(ancestors(ops_of(targets), stop=[*reading, *fed_ops]))
    roots, from_batch, from_variables = set(reading), set(reading), set(variables)
    for op in needed:
        before = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        if not from_variables.isdisjoint(before):
            from_variables.add(op)
        if not from_batch.isdisjoint(before):
            from_batch.add(op)
        if op not in from_variables and (_handles_text(op) if op in from_batch else _is_host_source(op)):
            roots.add(op)

    # An ancestor of those must not be computed a second time, unless it would surely come out the same.
    early = roots | fed_ops
    for op in in_order(ancestors(roots, stop=fed_ops)):
        if op.op_def.is_stateful or any(tensor.op in early for tensor in op.inputs):
            early.add(op)
    rest = in_order(ancestors(ops_of(targets), stop=early))
    used = [*targets, *(tensor for op in rest for tensor in op.inputs)]
    given = {tensor.ref(): tensor for tensor in used if isinstance(tensor, tf.Tensor) and tensor.op in early}
    return Stages(in_order(roots - fed_ops), list(given.values()), rest)


def _handles_text(op: Any) -> bool:
    """An op that the device has, but not for this type."""
    takes_text = any(tensor.dtype not in (*DEVICE_TYPES, tf.resource) for tensor in op.inputs)
    return takes_text and bool(op.outputs) and op.type in LOWERINGS and not op.op_def.is_stateful


def _is_host_source(op: Any) -> bool:
    """A placeholder, a Python function, a table, or a variable that stays in TensorFlow."""
    if op.type == "Placeholder":
        return True
    needs_host = op.type not in KNOWN_OPS or bool(resources_of(op))
    return op.op_def.is_stateful and bool(op.outputs) and needs_host
