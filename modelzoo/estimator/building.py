"""Calling the user's `input_fn` and `model_fn` in a TensorFlow graph of their own."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from modelzoo.errors import InputError
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.spec import EstimatorSpec, ModeKeys

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@dataclass
class Built:
    dataset: Any
    iterator: Any
    batch: list[Any]  # the features' and labels' tensors
    spec: EstimatorSpec
    updates: list[Any]  # writes to variables that nothing in the spec depends on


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


def ancestors(ops: Iterable[Any], stop: Iterable[Any] = ()) -> set[Any]:
    found, pending, stop = set(), list(ops), set(stop)
    while pending:
        if (op := pending.pop()) not in found and op not in stop:
            found.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found


def ops_of(nest: Any) -> list[Any]:
    return [
        getattr(item, "op", item)
        for item in tf.nest.flatten(nest)
        if isinstance(item, tf.Tensor | tf.Operation | tf.Variable)
    ]


@contextmanager
def new_graph(seed: int | None) -> Iterator[Any]:
    # Keras numbers its layers through the whole process, so a second graph's names would not match the checkpoint.
    importlib.import_module("keras.src.utils.naming").reset_uids()
    with tf.Graph().as_default() as graph:
        if seed is not None:
            tf.keras.utils.set_random_seed(seed)
        v1.train.create_global_step()
        yield graph


def dataset_of(input_fn: Callable[..., Any], mode: str, params: Any, config: Any) -> Any:
    with tf.device("/cpu:0"):
        dataset = call(input_fn, params=params, mode=mode, config=config, input_context=None)
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"input_fn must return a tf.data.Dataset, not {type(dataset).__name__}.")
    return dataset


def build(model_fn: Callable[..., Any], dataset: Any, mode: str, params: Any, config: Any) -> Built:
    iterator = v1.data.make_initializable_iterator(dataset)
    element = iterator.get_next()
    if isinstance(element, tuple) and len(element) != 2:
        raise InputError(
            f"input_fn's dataset must give features, or (features, labels); it gives {len(element)} parts."
        )
    features, labels = element if isinstance(element, tuple) else (element, None)
    labels = None if mode == ModeKeys.PREDICT else labels
    spec = call(model_fn, features=features, labels=labels, mode=mode, params=params, config=config)
    if not isinstance(spec, EstimatorSpec):
        raise InputError(f"model_fn must return an EstimatorSpec in mode {mode}, not {type(spec).__name__}.")
    return Built(
        dataset,
        iterator,
        [leaf for leaf in tf.nest.flatten(element) if isinstance(leaf, tf.Tensor)],
        spec,
        _updates(spec),
    )


def _updates(spec: EstimatorSpec) -> list[Any]:
    """Keras assigns to dropout's seed, BatchNorm's statistics and a metric's totals, expecting that to run by itself.

    In a graph it would not: every step would drop the same units.
    """
    variables = [*v1.global_variables(), *v1.local_variables()]
    arranged = ancestors([*ops_of([spec.train_op, spec.loss]), *(variable.initializer for variable in variables)])
    return [
        op
        for op in v1.get_default_graph().get_operations()
        if op.type in _WRITES and op not in arranged and (made_in := [frame.filename for frame in op.traceback])
        if any(f"/keras/src/{part}/" in file for file in made_in for part in ("layers", "random", "metrics"))
    ]
