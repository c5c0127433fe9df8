"""The vendor's checkpoint container: an HDF5 file with a dataset or an attribute for each leaf of a nested state.

The root attribute `__spec__` has the nesting twice: as plain JSON, and as torch's description of a pytree, which also
knows tuples and integer keys. A leaf is named by its path joined with dots, and described in `<leaf>.__metadata__`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from torch import Tensor

from modelzoo.errors import InputError, import_extra
from modelzoo.files import atomic
from modelzoo.os_errors import raise_if_unreadable

FORMAT_VERSION, RELEASE = 0.5, "2.10.0"
MOST_LINKS = 8
_TYPE_CODES = {torch.bool: 1, torch.int32: 4, torch.int64: 5, torch.float16: 10, torch.float32: 11, torch.float64: 12}


class Stored(NamedTuple):
    """A tensor that is read, or made, only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class Unreadable(NamedTuple):
    """An object that the vendor has pickled."""

    name: str


def read_lazily(path: Path) -> Any:
    """The nested state, with a `Stored` for each tensor."""
    with _explained(path), h5py.File(path, "r", locking=False) as file:
        if not file.attrs["__SUCCESS__"]:
            raise ValueError("it was never finished")
        plain, *described = json.loads(file.attrs["__spec__"])
        tree = json.loads(described[0])[1] if described and isinstance(described[0], str) else None
        return _nest(plain, tree, (), partial(_leaf, path, file))


def read_whole(path: Path) -> Any:
    def loaded(node: Any) -> Any:
        if isinstance(node, Unreadable):
            raise InputError(
                f"{path} holds a pickled object, {node.name}, and loading that could run code. Save it without."
            )
        if isinstance(node, Stored):
            return node.read()
        if isinstance(node, dict):
            return {key: loaded(item) for key, item in node.items()}
        return type(node)(map(loaded, node)) if isinstance(node, list | tuple) else node

    return loaded(read_lazily(path))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise_if_unreadable(path, error)
        raise InputError(f"{path} is not a whole Cerebras Model Zoo checkpoint ({error}).") from error


def _nest(plain: Any, tree: dict[str, Any] | None, path: tuple[str, ...], leaf: Callable[[str], Any]) -> Any:
    if not isinstance(plain, dict | list):
        return leaf(".".join(path))
    items = list(plain.items() if isinstance(plain, dict) else enumerate(plain))
    subtrees = tree["children_spec"] if tree else [None] * len(items)
    children = [_nest(item, own, (*path, str(key)), leaf) for (key, item), own in zip(items, subtrees, strict=True)]
    if isinstance(plain, list):
        return tuple(children) if tree and tree["type"] == "builtins.tuple" else children
    has_keys = tree and tree["type"] in ("builtins.dict", "collections.OrderedDict")
    return dict(zip(json.loads(tree["context"]) if tree and has_keys else plain, children, strict=True))


def _leaf(path: Path, file: h5py.File, name: str) -> Any:
    for _ in range(MOST_LINKS):
        about = json.loads(file.attrs[f"{name}.__metadata__"]).get(f"{name}.__metadata__")
        if about is None:  # an object that holds others, described in their terms
            return Unreadable(name)
        if about["__TYPE__"] != "LinkedObject":
            break
        name = about["key"]
    else:
        raise ValueError("its links go round in a circle")
    if about["__TYPE__"] in ("ScalarSerializer", "StringSerializer", "NoneSerializer"):
        return about.get("scalar_value", about.get("string_value"))
    if name in file and (about.get("__NUMPY__") or about.get("dtypes")):
        return Stored(file[name].shape, partial(_read_tensor, path, name, str(about.get("dtypes"))))
    return Unreadable(name)


def _read_tensor(path: Path, name: str, dtype: str) -> Tensor:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if file[name].id.get_create_plist().get_nfilters():
                import_extra("hdf5plugin", f"Reading the LZ4-compressed weights in {path}")
            array = np.asarray(file[name][()])
    except OSError as error:
        raise_if_unreadable(path, error)
        raise InputError(f"{path} is damaged: {name} cannot be read. Copy it again.") from error
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if "bfloat16" in dtype and array.itemsize == 2 else tensor


def write(path: Path, state: dict[str, Any]) -> None:
    """Write dicts, lists and tuples of tensors, `Stored`, numbers, strings and None. Nothing is compressed or pickled."""
    with atomic(path) as unfinished, h5py.File(unfinished, "w", libver=("v108", "v108")) as file:
        for name, leaf in _leaves(state, ()):
            entry = {
                "__spec__": _spec({name: None}),
                "__objects__": [name],
                f"{name}.__metadata__": _write_leaf(file, name, leaf),
            }
            file.attrs[f"{name}.__metadata__"] = json.dumps(entry)
        file.attrs["__spec__"] = json.dumps(_spec(state))
        file.attrs.update({"__version__": FORMAT_VERSION, "__cstorch_version__": RELEASE, "__SUCCESS__": True})


def _is_nest(node: Any) -> bool:
    return type(node) in (dict, list, tuple)


def _leaves(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if not _is_nest(node):
        yield ".".join(path), node
        return
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _leaves(item, (*path, str(key)))


def _spec(state: Any) -> list[Any]:
    def plain(node: Any) -> Any:
        if not _is_nest(node):
            return "*"
        return {key: plain(item) for key, item in node.items()} if isinstance(node, dict) else list(map(plain, node))

    def tree(node: Any) -> dict[str, Any]:
        if not _is_nest(node):
            return {"type": None, "context": None, "children_spec": []}
        keys, items = (list(node), node.values()) if isinstance(node, dict) else (None, node)
        return {
            "type": f"builtins.{type(node).__name__}",
            "context": json.dumps(keys),
            "children_spec": list(map(tree, items)),
        }

    return [plain(state), json.dumps([1, tree(state)])]


def _write_leaf(file: h5py.File, name: str, leaf: Any) -> dict[str, Any]:
    """Returns its description."""
    if leaf is None:
        return {"__TYPE__": "NoneSerializer", "__NONE__": True}
    if isinstance(leaf, str):
        return {"string_value": leaf, "__TYPE__": "StringSerializer", "__NONE__": True}
    if isinstance(leaf, int | float):
        return {"scalar_value": leaf, "__TYPE__": "ScalarSerializer", "__NONE__": True}
    tensor = (leaf.read() if isinstance(leaf, Stored) else leaf).detach()
    about = {"shapes": [list(tensor.shape)], "dtypes": [str(tensor.dtype)], "rtfx_dtypes": [_TYPE_CODES[tensor.dtype]]}
    about |= {"__TORCH__": True, "__NUMPY__": True, "__TYPE__": "TorchTensorSerializer", "compressed": False}
    file.create_dataset(name, data=tensor.numpy()).attrs.update(about)
    return about
