"""Working out the form of an op's results only once for each form of its arguments.

Most of a trace's time goes to torch's rules for shapes, and a model's equal layers ask them the same questions. Every
layer's Python code still runs, since nothing else can tell whether it does what the last one did.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelzoo.device import torch_internals
from modelzoo.device.torch_internals import FakeMaker, FakeTensor, storage_id

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_NAMESPACES = ("aten", "modelzoo")  # the rule of a user's own op might read anything


class _Unusual(Exception):
    """The call depends on, or makes, something that the forms here do not describe."""


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class _Result(NamedTuple):
    form: _Form
    is_view: bool  # of the op's first argument


class KnownResults:
    """Calls ops on fake tensors, and answers a repeated call with new fakes in the form of the first call's results."""

    def __init__(self, fakes: FakeMaker) -> None:
        self._fakes = fakes
        self._known: dict[Hashable, tuple[type, list[_Result | None]]] = {}
        self._in_place: set[Hashable] = set()  # calls that only return their first argument

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        try:
            key = op, torch.get_default_dtype(), _key(args, tensors), _key(tuple(kwargs.items()), tensors)
        except _Unusual:
            return op(*args, **kwargs)
        if key in self._in_place:
            return tensors[0]
        if known := self._known.get(key):
            container, results = known
            made = [result and self._make(result, tensors[0]) for result in results]
            return made[0] if container is FakeTensor else container(made)

        returned = op(*args, **kwargs)
        if not tensors or op.namespace not in _NAMESPACES:
            return returned
        if not torch_internals.written_arguments(op):
            self._remember(key, returned, tensors)
        elif returned is tensors[0] and op is torch.ops.aten.copy_.default:  # as autograd does with each gradient
            self._in_place.add(key)
        return returned

    def _make(self, result: _Result, first: Tensor) -> Tensor:
        return self._fakes.make(*result.form, view_of=first if result.is_view else None)

    def _remember(self, key: Hashable, returned: Any, arguments: list[Tensor]) -> None:
        outputs = returned if type(returned) in (tuple, list) else [returned]
        storages = [storage_id(tensor) for tensor in arguments]
        results: list[_Result | None] = []
        for output in outputs:
            if output is None:
                results.append(None)
                continue
            if not torch_internals.is_plain_fake(output) or any(output is tensor for tensor in arguments):
                return
            is_view = storage_id(output) == storages[0]
            if not is_view and (storage_id(output) in storages or output.storage_offset()):
                return
            storages.append(storage_id(output))
            results.append(_Result(_form(output), is_view))
        if returned is not None:
            self._known[key] = type(returned), results


def _form(tensor: Tensor) -> _Form:
    return _Form(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


def _key(argument: Any, tensors: list[Tensor]) -> tuple[object, ...]:
    """All that a rule for shapes can see of the argument. Its tensors are added to `tensors`."""
    kind = type(argument)
    if kind in _PLAIN:
        return kind, argument  # 1, 1.0 and True are equal, and give results of different dtypes
    if kind is tuple or kind is list:
        return tuple([_key(item, tensors) for item in argument])
    if not torch_internals.is_plain_fake(argument):
        raise _Unusual
    tensors.append(argument)
    return _form(argument)
