"""Capturing a step: run it on fake tensors, which have shapes but no data, and record what it does.

A model on the meta device captures as well as a real one, so compiling needs no memory for weights.
"""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.device import torch_internals
from modelzoo.device.emulator.arguments import NotPlainData
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph, Source
from modelzoo.device.emulator.program import Program, mark_batch_axis
from modelzoo.device.emulator.slots import tensor_slots
from modelzoo.device.emulator.tracing import carried, frozen
from modelzoo.device.emulator.tracing.fingerprint import Fingerprint
from modelzoo.device.emulator.tracing.frames import Line, is_installed, is_ours, source_among
from modelzoo.device.emulator.tracing.hooks import tracing
from modelzoo.device.emulator.tracing.recorder import Recorder, UntraceableOp
from modelzoo.device.emulator.tracing.unused import without_gradient
from modelzoo.device.host import HostCall, Inputs, Step, deferred_host_calls
from modelzoo.device.torch_internals import TreeSpec, tree_flatten, tree_map_only, tree_unflatten
from modelzoo.errors import ModelZooError


@dataclass(frozen=True, kw_only=True)
class CapturedProgram(Program):
    """A program from PyTorch, with what stays on the host: the form of its results, and tensors that no module holds."""

    constants: dict[str, Tensor]
    leaves: list[object]  # of (result, host calls); the class `Tensor` marks a graph output
    nesting: TreeSpec | None

    def unpack(self, outputs: list[Tensor]) -> tuple[Any, list[HostCall]]:
        """The step's result and its host calls, from the outputs of one run of the graph."""
        assert self.nesting is not None
        remaining = iter(outputs)
        return tree_unflatten([next(remaining) if leaf is Tensor else leaf for leaf in self.leaves], self.nesting)


@dataclass
class _Trace:
    """One pass through the step."""

    recorder: Recorder
    leaves: list[object] = field(default_factory=list)
    nesting: TreeSpec | None = None
    changed: dict[frozen.Place, float] = field(default_factory=dict)  # the Python numbers that the step set
    keeps_tensors: bool = False  # whether it left any in a list or a dict, or in an attribute that had none


def capture(
    model: nn.Module, step: Step, inputs: Inputs, backward: bool, batch_size: int | None = None, sparing: bool = False
) -> CapturedProgram:
    """Record `step(model, *inputs)`, and with `backward` the gradients of its result, leaving the model as it was.

    The model's tensors and the inputs are swapped for fakes, and each op that reaches torch's dispatcher becomes a node.
    Where the step asks for a tensor's value, that is a finding, and a guess lets the trace go on to find more.

    A step that guessed, changed a Python number or drew a random one is not static. It is traced a second time, with
    the opposite guess so as to reach the other arm of each branch, and with those numbers watched so as to name the
    lines that use them. `batch_size` is by default the length of the first input.

    `sparing` is for a step whose Python must run only once. It leaves out the traces that look for more hidden state.
    """
    with frozen.host_randomness_kept() as drew:
        globals_changed = (lambda: False) if sparing else _watch_globals(model, step)
        first = _trace(model, step, inputs, backward)
        graph, findings = first.recorder.graph, first.recorder.findings
        remarks = first.recorder.remarks
        trained = set(graph.gradients)
        other_arms = None
        if first.recorder.guessed or first.changed or drew():
            second = _trace(model, step, inputs, backward, guess=True, watch=first.changed, watch_draws=drew()).recorder
            findings += second.findings
            remarks += second.remarks
            trained |= second.graph.gradients.keys()
            other_arms = second.graph if first.recorder.guessed else None
        if not (findings or sparing) and (first.changed or globals_changed()):
            findings += _used_unseen(model, step, inputs, backward, first)
        if not (findings or sparing) and first.keeps_tensors:
            findings += _trace(model, step, inputs, backward, twice=True).recorder.findings
    if graph.loss_scale is not None:
        findings += without_gradient(model, trained)
    return CapturedProgram(
        graph,
        mark_batch_axis(graph, batch_size),
        findings + remarks,
        other_arms,
        constants=first.recorder.constants,
        leaves=first.leaves,
        nesting=first.nesting,
    )


def _watch_globals(model: nn.Module, step: Step) -> Callable[[], bool]:
    """A test of whether Python state outside the model has changed. Our own models keep none, and are spared the search."""
    if all(type(module).__module__.startswith(("modelzoo.", "torch.")) for module in model.modules()):
        return lambda: False
    before = Fingerprint(model, [step])
    return lambda: Fingerprint(model, [step]) != before


