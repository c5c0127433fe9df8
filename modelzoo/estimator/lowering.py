"""From a step of a TensorFlow graph to one `Graph` of the device."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelzoo.device.emulator.graph import Graph
from modelzoo.estimator.building import Built
from modelzoo.estimator.dtypes import DEVICE_TYPES
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.gradients import before_update
from modelzoo.estimator.graphs import ancestors, in_order, ops_of
from modelzoo.estimator.ops import sparse_rows
from modelzoo.estimator.spec import ModeKeys
from modelzoo.estimator.stages import Stages
from modelzoo.estimator.tidying import tidy
from modelzoo.estimator.translator import Foreign, Handle, Stranded, Translator
from modelzoo.estimator.variables import device_name

Shapes = Mapping[Any, tuple[int, ...]]  # by a tensor's `ref()`


@dataclass
class LoweredStep:
    """A graph, and how its inputs and outputs meet TensorFlow's tensors, which are given by their `ref()`."""

    graph: Graph
    inputs: list[Any] = field(default_factory=list)  # they follow the graph's first input, `Translator.draw`
    outputs: dict[Any, int] = field(default_factory=dict)  # their places among the graph's
    known: dict[Any, np.ndarray] = field(default_factory=dict)  # needed, and the same at every step
    constants: dict[str, Tensor] = field(default_factory=dict)  # the graph's state, apart from variables
    written: set[str] = field(default_factory=set)  # variables
    checks: dict[int, tuple[Any, str]] = field(default_factory=dict)  # outputs that must be true, and whose they are
    gradients_fit: int | None = None  # the output that is false after an overflow, when no variable is changed
    scales_all: bool = False  # whether the loss scale reaches every gradient that is applied
    host_ops: list[Any] = field(default_factory=list)  # what TensorFlow runs afterwards
    stranded: dict[Any, Stranded] = field(default_factory=dict)  # why, by op
    branched: set[Any] = field(default_factory=set)


def lower(
    built: Built, variables: Sequence[Any], stages: Stages, shapes: Shapes, targets: list[Any], in_16_bits: bool
) -> LoweredStep:
    """`targets` are the tensors and ops that are asked for, and `shapes` those of `stages.given`."""
    if built.mode == ModeKeys.TRAIN:
        lowering = _Lowering(built, variables, stages, shapes)
        if lowering.lower_training(in_16_bits):
            return lowering.finish(targets)
    lowering = _Lowering(built, variables, stages, shapes)
    lowering.lower_in_order()
    return lowering.finish(targets)


