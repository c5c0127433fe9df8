"""`cstorch.save` and `cstorch.load`."""

import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import safetensors.torch
import torch
from torch import Tensor

from modelzoo.common.checkpoints import file, vendor_file
from modelzoo.common.checkpoints.foreign import read_torch_file
from modelzoo.common.cstorch.results import on_host
from modelzoo.common.cstorch.session import current_backend
from modelzoo.console import log
from modelzoo.device.torch_internals import tree_map_only
from modelzoo.errors import InputError

SAVED = "saved"  # the key of a checkpoint's state that has the whole object


def save(obj: Any, checkpoint_file: str | Path) -> None:
    """Write any nesting of dicts, lists and tuples as a checkpoint of ours. As upstream, no file is overwritten."""
    path, backend = Path(checkpoint_file), current_backend()
    if backend and not backend.is_e2e_execution:
        log.info("No step has run, so %s is not written.", path)
        return
    if path.exists():
        raise FileExistsError(errno.EEXIST, "cstorch.save does not overwrite. Choose another name", str(path))
    if backend and backend.wafer:
        backend.wafer.sync()
    obj = tree_map_only(Tensor, on_host, obj)
    model = obj.get("model") if isinstance(obj, Mapping) else None
    is_state_dict = isinstance(model, Mapping) and all(isinstance(value, Tensor) for value in model.values())
    # Named as weights, so that `modelzoo inspect` and `--checkpoint_path` find them.
    file.write(path, *file.collect(model if model and is_state_dict else {}, {SAVED: obj}))


def load(checkpoint_file: str | Path, map_location: Any = None) -> Any:
    """Read a file of ours, of the vendor's, of `torch.save` or of safetensors. Nothing in it is unpickled as code."""
    path = Path(checkpoint_file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, "There is no such checkpoint", str(path))
    if file.is_ours(path):
        loaded = _read_ours(file.Checkpoint(path))
    elif h5py.is_hdf5(path):
        loaded = vendor_file.read_whole(path)
    elif path.suffix == ".safetensors":
        loaded = safetensors.torch.load_file(path)
    else:
        loaded = read_torch_file(path)
    if map_location in (None, "cache"):
        return loaded
    if not isinstance(map_location, str | torch.device):
        raise InputError(f"cstorch.load: map_location must be a device, not {type(map_location).__name__}.")
    return tree_map_only(Tensor, lambda tensor: tensor.to(map_location), loaded)


def _read_ours(checkpoint: file.Checkpoint) -> Any:
    if SAVED in checkpoint.header["state"]:
        return checkpoint.state(SAVED)
    return {"model": {name: checkpoint.weight(name) for name in checkpoint.shapes}, "global_step": checkpoint.step}
