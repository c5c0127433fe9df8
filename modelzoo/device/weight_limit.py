"""Refusing a model that is too large while it is built, before the system kills the process or the disk is full."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from modelzoo.errors import InputError
from modelzoo.memory import gigabytes, is_out_of_memory, usable_memory

WEIGHTS_SHARE = 0.9  # of the memory; the process itself needs the rest


def weights_in_memory() -> AbstractContextManager[None]:
    limit = int(WEIGHTS_SHARE * usable_memory())
    return _weights_within(
        limit,
        f"The model's weights do not fit in the {gigabytes(limit)} of memory that they may take. Lower the sizes in "
        "`model`. For a model that is meant to be so large, use --compile_only, or train it with CSX --weight_store DIR.",
    )


def weights_on_disk(folder: Path) -> AbstractContextManager[None]:
    limit = shutil.disk_usage(folder).free
    return _weights_within(
        limit,
        f"The model's weights do not fit: all must fit in the {gigabytes(limit)} that are free in {folder}, and each "
        "in memory. Lower the sizes in `model`, or make room there.",
    )


@contextmanager
def _weights_within(limit: int, refusal: str) -> Iterator[None]:
    """Count each weight as it joins a module. That is before it is initialised, and so before it takes real memory."""
    counted: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
    total = 0

    def count(weights: Iterable[nn.Parameter | None]) -> None:
        nonlocal total
        for weight in weights:
            if weight is not None and id(weight) not in counted and _takes_memory(weight):
                counted[id(weight)] = weight
                total += weight.nbytes
        if total > limit:
            total = sum(weight.nbytes for weight in counted.values())  # without those that were replaced, as by tying
        if total > limit:
            raise InputError(refusal)

    def on_module(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        """A copied layer's weights are not registered one by one."""
        count(() if module is None else module.parameters())

    with (
        register_module_parameter_registration_hook(lambda module, name, weight: count([weight])),
        register_module_module_registration_hook(on_module),
    ):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise InputError(refusal) from error
            raise


def _takes_memory(weight: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.is_cpu and not weight.is_sparse
