"""Kinds of code on which one port to a real CS-3 failed (github.com/wilkieolin/nubun, release 2.10).

That record withdrew two of its own rules, and the vendor's models train with some of these. So each is only a note.
They are matched on the torch functions that a model calls, since `F.linear` and `x @ weight.t()` make the same ops.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Source
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.tracing.recorder import Recorder
from modelzoo.device.torch_internals import FakeTensor, tree_leaves


class Pattern(NamedTuple):
    """What failed, and what to try in its place."""

    what: str
    fix: str


INT64 = Pattern(
    "int64 tensors that the step makes, such as the indices from argmax or min",
    "Convert them at once with .int(), or compare with the maximum to get a mask of floats.",
)
BOOL_REDUCTION = Pattern("sums and other reductions of booleans", "Convert with .float() first.")
BOOL_LAYOUT = Pattern("cat and triu of booleans", "Convert with .float() first, and compare afterwards.")
MAXIMUM_GRADIENT = Pattern(
    "the backward pass of amax and logsumexp, which sums booleans",
    "Detach a maximum that only steadies an exponential; for logsumexp write m + (x - m).exp().sum(dim).log() with it.",
)
NO_INPUT = Pattern(
    "parts of the step that depend on no input, such as a mask from two aranges or a norm of a parameter",
    "Make a constant once in __init__, as a buffer. Combine a parameter with the batch before anything else.",
)
PARAMETER_PART = Pattern("slicing, splitting or indexing a parameter", "Make each part a parameter of its own.")
PARAMETER_TRANSPOSE = Pattern("transposing a parameter, as in x @ weight.t()", "Write F.linear(x, weight).")
EMBEDDING_INDEX = Pattern(
    "an embedding whose index is not a batch input as it came",
    "Make the index in the data loader, in its final shape, and pass it in the batch.",
)
EMBEDDING_WIDTH = Pattern("an embedding of width 1", "Make the table wider, and average its columns.")
SLICE = Pattern("slices of activations", "Slice in the data loader, or use split or an integer index, which compiled.")
BY_NAME = {
    "multi_head_attention_forward": Pattern(
        "nn.MultiheadAttention and torch's nn.Transformer layers", "Write attention with nn.Linear, matmul and softmax."
    ),
    "cross_entropy": Pattern(
        "F.cross_entropy", "Write -(F.log_softmax(logits, -1) * targets).sum(-1), with one-hot targets."
    ),
    "one_hot": Pattern(
        "F.one_hot", "Make the one-hot tensor in the data loader, or compare with a buffer of the classes."
    ),
    "bincount": Pattern("bincount", "Compare with a buffer of the classes, convert with .float(), and sum."),
}

PATTERNS = [value for value in (*globals().values(), *BY_NAME.values()) if isinstance(value, Pattern)]  # for the manual

_REDUCTIONS = ("sum", "mean", "prod", "cumsum", "amax", "amin", "max", "min")
_PARTS = ("__getitem__", "split", "chunk", "tensor_split", "narrow", "select", "unbind", "index_select")
_TRANSPOSES = ("t", "T", "mT", "transpose", "permute")


class PatternFinder:
    """Sees each torch function that a model's own code calls, and gives the recorder a note for each pattern."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._made_int64: dict[int, Source] = {}  # by value
        self._from_batch: set[int] = set()  # storages
        self._followed = 0  # the nodes that `_from_batch` takes account of

    def see(self, name: str, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call, and return its result."""
        recorder = self._recorder
        first_node = len(recorder.graph.nodes)
        result = call()
        if len(recorder.graph.nodes) == first_node:
            return result
        given, made = (
            [leaf for leaf in tree_leaves(part) if isinstance(leaf, FakeTensor)] for part in ((args, kwargs), result)
        )
        source = recorder.source()
        if given and made:
            for pattern in self._patterns(name, args, given, made[0]):
                self._note(source, pattern)
            self._follow_int64(name, given, made, source)
        if self._depends_on_no_input(first_node) and name != "embedding" and any(one.numel() > 1 for one in made):
            self._note(source, NO_INPUT)
        return result

    def _note(self, source: Source, pattern: Pattern) -> None:
        message = f"One port to a real CS-3 failed on {pattern.what}."
        self._recorder.remarks.append(Finding.at(source, "refused-pattern", message, pattern.fix, "note"))

    def _patterns(self, name: str, args: Any, given: list[FakeTensor], result: Tensor) -> Iterator[Pattern]:
        first = given[0]
        if name in BY_NAME:
            yield BY_NAME[name]
        if first.dtype == torch.bool and name in _REDUCTIONS:
            yield BOOL_REDUCTION
        if first.dtype == torch.bool and name in ("cat", "concat", "concatenate", "triu", "triu_"):
            yield BOOL_LAYOUT
        if name in ("amax", "amin", "logsumexp") and result.requires_grad:
            yield MAXIMUM_GRADIENT
        if isinstance(first, nn.Parameter) and name in _TRANSPOSES:
            yield PARAMETER_TRANSPOSE
        is_part = result.numel() < first.numel() or any(one.dtype == torch.int64 for one in given[1:])
        if isinstance(first, nn.Parameter) and name in _PARTS and is_part:
            yield PARAMETER_PART
        elif (name == "narrow" and is_part) or (name == "__getitem__" and is_part and _has_bounded_slice(args[1])):
            yield SLICE
        if name == "embedding" and len(given) > 1:
            index, table = sorted(given[:2], key=Tensor.is_floating_point)
            if self._recorder.value_of(index) not in self._recorder.graph.inputs:
                yield EMBEDDING_INDEX
            if table.shape[-1] == 1:
                yield EMBEDDING_WIDTH

    def _follow_int64(self, name: str, given: list[FakeTensor], made: list[FakeTensor], source: Source) -> None:
        """Indices that nothing reads are no problem. A batch's own int32 is widened here, and so says nothing either."""
        value_of = self._recorder.value_of
        if name != "embedding" and any(one.dtype != torch.int32 for one in made):
            for tensor in given:
                if maker := self._made_int64.pop(value_of(tensor), None):
                    self._note(maker, INT64)
        if given[0].is_floating_point():
            self._made_int64 |= {value_of(tensor): source for tensor in made if tensor.dtype == torch.int64}

    def _depends_on_no_input(self, first_node: int) -> bool:
        """Whether the nodes from this one on compute something, and read nothing that comes from the batch."""
        graph = self._recorder.graph
        self._from_batch.update(graph.values[value].storage for value in graph.inputs)
        for node in graph.nodes[self._followed :]:
            if any(graph.values[value].storage in self._from_batch for value in node.inputs):
                self._from_batch.update(graph.values[value].storage for value in node.results)
        self._followed = len(graph.nodes)
        working = [node for node in graph.nodes[first_node:] if kind_of(node) not in ("view", "fill", "random", "copy")]
        touched = {graph.values[value].storage for node in working for value in node.touched}
        return bool(working) and self._from_batch.isdisjoint(touched)


def _has_bounded_slice(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, slice) and part != slice(None) for part in parts)
