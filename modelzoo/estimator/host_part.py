"""The part of a step that TensorFlow runs after the device."""

from collections.abc import Callable, Sequence
from typing import Any

from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.graphs import ancestors, in_order, origin


def _nearest_among(ops: set[Any]) -> dict[Any, set[Any]]:
    """For each op, those of `ops` that it waits for, directly or through ops that the device runs, such as a group."""
    nearest: dict[Any, set[Any]] = {}
    for op in in_order(ancestors(ops)):
        nearest[op] = set()
        for earlier in [*(tensor.op for tensor in op.inputs), *op.control_inputs]:
            nearest[op] |= {earlier} if earlier in ops else nearest.get(earlier, set())
    return nearest


class HostPart:
    """Copies of some ops, with placeholders for what they take from the rest of the step.

    The ops themselves would not do. Even with their inputs fed, TensorFlow would first run all that they wait for, and
    so apply the update or read a batch a second time.
    """

    def __init__(self, ops: Sequence[Any]) -> None:
        """Make this in the ops' graph."""
        self._placeholders: dict[Any, Any] = {}
        self._copies: dict[Any, Any] = {}
        waits_for = _nearest_among(set(ops))
        for op in ops:
            inputs = [self._stand_in(tensor) for tensor in op.inputs]
            with tf.control_dependencies([self._copies[other] for other in waits_for[op]]):
                self._copies[op] = op.graph.create_op(
                    op.type,
                    inputs,
                    [output.dtype for output in op.outputs],
                    name=f"on_host/{op.name}",
                    attrs=dict(op.node_def.attr),
                )

    def _stand_in(self, tensor: Any) -> Any:
        if tensor.op in self._copies:
            return self._copies[tensor.op].outputs[tensor.value_index]
        if tensor.dtype in (tf.resource, tf.variant) or tensor.op.type == "VariableV2":
            return origin(tensor)
        if tensor.ref() not in self._placeholders:
            self._placeholders[tensor.ref()] = v1.placeholder(tensor.dtype, tensor.shape)
        return self._placeholders[tensor.ref()]

    def run(self, run: Callable[..., Any], value_of: Callable[[Any], Any], targets: list[Any]) -> dict[Any, Any]:
        """Run every op. Returns the values of those targets that are among their results, by `ref()`."""
        feeds = {placeholder: value_of(ref.deref()) for ref, placeholder in self._placeholders.items()}
        tensors = [target for target in targets if isinstance(target, tf.Tensor) and target.op in self._copies]
        values, _ = run(([self._stand_in(tensor) for tensor in tensors], list(self._copies.values())), feeds)
        return {tensor.ref(): value for tensor, value in zip(tensors, values, strict=True)}
