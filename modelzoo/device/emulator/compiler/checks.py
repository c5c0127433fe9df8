"""What a graph asks of the device that the device cannot do, or cannot do well."""

from collections.abc import Iterator

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.refusals import refusal_of

EMBEDDING_LIMIT = 65_536


def check(graph: Graph, pipelined: bool) -> Iterator[Finding]:
    unsupported_lines = set()
    for node in graph.nodes:
        if kind_of(node) is None:
            # Where the forward op is unsupported too, its backward ops are the same problem.
            if not (node.backward and node.source[1:] in unsupported_lines):
                yield _unsupported(node)
            if not node.backward:
                unsupported_lines.add(node.source[1:])
        elif node.name in ("nll_loss_forward", "nll_loss2d_forward") and node.args[4] != -100:
            message = f"ignore_index is {node.args[4]}, and the device's loss takes only -100."
            fix = f"Leave ignore_index out, and pass labels.masked_fill(labels == {node.args[4]}, -100)."
            yield Finding.at(node.source, "ignore-index", message, fix)
        elif kind_of(node) == "embedding" and not node.backward and node.inputs and graph.values[node.inputs[0]].shape:
            yield from _embedding(node, graph.values[node.inputs[0]].shape[0], pipelined)
        elif node.name.removesuffix("_") == "gelu" and node.kwargs.get("approximate") != "tanh":
            message = "Exact GELU may lose precision on the device."
            fix = 'Use approximate="tanh", which a params file calls gelu_new.'
            yield Finding.at(node.source, "exact-gelu", message, fix, "warning", clues=("*=gelu", "*=geglu"))


def check_refusals(graph: Graph) -> Iterator[Finding]:
    """These are only warnings: the emulator runs the ops, and a later release of the real compiler may."""
    for node in graph.nodes:
        if refusal := refusal_of(graph, node):
            message = f"{node.name.removesuffix('_')} runs here, but did not compile on a real CS-3: {refusal.how}."
            yield Finding.at(node.source, "refused-op", message, refusal.rewrite, "warning", clues=refusal.clues)


def _unsupported(node: Node) -> Finding:
    name = node.name if node.op.startswith("aten.") else node.op.rpartition(".")[0]
    if node.backward:
        message = f"The backward pass of this line needs {name}, which has no kernel on the device."
        fix = "Write it with other ops (docs/ops.md lists them), or detach its input if no gradient is wanted."
    else:
        message = f"{name} has no kernel on the device."
        fix = "Write it with other ops (docs/ops.md lists them), or move it to the data loader or the host."
    return Finding.at(node.source, "unsupported-op", message, fix, clues=(f"*={name}",))


def _embedding(node: Node, rows: int, pipelined: bool) -> Iterator[Finding]:
    if rows < EMBEDDING_LIMIT:
        return
    message = f"The embedding has {rows:,} rows, and a pipelined one must have fewer than {EMBEDDING_LIMIT:,}."
    clues = (f"*vocab*={rows}", f"*position*={rows}", f"*={rows}")
    if pipelined:
        fix = "Use --execution_strategy weight_streaming, or a smaller vocabulary."
        yield Finding.at(node.source, "embedding-size", message, fix, clues=clues)
    else:
        fix = "Nothing, while the weights are streamed."
        yield Finding.at(node.source, "embedding-size", message, fix, "note", clues=clues)
