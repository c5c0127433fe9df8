"""Finding tensors that one step leaves for the next where a graph cannot see them, as in a list.

Leaving one is harmless by itself: it may be a cache of constants, or only for a person to look at.
"""

from collections.abc import Callable, Container

from torch import Tensor, nn

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.tracing.recorder import Recorder
from modelzoo.device.torch_internals import FakeTensor, tree_leaves, unsaved_attributes


def kept_tensors(model: nn.Module, known: Container[str]) -> dict[int, tuple[str, Tensor]]:
    """By id, the fakes in the modules' attributes, each with its attribute's name. A graph follows the `known` ones."""
    return {
        id(leaf): (name, leaf)
        for path, module in model.named_modules()
        for name, value in unsaved_attributes(module).items()
        if isinstance(value, Tensor | list | tuple | dict) and f"{path}.{name}".lstrip(".") not in known
        for leaf in tree_leaves(value)
        if isinstance(leaf, FakeTensor)
    }


def read_by_next_step(
    model: nn.Module, recorder: Recorder, known: Container[str], run_step: Callable[[], object]
) -> list[Finding]:
    """Call this after one recorded step. Only tensors that follow from the batch or the weights count."""
    graph = recorder.graph
    varying = {graph.values[value].storage for value in (*graph.inputs, *graph.parameters.values())}
    made = set()
    for node in graph.nodes:
        if any(graph.values[value].storage in varying for value in node.inputs):
            varying.update(graph.values[value].storage for value in node.results)
            made.update(node.results)
    left = {recorder.value_of(tensor): name for name, tensor in kept_tensors(model, known).values()}

    first_of_next = len(graph.nodes)
    run_step()
    for node in graph.nodes[first_of_next:]:
        for value in made.intersection(node.inputs, left):
            message = f"self.{left[value]} carries a tensor from one step to the next, and the graph would not see it."
            fix = "Keep it in a buffer (register_buffer) that has its full shape from the start."
            return [Finding.at(node.source, "frozen-value", message, fix)]
    return []
