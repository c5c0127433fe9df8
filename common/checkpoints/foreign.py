"""Reading other people's weights: Hugging Face folders and the Cerebras Model Zoo's `.mdl` files. Nothing is unpickled."""

import json
import pickle
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import h5py
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from modelzoo.common import hub
from modelzoo.common.checkpoints import vendor_file
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.common.data.tokenizer_files import UnsupportedTokenizer, folder_assets
from modelzoo.common.data.tokenizer_settings import SETTINGS
from modelzoo.common.pytorch.generation_config import GENERATION_CONFIG, generation_keys, within_vocabulary
from modelzoo.console import log
from modelzoo.errors import InputError
from modelzoo.os_errors import check_readable, raise_if_unreadable

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass
class Foreign:
    """Weights in another project's format, under their own names. Each is read only when it is asked for."""

    path: str
    kind: Literal["hugging_face", "vendor"]
    config: dict[str, Any]  # `config.json`, or the vendor's params; empty for its 1.x files
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    readers: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    step: int = 0
    masks: dict[str, Callable[[], Tensor]] = field(default_factory=dict)  # of sparse weights, by the weight's name
    state: dict[str, Any] = field(default_factory=dict)  # all of the vendor's file, with its tensors unread
    folder: hub.Folder | None = None  # of a Hugging Face model

    def add(self, name: str, shape: Any, reader: Callable[[], Tensor]) -> None:
        self.shapes[name], self.readers[name] = tuple(shape), reader

    def set_masks_apart(self) -> None:
        """The vendor stores each beside its weight, as `<weight>_mask`."""
        for name in [name for name in self.shapes if self.shapes.get(f"{name}_mask") == self.shapes[name]]:
            self.masks[name] = self.readers.pop(f"{name}_mask")
            del self.shapes[f"{name}_mask"]

    @property
    def architecture(self) -> str:
        """The class that transformers saved, such as `BertForMaskedLM`."""
        return "".join(self.config.get("architectures") or ())

    @property
    def label_assets(self) -> dict[str, str]:
        names = {int(index): name for index, name in (self.config.get("id2label") or {}).items()}
        has_head = any(name.startswith("classifier.") for name in self.shapes)
        if not (names and has_head):  # every config may have the key, used or not
            return {}
        return {"labels.json": json.dumps([str(names.get(index, f"LABEL_{index}")) for index in range(len(names))])}

    @cached_property
    def assets(self) -> dict[str, str]:
        """All that gives the weights their meaning: label names, the tokenizer, and the settings for generation."""
        if self.folder is None:
            return {}
        assets = self.label_assets
        try:
            found = folder_assets(self.folder)
        except UnsupportedTokenizer as error:
            log.warning("The model's tokenizer is left out. %s", error)
            found = {}
        if found:
            tokenizer = Tokenizer.from_assets(found, self.path)
            assets |= tokenizer.assets
            assets |= {SETTINGS: json.dumps(tokenizer.settings)} if tokenizer.settings else {}
        if generation := self.folder.read_json(GENERATION_CONFIG) or generation_keys(self.config):
            assets[GENERATION_CONFIG] = json.dumps(within_vocabulary(generation, self.config.get("vocab_size")))
        return assets


def open_foreign(source: str) -> Foreign:
    """The format is known by the content, not by the name."""
    path = Path(source).expanduser()
    if not path.is_file():
        return _hugging_face(source, hub.Folder(source), _WEIGHT_FILES)
    if path.name.endswith((".safetensors", ".bin", ".index.json")) and (path.parent / "config.json").is_file():
        whole = re.sub(r"-\d+-of-\d+(?=\.\w+$)", "", path.name)  # one shard stands for all of them
        name = path.name if whole == path.name else f"{whole}.index.json"
        return _hugging_face(source, hub.Folder(str(path.parent)), [name])
    if path.suffix == ".safetensors":
        raise InputError(f"{path} has no config.json beside it, which says what model it is. Copy that there too.")
    check_readable(path)
    if h5py.is_hdf5(path):
        return _vendor_hdf5(path)
    saved = read_torch_file(path)
    weights = Foreign(source, "vendor", {}, step=int(saved.get("global_step", 0)))
    _add_all(weights, saved["model"] if isinstance(saved.get("model"), dict) else saved)
    if "sparsity" in saved:
        weights.set_masks_apart()
    return weights


