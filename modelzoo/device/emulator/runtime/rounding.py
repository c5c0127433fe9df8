"""Running a graph's nodes in 16-bit numerics, and noticing what overflows, what is flushed, and where."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modelzoo.device.emulator.compiler.kernels import layer_of
from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.runtime.ledger import Ledger
from modelzoo.device.emulator.runtime.policy import FUSED_LOSS, rules, softmax_in_16_bits
from modelzoo.device.kernels.cross_entropy import rounded_linear_cross_entropy_step
from modelzoo.device.kernels.registry import rounding_inside
from modelzoo.device.numerics import FORMATS, chunks, round_in_place, round_to
from modelzoo.device.torch_internals import tree_leaves

# Masks are written as -1e9 or float32's least value; a 16-bit model would use its own least value.
_MASKING_OPS, _MASK_BELOW = ("add", "masked_fill", "where"), -1e8


def _extremes(tensor: Tensor) -> list[float]:
    """The least and the greatest value, for which a GPU's host waits once."""
    ends = tensor.aminmax()
    return list(map(float, ends)) if tensor.is_cpu else torch.stack(ends).tolist()


class Rounding:
    """With `mixed_dtype` None it rounds nothing, and only looks for the first inf or NaN."""

    def __init__(self, graph: Graph, mixed_dtype: str | None, level: int, ledger: Ledger) -> None:
        self.graph, self.mixed_dtype, self.level, self.ledger = graph, mixed_dtype, level, ledger
        self.rules = rules(graph, mixed_dtype, level)
        self.layers = [layer_of(node.source.module) for node in graph.nodes]
        self.weights = {graph.values[value].storage for value in graph.parameters.values()}
        self.makers = {
            graph.values[value].storage: index
            for index, node in enumerate(graph.nodes)
            for value in (node.results if kind_of(node) != "view" else ())
        }

    def call(self, index: int, op: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        node, rule = self.graph.nodes[index], self.rules[index]
        if not any(rule):
            return op(*args, **kwargs)
        for position in rule.operands:
            storage = self.graph.values[node.args[position]["value"]].storage
            # A value too large for 16 bits is the fault of the op that made it.
            maker = min(self.makers.get(storage, index), index)
            copy = args[position].clone()
            self.round(copy, maker, "weights" if storage in self.weights else None)
            args[position] = args[position].copy_(copy) if position == 0 and node.name.endswith("_") else copy
        if self.mixed_dtype and node.name == FUSED_LOSS:
            result = rounded_linear_cross_entropy_step(
                lambda x, part: self.round(x, index, part), self.ledger.loss_scale, *args
            )
        elif self.mixed_dtype and kind_of(node) == "attention":
            with rounding_inside(lambda tensor, what: self._round_in_attention(tensor, what, index)):
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
        results = [result] if isinstance(result, Tensor) else result
        for position in rule.rounded:
            self.round(results[position], index)
            self._blame_if_new(results[position], node, args, only_if_seen=True)
        for position in rule.watched:
            self._blame_if_new(results[position], node, args)
        return result

    def _round_in_attention(self, tensor: Tensor, what: str, index: int) -> None:
        if what != "scores" or softmax_in_16_bits(self.mixed_dtype, self.level):
            self.round(tensor, index, "forward" if what in ("scores", "weights") else "backward")

    def round(self, tensor: Tensor, index: int, part: str | None = None) -> None:
        """Round in place, since a copy would part the tensor from its views."""
        assert self.mixed_dtype is not None
        node, ledger, largest = self.graph.nodes[index], self.ledger, FORMATS[self.mixed_dtype].largest
        part = part or ("backward" if node.backward else "forward")
        tally, scale = ledger.tally(self.layers[index], part), ledger.loss_scale if part == "backward" else 1.0
        self._saw_non_finite = False
        for chunk in chunks(tensor) if tensor.numel() else ():
            low, high = _extremes(chunk)
            peak, nonzero = max(-low, high), int(chunk.count_nonzero()) if ledger.counts_flushes else 0
            if peak <= largest:
                round_in_place(chunk, self.mixed_dtype)
            else:
                self._saw_non_finite = True
                peak, overflowed = self._round_with_overflow(chunk, node)
                tally.overflowed += overflowed
                if overflowed:
                    ledger.blame(node, part, f"overflowed {self.mixed_dtype} with {peak:,.6g}", peak / scale)
            tally.values += chunk.numel()
            tally.largest, tally.largest_unscaled = max(tally.largest, peak), max(tally.largest_unscaled, peak / scale)
            if nonzero:
                tally.examined += nonzero
                tally.flushed += nonzero - int(chunk.count_nonzero())

    def _round_with_overflow(self, chunk: Tensor, node: Node) -> tuple[float, int]:
        assert self.mixed_dtype is not None
        finite = chunk.isfinite()
        masks = finite & (chunk <= _MASK_BELOW) & (node.name.removesuffix("_") in _MASKING_OPS and not node.backward)
        peak = float(torch.where(finite & ~masks, chunk.abs(), 0).max())
        chunk.copy_(round_to(chunk, self.mixed_dtype)).masked_fill_(masks, -FORMATS[self.mixed_dtype].largest)
        return peak, int((finite & chunk.isinf()).sum())

    def _blame_if_new(self, result: Tensor, node: Node, args: list[Any], only_if_seen: bool = False) -> None:
        """An inf that the op was given, such as a mask's, is not its doing."""
        if self.ledger.fault_in_step or (only_if_seen and not self._saw_non_finite):
            return
        if all(map(math.isfinite, _extremes(result))):
            return
        part = "backward" if node.backward else "forward"
        given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor | float)]
        moves = kind_of(node) == "copy" or node.name == "masked_fill_"  # in place, these only pass an inf on
        if result.isnan().any():
            inherited = any(torch.as_tensor(leaf).isnan().any() for leaf in given if leaf is not result)
            self.ledger.blame(node, part, "was given a NaN by the batch or the weights" if inherited else "made a NaN")
        elif not any(torch.as_tensor(leaf).isinf().any() for leaf in given if leaf is not result or moves):
            self.ledger.blame(node, part, "made an inf")
