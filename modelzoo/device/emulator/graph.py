"""A captured step as plain data. Nothing here depends on a framework."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FORMAT_VERSION = 1

BYTES = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16,
}  # fmt: skip


class Value(NamedTuple):
    """One tensor of a graph, without its data."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    storage: int  # views and in-place results share it with their source

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype


class Source(NamedTuple):
    """The module and the line of model code that an op came from."""

    module: str = ""
    file: str = ""
    line: int = 0
    # Where that code is an installed library's, such as transformers': the user's own line that led to it.
    caller_file: str = ""
    caller_line: int = 0

    @property
    def users_line(self) -> tuple[str, int]:
        return (self.caller_file, self.caller_line) if self.caller_file else (self.file, self.line)


class Node(NamedTuple):
    """One op. In its arguments `{"value": i}` is a tensor, and other one-key mappings are what JSON lacks."""

    op: str  # namespace.name.overload
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[int | None]
    backward: bool
    source: Source

    @property
    def name(self) -> str:
        """The op without namespace and overload."""
        return self.op.split(".")[1]

    @property
    def inputs(self) -> list[int]:
        return references([*self.args, *self.kwargs.values()])

    @property
    def results(self) -> list[int]:
        return [value for value in self.outputs if value is not None]

    @property
    def touched(self) -> list[int]:
        return self.inputs + self.results


def references(arguments: list[Any]) -> list[int]:
    """The values that some arguments name, at any depth."""
    found = []
    for argument in arguments:
        if type(argument) is list:
            found += references(argument)
        elif type(argument) is dict and "value" in argument:
            found.append(argument["value"])
    return found


@dataclass
class Graph:
    """The nodes run in order. Every integer below is an index into `values`."""

    values: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)  # the batch's tensors
    parameters: dict[str, int] = field(default_factory=dict)  # a tied weight appears once
    state: dict[str, int] = field(default_factory=dict)  # buffers and constants
    loss_scale: int | None = None  # the seed of the backward pass; None in a graph without one
    outputs: list[int] = field(default_factory=list)
    gradients: dict[str, int] = field(default_factory=dict)
    rebound: dict[str, int] = field(default_factory=dict)  # state that the step replaces by assignment
    # A training graph may apply its own gradients, in the nodes from this one on. They run in float32, and only if
    # the loss, which is then the first output, is finite. Without it, the gradients are summed for an `Updater`.
    update_start: int | None = None

    @property
    def parameter_count(self) -> int:
        return sum(self.values[value].size for value in self.parameters.values())

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **vars(self)}, separators=(",", ":"), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Graph":
        data = json.loads(text)
        if (version := data.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(f"graph format {version} is not the supported {FORMAT_VERSION}")
        data["values"] = [Value(tuple(shape), dtype, tuple(strides), s) for shape, dtype, strides, s in data["values"]]
        data["nodes"] = [Node(*node[:5], Source(*node[5])) for node in data["nodes"]]  # type: ignore[call-arg]
        return cls(**data)

    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()
