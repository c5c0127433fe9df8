"""Images with masks. A batch is (images [B, channels, *size], class ids [B, *size])."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor
from torch.utils.data import DataLoader

from modelzoo.errors import InputError, MissingData
from modelzoo.kit.config import Params, as_params, reads
from modelzoo.kit.data import MASK_VALUES, BatchDataset, DataInfo, Output, Record, Shards, atomic, log

from .config import UNetConfig, UNetData

IGNORED = 255
PALETTE = np.array([[0, 0, 0], [255, 255, 255], *np.random.default_rng(0).integers(60, 256, (254, 3))], np.uint8)


class Scans(BatchDataset):
    """Images or volumes from one folder of shards, normalised, and for training cropped and augmented."""

    renumbers = True

    def __init__(self, folder: Path, data: UNetData, model: UNetConfig, training: bool) -> None:
        if data.data_processor not in (None, "Hdf5DataProcessor") and not any(folder.glob("*.h5")):
            raise MissingData(
                f"{data.data_processor}'s raw layout is not read here. Save the images and masks as PNG or .npy in images/ "
                "and labels/, run `modelzoo preprocess images --input_dir DIR --output_dir SHARDS`, and set data_dir to SHARDS."
            )
        self.folder, self.shards, self.data, self.model = folder, Shards(folder), data, model
        self.augments = training if data.augment_data is None else data.augment_data
        if self.shards.columns:
            raise InputError(f"{folder} does not hold images. Make shards with `modelzoo preprocess images`.")
        image = self.shards.example(0)["image"]
        channels, *size = image.shape
        fix = "Set it to that, or for a trained model, convert the images to the kind that it was trained on."
        stated = data.image_shape and (size if model.use_conv3d else [*size, channels])
        for key, given, found in (
            ("model.input_channels", model.input_channels, channels),
            ("model.use_conv3d", model.use_conv3d, len(size) == 3),
            ("image_shape", data.image_shape, stated),
        ):
            if given != found:
                raise InputError(f"{key} is {given}, but the data in {folder} needs {found}. {fix}")
        if image.dtype == np.uint16 and data.normalize_data_method is None:
            log.warning(
                "%s has 16-bit pixels, which reach the model as they are, up to 65,535. To put them on one scale with "
                "8-bit images, set train_input.normalize_data_method.",
                folder,
            )

    def __len__(self) -> int:
        return len(self.shards)

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        images, masks = zip(*(self._sample(row, epoch) for row in rows.tolist()), strict=True)
        if len({image.shape for image in images}) > 1:
            raise InputError(
                f"The images in {self.folder} differ in size. Set crop_size or batch_size: 1, or preprocess with --resize."
            )
        return np.stack(images), np.stack(masks)

    def _sample(self, row: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        example, random = self.shards.example(row), self.random(row, epoch)
        image, size = example["image"], example["image"].shape[1:]
        if "label" not in example and not self.predicting:
            raise InputError(f"{self.folder} has no masks, so it is only for --mode predict.")
        mask = example.get("label", np.zeros(size)).reshape(size).astype(np.int32)
        image = self._normalised(image)
        if self.predicting:
            return image, mask
        counted = mask != IGNORED
        if self.class_ids is not None:
            mask[counted] = self.class_ids[mask[counted]]
        if (highest := mask[counted].max(initial=0)) >= self.model.num_classes:
            raise InputError(
                f"{self.folder} has class {highest}, but model.num_classes is {self.model.num_classes}. Raise it."
            )
        if crop := self.data.crop_size:
            if len(crop) != len(size) or np.greater(crop, size).any():
                raise InputError(f"crop_size {crop} does not fit an image of {list(size)} in {self.folder}. Lower it.")
            window: Any = [
                slice(at, at + length)
                for at, length in zip(random.integers(np.subtract(size, crop) + 1), crop, strict=True)
            ]
            image, mask = image[(..., *window)], mask[tuple(window)]
        if self.augments:
            step, turns = random.choice([1, -1]), random.integers(4) * (1 if mask.shape[-1] == mask.shape[-2] else 2)
            image, mask = (np.rot90(x[..., ::step], int(turns), (-2, -1)) for x in (image, mask))
            image = image + np.float32(0.2 * random.integers(2))
        return image, mask

    def _normalised(self, image: np.ndarray) -> np.ndarray:
        method, x = self.data.normalize_data_method, image.astype(np.float32)
        top = 65535 if image.dtype == np.uint16 else 255
        if method == "standard_score":
            return (x - x.mean()) / (x.std() or 1)
        return x / top if method == "zero_one" else x * (2 / top) - 1 if method == "zero_centered" else x

    def info(self) -> DataInfo:
        values = self.shards.manifest.get("mask_values")  # the grey level or colour of each class
        assets = {MASK_VALUES: json.dumps(values)} if values else {}
        gaps = frozenset(self.shards.manifest.get("class_gaps", ()))
        return DataInfo(str(self.folder), assets, fingerprints=(self.shards.fingerprint,), class_gaps=gaps)

    def prediction_records(self, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
        (folder / "masks").mkdir(exist_ok=True)
        palette = _palette(info)
        for output in outputs:
            for row, mask in zip(output.rows.tolist(), output.result.numpy(), strict=True):
                name = Path(self.shards.example(row).get("name", "image")).name
                path = _save_mask(mask, palette, folder / "masks", f"{self.first_row + row:05d}_{name}")
                pixels = np.bincount(mask.ravel(), minlength=self.model.num_classes)
                yield {"image": name, "mask": str(path), "pixels_by_class": pixels.tolist()}


def _palette(info: DataInfo) -> np.ndarray:
    """Each class in the colour that it had in training, so that predicted masks can be preprocessed as true ones."""
    palette = PALETTE.copy()
    for index, name in enumerate(() if info.classes.are_bare else info.classes.names):
        if name in range(256):
            palette[index] = name
        elif str(name).startswith("#"):
            palette[index] = ImageColor.getrgb(str(name))
    return palette


def _save_mask(mask: np.ndarray, palette: np.ndarray, folder: Path, stem: str) -> Path:
    """As a palette PNG whose values are class ids, or as a .npy file for a volume."""
    is_volume = mask.ndim == 3
    path = folder / f"{stem}.{'npy' if is_volume else 'png'}"
    with atomic(path) as partial, partial.open("wb") as file:
        if is_volume:
            np.save(file, mask)
        else:
            picture = Image.fromarray(mask)
            picture.putpalette(palette.tobytes())
            picture.save(file, "PNG")
    return path


def _loader(params: Params, name: str) -> DataLoader[Any] | None:
    params = as_params(params, name)
    data, model = UNetData.read(params, name), UNetConfig.read(params, "model")
    if "normalize_data_method" not in data.model_fields_set:  # evaluation must see pixels as training did
        data = data.model_copy(
            update={"normalize_data_method": params.get("train_input", {}).get("normalize_data_method")}
        )
    if params.predicts:  # images may differ in size
        data = data.model_copy(update={"batch_size": 1})
    return data.loader(params, name, lambda folder: Scans(folder, data, model, name == "train_input"))


@reads(UNetData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "train_input")


@reads(UNetData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "eval_input")
