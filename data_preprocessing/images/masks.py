"""The values in one mask. What they mean depends on the other masks too, so `mask_classes` settles that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from modelzoo.data_preprocessing.images.colours import BLACK, MAX_CLASSES, WHITE, Colour, colour_name
from modelzoo.data_preprocessing.images.decoding import BrokenPair, Page, Picture
from modelzoo.data_preprocessing.images.smoothing import interior, nearest, two_colours, was_jpeg

# The forms in which a mask is saved. Messages use these words.
PLAIN, LAYER, PALETTE, JPEG = "grey or RGB", "partly transparent", "palette", "JPEG"
FEW_BITS, SIXTEEN_BITS, BOOLEAN = "1-, 2- or 4-bit", "16-bit", "boolean"

LIST_COLOURS = "List their colours, as in --mask_colours 0,128,ff0000, and each pixel takes the nearest."


class Value(NamedTuple):
    """One value in a mask: how it looks, and for some forms the number that the file holds in its place."""

    form: str
    colour: Colour
    number: int | None = None
    is_transparent: bool = False
    is_paint: bool = False  # opaque, in a mask that is partly transparent


@dataclass
class Mask:
    indices: np.ndarray  # for each pixel, its place in `values`
    values: list[Value]  # with a palette's unused entries, which name the gaps between class ids


def read_mask(picture: Picture, place: str, listed: Sequence[Colour]) -> Mask:
    """With `listed` colours, each pixel takes the nearest of them."""
    places: dict[Value, int] = {}
    planes = []
    for page in picture.pages:
        mask = _read_page(page, picture, place, listed)
        renumbered = [places.setdefault(value, len(places)) for value in mask.values]
        planes.append(np.array(renumbered, np.uint16)[mask.indices])
    return Mask(np.stack(planes) if len(planes) > 1 else planes[0], list(places))


def _read_page(page: Page, picture: Picture, place: str, listed: Sequence[Colour]) -> Mask:
    if picture.format == "NumPy" or page.pixels.dtype != np.uint8:
        if picture.format == "NumPy" or page.pixels.ndim == 2:
            if listed:
                return _snapped(_as_listed(page.pixels, listed)[..., None], listed, PLAIN)
            return _numbers(page.pixels, place)
        page = replace(page, pixels=_eight_bit_colour(page.pixels, place))
    pixels = np.atleast_3d(page.pixels if page.palette is None else page.palette[page.pixels, :3])
    if pixels.shape[-1] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    is_layer = page.alpha is not None and _is_layer(pixels, page.alpha)
    if listed:
        if page.alpha is not None and is_layer:
            pixels = _flattened(pixels, _painted(pixels, page.alpha, place), listed)
        return _snapped(pixels, listed, PLAIN)
    if page.alpha is not None and is_layer:
        return _layer(pixels, _painted(pixels, page.alpha, place), place)
    if picture.is_lossy:
        if colours := two_colours(pixels):
            return _snapped(pixels, colours, JPEG)
        raise BrokenPair(
            f"{place} is compressed as {picture.format}, which smooths masks, and is not plainly of two classes. "
            + LIST_COLOURS
        )
    if pixels.shape[-1] == 1 and was_jpeg(pixels[..., 0]):
        return _snapped(pixels, [BLACK, WHITE], JPEG)
    if page.palette is not None:
        return _palette(page.pixels, page.palette)
    colours, indices = _distinct_colours(pixels, place)
    if page.bits < 8:
        step = WHITE // (2**page.bits - 1)
        return Mask(indices, [Value(FEW_BITS, level, int(level) // step) for level in colours])
    return Mask(indices, [Value(PLAIN, colour) for colour in colours])


def _snapped(pixels: np.ndarray, colours: Sequence[Colour], form: str) -> Mask:
    return Mask(nearest(pixels, colours), [Value(form, colour) for colour in colours])


def _as_listed(array: np.ndarray, listed: Sequence[Colour]) -> np.ndarray:
    """Booleans and 16-bit greys as 8-bit levels, unless the listed colours are in the array's own numbers."""
    levels = [colour for colour in listed if isinstance(colour, int)]
    if array.dtype == bool:
        return array * (1 if 1 in levels else WHITE)
    is_16_bit = array.dtype.kind in "iu" and WHITE < array.max() < 1 << 16
    return array >> 8 if is_16_bit and max(levels, default=0) <= WHITE else array


