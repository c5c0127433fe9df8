"""Capturing a step: run it on fake tensors, which have shapes but no data, and record what it does.

A model on the meta device captures as well as a real one, so compiling needs no memory for weights.
"""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from modelzoo.device.base import Step
from modelzoo.device.emulator.arguments import NotPlainData
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph, Source
from modelzoo.device.emulator.tracing import frozen
from modelzoo.device.emulator.tracing.hooks import tracing
from modelzoo.device.emulator.tracing.recorder import Recorder, is_users
from modelzoo.device.host import HostCall, deferred_host_calls

Slots = dict[str, tuple[dict[str, Any], str]]  # a tensor's name, and the mapping and key that hold it


@dataclass
class Capture:
    """A graph, and what stays on the host: the form of the step's results, and tensors that no module holds."""

    graph: Graph
    findings: list[Finding]
    constants: dict[str, Tensor]
    leaves: list[Any] = field(default_factory=list)  # of (result, host calls); `Tensor` marks a graph output
    nesting: TreeSpec | None = None
    other_arms: Graph | None = None  # where the step branches on a tensor: the graph of the other guess

    def unpack(self, outputs: list[Tensor]) -> tuple[Any, list[HostCall]]:
        assert self.nesting is not None
        remaining = iter(outputs)
        return tree_unflatten([next(remaining) if leaf is Tensor else leaf for leaf in self.leaves], self.nesting)


def tensor_slots(model: nn.Module) -> Slots:
    """Parameters, buffers and plain tensor attributes."""
    return {
        f"{path}.{key}".lstrip("."): (holder, key)
        for path, module in model.named_modules()
        for holder in (module._parameters, module._buffers, vars(module))
        for key, tensor in holder.items()
        if isinstance(tensor, Tensor)
    }


def capture(model: nn.Module, step: Step, inputs: tuple[Any, ...], backward: bool) -> Capture:
    """Trace `step(model, *inputs)`, leaving the model as it was. A step that is not static is traced again, to say where."""
    with frozen.host_randomness_kept() as drew:
        result, recorder, changed = _trace(model, step, inputs, backward)
        if recorder.guessed or changed or drew():  # the other guess reaches the other arm of each branch
            again, _, _ = _trace(model, step, inputs, backward, guess=True, watch=changed, watch_draws=drew())
            result.findings += again.findings
            result.other_arms = again.graph if recorder.guessed else None
            if again.graph.loss_scale is not None:  # a parameter that either arm trains does get a gradient
                result.graph.gradients |= dict.fromkeys(again.graph.gradients.keys() - result.graph.gradients, -1)
            result.findings += _used_unseen(model, step, inputs, backward, changed, result)
    return result


def _used_unseen(
    model: nn.Module,
    step: Step,
    inputs: tuple[Any, ...],
    backward: bool,
    changed: dict[frozen.Place, Any],
    first: Capture,
) -> list[Finding]:
    """A counter that passed through `math` escapes the watch, but then the next step's graph differs."""
    if not changed or first.findings:
        return []
    second, _, _ = _trace(model, step, inputs, backward, preset=changed)
    different = (ours for ours, theirs in zip(first.graph.nodes, second.graph.nodes, strict=False) if ours != theirs)
    node = next(different, None)
    return [frozen.frozen_finding(node.source, next(iter(changed)))] if node else []


