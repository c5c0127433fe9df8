"""Model sizes that are `auto`, taken from the `data_params.json` of the run's data."""

from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from modelzoo.common.data.classes import Classes
from modelzoo.common.data.config import DataConfig
from modelzoo.common.data.manifest import read_manifest
from modelzoo.common.params import Params
from modelzoo.errors import InputError, MissingData

# For compiling without the data.
STAND_INS = {"vocab_size": 32_000, "max_seq_length": 512, "num_labels": 2, "num_classes": 2, "channels": 3}
_SECTIONS = ("train_input", "eval_input", "predict_input")
_CORPUS_TASKS = ("lm", "t5")
_CLASS_COUNTS = ("num_labels", "num_classes")


def fill_auto(section: dict[str, Any], facts: Mapping[str, str], config: type[DataConfig], params: Params) -> None:
    """Replace each `auto` in a model section. `facts` maps its keys to their names in `data_params.json`."""
    for key, fact in facts.items():
        if section.get(key) != "auto":
            continue
        try:
            section[key] = _size(key, fact, _folders(key, config, params))
        except MissingData:
            if not params.compiles_only:
                raise
            section[key] = STAND_INS[fact]
            params.problems.warnings.append(f"model.{key} is `auto` and there is no data, so {section[key]} stands in.")


def data_states(fact: str, config: type[DataConfig], params: Params) -> bool:
    """Whether the `data_params.json` of any of the run's folders has this switch on. Data that is not there has not."""
    if not any(name in params for name in _SECTIONS):
        return False
    try:
        return any(read_manifest(folder).get(fact) for folder in _folders(fact, config, params))
    except MissingData:
        return False


def _folders(key: str, config: type[DataConfig], params: Params) -> list[Path]:
    """Those of the section that matters most in this mode, among the ones that name their data."""
    names = _SECTIONS if params.trains else reversed(_SECTIONS)
    given = [(name, params[name]) for name in names if name in params]
    given = [(name, section[0] if isinstance(section, list) else section) for name, section in given]
    if not given:
        raise InputError(f"model.{key} is `auto`, but the params name no data to take it from. Give the number.")
    with_data = [(name, section) for name, section in given if section.get("data_dir") or section.get("mixture")]
    name, section = (with_data or given)[0]
    return config.read(params.for_section(name, section), name).folders(params, name)


def _size(key: str, fact: str, folders: list[Path]) -> int:
    """The largest that any folder needs."""
    manifests = [read_manifest(folder) for folder in folders]
    if fact == "max_seq_length" and manifests[0].get("task") in _CORPUS_TASKS:  # a corpus is cut to any length
        manifests = manifests[:1]
    stated = [manifest.get(fact, manifest.get("processing", {}).get(fact)) for manifest in manifests]
    if stated[0] is None:
        raise InputError(
            f"model.{key} is `auto`, but {folders[0]} has no data_params.json that states it. Give the number."
        )
    largest = max(size for size in stated if size is not None)
    return max(largest, len(classes_in(folders))) if fact in _CLASS_COUNTS else largest


def classes_in(folders: Iterable[Path]) -> Classes:
    """The classes of these folders together."""
    return reduce(Classes.merged, (Classes.from_manifest(read_manifest(one), str(one)) for one in folders), Classes())
