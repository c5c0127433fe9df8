"""A model's variables, which the device holds and TensorFlow has copies of."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from modelzoo.device.csx import Emulator
from modelzoo.estimator.dtypes import DEVICE_TYPES, to_device, to_host
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.graphs import only_reads, resources_of


def device_variables() -> list[Any]:
    """Those that are saved, and of a type and shape that the device can hold. A metric's totals stay in TensorFlow."""
    return [
        variable
        for variable in v1.global_variables()
        if variable.op.type == "VarHandleOp" and variable.dtype in DEVICE_TYPES and variable.shape.is_fully_defined()
    ]


def device_name(variable: Any) -> str:
    return f"{variable.op.name.replace('.', '|')}:0"  # to torch, a dot would mean a submodule


class Access(NamedTuple):
    """The variables, by name, that some ops use, and those of them that they may change."""

    used: set[str]
    changed: set[str]


class SharedVariables:
    """Copies a variable from the device to TensorFlow only when TensorFlow needs it, and back when it was changed."""

    def __init__(self, device: Emulator, run: Callable[..., Any]) -> None:
        """Make this in the graph, with the `run` of a session whose variables have their values."""
        self.device, self._run = device, run
        self.variables = {device_name(variable): variable for variable in device_variables()}
        self.outdated: set[str] = set()  # in TensorFlow
        self._names = {variable.op: name for name, variable in self.variables.items()}
        self._assignments: dict[str, tuple[Any, Any]] = {}
        self.holder = nn.Module()
        for name, variable in self.variables.items():
            value = v1.placeholder(variable.dtype, variable.shape)
            self._assignments[name] = value, tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
            self.holder.register_buffer(name, to_device(run(variable), variable.dtype).clone())
        device.adopt(self.holder)
        device.start()

    def access_of(self, ops: Iterable[Any]) -> Access:
        access = Access(set(), set())
        for op in ops:
            names = {self._names[resource] for resource in resources_of(op) if resource in self._names}
            access.used.update(names)
            access.changed.update(() if only_reads(op) else names)
        return access

    def copy_to_tensorflow(self, names: set[str]) -> None:
        if not (names := names & self.outdated):
            return
        self.device.sync()
        for name in names:
            value, assignment = self._assignments[name]
            self._run(assignment, {value: to_host(self.holder.get_buffer(name), value.dtype)})
        self.outdated -= names

    def copy_to_device(self, names: set[str]) -> None:
        if not names:
            return
        values = self._run({name: self.variables[name] for name in names})
        with self.device.host_access():
            for name, value in values.items():
                self.holder.get_buffer(name).copy_(to_device(value, self.variables[name].dtype))
