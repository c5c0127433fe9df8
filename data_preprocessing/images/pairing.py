"""Finding the mask of each image, by its name."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from modelzoo.data_preprocessing.images.decoding import PICTURE_KINDS
from modelzoo.data_preprocessing.reading.files import natural_order
from modelzoo.data_preprocessing.wording import listing
from modelzoo.errors import InputError

MASK_FOLDERS = ("labels", "masks", "gt", "annotations")


def _folded(name: str) -> str:
    """macOS decomposes accented letters in names, and other systems do not."""
    return unicodedata.normalize("NFC", name).lower()


def _key(file: Path) -> str:
    """What an image's name has in common with its mask's."""
    return re.sub(r"[_.-](mask|label|gt|seg)$", "", _folded(file.stem))


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=natural_order)
    except OSError:  # a parent of the input need not be readable
        return []


def _subfolders(folder: Path, *names: str) -> list[Path]:
    return [path for path in _entries(folder) if _folded(path.name) in names and path.is_dir()]


def _by_key(files: list[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[_key(file)].append(file)
    return dict(groups)


class Pairing:
    """Pairs the images of every split, so that no mask serves two of them."""

    def __init__(self, mask_dir: str | None) -> None:
        self._given = Path(mask_dir).expanduser() if mask_dir else None
        self._masks: dict[Path, dict[str, list[Path]]] = {}  # of each folder that was looked into
        self._image_of: dict[Path, Path] = {}
        self.folders: list[Path] = []  # of the masks in use

    def is_mask(self, file: Path, root: Path) -> bool:
        if self._given and self._given.resolve() in file.parent.resolve().joinpath(file.name).parents:
            return True
        folders = file.relative_to(root).parts[:-1] if root in file.parents else ()
        return any(_folded(name) in MASK_FOLDERS for name in folders)

    def pair(self, images: list[Path]) -> list[tuple[Path, Path]]:
        by_folder = defaultdict(list)
        for image in images:
            by_folder[image.parent].append(image)
        mask_of: dict[Path, Path] = {}
        for folder, members in by_folder.items():
            masks = self._mask_folder(folder, members)
            if masks not in self.folders:
                self.folders.append(masks)
            for namesakes in _by_key(members).values():
                mask_of |= {image: self._mask(image, namesakes, masks) for image in namesakes}
        return [(image, mask_of[image]) for image in images]

    def masks_without_an_image(self) -> list[Path]:
        masks = (mask for folder in self.folders for group in self._masks_in(folder).values() for mask in group)
        return [mask for mask in masks if mask not in self._image_of]

    def _masks_in(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._masks:
            self._masks[folder] = _by_key([path for path in _entries(folder) if path.suffix.lower() in PICTURE_KINDS])
        return self._masks[folder]

    def _mask_folder(self, folder: Path, images: list[Path]) -> Path:
        """labels/ beside images/, or labels/train/ for images/train/."""
        if self._given:
            if not self._given.is_dir():
                raise InputError(f"There is no folder {self._given}. Check --mask_dir.")
            return self._given
        folder = folder.resolve() if folder.name in ("", "..") else folder
        candidates = _subfolders(folder.parent, *MASK_FOLDERS)
        for outer in _subfolders(folder.parent.parent, *MASK_FOLDERS):
            candidates += _subfolders(outer, _folded(folder.name))
        by_target = {path.resolve(): path for path in candidates if path.resolve() != folder.resolve()}
        candidates = [path for path in by_target.values() if self._masks_in(path)]
        if not candidates:
            raise InputError(
                f"Found no masks for {folder}. Put them in labels/ beside it, name --mask_dir, or pass --no_labels."
            )
        keys = set(map(_key, images))
        matching = [path for path in candidates if not keys.isdisjoint(self._masks_in(path))]
        if len(matching) > 1:
            raise InputError(
                f"Several folders have masks for {folder}: {listing(map(str, matching))}. Move all but one out of "
                "the input, or if all the images have their masks in one folder, name it with --mask_dir."
            )
        return (matching or candidates)[0]

    def _mask(self, image: Path, namesakes: list[Path], folder: Path) -> Path:
        masks = self._masks_in(folder).get(_key(image), [])
        if not masks:
            raise InputError(f"{image} has no mask of the same name in {folder}. Add it, or remove the image.")
        if sorted(mask.stem for mask in masks) == sorted(other.stem for other in namesakes):
            masks = [mask for mask in masks if mask.stem == image.stem]  # as with A.png and a.png in both folders
        if len(masks) > 1:
            raise InputError(f"{image} has several masks: {listing(map(str, masks))}. Remove all but one.")
        other = self._image_of.setdefault(masks[0], image)
        if other.resolve() != image.resolve():
            raise InputError(
                f"{other} and {image} both match the mask {masks[0]}. Remove one of them, or rename it and give it "
                "a mask of its own."
            )
        return masks[0]