def _distinct(array: np.ndarray, place: str) -> tuple[list[int], np.ndarray]:
    values = np.unique(array)
    if len(values) > MAX_CLASSES:
        raise BrokenPair(
            f"{place} has over {MAX_CLASSES} values, so it is no mask, or the masks were smoothed. {LIST_COLOURS}"
        )
    return [int(value) for value in values], np.searchsorted(values, array)


def _distinct_colours(pixels: np.ndarray, place: str) -> tuple[list[Colour], np.ndarray]:
    if pixels.shape[-1] == 1:
        levels, indices = _distinct(pixels[..., 0], place)
        return list(levels), indices
    red, green, blue = np.moveaxis(pixels.astype(np.int32), -1, 0)
    packed, indices = _distinct(red << 16 | green << 8 | blue, place)
    return [colour_name(*value.to_bytes(3)) for value in packed], indices


def _numbers(array: np.ndarray, place: str) -> Mask:
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.round(array))).all():
        raise BrokenPair(f"{place} must hold whole numbers. Round them, or list the classes, as in --mask_colours 0,1.")
    numbers, indices = _distinct(array, place)
    if array.dtype == bool:
        return Mask(indices, [Value(BOOLEAN, number * WHITE, number) for number in numbers])
    if array.dtype.itemsize > 1 and numbers[0] >= 0 and WHITE < numbers[-1] < 1 << 16:
        return Mask(indices, [Value(SIXTEEN_BITS, number >> 8, number) for number in numbers])
    return Mask(indices, [Value(PLAIN, number) for number in numbers])


def _eight_bit_colour(pixels: np.ndarray, place: str) -> np.ndarray:
    if pixels.dtype != np.uint16 or pixels.shape[-1] != 3:
        raise BrokenPair(f"{place} has {pixels.shape[-1]} channels of {pixels.dtype}. Save it as a grey or RGB PNG.")
    return (pixels >> 8 if pixels.max() > WHITE else pixels).astype(np.uint8)


def _palette(indices: np.ndarray, palette: np.ndarray) -> Mask:
    is_layer = not palette[indices, 3].all()
    values = [
        Value(PALETTE, colour_name(*rgb), index, is_transparent=not alpha, is_paint=is_layer and alpha > 0)
        for index, (*rgb, alpha) in enumerate(palette[: int(indices.max()) + 1].tolist())
    ]
    return Mask(indices, values)


def _is_layer(pixels: np.ndarray, alpha: np.ndarray) -> bool:
    """Whether alpha tells where the paint is. Some programs leave it at zero under a whole picture."""
    return bool(np.ptp(alpha)) or not (alpha.any() or np.ptp(pixels, axis=(0, 1)).any())


def _painted(pixels: np.ndarray, alpha: np.ndarray, place: str) -> np.ndarray:
    """Where the paint is. A soft edge is cut at half of the paint's opacity."""
    opacities = [level for level in np.unique(alpha) if level and interior(alpha == level, 3).any()]
    if len(opacities) > 1:
        colours = [set(_distinct_colours(pixels[alpha == level], place)[0]) for level in opacities]
        if sum(map(len, colours)) > len(set().union(*colours)):
            raise BrokenPair(
                f"{place} has areas of one colour that differ in opacity, and may or may not be one class. "
                "If alpha holds the classes, save that channel as a grey PNG. If not, save the mask without it."
            )
    return alpha > min(opacities, default=alpha.max()) / 2


def _flattened(pixels: np.ndarray, painted: np.ndarray, listed: Sequence[Colour]) -> np.ndarray:
    """A layer on black. Black paint would vanish there, so it becomes white if that is listed."""
    is_black_paint = painted & ~pixels.any(-1) & (WHITE in listed)
    return np.where(is_black_paint[..., None], WHITE, pixels * painted[..., None])


def _layer(pixels: np.ndarray, painted: np.ndarray, place: str) -> Mask:
    colours, paint = _distinct_colours(pixels[painted], place)
    indices = np.full(painted.shape, len(colours))
    indices[painted] = paint
    hidden = pixels[~painted]
    is_uniform = len(hidden) and (hidden == hidden[0]).all()
    hidden_colour = _distinct_colours(hidden[:1], place)[0][0] if is_uniform else BLACK
    values = [Value(LAYER, colour, is_paint=True) for colour in colours]
    return Mask(indices, [*values, Value(LAYER, hidden_colour, is_transparent=True)])
