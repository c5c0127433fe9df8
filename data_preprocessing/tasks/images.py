"""Images with segmentation masks, as pictures or NumPy arrays, in the Cerebras Model Zoo's UNet layout."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import Task
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

MASK_FOLDERS = ("labels", "masks", "gt", "annotations")
MAX_CLASSES, MAX_CHANNELS = 200, 4
IGNORED = 255  # among class ids, marks pixels without a label
_COLOUR = 1 << 24  # marks a mask value that is a packed RGB colour


def _stem(path: Path) -> str:
    return re.sub(r"[_.-](mask|label|gt|seg)$", "", path.stem.lower())


class Segmentation(Task):
    kinds = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".npy")

    def find(self, source: str) -> list[Path]:
        files, root = super().find(source), Path(source).expanduser()
        given = Path(self.options.mask_dir).expanduser() if self.options.mask_dir else None

        def is_mask(file: Path) -> bool:
            folders = file.relative_to(root).parts[:-1] if file != root and root in file.parents else ()
            return bool(given and given.resolve() in file.resolve().parents) or any(
                name.lower() in MASK_FOLDERS for name in folders
            )

        if not (images := [file for file in files if not is_mask(file)]):
            raise InputError(f"{source} holds only masks. Put the images in images/, beside them.")
        return images

    def sources(self, files: list[Path]) -> list[Any]:
        if self.options.no_labels:
            return [(file, None) for file in files]
        masks: dict[Path, dict[str, Path]] = {}
        pairs = []
        for file in files:
            if file.parent not in masks:
                folder = self._mask_folder(file.parent)
                masks[file.parent] = {
                    _stem(path): path for path in sorted(folder.iterdir()) if path.suffix.lower() in self.kinds
                }
            if _stem(file) not in masks[file.parent]:
                raise InputError(
                    f"{file} has no mask of the same name in {self._mask_folder(file.parent)}. Add it, or remove the image."
                )
            pairs.append((file, masks[file.parent][_stem(file)]))
        return pairs

    def _mask_folder(self, images: Path) -> Path:
        given = self.options.mask_dir
        places = [images.parent / name for name in MASK_FOLDERS] + [
            images.parent.parent / name / images.name for name in MASK_FOLDERS
        ]
        if folder := next(
            (place for place in ([Path(given).expanduser()] if given else places) if place.is_dir()), None
        ):
            return folder
        raise InputError(
            f"Found no masks for {images}. Put them in labels/ beside it, name --mask_dir, or pass --no_labels."
        )

    def read(self, reader: Reader, source: tuple[Path, Path | None]) -> Iterator[tuple[Any, int]]:
        contents = []
        for path in filter(None, source):
            reader.begin(path)
            contents.append((path, path.read_bytes()))
        yield contents, sum(len(data) for _, data in contents)

    def encode(self, records: list[list[tuple[Path, bytes]]], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        for files in records:
            try:
                arrays = self._arrays(files)
            except ValueError as error:
                if not self.options.skip_bad_records:
                    raise InputError(f"{error} To leave out broken pairs, pass --skip_bad_records.") from error
                counts["dropped/broken"] += 1
                continue
            counts[f"layout/{len(arrays[0])}/{arrays[0].ndim - 1}/{arrays[0].dtype}"] += 1
            counts.update(f"value/{value}" for mask in arrays[1:] for value in np.unique(mask))
            buffer = io.BytesIO()
            for array in arrays:
                np.save(buffer, array)
            yield files[0][0].stem.encode(errors="replace") + b"\0" + buffer.getvalue(), True

    def _arrays(self, files: list[tuple[Path, bytes]]) -> list[np.ndarray]:
        """The image as [channels, *space], then the mask as [*space]."""
        masks = [_decode(*file, is_mask=True) for file in files[1:]]
        image = _decode(*files[0], is_mask=False)
        if masks and image.ndim == masks[0].ndim + 1:
            last = image.shape[:-1] == masks[0].shape
            image = np.moveaxis(image, -1, 0) if last else image
        elif masks or image.ndim == 2 or min(image.shape[0], image.shape[-1]) > MAX_CHANNELS:
            image = image[None]
        elif image.shape[-1] <= MAX_CHANNELS:
            image = np.moveaxis(image, -1, 0)
        if masks and image.shape[1:] != masks[0].shape:
            raise ValueError(
                f"{files[0][0]} is {list(image.shape[1:])}, and its mask {files[1][0]} is {list(masks[0].shape)}."
            )
        if image.ndim not in (3, 4) or not np.isfinite(image).all():
            raise ValueError(f"{files[0][0]} is not a 2-D or 3-D image of finite numbers.")
        if masks and len(np.unique(masks[0])) > MAX_CLASSES:
            raise ValueError(
                f"{files[1][0]} has over {MAX_CLASSES} values, so it is no mask, or was smoothed. Save masks as PNG."
            )
        image = image if image.dtype in (np.uint8, np.uint16) else image.astype(np.float32)
        if self.options.resize:
            if image.ndim == 4:
                raise ValueError(f"{files[0][0]} is 3-D, and --resize is for 2-D images.")
            size: Any = tuple(map(int, reversed(self.options.resize.split("x"))))
            resized = (
                Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BILINEAR) for plane in image
            )
            planes = np.stack([np.asarray(plane) for plane in resized])
            image = (planes if image.dtype == np.float32 else planes.round()).astype(image.dtype)
            masks = [np.array(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)) for mask in masks]
        return [np.ascontiguousarray(image), *masks]

    def survey(self, counts: Counter[str]) -> None:
        layouts = [key.split("/")[1:] for key in counts if key.startswith("layout/")]
        self.channels, self.dimensions = max(int(layout[0]) for layout in layouts), int(layouts[0][1])
        if len({tuple(layout[1:]) for layout in layouts}) > 1 or any(
            int(c) not in (1, self.channels) for c, *_ in layouts
        ):
            kinds = "; ".join(f"{channels} channels, {axes}-D, {dtype}" for channels, axes, dtype in layouts)
            raise InputError(f"The images are of different kinds ({kinds}). Convert them to one.")
        values = sorted(int(key.removeprefix("value/")) for key in counts if key.startswith("value/"))
        ids = [value for value in values if value != IGNORED]
        if len(ids) > 1 and ids[0] >= 0 and ids[-1] < 2 * len(ids) + 8:  # already class ids, perhaps with gaps
            self.classes = {value: value for value in values}
            self.values = list(range(ids[-1] + 1))
        else:
            self.classes, self.values = {value: index for index, value in enumerate(values)}, values
        if len(self.values) > MAX_CLASSES or (len(values) > 8 and values[0] == 0 and values[-2:] == [254, 255]):
            raise InputError(
                f"The masks hold {len(values)} values, so they look smoothed or JPEG-compressed. Save them as PNG."
            )

    def identity(self, document: bytes) -> bytes:
        return document.partition(b"\0")[2]

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        for document in documents:
            name, _, data = document.partition(b"\0")
            buffer = io.BytesIO(data)
            image = np.load(buffer)
            items = {"name": name.decode(), "image": image.repeat(self.channels // len(image), 0)}
            if not self.options.no_labels:
                values, inverse = np.unique(mask := np.load(buffer), return_inverse=True)
                label = np.array([self.classes[value] for value in values], np.uint8)[inverse].reshape(mask.shape)
                items["label"] = label[None]
                writer.counts.update(
                    {f"pixels of class {index}": int(n) for index, n in enumerate(np.bincount(label.ravel()))}
                )
            writer.add_example(**items)

    def facts(self) -> dict[str, Any]:
        values = [f"#{value - _COLOUR:06x}" if value >= _COLOUR else value for value in self.values]
        classes = {"num_classes": max(2, len(values)), "mask_values": values} if values else {}
        return {"channels": self.channels, "dimensions": self.dimensions, **classes}


def _decode(path: Path, data: bytes, is_mask: bool) -> np.ndarray:
    try:
        if path.suffix.lower() == ".npy":
            array = np.load(io.BytesIO(data), allow_pickle=False)
        else:
            frames = [_pixels(frame, is_mask) for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]
            array = np.stack(frames) if len(frames) > 1 and path.suffix.lower().startswith(".tif") else frames[0]
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image ({type(error).__name__}).") from error
    if array.dtype.kind not in "biuf" or (is_mask and (array != np.round(array)).any()):
        raise ValueError(f"{path} must hold {'whole ' * is_mask}numbers.")
    return array.astype(np.int32) if is_mask else array


def _pixels(picture: Image.Image, is_mask: bool) -> np.ndarray:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode in ("L", "I", "F") or picture.mode.startswith("I;16") or (is_mask and picture.mode in ("P", "1")):
        return np.array(picture)
    if picture.mode in ("1", "LA"):
        return np.array(picture.convert("L"))
    rgb = np.array(picture.convert("RGBA"))[..., :3]
    if not is_mask:
        return rgb
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOUR + (red << 16) + (green << 8) + blue)
