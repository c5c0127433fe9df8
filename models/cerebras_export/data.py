"""A data section for one of the vendor's loaders."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

from modelzoo.common.data.config import SAMPLE, DataConfig
from modelzoo.common.data.manifest import read_manifest
from modelzoo.common.model_spec import schema_of
from modelzoo.common.params.view import own_keys
from modelzoo.errors import MissingData
from modelzoo.models.catalog import model_folder
from modelzoo.models.cerebras_export.job import Job

MAP_READER, STREAMING_READER = "GptHDF5MapDataProcessor", "GptHDF5DataProcessor"
_ONLY_MAP_READER = ("mixture", "data_subset", "num_samples", "use_vsl", "data_transforms")
_OURS_ALONE = ("group_by_length", "download", "max_shift")
_OWN_FORMATS = "Prepare the same data with the vendor's scripts, and point the loaders there."


def vendor_loader(job: Job, name: str, given: dict[str, Any]) -> dict[str, Any] | None:
    """None for an evaluation section that borrows training data without a `val` part."""
    section = own_keys(name, given)
    config = _config(job, section)
    for key in _OURS_ALONE:
        if section.pop(key, None) and key != "download":
            job.remarks.append(f"{name}.{key} is ours alone, and is left out.")
    section = {"data_processor": section.get("data_processor") or job.vendor.processor, **section}
    section = {key: value for key, value in section.items() if value is not None}
    section.setdefault("shuffle", name == "train_input")
    if name == "train_input" and job.recipe and (batches := job.recipe.config.grad_accum_steps) > 1:
        section["batch_size"] *= batches
        job.remarks.append(f"The hardware takes no grad_accum_steps, so the batch is {batches} times as large instead.")

    folders = _folders(job, config, name)
    if folders == []:
        return None
    if job.vendor.processor == "MNISTDataProcessor":
        return _for_mnist(job, name, section)
    if folders and not _is_as_given(section, folders):
        _point_at(section, folders)
    section.pop("split", None)
    if job.vendor.processor == MAP_READER:
        return _for_gpt(job, section, folders or [])
    if any("format_version" in read_manifest(folder) for folder in folders or ()):
        job.remarks.append(f"{section['data_processor']} cannot read our shards. {_OWN_FORMATS}")
    if job.vendor.name == "t5" and "data_dir" in section:
        section["src_data_dir"] = section.pop("data_dir")
    return section


def _config(job: Job, section: dict[str, Any]) -> DataConfig:
    """Of the reference model, whatever a fork's own loader takes."""
    schema = schema_of(model_folder(job.vendor.name).module("data").get_train_dataloader)
    assert schema is not None and issubclass(schema, DataConfig)
    config = schema.check(section, ("train_input",), job.params.problems)
    job.params.problems.raise_errors()
    assert config is not None
    return config


def _folders(job: Job, config: DataConfig, name: str) -> list[Path] | None:
    """Those that the section reads, or None if they are not on this machine."""
    with suppress(MissingData):
        folders = config.folders(job.params, name)
        if all(folder.is_dir() for folder in folders):
            return folders
    job.remarks.append("The data is not here, so its paths and its loader are written unchecked.")
    return None


def _is_as_given(section: dict[str, Any], folders: list[Path]) -> bool:
    given: Any = section.get("data_dir") or section.get("src_data_dir")
    return bool(given) and list(map(Path, given if isinstance(given, list) else [given])) == folders


def _point_at(section: dict[str, Any], folders: list[Path]) -> None:
    """The vendor knows neither a `val` part nor a built-in sample."""
    if "mixture" in section and len(section["mixture"]) == len(folders):
        section["mixture"] = [
            part | {"data_dir": str(folder)} for part, folder in zip(section["mixture"], folders, strict=True)
        ]
    else:
        section.pop("mixture", None)
        section["data_dir"] = list(map(str, folders)) if len(folders) > 1 else str(folders[0])


def _for_mnist(job: Job, name: str, section: dict[str, Any]) -> dict[str, Any]:
    section.setdefault("data_dir", job.params["train_input"].get("data_dir"))
    section["split"] = (
        "train" if section.get("split", "train" if name == "train_input" else "val") == "train" else "val"
    )
    if "drop_last" in section:
        section["drop_last_batch"] = section.pop("drop_last")
    if str(section["data_dir"]).startswith(SAMPLE):
        section["data_dir"] = "./data/mnist"
        job.remarks.append(
            "The built-in digits stay here, so the loaders name ./data/mnist, for torchvision's whole MNIST."
        )
    return section


def _for_gpt(job: Job, section: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    """Only the map reader takes a corpus, packed rows or a mixture. It fails on rows if it is given their length."""
    shapes = [_shape_of_data(folder) for folder in folders]
    is_corpus = any(len(shape) == 1 for shape in shapes)
    if is_corpus:
        length = read_manifest(folders[0]).get("max_seq_length") or job.model.config.max_position_embeddings  # type: ignore[union-attr]
        section.setdefault("max_sequence_length", length)
    elif folders and (length := section.pop("max_sequence_length", None)) and length != shapes[0][-1]:
        job.remarks.append(f"The vendor cannot cut rows to {length} tokens, so it reads all {shapes[0][-1]}.")
    if any(shape[1:2] == (5,) for shape in shapes):
        section["use_vsl"] = True
    section.pop("pad_last", None)  # there it pads a short batch
    if is_corpus or any(section.get(key) for key in _ONLY_MAP_READER):
        if is_corpus or section["data_processor"] == STREAMING_READER:
            job.remarks.append(
                f"Of the vendor's two GPT readers only {MAP_READER} takes this data, so the params name it."
            )
        section["data_processor"] = MAP_READER
    return section


def _shape_of_data(folder: Path) -> tuple[int, ...]:
    for path in sorted(folder.glob("*.h5"))[:1]:
        with h5py.File(path, "r", locking=False) as file:
            return file["data"].shape if "data" in file else ()
    return ()
