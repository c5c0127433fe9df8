"""Images with segmentation masks, as pictures or NumPy arrays, in the Cerebras Model Zoo's UNet layout."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelzoo.console import log
from modelzoo.data_preprocessing.images.arrays import channels_first, resized_image, resized_mask, storable
from modelzoo.data_preprocessing.images.colours import IGNORED, parse_colours
from modelzoo.data_preprocessing.images.decoding import PICTURE_KINDS, UPRIGHT, BrokenPair, File, Picture, decode
from modelzoo.data_preprocessing.images.mask_classes import MaskClasses
from modelzoo.data_preprocessing.images.masks import JPEG, LIST_COLOURS, Mask, Value, read_mask
from modelzoo.data_preprocessing.images.pairing import MASK_FOLDERS, Pairing
from modelzoo.data_preprocessing.images.records import RECORD_KINDS, Pair, linked_files, read_pairs
from modelzoo.data_preprocessing.images.smoothing import is_speckled
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.files import kind_of, one_format, split_named
from modelzoo.data_preprocessing.reading.reader import Preview, Reader
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import Task
from modelzoo.data_preprocessing.wording import listing
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError, count

Source = Path | tuple[Path, Path | None]  # a file of records, or an image with its mask

MAX_NAMES = 1000  # of masks without an image, in `data_params.json`


class Layout(NamedTuple):
    channels: int
    dimensions: int
    dtype: str  # as it is spooled
    highest: int | None  # for a picture of 32-bit integers that may hold narrower data: 255 or 65535


def _counted(counts: Counter[str], topic: str) -> dict[str, int]:
    """Workers report through counts, whose keys are `topic/what`."""
    return {key.partition("/")[2]: number for key, number in counts.items() if key.startswith(f"{topic}/")}


def _layout(picture: Picture, image: np.ndarray) -> Layout:
    dtype, highest = picture.pages[0].pixels.dtype, None
    if picture.format != "NumPy" and dtype in (np.int32, np.uint32) and image.min() >= 0:
        highest = next((limit for limit in (255, 65535) if image.max() <= limit), None)
    return Layout(len(image), image.ndim - 1, str(image.dtype), highest)


class Segmentation(Task):
    """A spooled document is the image's name, the mask's values as JSON, the image, and the mask's indices."""

    kinds = (*PICTURE_KINDS, ".parquet", ".jsonl")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.pairing = Pairing(options.mask_dir)
        self.listed_colours = parse_colours(options.mask_colours) if options.mask_colours else []
        self.classes: MaskClasses | None = None
        self.thresholded = 0  # masks

    def find_inputs(self) -> dict[str, list[Any]]:
        self.inputs = super().find_inputs()
        if unpaired := self.pairing.masks_without_an_image():
            log.warning("Left out %s without an image: %s.", count(len(unpaired), "mask"), listing(map(str, unpaired)))
        return self.inputs

    def choose_files(self, files: list[Path]) -> list[Path]:
        """Pictures, unless they only accompany files of records such as `train.parquet`."""
        pictures = [file for file in files if file.suffix.lower() in PICTURE_KINDS]
        records = one_format(files, [[".parquet"], [".jsonl", ".ndjson"]])
        has_masks = self.options.mask_dir or any(
            part.lower() in MASK_FOLDERS for file in pictures for part in file.parts
        )
        prefers_records = any(map(split_named, records)) and not has_masks and not self.options.no_labels
        return records if prefers_records or not pictures else pictures

    def find(self, source: str) -> list[Path]:
        root = Path(source).expanduser()
        files = super().find(source)
        images = [file for file in files if kind_of(file) in RECORD_KINDS or not self.pairing.is_mask(file, root)]
        if not images:
            raise InputError(f"{source} holds only masks. Put the images in images/, beside them.")
        return images

    def sources(self, files: list[Path]) -> list[Any]:
        images = [file for file in files if kind_of(file) not in RECORD_KINDS]
        records = [file for file in files if kind_of(file) in RECORD_KINDS]
        pairs = [(image, None) for image in images] if self.options.no_labels else self.pairing.pair(images)
        return [*pairs, *records]

    def files_of(self, sources: list[Any]) -> list[Path]:
        records = (source for source in sources if isinstance(source, Path))
        return super().files_of(sources) + [file for path in records for file in linked_files(self.options, path)]

    def read(self, reader: Reader, source: Source) -> Iterator[tuple[Pair, int]]:
        if isinstance(source, Path):
            pairs: Iterable[Pair] = read_pairs(reader, source)
        else:
            paths = list(filter(None, source))
            for path in paths:
                reader.begin(path)
            pairs = [Pair(source[0].stem, *(File(str(path), path.read_bytes()) for path in paths))]
        for pair in pairs:
            yield pair, len(pair.image.data) + (len(pair.mask.data) if pair.mask else 0)

    def encode(self, records: list[Pair], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        for pair in records:
            try:
                image, mask = self._decode(pair, counts)
            except BrokenPair as error:
                if not self.options.skip_bad_records:
                    raise InputError(f"{error} To leave out broken pairs, pass --skip_bad_records.") from error
                counts["dropped/broken"] += 1
                continue
            buffer = io.BytesIO()
            buffer.write(pair.name.replace("\0", "").encode(errors="replace") + b"\0")
            buffer.write(json.dumps(mask.values if mask else []).encode() + b"\n")
            np.save(buffer, np.ascontiguousarray(image))
            if mask:
                np.save(buffer, np.ascontiguousarray(mask.indices))
                self._count_values(mask, counts)
            yield buffer.getvalue(), True

    def _decode(self, pair: Pair, counts: Counter[str]) -> tuple[np.ndarray, Mask | None]:
        picture, mask, rotated = decode(pair.image), None, None
        if pair.mask:
            mask_picture = decode(pair.mask)
            mask = read_mask(mask_picture, pair.mask.place, self.listed_colours)
            if mask.indices.ndim == 2 and not self.listed_colours and is_speckled(mask.indices):
                counts[f"speckled/{pair.mask.place}"] += 1
            if picture.orientation != mask_picture.orientation:
                rotated = pair.mask.place if picture.orientation == UPRIGHT else pair.image.place
        image = channels_first(picture.pixels(), mask.indices.shape if mask else None)
        if pair.mask and mask and image.shape[1:] != mask.indices.shape:
            fix = f"Remove the EXIF rotation of {rotated}, or save" if rotated else "Save"
            raise BrokenPair(
                f"{pair.image.place} is {list(image.shape[1:])}, and its mask {pair.mask.place} is "
                f"{list(mask.indices.shape)}. {fix} them at one size."
            )
        image = storable(image, pair.image.place)
        if self.options.resize and image.ndim == 4:
            raise BrokenPair(f"{pair.image.place} is 3-D, and --resize is for 2-D images. Leave it out.")
        counts[f"layout/{json.dumps(_layout(picture, image))}"] += 1
        if rotated:
            counts[f"rotated/{rotated}"] += 1
        if self.options.resize:
            height, width = map(int, self.options.resize.split("x"))
            image = resized_image(image, (width, height))
            mask = Mask(resized_mask(mask.indices, (width, height)), mask.values) if mask else None
        return image, mask

    def _count_values(self, mask: Mask, counts: Counter[str]) -> None:
        pixels = np.bincount(mask.indices.ravel(), minlength=len(mask.values)).tolist()
        for value, number in zip(mask.values, pixels, strict=True):
            # Counters drop zeros when they are added, so the unused values have a topic of their own.
            counts[f"{'value' if number else 'unused'}/{json.dumps(value)}"] += number or 1
        counts["masks/thresholded"] += any(value.form == JPEG for value in mask.values)
        painted = {value.colour for value, number in zip(mask.values, pixels, strict=True) if number} - {0}
        counts["masks/only white"] += painted == {IGNORED}
        counts["masks/white among others"] += painted > {IGNORED}

    def survey(self, counts: Counter[str]) -> None:
        self._settle_layout([Layout(*json.loads(key)) for key in _counted(counts, "layout")])
        if rotated := list(_counted(counts, "rotated")):
            log.warning(
                "In %s, the image and the mask differ in their EXIF rotation: %s. Each is turned as a viewer shows it. "
                "If the masks were drawn on the stored pixels, remove that tag.",
                count(len(rotated), "pair"),
                listing(rotated, 4),
            )
        if self.options.no_labels:
            return
        pixels = dict.fromkeys(_counted(counts, "unused"), 0) | _counted(counts, "value")
        values = {Value(*json.loads(key)): number for key, number in sorted(pixels.items())}
        self.classes = MaskClasses(values, self.listed_colours, self.options.masks_hold)
        self.thresholded = counts["masks/thresholded"]
        self._warn_of_masks(self.classes, counts)

    def _warn_of_masks(self, classes: MaskClasses, counts: Counter[str]) -> None:
        if speckled := list(_counted(counts, "speckled")):
            log.warning(
                "Many values fill no area in %s, so the masks may be smoothed. %s", listing(speckled, 4), LIST_COLOURS
            )
        if self.thresholded:
            log.warning("Thresholded %s into two classes.", count(self.thresholded, "JPEG or smoothed mask"))
        is_ignored = IGNORED in classes.ids.values()
        is_white_alone = counts["masks/only white"] and not counts["masks/white among others"]
        if is_ignored and is_white_alone and self.options.masks_hold == "auto":
            log.warning(
                "Some masks hold class ids, and others only 0 and 255. Beside ids, 255 marks pixels that do not count. "
                "If it is a class, save it as that class's id, or to give it its own, pass --masks_hold colours."
            )

    def _settle_layout(self, layouts: list[Layout]) -> None:
        """Grey images may be among colour ones, and 32-bit integers among 16-bit ones if they fit."""
        self.channels, self.dimensions = max(layout.channels for layout in layouts), layouts[0].dimensions
        fit_16_bits = all(layout.dtype == "uint16" or layout.highest for layout in layouts)
        need_16_bits = any(layout.dtype == "uint16" or layout.highest == 65535 for layout in layouts)
        self.dtype = "uint16" if fit_16_bits and need_16_bits else layouts[0].dtype
        if not all(
            layout.channels in (1, self.channels)
            and layout.dimensions == self.dimensions
            and (fit_16_bits or layout.dtype == self.dtype)
            for layout in layouts
        ):
            raise InputError(f"The images are of different kinds: {self._examples(layouts)}. Convert them to one.")

    def _examples(self, layouts: list[Layout]) -> str:
        """An image of each layout. Only a refusal needs them, so the input is read again."""
        reader, examples = Preview(self.options), dict[Layout, str]()
        for pair, _ in (item for split in self.inputs.values() for one in split for item in self.read(reader, one)):
            counts: Counter[str] = Counter()
            list(self.encode([pair], counts))
            for key in _counted(counts, "layout"):
                examples.setdefault(Layout(*json.loads(key)), pair.image.place)
            if len(examples) == len(layouts):
                break
        return "; ".join(
            f"{place} has {count(layout.channels, 'channel')} of {layout.dimensions}-D {layout.dtype}"
            for layout, place in examples.items()
        )

    def identity(self, document: bytes) -> bytes:
        return document.partition(b"\0")[2]

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        for document in documents:
            name, _, data = document.partition(b"\0")
            buffer = io.BytesIO(data)
            values = [Value(*fields) for fields in json.loads(buffer.readline())]
            image = np.load(buffer)
            if image.dtype != self.dtype:
                image = image.round().astype(self.dtype)
            items = {"name": name.decode(), "image": image.repeat(self.channels // len(image), 0)}
            if self.classes:
                ids = [self.classes.ids.get(value, 0) for value in values]  # a value that no pixel has may lack one
                label = np.array(ids, np.uint8)[np.load(buffer)]
                items["label"] = label[None]
                writer.counts.update(
                    {f"pixels of class {index}": int(n) for index, n in enumerate(np.bincount(label.ravel()))}
                )
            writer.add_example(**items)

    def describe_input(self, writer: ShardWriter) -> dict[str, Any]:
        entries: dict[str, Any] = {"pixels": f"{count(self.channels, 'channel')} of {self.dtype}, {self.dimensions}-D"}
        if self.pairing.folders:
            # The last parts of each path, so that the output does not depend on where the input lies.
            root = Path(self.options.input_dir).expanduser()
            names = (
                path.relative_to(root) if root in path.parents else Path(path.name) for path in self.pairing.folders
            )
            entries["mask_folders"] = listing(name.as_posix() for name in names)
        if unpaired := self.pairing.masks_without_an_image():
            entries["masks_without_an_image"] = listing((mask.name for mask in unpaired), MAX_NAMES)
        if self.thresholded:
            entries["thresholded"] = f"{count(self.thresholded, 'JPEG or smoothed mask')} in all splits"
        if self.classes:
            entries["classes"] = [
                f"{name} is class {index}: {count(writer.counts[f'pixels of class {index}'], 'pixel')}"
                for index, name in enumerate(self.classes.names)
            ]
            if ignored := writer.counts[f"pixels of class {IGNORED}"]:
                entries["classes"].append(f"{IGNORED} does not count: {count(ignored, 'pixel')}")
        return entries

    def facts(self) -> dict[str, Any]:
        names = self.classes.names if self.classes else []
        classes = {"num_classes": max(2, len(names)), "mask_values": names} if names else {}
        gaps = {"class_gaps": self.classes.gaps} if self.classes and self.classes.gaps else {}
        return {"channels": self.channels, "dimensions": self.dimensions, **classes, **gaps}
