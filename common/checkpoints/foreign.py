"""Reading other people's weights: Hugging Face folders and the Cerebras Model Zoo's `.mdl` files. Nothing is unpickled."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from modelzoo.common import hub
from modelzoo.common.data.tokenizer import ASSETS, Tokenizer, find_assets
from modelzoo.errors import InputError, import_extra


@dataclass
class Foreign:
    """Weights in another project's format, under their own names. Each is read only when it is asked for."""

    path: str
    kind: Literal["hugging_face", "vendor"]
    config: dict[str, Any]  # `config.json`, or the vendor's params; empty for its 1.x files
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    readers: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    step: int = 0

    def add(self, name: str, shape: Any, reader: Callable[[], Tensor]) -> None:
        self.shapes[name], self.readers[name] = tuple(shape), reader

    @cached_property
    def assets(self) -> dict[str, str]:
        found = find_assets(self.path) if self.kind == "hugging_face" else {}
        assets = Tokenizer.from_assets(found).assets if ASSETS[0] in found else {}
        labels = self.config.get("id2label") or {}
        has_head = any("Classification" in name for name in self.config.get("architectures") or ())
        return assets | (
            {"labels.json": json.dumps([labels[key] for key in sorted(labels, key=int)])} if labels and has_head else {}
        )


def open_foreign(source: str) -> Foreign:
    """The format is known by the content, not by the name."""
    path = Path(source).expanduser()
    if not path.is_file():
        return _hugging_face(source)
    if path.suffix in (".safetensors", ".bin") and (path.parent / "config.json").is_file():
        return _hugging_face(str(path.parent))
    if h5py.is_hdf5(path):
        return _vendor_hdf5(path)
    saved = _torch_file(path)
    weights = Foreign(source, "vendor", {}, step=int(saved.get("global_step", 0)))
    _add_all(weights, saved["model"] if isinstance(saved.get("model"), dict) else saved)
    return weights


def _torch_file(path: Path) -> dict[str, Any]:
    try:
        saved = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        unsafe = "Unsupported global" in str(error)
        cause = (
            "holds Python objects, and loading those could run code" if unsafe else "is no checkpoint, or is truncated"
        )
        raise InputError(f"{path} {cause}. Use a whole file of weights alone.") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a dict of weights.")
    return saved


def _add_all(weights: Foreign, tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            weights.add(name, tensor.shape, tensor.detach)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object. Fetch it again.") from error


def _safetensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()


def _hugging_face(source: str) -> Foreign:
    folder = hub.Folder(source)
    if (config := folder.find("config.json")) is None:
        raise InputError(f"{source} holds neither our checkpoints (checkpoint_N.mdl) nor a Hugging Face config.json.")
    weights = Foreign(source, "hugging_face", _read_json(config))
    for name in ("model.safetensors", "pytorch_model.bin"):
        whole = folder.find(name)
        index = None if whole else folder.find(f"{name}.index.json")
        for part in [name] if whole else sorted(set(_read_json(index)["weight_map"].values())) if index else []:
            if (path := folder.find(Path(part).name)) is None:
                raise InputError(f"{source} lacks {part}, which its index lists. Fetch it again.")
            if name.endswith(".bin"):
                _add_all(weights, _torch_file(path))
                continue
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is no dict)
                        weights.add(key, file.get_slice(key).get_shape(), partial(_safetensor, path, key))
            except SafetensorError as error:
                raise InputError(f"{path} is truncated or damaged. Fetch it again.") from error
        if weights.shapes:
            return weights
    raise InputError(f"{source} has no model.safetensors or pytorch_model.bin.")


def _hdf5_tensor(path: Path, name: str, dtype: str) -> Tensor:
    import_extra("hdf5plugin", f"Reading the LZ4-compressed weights in {path}")
    try:
        with h5py.File(path, "r", locking=False) as file:
            array = np.asarray(file[name][()])
    except OSError as error:
        raise InputError(f"{path} is damaged: {name} cannot be read. Copy it again.") from error
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if "bfloat16" in dtype and array.itemsize == 2 else tensor


def _vendor_hdf5(path: Path) -> Foreign:
    """Each leaf is named by its dotted path, and described in an attribute."""
    try:
        with h5py.File(path, "r", locking=False) as file:

            def describe(name: str) -> tuple[str, dict[str, Any]]:
                for _ in range(8):
                    about = json.loads(file.attrs[f"{name}.__metadata__"])[f"{name}.__metadata__"]
                    if about["__TYPE__"] != "LinkedObject":
                        return name, about
                    name = about["key"]
                raise ValueError("its links go round in a circle")

            def value(node: Any, name: str) -> Any:
                if isinstance(node, dict):
                    return {key: value(item, f"{name}.{key}") for key, item in node.items()}
                if isinstance(node, list):
                    return [value(item, f"{name}.{index}") for index, item in enumerate(node)]
                about = describe(name)[1]
                return about.get("scalar_value", about.get("string_value"))

            if not file.attrs["__SUCCESS__"]:
                raise ValueError("it was never finished")
            spec = json.loads(file.attrs["__spec__"])[0]
            records = value(spec.get("__metadata__") or [{}], "__metadata__")
            params: Any = next((record["params"] for record in reversed(records) if record.get("params")), {})
            step = value("*", "global_step") if "global_step" in spec else 0
            weights = Foreign(str(path), "vendor", params, step=step or 0)
            for key in spec["model"]:
                name, about = describe(f"model.{key}")
                if name in file:
                    weights.add(key, file[name].shape, partial(_hdf5_tensor, path, name, str(about.get("dtypes"))))
            return weights
    except (OSError, KeyError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise InputError(f"{path} is not a whole Cerebras Model Zoo checkpoint ({error}).") from error
