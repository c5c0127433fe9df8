"""Capturing a step that has its own backward pass and update, as a user's own loop does.

The step runs once, and all its ops are recorded in one graph. That is then cut in two by the flow of data. The forward
and backward passes are a program for the device. What works on gradients or on updated weights, such as clipping, is
replayed beside the weights in float32, in order with the calls that were put off: the optimizer's and a scheduler's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelzoo.device.emulator.findings import Finding, Severity
from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.program import mark_batch_axis
from modelzoo.device.emulator.tracing.capture import CapturedProgram, capture
from modelzoo.device.emulator.tracing.hooks import active_recorder
from modelzoo.device.emulator.tracing.recorder import Recorder
from modelzoo.device.host import Inputs
from modelzoo.device.torch_internals import disable_dispatch_modes

HostWork = Node | Callable[[], None]
_HALVES = (torch.float16, torch.bfloat16)


class PutOff(NamedTuple):
    """A call for each replay to make."""

    position: int  # the nodes before it
    call: Callable[[], None]
    is_late: bool  # it follows its own optimizer's step, so it waits for the update whatever other optimizers follow


class Recording:
    """One pass through the step. The functions that the step calls tell this what to do at each replay."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self.recorder = recorder
        self.weights = dict(model.named_parameters())  # their stand-ins
        self.calls: list[PutOff] = []
        self.calls_before_update = 0
        self.backward_passes = 0
        self._late_storages: set[int] = set()  # what differs once the optimizers that have stepped so far really have
        self.update_position: int | None = None
        self.applied: dict[str, int] = {}  # the gradients as the optimizer gets them
        self.live_storages: set[int] = set()
        self._seed: Tensor | None = None

    @property
    def position(self) -> int:
        return len(self.recorder.graph.nodes)

    @property
    def has_gradients(self) -> bool:
        return self._seed is not None

    def report(self, code: str, message: str, fix: str, severity: Severity = "error") -> None:
        """At the user's line that is running. The graph itself is not in doubt."""
        self.recorder.remarks.append(Finding.at(self.recorder.source(), code, message, fix, severity))

    def put_off(self, call: Callable[[], None], is_late: bool = False) -> None:
        self.calls.append(PutOff(self.position, call, is_late))

    def live_number(self, read: Callable[[], float], is_late: bool = False) -> Tensor:
        """A tensor that has, in each replay, the number that `read` gives at this point of the step."""
        with disable_dispatch_modes():
            number = torch.zeros(())
        storage = self.recorder.graph.values[self.recorder.value_of(number)].storage
        self.live_storages.add(storage)
        if is_late:
            self._late_storages.add(storage)

        def refresh() -> None:
            number.fill_(read())

        self.put_off(refresh, is_late)
        return number

    def update(self, weights: list[Tensor]) -> None:
        """An optimizer steps these. With several optimizers, all step where the last does."""
        stepped = {id(self.recorder.known(weight)) for weight in weights}
        if self.update_position is not None:
            self._check_since_last_optimizer(self.update_position)
        for name, weight in self.weights.items():
            if id(weight) in stepped and weight.grad is not None:
                self.applied[name] = self.recorder.value_of(weight.grad)
                self._late_storages |= _storages(self.recorder.graph, [self.recorder.value_of(weight)])
        self.update_position, self.calls_before_update = self.position, len(self.calls)

    def _check_since_last_optimizer(self, position: int) -> None:
        graph = self.recorder.graph
        applied = _storages(graph, self.applied.values())
        for node in graph.nodes[position:]:
            if _storages(graph, node.inputs) & self._late_storages or _written(graph, node) & applied:
                message = "This comes between two optimizers' steps, and the emulator takes those together."
                self.recorder.remarks.append(Finding.at(node.source, "step-order", message, "Move it after the last."))
                return

    def gradients_were_used(self) -> bool:
        graph = self.recorder.graph
        storages = _storages(graph, graph.gradients.values())
        return any(not node.backward and storages & _storages(graph, node.inputs) for node in graph.nodes)

    def backward(self, loss: Tensor, gradient: Tensor | None, options: dict[str, Any]) -> None:
        """The pass starts from the loss scale, which is 1 unless the step has a scaler."""
        recorder = self.recorder
        if self.update_position is not None or self.gradients_were_used():
            message = "This backward pass follows a use of the gradients, and the device updates once, at a step's end."
            self.report(
                "step-order", message, "Add the losses up, or call backward on each, before anything uses .grad."
            )
        if self._seed is None:
            with disable_dispatch_modes():
                self._seed = recorder.stand_in(torch.ones(()))
            recorder.graph.loss_scale = recorder.value_of(self._seed)
        self.backward_passes += 1
        recorder.backward = True
        if gradient is not None:
            seed = gradient * self._seed
        else:
            seed = self._seed.view(loss.shape) if loss.dim() and loss.numel() == 1 else self._seed
        loss.backward(seed, **options)
        recorder.backward = False
        for name, weight in self.weights.items():
            if weight.grad is not None:
                recorder.graph.gradients[name] = recorder.value_of(weight.grad)


