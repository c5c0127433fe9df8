"""The base of a LoRA checkpoint: the stored weights that it leaves out, and reads from where they came from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from modelzoo.common.best import resolve_best
from modelzoo.common.checkpoints.conversion import Converted
from modelzoo.common.checkpoints.file import Checkpoint, description_of, dtype_named, is_ours
from modelzoo.common.checkpoints.foreign import Foreign, open_foreign
from modelzoo.common.checkpoints.weights import some
from modelzoo.common.mdl_file import checkpoints_in
from modelzoo.errors import InputError


@dataclass(frozen=True)
class Base:
    """Where a run's frozen weights came from, and their fingerprint: each one's type, shape and checksum, by its name."""

    location: str  # an absolute path, or a name on the Hugging Face hub
    fingerprint: Mapping[str, list[Any]]
    commit: str | None  # of a model on the hub
    files: list[tuple[str, int, int]]  # the name, size and time of each local file, as the run found them

    @classmethod
    def of(cls, source: Checkpoint | Converted, fingerprint: Mapping[str, list[Any]]) -> "Base":
        location = location_of(source)
        folder = source.foreign.folder if isinstance(source, Converted) else None
        config = folder.find("config.json") if folder and not folder.is_local else None
        commit = config.parent.name if config else None  # the hub's cache has a folder for each commit
        return cls(location, fingerprint, commit, _files_at(location))

    @property
    def is_as_found(self) -> bool:
        return _files_at(self.location) == self.files

    def split(
        self, tensors: dict[str, Tensor], description: dict[str, Any], read: Callable[[Tensor], Tensor], folder: Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the description for a checkpoint in `folder`, without the weights that the base has.

        Each is compared with its fingerprint again, since a callback may have changed even a frozen one.
        """
        left_out: dict[str, Any] = {}
        names: dict[str, str] = {}  # a tied weight has several, and the base need not agree under all of them
        for name, stored in description["weights"].items():
            tensor = tensors[stored]
            if stored in left_out or name not in self.fingerprint or tensor.requires_grad:
                continue
            if description_of(read(tensor)) == self.fingerprint[name]:
                left_out[stored], names[stored] = self.fingerprint[name], name
        if not left_out:
            return tensors, description
        relative = os.path.relpath(self.location, folder.resolve()) if Path(self.location).is_absolute() else None
        record = {
            "location": self.location,
            "relative": relative,
            "commit": self.commit,
            "tensors": left_out,
            "names": names,
        }
        held = {name: tensor for name, tensor in tensors.items() if name not in left_out}
        return held, description | {"base": record}


def _files_at(location: str) -> list[tuple[str, int, int]]:
    path = Path(location)
    files = [*path.glob("*.safetensors"), *path.glob("*.bin")] if path.is_dir() else [path]
    return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())


def location_of(source: Checkpoint | Converted) -> str:
    """A name for the source that holds in any working directory."""
    path = Path(source.path).expanduser()
    # The last part is kept, because the files in the hub's cache are links, and their targets have no config.json beside them.
    is_foreign_file = isinstance(source, Converted) and path.is_file()
    if is_foreign_file:
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else str(source.path)


class WithBase(Checkpoint):
    """A checkpoint joined with its base. Each of the base's weights is checked against its fingerprint as it is read.

    `convert` gives foreign weights the model's names. `moved_to` replaces the place that the checkpoint records.
    """

    def __init__(self, path: Path, convert: Callable[[Foreign], Converted], moved_to: str | None = None) -> None:
        super().__init__(path)
        errors = []
        for location in [moved_to] if moved_to else self._places():
            try:
                self._join(location, convert)
                return
            except InputError as error:
                errors.append(error)
        raise errors[0]  # about the place that the user knows

    def _places(self) -> list[str]:
        """Where the base may be. If it has moved together with this file, something else may be at its old place."""
        record = self.header["base"]
        beside = record["relative"] and os.path.normpath(self.path.resolve().parent / record["relative"])
        may_have_moved = beside and beside != record["location"] and Path(beside).exists()
        return [record["location"], beside] if may_have_moved else [record["location"]]

    def _join(self, location: str, convert: Callable[[Foreign], Converted]) -> None:
        found = self._open_base(location)
        self.base = found if isinstance(found, Checkpoint) else convert(found)
        available = self.base.shapes
        # In another format, the base may have a tied weight under another of its names.
        names = [(stored, name) for name, stored in self.header["weights"].items()]
        names += self.header["base"]["names"].items()
        self._names = {stored: name for stored, name in names if name in available}
        if missing := [stored.removeprefix("model/") for stored in self.in_base if stored not in self._names]:
            raise self._other_base(f"it lacks {some(missing)}")
        self.tensor(next(iter(self.in_base)))  # most other weights differ in their first tensor already

    @property
    def fingerprint_of_base(self) -> dict[str, list[Any]]:
        return {self._names[stored]: description for stored, description in self.in_base.items()}

    def tensor(self, name: str) -> Tensor:
        if name not in self.in_base:
            return super().tensor(name)
        expected = self.in_base[name]
        value = self.base.weight(self._names[name]).to(dtype_named(expected[0]))
        if description_of(value) != expected:
            raise self._other_base(f"its {self._names[name]} differs")
        return value

    def verify(self) -> None:
        super().verify()
        for name in self.in_base:
            self.tensor(name)

    def _open_base(self, location: str) -> Checkpoint | Foreign:
        record = self.header["base"]
        path = resolve_best(location)
        if saved := checkpoints_in(path):  # a model directory stands for the base's file in it
            path = next((one for one in saved if one.name == Path(record["location"]).name), saved[-1])
        try:
            found = Checkpoint(path) if is_ours(path) else open_foreign(location)
        except InputError as error:
            raise InputError(
                f"{self.path} holds LoRA adapters for the base {record['location']}, which cannot be opened. {error} "
                "If the base has moved, say where it is with --lora_base PATH."
            ) from error
        if isinstance(found, Checkpoint) and found.in_base:
            raise InputError(
                f"{found.path} holds LoRA adapters too, so it is not the base of {self.path}, which was "
                f"{record['location']}. Say where that is with --lora_base PATH."
            )
        return found

    def _other_base(self, how: str) -> InputError:
        record = self.header["base"]
        original = f"{record['location'].partition('@')[0]}@{record['commit']}" if record["commit"] else "PATH"
        return InputError(
            f"{self.base.path} is not the base that the LoRA adapters in {self.path} were trained on: {how}. Say where "
            f"the original {record['location']} is with --lora_base {original}."
        )


def with_base(
    checkpoint: Checkpoint, convert: Callable[[Foreign], Converted], moved_to: str | None = None
) -> Checkpoint:
    """The checkpoint with all its weights at hand, whether or not it has a base."""
    return WithBase(checkpoint.path, convert, moved_to) if checkpoint.in_base else checkpoint
