"""Images with masks. A batch is (images [B, channels, *size], class ids [B, *size])."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modelzoo.common.data.loader import BatchDataset
from modelzoo.common.data.shards import Shards
from modelzoo.common.params import Params, reads
from modelzoo.common.params.load import as_params
from modelzoo.errors import InputError, MissingData
from modelzoo.files import atomic

from .config import UNetConfig, UNetData

IGNORED = 255


class Scans(BatchDataset):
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
        channels, *size = self.shards.example(0)["image"].shape
        stated = data.image_shape and (size if model.use_conv3d else [*size, channels])
        for key, given, found in (
            ("model.input_channels", model.input_channels, channels),
            ("model.use_conv3d", model.use_conv3d, len(size) == 3),
            ("image_shape", data.image_shape, stated),
            (
                "model.num_classes",
                model.num_classes,
                max(model.num_classes, self.shards.manifest.get("num_classes", 0)),
            ),
        ):
            if given != found:
                raise InputError(f"{key} is {given}, but the data in {folder} needs {found}. Set it to that.")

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
        if (highest := mask[mask != IGNORED].max(initial=0)) >= self.model.num_classes:
            raise InputError(
                f"{self.folder} has class {highest}, but model.num_classes is {self.model.num_classes}. Raise it."
            )
        image = self._normalised(image)
        if self.predicting:
            return image, mask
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

    def describe_predictions(
        self, outputs: Iterator[tuple[Any, Any]], folder: Path, assets: dict[str, str]
    ) -> Iterator[dict[str, Any]]:
        """Masks go to `masks/`: a palette PNG whose values are class ids, or a .npy file for a volume."""
        (folder / "masks").mkdir(exist_ok=True)
        colours = np.array(
            [[0, 0, 0], [255, 255, 255], *np.random.default_rng(0).integers(60, 256, (254, 3))], np.uint8
        )
        for row, mask in enumerate(mask.numpy() for _, masks in outputs for mask in masks):
            name = Path(self.shards.example(row).get("name", "image")).name
            path = folder / "masks" / f"{row:05d}_{name}.{'png' if mask.ndim == 2 else 'npy'}"
            with atomic(path) as partial, partial.open("wb") as file:
                if mask.ndim == 2:
                    picture = Image.fromarray(mask)
                    picture.putpalette(colours.tobytes())
                    picture.save(file, "PNG")
                else:
                    np.save(file, mask)
            yield {
                "image": name,
                "mask": str(path),
                "pixels_by_class": np.bincount(mask.ravel(), minlength=self.model.num_classes).tolist(),
            }


def _loader(params: Params, name: str) -> Any:
    params = as_params(params, name)
    data, model = UNetData.read(params, name), UNetConfig.read(params, "model")
    if "normalize_data_method" not in data.model_fields_set:  # evaluation must see pixels as training did
        data = data.model_copy(
            update={"normalize_data_method": params.get("train_input", {}).get("normalize_data_method")}
        )
    if params.get("runconfig", {}).get("mode") == "predict":  # images may differ in size
        data = data.model_copy(update={"batch_size": 1})
    return data.loader(params, name, lambda folder: Scans(folder, data, model, name == "train_input"))


@reads(UNetData)
def get_train_dataloader(params: Params) -> Any:
    return _loader(params, "train_input")


@reads(UNetData)
def get_eval_dataloader(params: Params) -> Any:
    return _loader(params, "eval_input")
