"""The base of a LoRA checkpoint: the stored weights that it leaves out, and reads from where they came from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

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

    def split(
        self, tensors: dict[str, Tensor], description: dict[str, Any], read: Callable[[Tensor], Tensor], folder: Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the description for a checkpoint in `folder`, without the weights that the base has.

        Each is compared with its fingerprint again, since a callback may have changed even a frozen one.
        """
        left_out: dict[str, Any] = {}
        for name, stored in description["weights"].items():
            tensor = tensors[stored]
            if stored in left_out or name not in self.fingerprint or tensor.requires_grad:
                continue
            if description_of(read(tensor)) == self.fingerprint[name]:
                left_out[stored] = self.fingerprint[name]
        if not left_out:
            return tensors, description
        relative = os.path.relpath(self.location, folder.resolve()) if Path(self.location).is_absolute() else None
        record = {"location": self.location, "relative": relative, "tensors": left_out}
        held = {name: tensor for name, tensor in tensors.items() if name not in left_out}
        return held, description | {"base": record}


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
        found = self._open_base(moved_to)
        self.base = found if isinstance(found, Checkpoint) else convert(found)
        available = self.base.shapes
        # A tied weight may be in the base under any of its names.
        self._names = {stored: name for name, stored in self.header["weights"].items() if name in available}
        if missing := [stored.removeprefix("model/") for stored in self.in_base if stored not in self._names]:
            raise self._other_base(f"it lacks {some(missing)}")

    @property
    def fingerprint_of_base(self) -> dict[str, list[Any]]:
        weights = self.header["weights"].items()
        return {name: self.in_base[stored] for name, stored in weights if stored in self.in_base}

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

    def _open_base(self, moved_to: str | None) -> Checkpoint | Foreign:
        record = self.header["base"]
        location = moved_to or record["location"]
        if not moved_to and record["relative"] and not Path(location).exists():  # both may have moved together
            beside = self.path.resolve().parent / record["relative"]
            location = os.path.normpath(beside) if beside.exists() else location
        path = Path(location).expanduser()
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
        return InputError(
            f"{self.base.path} is not the base that the LoRA adapters in {self.path} were trained on: {how}. Say where "
            f"the original {self.header['base']['location']} is with --lora_base PATH, or NAME@REVISION on the hub."
        )


def with_base(
    checkpoint: Checkpoint, convert: Callable[[Foreign], Converted], moved_to: str | None = None
) -> Checkpoint:
    """The checkpoint with all its weights at hand, whether or not it has a base."""
    return WithBase(checkpoint.path, convert, moved_to) if checkpoint.in_base else checkpoint