class _Lowering:
    def __init__(self, built: Built, variables: Sequence[Any], stages: Stages, shapes: Shapes) -> None:
        self.built, self.stages = built, stages
        self.translator = translator = Translator()
        self.graph = graph = translator.graph
        self.step = LoweredStep(graph)
        self.value_of = translator.recorder.value_of
        self.remaining = set(stages.rest)

        trainable = {variable.op for variable in v1.trainable_variables()}
        for variable in variables:
            handle = Handle(
                device_name(variable), translator.new_input(variable.shape.as_list(), DEVICE_TYPES[variable.dtype])
            )
            translator.variables[variable.op] = handle
            table = graph.parameters if variable.op in trainable else graph.state
            table[handle.name] = self.value_of(handle.tensor)
        for tensor in stages.given:
            shape = shapes.get(tensor.ref(), ())
            is_held = tensor.dtype in DEVICE_TYPES
            given = translator.new_input(shape, DEVICE_TYPES[tensor.dtype]) if is_held else Foreign(shape)
            translator.values[tensor.ref()] = given

    def lower_in_order(self) -> None:
        with self.translator.recording():
            self._translate(self.remaining)

    def lower_training(self, in_16_bits: bool) -> bool:
        """The forward pass, the backward pass of the scaled loss, and then all the rest as the graph's update.

        Returns false if the loss or a gradient has to be left to TensorFlow.
        """
        translator, graph, passes = self.translator, self.graph, self.built.backward_passes
        loss = before_update(self.built.spec.loss, passes)
        seeds = [seed for one in passes for seed in one.seeds]
        gradients = [values for one in passes for values in one.results if values.op in self.remaining]
        scale = translator.new_input((), torch.float32)
        graph.loss_scale = self.value_of(scale)

        with translator.recording():
            self._translate(ancestors(ops_of([loss, seeds, [one.targets for one in passes]])))
            if not self._on_device([loss, *seeds]):
                return False
            translator.recorder.backward = True
            for seed in seeds:
                translator.values[seed.ref()] = self._tensor(seed) * scale
            self._translate(ancestors(ops_of(gradients)))
            if not self._on_device(gradients):
                return False

            self._add_output(loss)
            graph.update_start = len(graph.nodes)
            for variable, values in (pair for one in passes for pair in one.by_variable):
                if variable in translator.variables and self._on_device([values]):
                    graph.gradients[translator.variables[variable].name] = self.value_of(self._tensor(values))
            if in_16_bits and gradients:
                self.step.scales_all = translator.written.isdisjoint(graph.parameters)
                self._update_unless_overflowed(gradients, scale)
            else:
                self._translate(self.remaining)
        return True

    def _update_unless_overflowed(self, gradients: list[Any], scale: Tensor) -> None:
        translator = self.translator
        for gradient in gradients:
            translator.values[gradient.ref()] = self._tensor(gradient) / scale
        sums = [self._tensor(gradient).sum(dtype=torch.float32) for gradient in gradients]
        fit = torch.stack(sums).isfinite().all()
        self.step.gradients_fit = self._output_place(fit)
        with translator.only_if(fit, exempt=[device_name(v1.train.get_global_step())]):
            self._translate(self.remaining)

    def _translate(self, ops: set[Any]) -> None:
        for op in in_order(ops & self.remaining):
            self.translator.translate(op)
            self.remaining.remove(op)

    def _on_device(self, tensors: list[Any]) -> bool:
        return all(isinstance(self.translator.values.get(tensor.ref()), Tensor | np.ndarray) for tensor in tensors)

    def _tensor(self, tensor: Any) -> Tensor:
        return self.translator.tensor(self.translator.values[tensor.ref()], tensor.dtype)

    def _add_output(self, tensor: Any) -> None:
        self.step.outputs[tensor.ref()] = self._output_place(self._tensor(tensor))

    def _output_place(self, tensor: Tensor) -> int:
        value = self.value_of(tensor)
        if value not in self.graph.outputs:
            self.graph.outputs.append(value)
        return self.graph.outputs.index(value)

    def finish(self, targets: list[Any]) -> LoweredStep:
        translator, graph, step = self.translator, self.graph, self.step
        step.host_ops = self._host_ops(targets)
        given = {tensor.ref() for tensor in self.stages.given}
        for tensor in [*targets, *(tensor for op in step.host_ops for tensor in op.inputs)]:
            if isinstance(tensor, tf.Tensor) and tensor.ref() not in given:
                if isinstance(value := translator.values.get(tensor.ref()), Tensor):
                    self._add_output(tensor)
                elif isinstance(value, np.ndarray):
                    step.known[tensor.ref()] = value
        step.checks = {self._output_place(holds): (op, message) for holds, op, message in translator.checks}
        step.written, step.stranded, step.branched = translator.written, translator.stranded, translator.branched

        tidy(graph)
        used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        graph.inputs = [self.value_of(translator.draw)]
        for tensor in self.stages.given:
            if isinstance(value := translator.values[tensor.ref()], Tensor) and self.value_of(value) in used:
                graph.inputs.append(self.value_of(value))
                step.inputs.append(tensor)
        self._name_constants()
        return step

    def _host_ops(self, targets: list[Any]) -> list[Any]:
        """The stranded ops, and those whose results they need and the device only followed as symbols."""
        ops = set(self.translator.stranded)
        pending = [*targets, *(tensor for op in ops for tensor in op.inputs)]
        while pending:
            tensor = pending.pop()
            is_symbol = isinstance(tensor, tf.Tensor) and sparse_rows.is_symbol(
                self.translator.values.get(tensor.ref())
            )
            if is_symbol and tensor.op not in ops:
                ops.add(tensor.op)
                pending += tensor.op.inputs
        return in_order(ops)

    def _name_constants(self) -> None:
        """After their contents, since the device keeps those of all graphs together."""
        for name, constant in self.translator.recorder.constants.items():
            if name in self.graph.state:
                contents = constant.reshape(-1).view(torch.uint8).numpy().tobytes() if constant.numel() else b""
                digest = hashlib.sha256(f"{constant.dtype}{constant.shape}".encode() + contents).hexdigest()
                self.graph.state[f"{name} {digest[:16]}"] = self.graph.state.pop(name)
                self.step.constants[f"{name} {digest[:16]}"] = constant
