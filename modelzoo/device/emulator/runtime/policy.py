"""Which values of a graph the device holds in 16 bits. The table in docs/emulator.md says the same in words."""

from typing import NamedTuple

from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.ops import FUSED_LOSS, MATMUL_KINDS, kind_of
from modelzoo.device.emulator.program import weight_gradient_values

# How many of the leading arguments are rounded, where it is not all of them.
_OPERANDS = {
    "attention_forward": 3,
    "attention_backward": 4,
    "causal_attention_forward": 3,
    "causal_attention_backward": 4,
    FUSED_LOSS: 3,
}
_EXACT = ("_to_copy", "cat", "clone", "max_pool2d_with_indices", "neg", "relu", "relu_", "stack", "threshold_backward")


class Rule(NamedTuple):
    """Which of one op's arguments and results are rounded to 16 bits."""

    operands: list[int]  # positions of the arguments that the op reads as rounded copies
    rounded: list[int]  # positions of the results that are rounded
    watched: list[int]  # positions of the results that stay float32, and are only checked for inf and NaN


def softmax_in_16_bits(mixed_dtype: str | None, level: int) -> bool:
    return level == 2 or (level == 1 and mixed_dtype == "cbfloat16")


def rules(graph: Graph, mixed_dtype: str | None, level: int) -> list[Rule]:
    """For each node, which operands and results are rounded to 16 bits.

    One pass over the graph sorts the values into 16-bit ones, float32 ones, and those that are neither. Matmuls,
    convolutions and attention read 16-bit operands and give 16-bit results. Losses and reductions give float32. Above
    level 0, embeddings and norms give 16 bits, and most other ops do if an input is 16-bit and no input as large as the
    result is float32. Weights, masks and the batch are neither, so they take the dtype of what they meet.
    """
    values, gradients = graph.values, weight_gradient_values(graph)
    # Rounding what the step writes to its state would stop a counter at 256.
    kept = [*graph.parameters.values(), *graph.state.values(), *graph.rebound.values(), *graph.inputs]
    state = {values[value].storage for value in kept}
    in_16_bits: set[int] = set()
    in_float32 = {graph.loss_scale}

    def is_16_bit(node: Node, kind: str | None, position: int, result: int) -> bool:
        if kind in MATMUL_KINDS:
            return level > 0 or result not in gradients
        if level == 0 or kind in ("loss", "reduction"):
            return False
        if kind in ("embedding", "norm"):
            return position == 0
        rounds_functions = softmax_in_16_bits(mixed_dtype, level) if "softmax" in node.name else level == 2
        if kind == "function" and not rounds_functions:
            return False
        as_large = (value for value in node.inputs if values[value].size >= values[result].size)
        return not in_16_bits.isdisjoint(node.inputs) and in_float32.isdisjoint(as_large)

    node_rules = []
    for node in graph.nodes[: graph.update_start]:
        kind, rule, inputs = kind_of(node), Rule([], [], []), node.inputs
        node_rules.append(rule)
        if kind == "view":
            for group in (in_16_bits, in_float32):
                group.update(node.results if inputs[0] in group else ())
            continue
        if mixed_dtype and kind in MATMUL_KINDS:
            for position, argument in enumerate(node.args[: _OPERANDS.get(node.name)]):
                value = argument.get("value") if isinstance(argument, dict) else None
                if value is not None and values[value].dtype == "float32" and value not in in_16_bits:
                    rule.operands.append(position)
        # Beyond its first, attention's results are only for its own backward pass.
        for position, result in enumerate(node.outputs[: 1 if node.name.endswith("attention_forward") else None]):
            if result is None or not values[result].floating or not values[result].size or kind == "fill":
                continue
            can_round = mixed_dtype and values[result].dtype == "float32" and values[result].size > 1
            if can_round and values[result].storage not in state and is_16_bit(node, kind, position, result):
                in_16_bits.add(result)
                if node.name == FUSED_LOSS:  # its gradients are rounded once the backward pass has scaled them
                    rule.watched.append(position)
                elif not (node.name in _EXACT and in_16_bits.issuperset(inputs)):
                    rule.rounded.append(position)
            else:
                rule.watched.append(position)
                has_typed_input = any(value in in_16_bits or value in in_float32 for value in inputs)
                if kind in (*MATMUL_KINDS, "norm") or has_typed_input:
                    in_float32.add(result)
    return node_rules + [Rule([], [], []) for _ in graph.nodes[len(node_rules) :]]  # the update is float32