def _trace(
    model: nn.Module,
    step: Step,
    inputs: tuple[Any, ...],
    backward: bool,
    guess: bool = False,
    watch: dict[frozen.Place, Any] | None = None,
    watch_draws: bool = False,
    preset: dict[frozen.Place, Any] | None = None,
) -> tuple[Capture, Recorder, dict[frozen.Place, Any]]:
    recorder = Recorder(guess)
    graph = recorder.graph
    result = Capture(graph, recorder.findings, recorder.constants)
    before = frozen.python_values(model)

    def report_use(place: frozen.Place) -> None:
        recorder.findings.append(frozen.frozen_finding(recorder.source(), place))

    with ExitStack() as stack:
        stack.enter_context(_restoring(model))
        # Fake tensors log each error before raising it.
        stack.enter_context(mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")  # it is a finding already
        stand_ins = _swap_in_fakes(model, recorder)
        watching = {place: frozen.watched(before[place], partial(report_use, place)) for place in watch or ()}
        for (path, name), value in (preset or watching).items():
            vars(model.get_submodule(path))[name] = value
        inputs = tree_map_only(Tensor, lambda tensor: recorder.stand_in(tensor.detach()), inputs)
        graph.inputs = [recorder.value_of(leaf) for leaf in tree_flatten(inputs)[0] if isinstance(leaf, Tensor)]
        calls = stack.enter_context(deferred_host_calls())
        try:
            with tracing(recorder, model), torch.set_grad_enabled(backward), ExitStack() as watchers:
                if watch_draws:
                    watchers.enter_context(frozen.reporting_host_randomness(recorder))
                output = step(model, *inputs)
                if backward:
                    _differentiate(output, {name: stand_ins[name] for name in graph.parameters}, recorder)
        except Exception as error:
            if not (recorder.findings or guess or _about_tracing(error)):
                raise  # the user's own fault, as it would be on a CPU
            recorder.findings.append(_failure(error))
            graph.loss_scale = None
        else:
            leaves, result.nesting = tree_flatten((output, calls))
            graph.outputs = [recorder.value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            result.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            for name, (holder, key) in tensor_slots(model).items():
                if holder[key] is not stand_ins.get(name):
                    graph.rebound[name] = recorder.value_of(holder[key])
                    if name not in stand_ins and (place := tuple(name.rpartition(".")[::2])) in before:
                        recorder.findings.append(frozen.frozen_finding(_maker(graph, name), (place[0], place[1])))
            used = {*graph.outputs, *graph.rebound.values(), *(value for node in graph.nodes for value in node.inputs)}
            graph.state = {name: value for name, value in graph.state.items() if value in used}
        after = {} if watch else frozen.python_values(model)
    return result, recorder, {place: value for place, value in after.items() if before.get(place, value) != value}


def _maker(graph: Graph, name: str) -> Source:
    return next((node.source for node in graph.nodes if graph.rebound[name] in node.outputs), Source())


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Undo whatever the trace leaves in the modules' attributes, lists and dicts."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [value for attributes in holders for value in attributes.values() if isinstance(value, dict | list)]
    saved = [holder.copy() for holder in holders]
    try:
        yield
    finally:
        for holder, content in zip(holders, saved, strict=True):
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(content)


def _swap_in_fakes(model: nn.Module, recorder: Recorder) -> dict[str, Tensor]:
    stand_ins, seen = {}, set()
    for name, (holder, key) in tensor_slots(model).items():
        tensor = holder[key]
        holder[key] = stand_ins[name] = recorder.stand_in(tensor)
        if id(tensor) not in seen:
            seen.add(id(tensor))
            table = recorder.graph.parameters if isinstance(tensor, nn.Parameter) else recorder.graph.state
            table[name] = recorder.value_of(stand_ins[name])
    return stand_ins


def _differentiate(loss: Tensor, weights: dict[str, Tensor], recorder: Recorder) -> None:
    recorder.backward = True
    with torch.utils._python_dispatch._disable_current_modes():
        scale = recorder.stand_in(torch.ones((), dtype=loss.dtype))
    recorder.graph.loss_scale = recorder.value_of(scale)
    # `backward`, not `autograd.grad`, which reentrant activation checkpointing refuses.
    loss.backward(scale)
    for name, weight in weights.items():
        if weight.grad is not None:
            recorder.graph.gradients[name] = recorder.value_of(weight.grad)


def _about_tracing(error: Exception) -> bool:
    from_fakes = type(error).__module__.startswith("torch._subclasses") or "FakeTensor" in str(error)
    return from_fakes or isinstance(error, NotPlainData | NotImplementedError)


def _failure(error: Exception) -> Finding:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    source = Source("", frames[-1].filename, frames[-1].lineno or 0) if frames else Source()
    if isinstance(error, NotPlainData):
        message, fix = f"An op is given a {error}, which a graph cannot hold.", "Leave it out; use torch.manual_seed."
    else:
        message = f"Tracing stopped here: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        fix = "Mend any other findings first, since this may follow from them; else use ordinary tensor ops here."
    return Finding.at(source, "capture-failed", message, fix)
