"""An estimator's step as a program for the device's compiler."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from modelzoo.device.emulator.program import Program, mark_batch_axis
from modelzoo.estimator import findings
from modelzoo.estimator.building import Built
from modelzoo.estimator.framework import tf
from modelzoo.estimator.graphs import ancestors, in_order, ops_of
from modelzoo.estimator.input_split import BATCH_SIZE_INPUT
from modelzoo.estimator.lowering import lower
from modelzoo.estimator.spec import ModeKeys
from modelzoo.estimator.stages import cut
from modelzoo.estimator.variables import device_name, device_variables


class ToCompile(NamedTuple):
    program: Program
    optimizer_slots: float
    is_whole: bool  # false if a part of the model is left to TensorFlow, so that a plan would mislead


def program_of(built: Built, input_fn: Callable[..., Any], model_fn: Callable[..., Any], has_hooks: bool) -> ToCompile:
    """The forward and backward pass. The optimizer runs beside the weights, and counts only by its state."""
    variables = device_variables()
    targets = [*built.results, *built.updates]
    stages = cut(targets, built.reading, [variable.op for variable in variables])
    rows = _rows(built)
    shapes = {tensor.ref(): _likely_shape(tensor, rows) for tensor in stages.given}
    step = lower(built, variables, stages, shapes, targets, in_16_bits=False)

    found = [*findings.of_batch(built, input_fn)]
    found += findings.of_lowering(built, step, shapes_are_guessed=bool(found))
    if built.mode == ModeKeys.TRAIN:
        found += findings.of_training(built, input_fn, model_fn, has_hooks)

    graph = step.graph
    if graph.update_start is not None:
        graph = replace(graph, nodes=graph.nodes[: graph.update_start], outputs=graph.outputs[:1], update_start=None)
    used = {value for node in graph.nodes for value in node.inputs}
    graph.state = {name: value for name, value in graph.state.items() if value in used}
    in_model = graph.parameters | graph.state
    slots = sum(one.shape.num_elements() for one in variables if one.shape.rank and device_name(one) not in in_model)

    gradients = [one.results for one in built.backward_passes]
    is_whole = step.stranded.keys().isdisjoint(ops_of([findings.numeric_results(built), gradients]))
    program = Program(graph, mark_batch_axis(graph, rows), found, is_pytorch=False)
    return ToCompile(program, slots / max(1, graph.parameter_count), is_whole)


def _rows(built: Built) -> int:
    """Those of a whole batch. Where the last may be short, only the op that batches knows them."""
    if rows := next((tensor.shape.as_list()[0] for tensor in built.batch if tensor.shape.rank), 1):
        return rows
    pipeline = in_order(ancestors([tf.data.experimental.to_variant(built.dataset).op]))
    for op in reversed(pipeline):
        if op.type in BATCH_SIZE_INPUT:
            return int(tf.get_static_value(op.inputs[BATCH_SIZE_INPUT[op.type]]) or 1)
    return 1


def _likely_shape(tensor: Any, rows: int) -> tuple[int, ...]:
    sizes = tensor.shape.as_list() if tensor.shape.rank else []
    return tuple(size if size is not None else 1 if axis else rows for axis, size in enumerate(sizes))