def _used_unseen(model: nn.Module, step: Step, inputs: Inputs, backward: bool, first: _Trace) -> list[Finding]:
    """A counter that is global, or passes through `math`, escapes the watch, but then the next step's graph differs."""
    following = _trace(model, step, inputs, backward, preset=first.changed)
    for ours, theirs in zip(first.recorder.graph.nodes, following.recorder.graph.nodes, strict=False):
        if ours != theirs:
            return [frozen.frozen_finding(ours.source, next(iter(first.changed), None))]
    return []


def _trace(
    model: nn.Module,
    step: Step,
    inputs: Inputs,
    backward: bool,
    guess: bool = False,
    watch: dict[frozen.Place, float] | None = None,
    watch_draws: bool = False,
    preset: dict[frozen.Place, float] | None = None,
    twice: bool = False,
) -> _Trace:
    """Uses of the numbers in `watch` are reported. Those in `preset` start at the given values.

    With `twice` the step runs again, to report what it reads of the tensors that its first run left behind.
    """
    recorder = Recorder(guess)
    graph = recorder.graph
    result = _Trace(recorder)
    before = frozen.python_values(model)

    def report_use(place: frozen.Place) -> None:
        recorder.findings.append(frozen.frozen_finding(recorder.source(), place))

    with ExitStack() as stack:
        stack.enter_context(_restoring(model))
        stack.enter_context(torch_internals.quiet_fake_tensors())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")  # it is a finding already
        stand_ins = _swap_in_fakes(model, recorder)
        kept_before = carried.kept_tensors(model, stand_ins)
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
                if twice:
                    recorder.findings += carried.read_by_next_step(
                        model, recorder, stand_ins, lambda: step(model, *inputs)
                    )
                elif backward:
                    _differentiate(output, {name: stand_ins[name] for name in graph.parameters}, recorder)
        except Exception as error:
            if not (recorder.findings or guess or _about_tracing(error) or _raised_in_a_library(error)):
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
        result.keeps_tensors = carried.kept_tensors(model, stand_ins).keys() != kept_before.keys()
        after = {} if watch else frozen.python_values(model)
    result.changed = {place: value for place, value in after.items() if before.get(place, value) != value}
    return result


def _maker(graph: Graph, name: str) -> Source:
    return next((node.source for node in graph.nodes if graph.rebound[name] in node.outputs), Source())


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Undo whatever the trace leaves in the modules' attributes, lists and dicts."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [value for attributes in holders for value in attributes.values() if isinstance(value, dict | list)]
    saved = [holder.copy() for holder in holders]
    # A scripted module keeps its tensors in C++, behind holders that only look like dicts.
    scripted = [
        (holder, key, holder[key]) for holder, key in tensor_slots(model).values() if not isinstance(holder, dict)
    ]
    try:
        yield
    finally:
        for holder, key, tensor in scripted:
            holder[key] = tensor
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
    with torch_internals.disable_dispatch_modes():
        scale = recorder.stand_in(torch.ones((), dtype=loss.dtype))
    recorder.graph.loss_scale = recorder.value_of(scale)
    # `backward`, not `autograd.grad`, which reentrant activation checkpointing refuses.
    loss.backward(scale)
    for name, weight in weights.items():
        if weight.grad is not None:
            recorder.graph.gradients[name] = recorder.value_of(weight.grad)


def _about_tracing(error: Exception) -> bool:
    return torch_internals.is_fake_tensor_error(error) or isinstance(
        error, NotPlainData | NotImplementedError | UntraceableOp
    )


def _lines_of(error: Exception) -> list[Line]:
    """Innermost first."""
    return [(frame.filename, frame.lineno or 0) for frame in reversed(traceback.extract_tb(error.__traceback__))]


def _raised_in_a_library(error: Exception) -> bool:
    """A library's model may not stand fake tensors, and its traceback would not show the user what to change."""
    file = source_among("", _lines_of(error)).file
    return is_installed(file) and not is_ours(file) and not isinstance(error, ModelZooError)


def _failure(error: Exception) -> Finding:
    source = source_among("", _lines_of(error))
    if isinstance(error, NotPlainData):
        message, fix = f"An op is given a {error}, which a graph cannot hold.", "Leave it out; use torch.manual_seed."
    else:
        message = f"Tracing stopped here: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        fix = "Mend any other findings first, since this may follow from them. If the step also fails on the CPU, that "
        fix += "gives the whole traceback; if not, use ordinary tensor ops here."
    return Finding.at(source, "capture-failed", message, fix)
