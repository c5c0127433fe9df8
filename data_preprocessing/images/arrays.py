"""An image and its mask as the arrays that shards hold: [channels, *space] and [*space]."""

import numpy as np
from PIL import Image

from modelzoo.data_preprocessing.images.decoding import BrokenPair

MAX_CHANNELS = 4  # where there is no mask to tell channels from depth


def channels_first(image: np.ndarray, mask_shape: tuple[int, ...] | None) -> np.ndarray:
    if mask_shape is not None:
        if image.ndim != len(mask_shape) + 1:
            return image[None]
        return np.moveaxis(image, -1, 0) if image.shape[:-1] == mask_shape else image
    if image.ndim <= 2 or min(image.shape[0], image.shape[-1]) > MAX_CHANNELS:
        return image[None]
    return np.moveaxis(image, -1, 0) if image.shape[-1] <= MAX_CHANNELS else image


def storable(image: np.ndarray, place: str) -> np.ndarray:
    """As uint8, uint16 or float32."""
    if image.dtype not in (np.uint8, np.uint16):
        with np.errstate(over="ignore"):
            image = image.astype(np.float32)
    if image.ndim not in (3, 4) or not np.isfinite(image).all():
        raise BrokenPair(f"{place} is not a 2-D or 3-D image of finite numbers. Save it as one.")
    return image


def resized_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`size` is the width and the height."""
    pictures = (Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BILINEAR) for plane in image)
    planes = np.stack([np.asarray(picture) for picture in pictures])
    return (planes if image.dtype == np.float32 else planes.round()).astype(image.dtype)


def resized_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.array(Image.fromarray(mask.astype(np.int32)).resize(size, Image.Resampling.NEAREST), mask.dtype)
