"""Where weights, gradients and optimizer state are kept: in memory, or in mapped files that leave memory after each use."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, TypeGuard

import torch
from torch import Tensor, nn

from modelzoo.device.torch_internals import TorchDispatchMode, disable_dispatch_modes, tree_leaves
from modelzoo.device.weight_limit import weights_in_memory, weights_on_disk
from modelzoo.errors import RunError
from modelzoo.files import locked
from modelzoo.process import return_freed_memory

_FILE_BYTES = 1 << 30


def same_layout(old: object, new: Tensor) -> bool:
    """Whether copying `new` into `old` gives a tensor just like `new`."""
    return isinstance(old, Tensor) and (old.shape, old.stride(), old.dtype) == (new.shape, new.stride(), new.dtype)


class Store:
    """The store in memory, where there is nothing to do."""

    on_disk = False

    def keep(self, tensor: Tensor) -> Tensor:
        """A tensor in the store with this value; the same one if it is there already."""
        return tensor

    def release(self, *tensors: object) -> None:
        """These are not needed for now."""

    def put_away(self, *states: dict[str, Any]) -> None:
        """Keep the tensors of these, and release them."""
        for state in states:
            state |= {key: self.keep(value) for key, value in state.items() if isinstance(value, Tensor)}
            self.release(*state.values())

    def overwrite(self, state: dict[str, Any], new: dict[str, Any]) -> None:
        """Make `state` equal to `new`. Tensors are copied into those that are there, since a store frees nothing."""
        for key in state.keys() - new.keys():
            del state[key]
        for key, value in new.items():
            if isinstance(value, dict):
                if not isinstance(state.get(key), dict):
                    state[key] = {}
                self.overwrite(state[key], value)
            elif not isinstance(value, Tensor):
                state[key] = value
            elif same_layout(state.get(key), value):
                self.release(state[key].detach().copy_(value))
            else:
                state[key] = self.keep(value)

    def within_capacity(self) -> AbstractContextManager[None]:
        """Inside, a model whose weights would not fit in the store is refused."""
        return weights_in_memory()

    def placing(self) -> AbstractContextManager[None]:
        """Inside, new parameters, and tensors made in their likeness, go to the store at once."""
        return nullcontext()

    def close(self) -> None:
        pass


class DiskStore(Store):
    """Its files have no names, so they vanish with the process however it ends. Checkpoints are what lasts."""

    on_disk = True

    def __init__(self, folder: Path) -> None:
        self.folder, self._stack = folder, ExitStack()
        self._stack.enter_context(locked(folder, "Choose another --weight_store."))
        self._places: dict[int, tuple[mmap.mmap, int, int]] = {}  # by the address of a tensor's storage
        self._current: tuple[IO[bytes], mmap.mmap] | None = None
        self._used = 0

    def _allocate(self, like: Tensor) -> Tensor:
        size = -(-like.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            if self._current is None or self._used + size > len(self._current[1]):
                new = self._stack.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
                new.truncate(max(size, _FILE_BYTES))
                self._current, self._used = (new, mmap.mmap(new.fileno(), 0)), 0
            file, mapped = self._current
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a bus error on first write
                os.posix_fallocate(file.fileno(), self._used, size)
        except OSError as error:
            raise RunError(f"The weight store {self.folder} cannot grow: {error.strerror}. Make room there.") from error
        flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=self._used)
        self._places[flat.data_ptr()] = mapped, self._used, size
        self._used += size
        return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    def holds(self, tensor: object) -> TypeGuard[Tensor]:
        return (
            isinstance(tensor, Tensor) and not tensor.is_sparse and tensor.untyped_storage().data_ptr() in self._places
        )

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < mmap.PAGESIZE or not tensor.is_cpu or self.holds(tensor):
            return tensor
        with disable_dispatch_modes():
            kept = self._allocate(tensor).copy_(tensor.detach())
        self.release(kept)
        return_freed_memory()  # the tensors stored before this one have left holes that glibc would not reuse
        return kept

    def release(self, *tensors: object) -> None:
        for tensor in filter(self.holds, tensors):
            mapped, start, size = self._places[tensor.untyped_storage().data_ptr()]
            mapped.madvise(mmap.MADV_DONTNEED, start, size)  # the mapping is shared, so the file keeps the data

    def within_capacity(self) -> AbstractContextManager[None]:
        return weights_on_disk(self.folder)

    @contextmanager
    def placing(self) -> Iterator[None]:
        def move(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
            if weight is not None and not nn.parameter.is_lazy(weight):
                weight.data = self.keep(weight.data)

        with nn.modules.module.register_module_parameter_registration_hook(move), _Placing(self):
            yield

    def close(self) -> None:
        self._stack.close()


class _Placing(TorchDispatchMode):
    """Copies of stored tensors, as when layers are cloned, are stored too; and whatever an initialiser wrote is let go."""

    def __init__(self, store: DiskStore) -> None:
        super().__init__()
        self.store = store

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__.split(".")[0] in ("clone", "full_like", "zeros_like") and self.store.holds(args[0]):
            result = self.store.keep(result)
        self.store.release(*tree_leaves(args))
        return result
