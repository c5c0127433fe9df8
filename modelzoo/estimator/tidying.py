"""Making a freshly lowered graph smaller, without changing what it computes."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from modelzoo.device.emulator.graph import Graph, Node, references
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.runtime.executor import resolve
from modelzoo.device.torch_internals import written_arguments


def tidy(graph: Graph) -> None:
    _drop_unused(graph)
    _drop_needless_copies(graph)
    _drop_repeated_scalars(graph)
    used = {*graph.outputs, *graph.gradients.values(), *(value for node in graph.nodes for value in node.inputs)}
    graph.state = {name: value for name, value in graph.state.items() if value in used}


def _written_storages(graph: Graph, node: Node) -> set[int]:
    written = [node.args[position] for position in written_arguments(resolve(node.op))]
    return {graph.values[value].storage for value in references(written)}


def _drop_unused(graph: Graph) -> None:
    kept = [*graph.outputs, *graph.gradients.values(), *graph.parameters.values(), *graph.state.values()]
    needed = {graph.values[value].storage for value in kept}
    unused = set()
    for index, node in reversed(list(enumerate(graph.nodes))):
        if needed & ({graph.values[value].storage for value in node.results} | _written_storages(graph, node)):
            needed.update(graph.values[value].storage for value in node.inputs)
        else:
            unused.add(index)
    _remove(graph, unused, {})


def _drop_needless_copies(graph: Graph) -> None:
    """A variable can stand for its copy if it is not written while the copy is in use."""
    values = graph.values
    last_use: dict[int, float] = {}
    writes: dict[int, list[int]] = {}
    for index, node in enumerate(graph.nodes):
        last_use |= {values[value].storage: index for value in node.touched}
        for storage in _written_storages(graph, node):
            writes.setdefault(storage, []).append(index)
    last_use |= {values[value].storage: math.inf for value in (*graph.outputs, *graph.gradients.values())}

    variables = {*graph.parameters.values(), *graph.state.values()}
    needless, stand_ins, storages = set(), {}, {}
    for index, node in enumerate(graph.nodes):
        if node.name != "clone" or node.inputs[0] not in variables:
            continue
        (variable,), (copy,) = node.inputs, node.results
        if values[copy].storage in writes:
            continue
        end = last_use[values[copy].storage]
        if end < math.inf and not any(index < write <= end for write in writes.get(values[variable].storage, ())):
            needless.add(index)
            stand_ins[copy] = variable
            storages[values[copy].storage] = values[variable].storage
    graph.values = [value._replace(storage=storages.get(value.storage, value.storage)) for value in values]
    _remove(graph, needless, stand_ins)


def _drop_repeated_scalars(graph: Graph) -> None:
    """An optimizer works out the same step size for each weight."""
    values = graph.values
    ever_written = {storage for node in graph.nodes for storage in _written_storages(graph, node)}
    writes_so_far: Counter[int] = Counter()
    earlier: dict[str, int] = {}
    repeated: set[int] = set()
    stand_ins: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        writes_so_far.update(_written_storages(graph, node))
        if kind_of(node) not in ("elementwise", "function") or any(values[value].shape for value in node.touched):
            continue
        if len(node.results) != 1 or values[node.results[0]].storage in ever_written:
            continue
        versions = [writes_so_far[values[value].storage] for value in node.inputs]
        key = json.dumps([node.op, _renamed(node.args, stand_ins), node.kwargs, versions])
        if key in earlier:
            repeated.add(index)
            stand_ins[node.results[0]] = earlier[key]
        else:
            earlier[key] = node.results[0]
    _remove(graph, repeated, stand_ins)


def _remove(graph: Graph, positions: set[int], stand_ins: Mapping[int, int]) -> None:
    if graph.update_start is not None:
        graph.update_start -= sum(position < graph.update_start for position in positions)
    graph.nodes = [
        node._replace(
            args=_renamed(node.args, stand_ins),
            kwargs={name: _renamed(argument, stand_ins) for name, argument in node.kwargs.items()},
        )
        for position, node in enumerate(graph.nodes)
        if position not in positions
    ]
    graph.outputs = [stand_ins.get(value, value) for value in graph.outputs]
    graph.gradients = {name: stand_ins.get(value, value) for name, value in graph.gradients.items()}


def _renamed(argument: Any, stand_ins: Mapping[int, int]) -> Any:
    if isinstance(argument, list):
        return [_renamed(item, stand_ins) for item in argument]
    if isinstance(argument, dict) and "value" in argument:
        return {"value": stand_ins.get(argument["value"], argument["value"])}
    return argument
