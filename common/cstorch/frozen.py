"""Finding the Python values that a traced function freezes: its arguments, and the variables that it reads.

The body runs once, so a value that changes afterwards is ignored. That is seen when it happens, by comparing each
call with the first. A compile has only the first, so there the loop's source says which variables will change.
"""

import ast
import dis
import functools
import inspect
import itertools
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from modelzoo.common.cstorch.optim.lr_scheduler import ScheduledRate
from modelzoo.common.pytorch.metrics import CBMetric
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Source
from modelzoo.device.emulator.tracing.frames import is_installed, is_model_code
from modelzoo.device.emulator.tracing.frozen import python_values
from modelzoo.device.torch_internals import keystr, tree_flatten_with_path

MOST_PARTS = 8  # instructions after a name that are searched for its attributes and items
_PLAIN = (int, float, str)


class Variable(NamedTuple):
    """A variable, or an attribute or item of one, and the first line that reads it."""

    name: str
    source: Source
    read: Callable[[], Any]


def variables_of(function: Callable[..., Any], arguments: dict[str, Any]) -> list[Variable]:
    """Those that the function reads, and that the script's own functions which it calls read. Closures run later."""
    found: dict[tuple[str, str], Variable] = {}
    pending, seen = [(function, arguments)], set()
    while pending:
        callee, own_arguments = pending.pop()
        callee = inspect.unwrap(callee, stop=lambda one: hasattr(one, "is_closure"))
        if not isinstance(callee, FunctionType) or callee in seen or not _is_users_own(callee.__code__.co_filename):
            continue
        seen.add(callee)
        for variable in _read_by(callee, own_arguments):
            found.setdefault((variable.source.file, variable.name), variable)
            value = variable.read()
            if isinstance(value, FunctionType):
                pending.append((value, {}))
            elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
                own_name = value.__func__.__code__.co_varnames[:1]
                pending.append((value.__func__, dict.fromkeys(own_name, value.__self__)))
    return list(found.values())


def _is_users_own(file: str) -> bool:
    return is_model_code(file) and not is_installed(file)


def _read_by(function: FunctionType, arguments: dict[str, Any]) -> Iterator[Variable]:
    """Names, and what follows them as in `self.step` or `state["step"]`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    instructions = list(_instructions(function.__code__))
    for place, instruction in enumerate(instructions):
        name, read = instruction.argval, None
        if instruction.opname == "LOAD_GLOBAL":
            read = functools.partial(function.__globals__.get, name)
        elif instruction.opname == "LOAD_DEREF" and name in cells:
            read = functools.partial(_content, cells[name])
        elif instruction.opname in ("LOAD_FAST", "LOAD_DEREF") and not _can_freeze(arguments.get(name, 0)):
            read = functools.partial(arguments.get, name)
        if read is None or instruction.positions is None:
            continue
        variable = Variable(name, Source("", function.__code__.co_filename, instruction.positions.lineno or 0), read)
        yield variable
        for following, after in itertools.pairwise(instructions[place + 1 : place + 1 + MOST_PARTS]):
            if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                yield (variable := _part_of(variable, following.argval, f".{following.argval}"))
            elif following.opname == "LOAD_CONST" and after.opname == "BINARY_SUBSCR":
                yield (variable := _part_of(variable, following.argval, f"[{following.argval!r}]"))
            elif following.opname != "BINARY_SUBSCR":
                break


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _part_of(whole: Variable, key: Any, spelling: str) -> Variable:
    def read() -> Any:
        """Without running any code of the user's, such as a property."""
        holder = whole.read()
        if isinstance(holder, list) and isinstance(key, int):
            return holder[key] if -len(holder) <= key < len(holder) else None
        if spelling.startswith(".") and isinstance(method := getattr(type(holder), key, None), FunctionType):
            return MethodType(method, holder)
        holder = getattr(holder, "__dict__", None) if spelling.startswith(".") else holder
        return holder.get(key) if isinstance(holder, dict) else None

    return Variable(whole.name + spelling, whole.source, read)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def plain_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The numbers and strings among a call's arguments, by name."""
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    return {
        name + keystr(path): leaf
        for name, argument in arguments.items()
        for path, leaf in tree_flatten_with_path(argument)[0]
        if isinstance(leaf, _PLAIN)
    }