class _OwnBackward(TorchFunctionMode):
    """Takes the step's calls of `backward`. It also drops casts to 16 bits, since the emulator does its own rounding."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.backward:
            return self.recording.backward(args[0], kwargs.pop("gradient", None), kwargs)
        if func is torch.autograd.backward:
            gradients = kwargs.pop("grad_tensors", None) or [None] * len(args[0])
            gradients = [gradients] if isinstance(gradients, Tensor) else gradients
            for loss, gradient in zip(args[0], gradients, strict=True):
                self.recording.backward(loss, gradient, {"retain_graph": True, "inputs": kwargs.get("inputs") or None})
            return None
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        return func(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _widened(argument: object) -> object:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _HALVES else argument


class HostPart(NamedTuple):
    """Work beside the weights, in order."""

    work: list[HostWork]
    touches_gradients: bool
    touches_model: bool


@dataclass(frozen=True)
class WholeStep:
    """A captured step in its parts. The integers are indices into the graph's values."""

    program: CapturedProgram  # for the device. Its outputs are all that the other parts and the results need of it.
    before_update: HostPart
    after_update: HostPart
    applied: dict[str, int]
    held: dict[str, int]  # the model's tensors and the constants, by name, for the host's parts
    written: list[int]  # the inputs and the constants that the device's part changes in place
    results: list[int]


def capture_whole_step(model: nn.Module, step: Callable[..., Any], inputs: Inputs, batch_size: int | None) -> WholeStep:
    """Record `step(recording, *inputs)`. It runs a second time only if the first suggests that it is not static."""
    recordings: list[Recording] = []
    is_grad_enabled = torch.is_grad_enabled()

    def recorded(model: nn.Module, *stand_ins: Any) -> Any:
        recordings.append(recording := Recording(model, active_recorder.get()))
        with torch.set_grad_enabled(is_grad_enabled), _OwnBackward(recording):
            return step(recording, *stand_ins)

    program = capture(model, recorded, inputs, backward=False, batch_size=batch_size, sparing=True)
    first, *others = recordings
    whole = _split(program, first)
    if program.other_arms:
        other_arms = _split(replace(program, graph=program.other_arms), others[0]).program.graph
        whole = replace(whole, program=replace(whole.program, other_arms=other_arms))
    return whole


def _storages(graph: Graph, values: Iterable[int]) -> set[int]:
    return {graph.values[value].storage for value in values}


def _written(graph: Graph, node: Node) -> set[int]:
    """The storages that the node changes in place."""
    return set() if kind_of(node) == "view" else _storages(graph, node.inputs) & _storages(graph, node.results)


