"""Finding the backward pass in the graph that a `model_fn` makes.

The script differentiates its own loss, and to the graph those are ops like any other. The device must know which they
are, to scale the loss before them and unscale the gradients after them. So while `model_fn` runs, whatever goes into
and comes out of a request for gradients is passed through an `Identity` op, which marks the place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from modelzoo.estimator import tf_internals
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.graphs import ancestors, ops_of


class BackwardPass(NamedTuple):
    """One request for gradients."""

    targets: list[Any]  # the tensors that are differentiated
    seeds: list[Any]  # the marked gradient of each
    gradients: list[tuple[Any, Any]]  # each source that a gradient reaches, and that gradient's marked values

    @property
    def results(self) -> list[Any]:
        return [values for _, values in self.gradients]

    @property
    def by_variable(self) -> list[tuple[Any, Any]]:
        """The op of each source that is a variable, with its gradient's values."""
        return [(source.handle.op, values) for source, values in self.gradients if hasattr(source, "handle")]


@contextmanager
def marking_gradients() -> Iterator[list[BackwardPass]]:
    """Yields a list that grows by each backward pass made in the default graph."""
    graph = v1.get_default_graph()
    passes: list[BackwardPass] = []
    within_pass = False

    def intercept(differentiate: tf_internals.Differentiate, targets: Any, sources: Any, given: Any) -> Any:
        nonlocal within_pass
        targets = tf.nest.flatten(targets)
        seeds = [None] * len(targets) if given is None else tf.nest.flatten(given)
        is_plain = len(seeds) == len(targets) and all(map(_is_real_tensor, targets))
        if within_pass or v1.get_default_graph() is not graph or not is_plain:
            return differentiate(given)

        seeds = [_mark_seed(target, seed) for target, seed in zip(targets, seeds, strict=True)]
        within_pass = True
        try:
            gradients = tf.nest.map_structure(_mark_gradient, differentiate(seeds))
        finally:
            within_pass = False
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=True)
        reached = [
            (source, getattr(gradient, "values", gradient)) for source, gradient in pairs if gradient is not None
        ]
        passes.append(BackwardPass(targets, seeds, reached))
        return gradients

    with tf_internals.intercepting_gradients(intercept):
        yield passes


def _is_real_tensor(target: Any) -> bool:
    return isinstance(target, tf.Tensor) and target.dtype.is_floating


def _mark_seed(target: Any, seed: Any) -> Any:
    return tf.identity(tf.ones_like(target) if seed is None else tf.convert_to_tensor(seed, target.dtype), "seed")


def _mark_gradient(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_mark_gradient(gradient.values), gradient.indices, gradient.dense_shape)
    return None if gradient is None else tf.identity(gradient, "gradient")


def before_update(loss: Any, passes: list[BackwardPass]) -> Any:
    """The loss itself, where the script returns a copy of it that waits for the train_op."""
    gradients = ops_of([one.results for one in passes])
    while loss.op.type == "Identity" and not ancestors(loss.op.control_inputs).isdisjoint(gradients):
        loss = loss.op.inputs[0]
    return loss


def final_passes(passes: list[BackwardPass], loss: Any, step: set[Any]) -> list[BackwardPass]:
    """Those whose gradients the step applies. The others, such as a gradient penalty's, are part of the forward pass."""
    passes = [one for one in passes if not step.isdisjoint(ops_of(one.results))]
    forward = ancestors(ops_of([before_update(loss, passes), [(one.targets, one.seeds) for one in passes]]))
    return [one for one in passes if forward.isdisjoint(ops_of(one.results))]