def read_torch_file(path: Path) -> dict[str, Any]:
    try:
        # Only the zip form can be mapped.
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        raise_if_unreadable(path, error)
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


def _safetensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()


def _hugging_face(source: str, folder: hub.Folder, choices: Sequence[str]) -> Foreign:
    """The weights in the first of the `choices` that the folder has, each a file or an index of several."""
    if folder.is_local and folder.find("adapter_config.json"):
        raise InputError(
            f"{source} has an adapter_config.json, and adapters are unsupported. Merge it into its model with peft's "
            "merge_and_unload, and save that in a new folder."
        )
    if folder.find("config.json") is None:
        raise folder.lacks("checkpoint_N.mdl of ours and no config.json" if folder.is_local else "config.json")
    weights = Foreign(source, "hugging_face", folder.read_json("config.json"), folder=folder)
    _refuse_changed_models(weights)
    if (chosen := next(filter(folder.find, choices), None)) is None:
        raise folder.lacks(" or ".join(choices[::2]))
    is_index = chosen.endswith(".index.json")
    for part in sorted(set(folder.read_json(chosen).get("weight_map", {}).values())) if is_index else [chosen]:
        if (path := folder.find(Path(part).name)) is None:
            raise folder.lacks(f"{part}, which its index lists")
        check_readable(path)
        if part.endswith(".bin"):
            _add_all(weights, read_torch_file(path))
        else:
            _add_safetensors(weights, path)
    return weights


def _refuse_changed_models(weights: Foreign) -> None:
    """Each of these makes a model compute something else than its `model_type` and its weights say."""
    own_code = any(name.startswith("AutoModel") for name in weights.config.get("auto_map") or ())
    for key, is_used, fix in (
        ("quantization_config", weights.config.get("quantization_config"), "Use the unquantized model."),
        ("pruned_heads", weights.config.get("pruned_heads"), "Use the model as it was before pruning."),
        ("auto_map", own_code, "It names code of the model's own; port that as a model folder."),
    ):
        if is_used:
            raise InputError(f"The config.json of {weights.path} has {key}, which is unsupported. {fix}")


def _add_safetensors(weights: Foreign, path: Path) -> None:
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                weights.add(key, file.get_slice(key).get_shape(), partial(_safetensor, path, key))
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged. Fetch it again.") from error


def _vendor_hdf5(path: Path) -> Foreign:
    state = vendor_file.read_lazily(path)
    if not (isinstance(state, dict) and isinstance(state.get("model"), dict)):
        raise InputError(f"{path} is a Cerebras checkpoint without a `model`. Use one that has the weights.")
    records = [record for record in state.get("__metadata__") or () if isinstance(record, dict)]
    params: Any = next((record["params"] for record in reversed(records) if record.get("params")), {})
    step = state.get("global_step") or 0
    weights = Foreign(str(path), "vendor", _without_objects(params), state=state)
    weights.step = int(step.read() if isinstance(step, vendor_file.Stored) else step)
    for name, stored in state["model"].items():
        if isinstance(stored, vendor_file.Stored):
            weights.add(name, stored.shape, stored.read)
    if "sparsity" in state:
        weights.set_masks_apart()
    return weights


def _without_objects(node: Any) -> Any:
    """Params as plain data. What the vendor has pickled among them is left unset."""
    if isinstance(node, dict):
        return {key: _without_objects(item) for key, item in node.items()}
    if isinstance(node, vendor_file.Stored | vendor_file.Unreadable):
        return None
    return list(map(_without_objects, node)) if isinstance(node, list | tuple) else node
