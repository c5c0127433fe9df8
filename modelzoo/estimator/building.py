"""Calling the user's `input_fn` and `model_fn` in a TensorFlow graph of their own."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from modelzoo.errors import InputError
from modelzoo.estimator import keras_state, tf_internals
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.gradients import BackwardPass, final_passes, marking_gradients
from modelzoo.estimator.graphs import NamedGraph, ancestors, only_reads, ops_of, resources_of, was_made_in
from modelzoo.estimator.spec import EstimatorSpec, ModeKeys


@dataclass
class Built:
    """The graph of one mode. A step of it computes `results` and runs `updates`."""

    mode: str
    dataset: Any
    iterator: Any
    batch: list[Any]  # the features' and labels' tensors
    reading: list[Any]  # the ops that give them, and the parts of any sparse or ragged ones
    spec: EstimatorSpec
    marker: Any = field(default_factory=tf.no_op)  # fetched with every step, to tell it from a hook's own calls
    updates: list[Any] = field(default_factory=list)  # the train_op, the metrics' updates, and Keras's assignments
    metrics: dict[str, Any] = field(default_factory=dict)  # their values, in evaluation
    backward_passes: list[BackwardPass] = field(default_factory=list)  # in training on the device

    @property
    def results(self) -> list[Any]:
        results = self.spec.predictions if self.mode == ModeKeys.PREDICT else self.spec.loss
        return [tensor for tensor in tf.nest.flatten(results) if isinstance(tensor, tf.Tensor)]

    @property
    def step(self) -> set[Any]:
        return ancestors(ops_of([self.results, self.updates]))


def call(function: Callable[..., Any], **offered: Any) -> Any:
    """Pass the arguments that the function names."""
    arguments = inspect.signature(function).parameters
    for name, argument in arguments.items():
        plain = argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
        if plain and name not in offered and argument.default is argument.empty:
            raise InputError(
                f"{getattr(function, '__name__', function)} takes {name}, and may take only {', '.join(offered)}."
            )
    return function(**{name: value for name, value in offered.items() if name in arguments})


@contextmanager
def new_graph(seed: int | None) -> Iterator[Any]:
    # Keras numbers its layers through the whole process, so a second graph's names would not match the checkpoint.
    importlib.import_module("keras.src.utils.naming").reset_uids()
    with NamedGraph().as_default() as graph:
        if seed is not None:
            tf.keras.utils.set_random_seed(seed)
        v1.get_variable_scope().set_use_resource(True)  # `disable_v2_behavior` asks for a kind that the device lacks
        v1.train.create_global_step()
        yield graph


def dataset_of(input_fn: Callable[..., Any], mode: str, params: Any, config: Any) -> Any:
    with tf.device("/cpu:0"):
        dataset = call(input_fn, params=params, mode=mode, config=config, input_context=None)
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"input_fn must return a tf.data.Dataset, not {type(dataset).__name__}.")
    return dataset


def build(model_fn: Callable[..., Any], dataset: Any, mode: str, params: Any, config: Any, for_device: bool) -> Built:
    iterator = v1.data.make_initializable_iterator(dataset)
    element = iterator.get_next()
    if isinstance(element, tuple) and len(element) != 2:
        raise InputError(
            f"input_fn's dataset must give features, or (features, labels); it gives {len(element)} parts."
        )
    features, labels = element if isinstance(element, tuple) else (element, None)
    labels = None if mode == ModeKeys.PREDICT else labels
    passes: list[BackwardPass] = []
    with ExitStack() as stack:
        stack.enter_context(keras_state.optimizers_as_in_a_function())
        stack.enter_context(keras_state.refusing_a_frozen_scale())
        if for_device:
            stack.enter_context(tf_internals.functional_control_flow())
            passes = stack.enter_context(marking_gradients())
        spec = call(model_fn, features=features, labels=labels, mode=mode, params=params, config=config)
    if not isinstance(spec, EstimatorSpec):
        raise InputError(f"model_fn must return an EstimatorSpec in mode {mode}, not {type(spec).__name__}.")

    batch = [leaf for leaf in tf.nest.flatten(element) if isinstance(leaf, tf.Tensor)]
    built = Built(mode, dataset, iterator, batch, ops_of(tf.nest.flatten(element, expand_composites=True)), spec)
    _arrange_updates(built)
    if mode == ModeKeys.TRAIN:
        built.backward_passes = final_passes(passes, spec.loss, built.step)
    return built


def _arrange_updates(built: Built) -> None:
    writes = keras_state.loose_writes()
    by_optimizer = [op for op in writes if was_made_in(op, keras_state.OPTIMIZERS)]
    if built.mode == ModeKeys.TRAIN:
        built.updates = [*_train_ops(built.spec.train_op), *writes]
        if by_optimizer:
            built.updates += _count_step(built)
    else:  # a model_fn may make its train_op in every mode
        writes = [op for op in writes if op not in by_optimizer]
        built.updates = writes.copy()
    if built.mode == ModeKeys.EVAL:
        _add_metrics(built)

    counter = v1.train.get_global_step().op
    counting = [op for op in built.step if counter in resources_of(op) and not only_reads(op)]
    for op in [
        *writes,
        *counting,
    ]:  # or one that needs nothing of the batch might run once more, when the data has ended
        tf_internals.add_control_input(op, built.reading[0])
    written = {variable for op in writes for variable in resources_of(op)}
    keras_state.keep_program_order(built.step, {*written, counter})


def _train_ops(train_op: Any) -> list[Any]:
    """A Keras optimizer returns its count of steps, which is no op."""
    parts = [part for part in tf.nest.flatten(train_op) if not isinstance(part, tf.keras.Variable)]
    return [tf.group(parts)]


def _count_step(built: Built) -> list[Any]:
    """A Keras optimizer cannot be given the global step, so it is advanced here unless the script does that."""
    counter = v1.train.get_global_step()
    if any(counter.op in resources_of(op) and not only_reads(op) for op in built.step):
        return []
    with tf.control_dependencies(built.updates):
        return [counter.assign_add(1, read_value=False)]


def _add_metrics(built: Built) -> None:
    totals = set()
    for name, metric in (built.spec.eval_metric_ops or {}).items():
        if isinstance(metric, tf.keras.metrics.Metric):
            built.metrics[name] = metric.result()
            totals |= {variable.value.op for variable in metric.variables}
        elif isinstance(metric, tuple) and len(metric) == 2:
            built.metrics[name] = metric[0]
            built.updates.append(tf.group(metric[1]))
        else:
            raise InputError(f"eval_metric_ops[{name!r}]: expected a (value, update op) pair or a Keras metric.")
    # A Keras metric's totals start from zero, and are not looked for in the checkpoint.
    saved = v1.get_collection_ref(v1.GraphKeys.GLOBAL_VARIABLES)
    v1.get_collection_ref(v1.GraphKeys.LOCAL_VARIABLES).extend(variable for variable in saved if variable.op in totals)
    saved[:] = [variable for variable in saved if variable.op not in totals]
