"""The dispatch mode that turns the ops run on fake tensors into graph nodes."""

import sys
from collections import Counter
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from modelzoo.device import torch_internals
from modelzoo.device.emulator.arguments import encode, torch_name, with_tensors
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph, Node, Source, Value
from modelzoo.device.emulator.ops import has_kernel
from modelzoo.device.emulator.tracing.frames import is_model_code, lines_above, source_among
from modelzoo.device.emulator.tracing.known_results import KnownResults
from modelzoo.device.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    disable_dispatch_modes,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten

GUESSES_PER_LINE = 3  # then the answer alternates, which ends a `while` on a tensor

MOST_NUMBERS_TO_TRY = 1 << 24  # in the arguments of an op that is run for real to learn its shapes

HOST_READ_FIX = (
    "Keep it a tensor (torch.where for a branch), or pass it out of the step with summarize_scalar or on_host."
)
DYNAMIC_SHAPE_FIX = "Keep the full shape and weight by the mask instead: (x * mask).sum() / mask.sum()."


class UntraceableOp(RuntimeError):
    """The trace cannot go on past an op, since the shapes of its results are not known."""


class Recorder(TorchDispatchMode):
    """`guess` is the answer given to code that asks for a tensor's truth, which a static graph cannot know."""

    def __init__(self, guess: bool) -> None:
        super().__init__()
        self.graph = Graph()
        self.findings: list[Finding] = []
        self.remarks: list[Finding] = []  # findings that cast no doubt on the graph
        self.constants: dict[str, Tensor] = {}
        self.modules: list[str] = []  # the modules being run, outermost first
        self.backward = False
        self.guessed: Counter[Source] = Counter()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._fakes = torch_internals.FakeMaker(self.fake_mode)
        self._known_results = KnownResults(self._fakes)
        self._guess = guess
        self._values: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []  # so that no id is reused
        self._forward_sources: dict[int, Source] = {}
        self._outside = sys._getframe(1)

    def add(self, tensor: Tensor) -> int:
        storage = self._storages.setdefault(torch_internals.storage_id(tensor), len(self._storages))
        self.graph.values.append(Value(tuple(tensor.shape), torch_name(tensor.dtype), tensor.stride(), storage))
        self._alive.append(tensor)
        self._values[id(tensor)] = len(self.graph.values) - 1
        return self._values[id(tensor)]

    def value_of(self, tensor: Tensor) -> int:
        return self._values[id(self.as_fake(tensor))]

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A fake CPU tensor for a real or meta one. Meta tensors themselves would take other paths through torch."""
        if id(tensor) not in self._stand_ins:
            made = self._fake_like(tensor)
            if isinstance(tensor, torch.nn.Parameter):
                torch_internals.mark_as_parameter(made.requires_grad_(tensor.requires_grad))
            self._stand_ins[id(tensor)] = made
            self._alive.append(tensor)
            self.add(made)
        return self._stand_ins[id(tensor)]

    def known(self, tensor: Tensor) -> Tensor:
        """The stand-in for a weight of the model, and any other tensor itself."""
        stand_in = self._stand_ins.get(id(tensor))
        return stand_in if stand_in is not None and isinstance(tensor, torch.nn.Parameter) else tensor

    def as_fake(self, tensor: Tensor) -> Tensor:
        """A real tensor that the step reaches some other way, such as a global, becomes a constant."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            name = f"<constant {len(self.constants)}>"
            self.constants[name] = tensor
            self.graph.state[name] = self._values[id(self.stand_in(tensor))]
        return self._stand_ins[id(tensor)]

    def source(self) -> Source:
        """The line of model code that is running; in the backward pass, that of the op being differentiated."""
        if self.backward and (node := torch_internals.running_autograd_node()) is not None and not self.modules:
            forward = self._forward_sources.get(node, Source())
            own = self.source_of(sys._getframe(1))  # in the `backward` of an autograd function
            return own._replace(module=forward.module) if own.file and is_model_code(own.file) else forward
        return self.source_of(sys._getframe(1))

    def source_of(self, frame: FrameType) -> Source:
        return source_among(self.modules[-1] if self.modules else "", lines_above(frame, self._outside))

    def report(self, code: str, message: str, fix: str) -> None:
        self.findings.append(Finding.at(self.source(), code, message, fix))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_internals.is_device_query(func) and isinstance(args[0], FakeTensor):
            return args[0].device
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        first = args[0] if args else None
        args, kwargs = with_tensors(self.as_fake, args, kwargs)
        try:
            result = self._known_results.call(func, args, kwargs)
        except DataDependentOutputException:
            return self._guess_scalar(func, args)
        except DynamicOutputShapeException:
            return self._guess_shape(func, args, kwargs)
        except RuntimeError as error:
            result = self._without_shape_rule(func, args, kwargs, error)

        outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
        if func is aten.detach.default:
            self._values[id(result)] = self.value_of(args[0])
            self._alive.append(result)
        elif result is None or any(isinstance(output, Tensor) for output in outputs):
            self._record(func, args, kwargs, outputs)
        return first if args and result is args[0] else result

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], outputs: list[Any]) -> None:
        source = self.source()
        if not self.backward:
            self._forward_sources.setdefault(torch_internals.last_autograd_node(), source)
        plain_args = encode(args, self.value_of)
        plain_kwargs = {name: encode(argument, self.value_of) for name, argument in kwargs.items()}
        results = [self.add(output) if isinstance(output, Tensor) else None for output in outputs]
        self.graph.nodes.append(Node(str(func), plain_args, plain_kwargs, results, self.backward, source))

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(...)` inside the step. The node copies it, since the step may write to the result."""
        self.as_fake(tensor)
        result = aten.lift_fresh.default(tensor)  # the fake remembers a small value, so `.item()` on it works
        self._record(aten.clone.default, (tensor,), {}, [result])
        return result

    def _guess_scalar(self, func: Any, args: Any) -> Any:
        truth = not torch_internals.is_item_op(func) or args[0].dtype == torch.bool
        what = "branches on" if truth else "reads"
        self.report("host-read", f"The step {what} a tensor's value, which is not known until it runs.", HOST_READ_FIX)
        if not truth:
            return 1.0 if args[0].is_floating_point() else 1
        source = self.source()
        self.guessed[source] += 1
        return self._guess ^ (self.guessed[source] > GUESSES_PER_LINE and self.guessed[source] % 2 == 0)

    def _guess_shape(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = "Indexing with a mask" if func is aten.index.Tensor else func.__name__.split(".")[0].strip("_2")
        self.report("dynamic-shape", f"{name} gives a shape that depends on the data.", DYNAMIC_SHAPE_FIX)
        # Run it for real on ones, where a mask selects everything, to learn a shape to go on with.
        with disable_dispatch_modes():
            args, kwargs = tree_map_only(Tensor, _placeholder, (args, kwargs))
            result = func(*args, **kwargs)
        return tree_map_only(Tensor, self.stand_in, result)

    def _without_shape_rule(self, func: Any, args: Any, kwargs: dict[str, Any], error: RuntimeError) -> Any:
        """torch's rules for the shapes of rare ops may refuse what the op itself takes. So such an op is tried for real.

        It has no kernel, which the checks will say; its result only lets the trace go on. If an op that has a kernel
        fails, the step is at fault, and would fail on a CPU too.
        """
        if has_kernel(str(func)):
            raise error
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if sum(tensor.numel() for tensor in tensors) <= MOST_NUMBERS_TO_TRY:
            with suppress(RuntimeError), disable_dispatch_modes():
                real_args, real_kwargs = tree_map_only(Tensor, _real_ones, (args, kwargs))
                return tree_map_only(Tensor, self._fake_like, func(*real_args, **real_kwargs))
        self._record(func, args, kwargs, [])
        raise UntraceableOp(str(error)) from error

    def _fake_like(self, tensor: Tensor) -> Tensor:
        return self._fakes.make(tensor.shape, tensor.stride(), 0, tensor.dtype)


def _real_ones(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).fill_(1)


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