def changed_by_loop(frame: FrameType) -> dict[str, Any]:
    """The variables that the innermost loop around the frame's line assigns to, with their values."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # the file has been edited since
        return {}
    loops = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.For | ast.While) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
    ]
    if not loops:
        return {}
    names = (node for node in ast.walk(max(loops, key=lambda loop: loop.lineno)) if isinstance(node, ast.Name))
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name: value for name, value in (frame.f_globals | dict(frame.f_locals)).items() if name in assigned}


class FrozenValues:
    """The values at a traced function's first call."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        model: nn.Module,
        call: Source,
    ) -> None:
        self._function, self._call = function, call
        self._arguments = plain_arguments(function, args, kwargs)
        self._model, self._attributes = model, python_values(model)
        self._modes = _modes_of(model)
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        variables = ((variable, variable.read()) for variable in variables_of(function, arguments))
        self._variables = [(variable, value) for variable, value in variables if _can_freeze(value)]

    def foreseen(self, changing: dict[str, Any]) -> Iterator[Finding]:
        """From the variables that the loop assigns to."""
        for name, value in self._arguments.items():
            if any(value is other for other in changing.values()):
                yield _frozen_number(f"The argument {name}", value, self._call)
        for variable, value in self._variables:
            if variable.name in changing and changing[variable.name] is value:
                yield _frozen_variable(variable, value)

    def changed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Finding]:
        """At a later call, or once the body has run."""
        now = plain_arguments(self._function, args, kwargs)
        for name, value in self._arguments.items():
            if now.get(name) != value:
                yield _frozen_number(f"The argument {name}", value, self._call)
        for variable, value in self._variables:
            present = variable.read()
            if present is not value and not (
                isinstance(value, _PLAIN) and isinstance(present, _PLAIN) and present == value
            ):
                yield _frozen_variable(variable, value)
        for (path, name), value in python_values(self._model).items():
            if (first := self._attributes.get((path, name), value)) != value and not isinstance(
                self._model.get_submodule(path), CBMetric
            ):
                yield _frozen_number(f"The model's {path}.{name}" if path else f"The model's {name}", first, self._call)
        if _modes_of(self._model) != self._modes:
            message = (
                "A module's mode or a weight's requires_grad has changed, and the device keeps those of the trace."
            )
            fix = "Make the change between two executors."
            yield Finding.at(self._call, "frozen-value", message, fix, "warning")


def _modes_of(model: nn.Module) -> list[bool]:
    return [module.training for module in model.modules()] + [weight.requires_grad for weight in model.parameters()]


def _can_freeze(value: Any) -> bool:
    if isinstance(value, ScheduledRate):  # the graph reads it anew at each step
        return False
    return isinstance(value, _PLAIN) or _holds_tensors(value)


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for _, leaf in tree_flatten_with_path(value)[0])


def _frozen_number(subject: str, value: Any, source: Source) -> Finding:
    message = (
        f"{subject} changes, but the step's Python runs only once, so the device keeps its first value, {value!r:.40}."
    )
    fix = "Count in a tensor that the step updates in place, or use the value only in the loop or in a closure called there."
    return Finding.at(source, "frozen-value", message, fix, "warning")


def _frozen_variable(variable: Variable, value: Any) -> Finding:
    if isinstance(value, _PLAIN):
        return _frozen_number(variable.name, value, variable.source)
    message = f"{variable.name} is given other tensors, and the graph would keep the first."
    fix = "Pass a batch as an argument of the traced function, and update any other tensor in place."
    return Finding.at(variable.source, "frozen-value", message, fix)
