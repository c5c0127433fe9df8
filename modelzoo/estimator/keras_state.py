"""Making Keras's assignments happen in a graph.

Keras is written for eager mode. It assigns to dropout's seed, BatchNorm's statistics, a metric's totals and, in its
optimizers, the weights, and expects each assignment to run where it stands. In a graph nothing would run them.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from modelzoo.errors import InputError
from modelzoo.estimator import tf_internals
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.graphs import ancestors, frames_of, in_order, only_reads, resources_of, was_made_in

METRICS = "/keras/src/metrics/"
OPTIMIZERS = "/keras/src/optimizers/"
_SPARSE_ARITHMETIC = "/keras/src/backend/tensorflow/sparse.py"
_ASSIGNING = ("/keras/src/layers/", "/keras/src/random/", METRICS, OPTIMIZERS)


@contextmanager
def optimizers_as_in_a_function() -> Iterator[None]:
    """Give Keras's optimizers the two rules of a `tf.function` that a plain graph lacks.

    There an arm of a conditional runs all its assignments, and `==` compares a tensor's value and not its identity.
    Without them, an optimizer that accumulates gradients or scales the loss would never change a weight.
    """
    plain = tf.Tensor.__eq__

    def equal(tensor: Any, other: Any) -> Any:
        in_optimizer = OPTIMIZERS in sys._getframe(1).f_code.co_filename
        return tf.equal(tensor, other) if in_optimizer and isinstance(other, int) else plain(tensor, other)

    with tf_internals.whole_arms(OPTIMIZERS), mock.patch.object(tf.Tensor, "__eq__", equal):
        yield


@contextmanager
def refusing_a_frozen_scale() -> Iterator[None]:
    """Until it is built, Keras's `LossScaleOptimizer` scales by a constant, which the graph would keep for ever."""
    kind = tf.keras.optimizers.LossScaleOptimizer
    plain = kind.scale_loss

    def scale_loss(optimizer: Any, loss: Any) -> Any:
        if not optimizer.built:
            raise InputError("A LossScaleOptimizer needs its scale first: call its build(weights) before scale_loss.")
        return plain(optimizer, loss)

    with mock.patch.object(kind, "scale_loss", scale_loss):
        yield


def loose_writes() -> list[Any]:
    """The ops by which Keras changes a variable, other than those that give it its first value."""
    variables = [*v1.global_variables(), *v1.local_variables()]
    handles = {variable.op for variable in variables}
    initializing = ancestors(variable.initializer for variable in variables)
    return [
        op
        for op in v1.get_default_graph().get_operations()
        if not handles.isdisjoint(resources_of(op)) and op not in initializing
        if op.op_def.is_stateful and not only_reads(op) and was_made_in(op, *_ASSIGNING)
    ]


def keep_program_order(step: set[Any], variables: Iterable[Any]) -> None:
    """Have the step read and write each of the variables, given by their ops, in the order of the Python code."""
    last_write = dict.fromkeys(variables)
    reads_since: dict[Any, list[Any]] = {variable: [] for variable in last_write}
    for op in in_order(step):
        for variable in last_write.keys() & resources_of(op):
            earlier = [last_write[variable]] if last_write[variable] else []
            if only_reads(op):
                reads_since[variable].append(op)
            else:
                earlier += reads_since[variable]
                last_write[variable], reads_since[variable] = op, []
            for other in earlier:
                tf_internals.add_control_input(op, other)


def guards_sparse_division(branch: Any) -> bool:
    """Whether this is the conditional with which a Keras optimizer divides an embedding's gradient by its state.

    Its first arm has shapes that depend on the data. It is taken only if that state has zeros or NaNs, and only adds
    NaN to the rows that have no gradient, so the device can do without it.
    """
    functions = [frame.name for frame in frames_of(branch) if frame.filename.endswith(_SPARSE_ARITHMETIC)]
    return functions[-1:] == ["sparse_wrapper"] and was_made_in(branch, OPTIMIZERS)
