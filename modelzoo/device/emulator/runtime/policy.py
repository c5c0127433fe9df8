"""Which values of a graph the device holds in 16 bits. The table in docs/emulator.md says the same in words."""

from typing import NamedTuple

from modelzoo.device.emulator.compiler.costs import weight_gradient_values
from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.ops import PRODUCTS, kind_of

FUSED_LOSS = "linear_cross_entropy_step"
_OPERANDS = {"attention_forward": 3, "attention_backward": 4, FUSED_LOSS: 3}  # the leading arguments; else all
_EXACT = ("_to_copy", "cat", "clone", "max_pool2d_with_indices", "neg", "relu", "relu_", "stack", "threshold_backward")


class Rule(NamedTuple):
    operands: list[int]  # positions of the arguments that the op reads as rounded copies
    rounded: list[int]  # positions of the results that are rounded
    watched: list[int]  # positions of the results that stay float32, and are only checked for inf and NaN


def narrow_softmax(half: str | None, level: int) -> bool:
    return level == 2 or (level == 1 and half == "cbfloat16")


def rules(graph: Graph, half: str | None, level: int) -> list[Rule]:
    """A value is narrow, wide, or neither: weights, masks and the batch take the width of what they meet."""
    values, gradients = graph.values, weight_gradient_values(graph)
    # Rounding what the step writes to its state would stop a counter at 256.
    kept = [*graph.parameters.values(), *graph.state.values(), *graph.rebound.values(), *graph.inputs]
    state = {values[value].storage for value in kept}
    narrow: set[int] = set()
    wide = {graph.loss_scale}

    def is_narrow(node: Node, kind: str | None, position: int, result: int) -> bool:
        if kind in PRODUCTS:
            return level > 0 or result not in gradients
        if level == 0 or kind in ("loss", "reduction"):
            return False
        if kind in ("embedding", "norm"):
            return position == 0
        if kind == "function" and not (narrow_softmax(half, level) if "softmax" in node.name else level == 2):
            return False
        as_large = (value for value in node.inputs if values[value].size >= values[result].size)
        return not narrow.isdisjoint(node.inputs) and wide.isdisjoint(as_large)

    found = []
    for node in graph.nodes:
        kind, rule, inputs = kind_of(node), Rule([], [], []), node.inputs
        found.append(rule)
        if kind == "view":
            for group in (narrow, wide):
                group.update(node.results if inputs[0] in group else ())
            continue
        if half and kind in PRODUCTS:
            for position, argument in enumerate(node.args[: _OPERANDS.get(node.name)]):
                value = argument.get("value") if isinstance(argument, dict) else None
                if value is not None and values[value].dtype == "float32" and value not in narrow:
                    rule.operands.append(position)
        # Beyond its first, attention's results are only for its own backward pass.
        for position, result in enumerate(node.outputs[: 1 if node.name == "attention_forward" else None]):
            if result is None or not values[result].floating or not values[result].size or kind == "fill":
                continue
            can_round = half and values[result].dtype == "float32" and values[result].size > 1
            if can_round and values[result].storage not in state and is_narrow(node, kind, position, result):
                narrow.add(result)
                if node.name == FUSED_LOSS:  # its gradients are rounded once the backward pass has scaled them
                    rule.watched.append(position)
                elif not (node.name in _EXACT and narrow.issuperset(inputs)):
                    rule.rounded.append(position)
            else:
                rule.watched.append(position)
                if kind in (*PRODUCTS, "norm") or not (narrow.isdisjoint(inputs) and wide.isdisjoint(inputs)):
                    wide.add(result)
    return found