def _host_positions(graph: Graph, recording: Recording, findings: list[Finding]) -> set[int]:
    """The nodes that follow from a gradient, an updated weight or a live number, or that overwrite what those read."""
    gradients, weights = _storages(graph, graph.gradients.values()), _storages(graph, graph.parameters.values())
    update_position = len(graph.nodes) if recording.update_position is None else recording.update_position
    made, read_on_host, positions = set(recording.live_storages), set[int](), set[int]()
    for position, node in enumerate(graph.nodes):
        read = _storages(graph, node.inputs)
        if node.backward:
            if read & (made - gradients) and not any(finding.code == "step-order" for finding in findings):
                message = (
                    "The loss depends on a gradient, an updated weight or the rate, which the device has only later."
                )
                findings.append(
                    Finding.at(node.source, "step-order", message, "Compute the loss first, from the batch.")
                )
        elif (
            read & (made | gradients)
            or (position >= update_position and read & weights)
            or _written(graph, node) & read_on_host
        ):
            positions.add(position)
        if position in positions:
            made |= _storages(graph, node.results)
            read_on_host |= read
    return positions


def _split(program: CapturedProgram, recording: Recording) -> WholeStep:
    graph, findings = program.graph, list(program.findings)
    on_host = _host_positions(graph, recording, findings)
    device_nodes = [node for position, node in enumerate(graph.nodes) if position not in on_host]
    host_nodes = [graph.nodes[position] for position in sorted(on_host)]

    made_on_host = {value for node in host_nodes for value in node.results}
    for name in (name for name, value in graph.rebound.items() if value in made_on_host):
        source = next(node.source for node in host_nodes if graph.rebound[name] in node.results)
        message = f"{name} is assigned a value that follows from the update, and the graph would not see it."
        findings.append(Finding.at(source, "frozen-value", message, "Write into it instead: tensor.copy_(value)."))

    held = graph.parameters | graph.state
    changed = set[int]().union(*(_written(graph, node) for node in device_nodes))
    given = [*graph.inputs, *(graph.state[name] for name in program.constants if name in graph.state)]
    written = [value for value in given if graph.values[value].storage in changed]
    needed = [*graph.outputs, *recording.applied.values(), *(value for node in host_nodes for value in node.inputs)]
    at_hand = {*made_on_host, *held.values(), *graph.gradients.values()}
    outputs = list(dict.fromkeys([*(value for value in needed if value not in at_hand), *written]))

    used = {*outputs, *graph.rebound.values(), *(value for node in device_nodes for value in node.inputs)}
    state = {name: value for name, value in graph.state.items() if value in used}
    device_graph = replace(graph, nodes=device_nodes, outputs=outputs, state=state)
    batch = mark_batch_axis(device_graph, program.batch.size)
    before, after = _host_parts(graph, recording, on_host)
    if recording.applied.items() != graph.gradients.items() and recording.update_position is not None:
        before = before._replace(touches_gradients=True)
    device_program = replace(program, graph=device_graph, batch=batch, findings=findings)
    return WholeStep(device_program, before, after, recording.applied, held, written, graph.outputs)


def _host_parts(graph: Graph, recording: Recording, positions: set[int]) -> tuple[HostPart, HostPart]:
    """Before the update, and after it. A call goes before the node that was recorded next."""
    update = recording.update_position
    timeline: list[tuple[int, int, bool, HostWork]] = [
        (position, 0, update is not None and (is_late or number >= recording.calls_before_update), call)
        for number, (position, call, is_late) in enumerate(recording.calls)
    ]
    timeline += [
        (position, 1, update is not None and position >= update, graph.nodes[position]) for position in positions
    ]
    timeline.sort(key=lambda entry: entry[:2])

    gradients = _storages(graph, graph.gradients.values())
    of_model = _storages(graph, (value for name, value in (graph.parameters | graph.state).items() if name[0] != "<"))
    parts = []
    for is_after in (False, True):
        work = [one for _, _, after, one in timeline if after == is_after]
        read = _storages(graph, (value for one in work if isinstance(one, Node) for value in one.inputs))
        parts.append(HostPart(work, bool(read & gradients), bool(read & of_model)))
    return parts[0], parts[1]
