"""A cheap summary of the Python state that a captured graph may depend on.

A graph has that state built in: a float attribute is a constant in it, and a hook is a run of its nodes. So when the
fingerprint changes, the step must be captured again. The values in tensors are no part of it, since a graph reads
those each time it runs.
"""

import functools
import sys
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType

import numpy as np
from torch import Tensor, nn

from modelzoo.device.emulator.slots import named_tensors
from modelzoo.device.emulator.tracing.frames import is_installed, is_model_code

MAX_DEPTH = 8  # the references that are followed from a module

_SCALARS = frozenset({type(None), bool, int, str, bytes})
_TABLES = frozenset({dict, OrderedDict, set})
# Objects from these packages change all the time, and no step computes with their attributes.
_OPAQUE = ("logging", "threading", "torch.optim", "torch.utils", "modelzoo.device", "modelzoo.common.trainer")


class Fingerprint:
    """Everything that can be reached from some objects, flattened into a list that is quick to compare.

    It looks inside containers, plain objects and closures. In the user's own code it also follows class attributes,
    and the defaults and globals of functions. Of an installed library's class it notes only which objects it holds.
    """

    def __init__(self, model: nn.Module, roots: Iterable[object], within_model: bool = True) -> None:
        """With `within_model` false, the model's own modules are not looked into when a root leads to one."""
        self._entries: list[object] = []
        self._modules = {id(module): path for path, module in model.named_modules()}
        self._tensors = {id(tensor): name for name, tensor in named_tensors(model).items()}
        # Each object's number in the order of meeting. Holding the object keeps its id from being used again.
        self._seen: dict[int, tuple[int, object]] = {}
        if within_model:
            for module in model.modules():
                self._add_module(module)
        for root in roots:
            self._add(root, MAX_DEPTH)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._entries == other._entries

    def _add(self, value: object, depth: int) -> None:
        entries, kind = self._entries, type(value)
        if kind in _SCALARS:
            entries.append(value)
        elif isinstance(value, float | complex | np.generic | Enum | range | slice):
            entries.append(repr(value))  # under which NaN equals itself, and 1.0 is not 1
        elif isinstance(value, Tensor):
            entries.append(self._describe_tensor(value))
        elif id(value) in self._modules:
            entries.append(self._modules[id(value)])
        elif id(value) in self._seen:
            entries.append(("again", self._seen[id(value)][0]))
        elif not depth:
            entries.append(kind)
        else:
            self._seen[id(value)] = len(self._seen), value
            entries.append(kind)
            self._add_contents(value, depth - 1)

    def _describe_tensor(self, tensor: Tensor) -> tuple[object, ...]:
        """A graph finds the model's tensors by name, but holds on to any other tensor itself."""
        self._seen.setdefault(id(tensor), (len(self._seen), tensor))
        strides = None if tensor.is_sparse else tensor.stride()
        return self._tensors.get(id(tensor), id(tensor)), tensor.shape, strides, tensor.dtype, tensor.requires_grad

    def _add_contents(self, value: object, depth: int) -> None:
        if isinstance(value, dict):
            self._add_items(value, depth)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            self._add_all(value, depth)
        elif isinstance(value, np.ndarray):
            self._entries.append((value.shape, value.dtype, zlib.crc32(value.tobytes())))
        elif isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, MethodType):
            self._add_all((value.__func__, value.__self__), depth + 1)
        elif isinstance(value, functools.partial):
            self._add_all((value.func, value.args, value.keywords), depth)
        elif isinstance(value, staticmethod | classmethod):
            self._add(value.__func__, depth + 1)
        elif isinstance(value, property):
            self._add(value.fget, depth + 1)
        elif isinstance(value, type):
            self._add_class(value, depth)
        elif isinstance(value, ModuleType) or _is_opaque(type(value)):
            self._entries.append(id(value))
        else:
            self._add_attributes(value, depth)

    def _add_all(self, values: Iterable[object], depth: int) -> None:
        values = list(values)
        self._entries.append(len(values))
        if _SCALARS.issuperset(map(type, values)):  # the quick way through a vocabulary
            self._entries.append(values)
            return
        for value in values:
            self._add(value, depth)

    def _add_items(self, mapping: Mapping[str, object], depth: int) -> None:
        self._add_all(mapping.keys(), depth)
        self._add_all(mapping.values(), depth)

    def _add_module(self, module: nn.Module) -> None:
        # Its mode picks one of several graphs, and so needs none dropped. Most of the rest are empty tables of hooks.
        attributes = {
            name: value
            for name, value in vars(module).items()
            if name != "training" and (type(value) not in _TABLES or value)
        }
        self._add(type(module), MAX_DEPTH)
        self._add_items(attributes, MAX_DEPTH)

    def _add_attributes(self, value: object, depth: int) -> None:
        kind: type = type(value)
        slots = _slot_names(kind)
        self._add(kind, depth + 1)
        if hasattr(value, "__dict__"):
            self._add_items(vars(value), depth)
        elif not slots:
            self._entries.append(id(value))
        if slots:
            self._add_all([getattr(value, name, None) for name in slots], depth)

    def _add_class(self, kind: type, depth: int) -> None:
        self._entries.append(id(kind))
        module = sys.modules.get(kind.__module__)
        if module is None or _is_own(module):
            attributes = {name: value for name, value in vars(kind).items() if _may_be_read(name)}
            self._add_items(attributes, depth)
        elif issubclass(kind, nn.Module):
            values = tuple(vars(kind).values())
            self._seen[id(values)] = len(self._seen), values
            self._entries.append(list(map(id, values)))
        else:
            return
        self._add_all(kind.__bases__, depth + 1)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        self._entries.append(id(code))
        self._add_all([_cell_value(cell) for cell in function.__closure__ or ()], depth)
        if not _is_own_file(code.co_filename):
            return
        self._add_all((function.__defaults__, function.__kwdefaults__), depth)
        names = _names_in(code)
        read = {name: function.__globals__[name] for name in names if name in function.__globals__}
        self._add_items(read, depth)
        for module in read.values():
            if isinstance(module, ModuleType) and _is_own(module):
                self._add_items({name: vars(module)[name] for name in names if name in vars(module)}, depth)


def hooks_changed_by(model: nn.Module, hooks: list[Callable[..., object]]) -> Callable[[], list[str]]:
    """Returns a function that names the hooks whose own state, outside the model, has changed since this call."""
    before = [Fingerprint(model, [hook], within_model=False) for hook in hooks]

    def changed() -> list[str]:
        return [
            getattr(hook, "__qualname__", type(hook).__name__)
            for hook, fingerprint in zip(hooks, before, strict=True)
            if Fingerprint(model, [hook], within_model=False) != fingerprint
        ]

    return changed


def _is_own_file(file: str) -> bool:
    return is_model_code(file) and not is_installed(file)


def _is_own(module: ModuleType) -> bool:
    """Whether this is the user's script, notebook or project, and not a library."""
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or bool(file and _is_own_file(file))


def _may_be_read(class_attribute: str) -> bool:
    return not class_attribute.startswith("__") or class_attribute in ("__call__", "__getitem__", "__getattr__")


def _is_opaque(kind: type) -> bool:
    return str(kind.__module__).startswith(_OPAQUE)


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not yet assigned
        return None


@functools.lru_cache(maxsize=4096)
def _slot_names(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code names, with those of its lambdas and comprehensions."""
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *nested)))
