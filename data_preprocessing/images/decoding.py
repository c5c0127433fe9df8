"""A file's pixels, at their own depth. Pillow reads most files, but cuts colour to 8 bits, so deep ones go elsewhere."""

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

PICTURE_KINDS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".npy")
UPRIGHT = 1  # the EXIF orientation of pixels that are stored as they are shown

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_JPEG_COMPRESSIONS = (6, 7)
_TIFF_ALPHA_SAMPLES = (1, 2)


class BrokenPair(Exception):
    """An image or its mask cannot be used. The message names the file."""


class File(NamedTuple):
    place: str  # for messages: a path, or a cell in a file of records
    data: bytes


@dataclass
class Page:
    """One picture, or a whole NumPy array."""

    pixels: np.ndarray  # [height, width] or [height, width, channels], without alpha
    alpha: np.ndarray | None = None
    palette: np.ndarray | None = None  # RGBA rows, where the pixels are indices
    bits: int = 8  # fewer for grey levels that were stretched to reach 255


@dataclass
class Picture:
    """A decoded file, turned upright. Only a TIFF has several pages, which make a volume."""

    pages: list[Page]
    format: str
    orientation: int = UPRIGHT
    is_lossy: bool = False

    def pixels(self) -> np.ndarray:
        """As an image: with a palette's colours in place of its indices."""
        planes = [page.pixels if page.palette is None else page.palette[page.pixels, :3] for page in self.pages]
        return np.stack(planes) if len(planes) > 1 else planes[0]


def decode(file: File) -> Picture:
    """By the file's content, whatever its ending."""
    try:
        picture = _decode(file.data)
    except Exception as error:  # on damaged bytes, the decoders raise errors of nearly every type
        raise BrokenPair(f"{file.place} cannot be read as an image ({type(error).__name__}). Save it again.") from error
    if len({(page.pixels.shape, page.pixels.dtype) for page in picture.pages}) > 1:
        raise BrokenPair(f"The pages of {file.place} differ in size or type. Save it without the odd ones.")
    for page in picture.pages:
        if page.pixels.dtype.kind not in "biuf" or not page.pixels.size:
            raise BrokenPair(f"{file.place} must hold numbers. Save it again.")
        page.pixels = page.pixels.astype(page.pixels.dtype.newbyteorder("="), copy=False)
    return picture


def _decode(data: bytes) -> Picture:
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return Picture([Page(np.load(io.BytesIO(data), allow_pickle=False))], "NumPy")
    if data.startswith(_TIFF_STARTS) and (deep := _deep_tiff(data)):
        return deep
    opened: Any = Image.open(io.BytesIO(data))
    raw_mode = _raw_mode(opened)
    orientation = opened.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    orientation = orientation if orientation in range(1, 9) else UPRIGHT
    if opened.format == "PNG" and raw_mode in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return Picture([_deep_png(data, raw_mode, orientation)], "PNG", orientation)
    is_lossy = _is_lossy(opened, data)
    bits = {"1": 1, "L;2": 2, "L;4": 4}.get("1" if opened.mode == "1" else raw_mode[:3], 8)
    frames = ImageSequence.Iterator(opened) if opened.format == "TIFF" else [opened]
    pages = [_page(ImageOps.exif_transpose(frame), bits) for frame in frames]
    return Picture(pages, opened.format, orientation, is_lossy)


def _raw_mode(opened: Any) -> str:
    """Pillow's name for how the pixels are stored. It is known only until they are loaded."""
    if opened.format not in ("PNG", "TIFF"):
        return ""
    arguments = opened.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]


def _is_lossy(opened: Any, data: bytes) -> bool:
    if opened.format == "TIFF":
        return opened.tag_v2.get(ExifTags.Base.Compression) in _TIFF_JPEG_COMPRESSIONS
    if opened.format == "WEBP":
        return b"VP8L" not in data  # the chunk of a lossless picture
    return opened.format in ("JPEG", "MPO")


def _page(frame: Image.Image, bits: int) -> Page:
    if frame.mode == "P":
        # Converting every index resolves short palettes and each way of marking transparency.
        indices = frame.crop((0, 0, 256, 1))
        indices.frombytes(bytes(range(256)))
        return Page(np.array(frame), palette=np.array(indices.convert("RGBA"))[0])
    if frame.mode in ("L", "I", "F") or frame.mode.startswith("I;16"):
        return Page(np.array(frame), bits=bits)
    if frame.mode == "1":
        return Page(np.array(frame.convert("L")), bits=bits)
    if frame.mode == "LA":
        return _from_samples(np.array(frame), has_alpha=True)
    has_alpha = frame.mode in ("RGBA", "RGBa", "PA")
    return _from_samples(np.array(frame.convert("RGBA" if has_alpha else "RGB")), has_alpha)


def _from_samples(samples: np.ndarray, has_alpha: bool) -> Page:
    """From [height, width, samples]."""
    pixels, alpha = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
    return Page(pixels[..., 0] if pixels.shape[-1] == 1 else pixels, alpha)


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    """What `ImageOps.exif_transpose` does, for an array."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    return samples


def _deep_png(data: bytes, raw_mode: str, orientation: int) -> Page:
    import imagecodecs

    samples = imagecodecs.png_decode(data)
    if raw_mode == "RGB;16B":
        samples = samples[..., :3]  # libpng makes a fourth from a transparent colour
    return _from_samples(_upright(samples, orientation), has_alpha=raw_mode != "RGB;16B")


def _deep_tiff(data: bytes) -> Picture | None:
    """None for a TIFF of up to 8 bits."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        first = tiff.pages.first
        if np.max(first.bitspersample) <= 8:
            return None
        orientation = int(first.tags.valueof("Orientation", UPRIGHT))
        has_alpha = bool(first.extrasamples) and first.extrasamples[-1] in _TIFF_ALPHA_SAMPLES
        pages = []
        for page in tiff.pages:
            # Samples are either in planes of their own or interleaved, so one of those two axes has length 1.
            for layer in page.asarray().reshape(page.shaped).transpose(1, 2, 3, 0, 4):
                samples = layer.reshape(*layer.shape[:2], -1)
                pages.append(_from_samples(_upright(samples, orientation), has_alpha))
        return Picture(pages, "TIFF", orientation)
