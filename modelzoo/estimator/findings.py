"""What only an estimator can get wrong, as findings of the device's compiler."""

from collections.abc import Callable, Iterator
from typing import Any

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Source
from modelzoo.estimator import keras_state
from modelzoo.estimator.building import Built
from modelzoo.estimator.dtypes import DEVICE_TYPES
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.graphs import (
    ancestors,
    in_order,
    made_at,
    only_reads,
    ops_of,
    resources_of,
    source_of,
    was_made_in,
)
from modelzoo.estimator.lowering import LoweredStep
from modelzoo.estimator.spec import ModeKeys
from modelzoo.estimator.translator import KNOWN_OPS


def numeric_results(built: Built) -> list[Any]:
    return [tensor for tensor in built.results if tensor.dtype in DEVICE_TYPES]


def of_lowering(built: Built, step: LoweredStep, shapes_are_guessed: bool = False) -> Iterator[Finding]:
    """An op that the device lacks is an error in the model itself, and a warning in what surrounds it."""
    forward = ancestors(ops_of(numeric_results(built)), control=False)
    model = forward | ancestors(ops_of([one.results for one in built.backward_passes]), control=False)
    # An op that only reports, or that works on text or on a metric's totals, belongs on the host.
    costly = {
        cause.op: cause
        for op, cause in step.stranded.items()
        if op in model or cause.touches_variables or (_gives_numbers(cause.op) and not _uses_handles(cause.op))
    }
    refused_lines = set()
    for op, cause in costly.items():
        source = source_of(op)
        if shapes_are_guessed and op.type in KNOWN_OPS:
            continue
        if op not in model or op.type in KNOWN_OPS:
            message = f"{op.type} {cause.why}, so it and all that follows from it run in TensorFlow, on the host."
            fix = "Nothing, if that is fast enough. To run it on the device, use the ops that docs/ops.md lists."
            yield Finding.at(source, "on-host", message, fix, "warning")
        elif op in forward:
            refused_lines.add(source[1:])
            fix = "Write it with other ops (docs/ops.md lists them), or move it to the input_fn."
            yield Finding.at(source, "unsupported-op", f"{op.type} has no kernel on the device.", fix)
        elif source[1:] not in refused_lines:
            message = f"The backward pass of this line needs {op.type}, which has no kernel on the device."
            fix = "Write it with other ops (docs/ops.md lists them), or use tf.stop_gradient if no gradient is wanted."
            yield Finding.at(source, "unsupported-op", message, fix)
    for op in step.branched & forward:
        message = "The model branches on a tensor's value, which is not known until it runs."
        yield Finding.at(source_of(op), "host-read", message, "Compute both arms, and choose with tf.where.")


def of_loss_scale(built: Built, step: LoweredStep) -> Iterator[Finding]:
    """For a run in 16 bits that was asked to scale its loss."""
    if not step.scales_all:
        message = (
            "The loss scale does not reach every gradient, so small ones may flush to zero. That happens when a part of "
            "the model runs in TensorFlow, gradients are taken inside a tf.function, or a loss waits for an update."
        )
        fix = "Take the gradients in model_fn itself, of a model that runs on the device, and before any update."
        yield Finding.at(source_of(built.spec.loss.op), "loss-scale", message, fix, "warning")
    for source in _own_gradient_lines(built):
        message = (
            "This gradient function is given gradients that are multiplied by the loss scale, "
            "so its result is wrong if it clips them or adds to them."
        )
        fix = "Nothing, if it is linear in them. Otherwise do that to the final gradients, or use no loss scale."
        yield Finding.at(source, "loss-scale", message, fix, "warning")


def _own_gradient_lines(built: Built) -> set[Source]:
    """The script's lines, as in a `tf.custom_gradient`, that work on a gradient in the middle of a backward pass."""
    lines = set()
    for one in built.backward_passes:
        scaled = set(ops_of(one.seeds))
        request = made_at(one.seeds[0].op)
        for op in in_order(ancestors(ops_of(one.results), control=False)):
            if any(tensor.op in scaled for tensor in op.inputs):
                scaled.add(op)
                lines |= {made_at(op)} - {request}
    return lines


def _gives_numbers(op: Any) -> bool:
    return any(output.dtype in DEVICE_TYPES for output in op.outputs)


def _uses_handles(op: Any) -> bool:
    return any(tensor.dtype == tf.resource for tensor in op.inputs)


def of_batch(built: Built, input_fn: Callable[..., Any]) -> Iterator[Finding]:
    """Outside training, the last batch may be shorter than the others."""
    fixed_from = 0 if built.mode == ModeKeys.TRAIN else 1
    if loose := [tensor for tensor in built.batch if not tensor.shape[fixed_from:].is_fully_defined()]:
        message = f"The batch has a tensor of shape {loose[0].shape}, and the device needs every size fixed."
        fix = "Use batch(batch_size, drop_remainder=True), and pad or tf.ensure_shape the other axes."
        yield Finding.at(_defined_at(input_fn), "dynamic-batch", message, fix)


def of_training(
    built: Built, input_fn: Callable[..., Any], model_fn: Callable[..., Any], has_hooks: bool
) -> Iterator[Finding]:
    spec = built.spec
    yield from _repetition(built.dataset, _defined_at(input_fn))
    metrics = ops_of(v1.get_collection(v1.GraphKeys.METRIC_VARIABLES))
    metrics += [op for op in built.updates if was_made_in(op, keras_state.METRICS)]
    if metrics or spec.eval_metric_ops:
        source = source_of(metrics[0]) if metrics else _defined_at(model_fn)
        fix = "Make metrics only when mode is ModeKeys.EVAL."
        yield Finding.at(source, "train-metrics", "The Metrics API does not run on the device in training.", fix)
    if has_hooks or spec.training_hooks or spec.training_chief_hooks:
        message = "Hooks run in TensorFlow, on the host. The real device refuses them in training."
        fix = "Use tf.compat.v1.summary instead."
        yield Finding.at(_defined_at(model_fn), "train-metrics", message, fix, "warning")
    trained = {variable for one in built.backward_passes for variable, _ in one.by_variable}
    # These may be trained inside a tf.function, or be a Keras optimizer's own.
    trained |= {variable for op in built.step if not only_reads(op) for variable in resources_of(op)}
    for variable in v1.trainable_variables():
        if variable.op not in trained:
            message = f"No gradient reaches {variable.op.name}."
            fix = "Use it in the loss and give it to the optimizer, or make it with trainable=False."
            yield Finding.at(source_of(variable.op), "no-gradient", message, fix, "warning")


def _defined_at(function: Callable[..., Any]) -> Source:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return Source("", code.co_filename, code.co_firstlineno) if code else Source()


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
