"""Every private name of TensorFlow's that the estimator uses, so that a new release can break only this file."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np

from modelzoo.estimator.framework import tf, v1


def _module(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


def add_control_input(op: Any, earlier: Any) -> None:
    op._add_control_input(earlier)


def differentiated_op(op: Any) -> Any:
    """For an op that `tf.gradients` made, the one whose gradient it computes; for any other, the op itself."""
    return op._original_op or op


def function_body(op: Any, attribute: str) -> Any:
    """The graph of a function that the op calls, with its `inputs` and `outputs`."""
    return _module("ops.control_flow_util_v2").get_func_graph(op, None, op.get_attr(attribute).name)


def grouped_inputs(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """One item for each of the op's arguments, which is a list where the argument takes several tensors."""
    return _module("framework.ops")._reconstruct_sequence_inputs(op.op_def, list(inputs), op.node_def.attr)


def evaluate(op: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run the op's own kernel on these values, now."""
    context = _module("eager.context")
    attributes: list[Any] = []
    for attribute in op.op_def.attr:
        value = op.get_attr(attribute.name)
        attributes += [attribute.name, tf.TensorShape(value) if attribute.type == "shape" else value]
    with context.eager_mode():
        tensors = [tf.constant(value, tensor.dtype) for value, tensor in zip(inputs, op.inputs, strict=True)]
        execute = _module("eager.execute").execute
        results = execute(op.type, len(op.outputs), tensors, tuple(attributes), context.context())
        return [np.asarray(result) for result in results or ()]


def flatten_fetches(graph: Any, fetches: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The distinct things that `Session.run(fetches)` asks for, and a function that nests their values as it would."""
    with graph.as_default():
        mapper = _module("client.session")._FetchMapper.for_fetch(fetches)
    return mapper.unique_fetches(), mapper.build_results


def iterator_resource(iterator: Any) -> Any:
    return iterator._iterator_resource


def expect_single_steps(saver_hook: Any) -> None:
    """Otherwise it reads the global step again after every step, for which a server would send back every weight."""
    saver_hook._set_steps_per_run(1)


def raw_session(monitored: Any) -> Any:
    return monitored._tf_sess()


@contextmanager
def extending(graph: Any) -> Iterator[None]:
    """Add ops to a graph that a session has finalized."""
    graph._unsafe_unfinalize()
    try:
        with graph.as_default(), graph.control_dependencies(None):
            yield
    finally:
        graph.finalize()


@contextmanager
def functional_control_flow() -> Iterator[None]:
    """Have `tf.cond` make one `If` op, even in a script that has called `disable_v2_behavior`."""
    with mock.patch.object(_module("ops.control_flow_util"), "ENABLE_CONTROL_FLOW_V2", True):
        yield


@contextmanager
def whole_arms(folder: str) -> Iterator[None]:
    """Have a `tf.cond` whose arms were written in this folder run all their assignments in order, as in a `tf.function`."""
    module = _module("ops.cond_v2")
    plain = module.cond_v2

    def cond(pred: Any, true_fn: Any, *more: Any, **named: Any) -> Any:
        graph = v1.get_default_graph()
        is_meant = hasattr(true_fn, "__code__") and folder in true_fn.__code__.co_filename
        with mock.patch.object(graph, "_add_control_dependencies", graph._add_control_dependencies or is_meant):
            return plain(pred, true_fn, *more, **named)

    with mock.patch.object(module, "cond_v2", cond):
        yield


Differentiate = Callable[[Any], Any]  # from the gradients of the targets to those of the sources


@contextmanager
def intercepting_gradients(intercept: Callable[[Differentiate, Any, Any, Any], Any]) -> Iterator[None]:
    """Send each request for gradients, symbolic or on a tape, to `intercept(differentiate, targets, sources, seeds)`."""
    module = _module("ops.gradients_util")
    symbolic, taped = module._GradientsHelper, tf.GradientTape.gradient

    def symbolic_gradients(ys: Any, xs: Any, grad_ys: Any = None, *more: Any, **named: Any) -> Any:
        return intercept(lambda seeds: symbolic(ys, xs, seeds, *more, **named), ys, xs, grad_ys)

    def taped_gradients(
        tape: Any, target: Any, sources: Any, output_gradients: Any = None, *more: Any, **named: Any
    ) -> Any:
        return intercept(
            lambda seeds: taped(tape, target, sources, seeds, *more, **named), target, sources, output_gradients
        )

    with (
        mock.patch.object(module, "_GradientsHelper", symbolic_gradients),
        mock.patch.object(tf.GradientTape, "gradient", taped_gradients),
    ):
        yield
