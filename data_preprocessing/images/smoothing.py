"""Recovering the classes of a mask that JPEG has smoothed. Pixels here are 8-bit, as [height, width, 1 or 3]."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from modelzoo.data_preprocessing.images.colours import BLACK, WHITE, Colour, channels_of, colour_name

USUAL_LEVELS = np.array([0, 128, 255])  # of each channel, in the colours that are recognised without being listed
MOST_DRIFT = 20  # how far JPEG moves the mean of a flat area
NOISE = 8  # JPEG's ringing always leaves some values this close to the true one
MOST_STRAY_PIXELS, FEW_LEVELS = 8, 8


def interior(region: np.ndarray, size: int) -> np.ndarray:
    """The pixels of a 2-D region around which a square of this odd size fits in it."""
    height, width = region.shape
    padded = np.pad(region, size // 2, mode="edge")
    rows = np.logical_and.reduce([padded[start : start + height] for start in range(size)])
    return np.logical_and.reduce([rows[:, start : start + width] for start in range(size)])


def nearest(pixels: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """For each pixel, the index of the closest colour."""
    indices, least = np.zeros(pixels.shape[:-1], np.uint8), np.full(pixels.shape[:-1], np.inf)
    for index, colour in enumerate(colours):
        distance = np.square(pixels - np.array(channels_of(colour), np.float32)).sum(-1)
        indices[distance < least] = index
        least = np.minimum(least, distance)
    return indices


def two_colours(pixels: np.ndarray) -> list[Colour] | None:
    """The one or two colours that a smoothed mask was painted in, or None if it may have had others."""
    flat = pixels.reshape(-1, pixels.shape[-1])
    commonest = np.quantile(flat, 0.5, axis=0, method="lower")
    distance = np.abs(flat - commonest.astype(np.int16)).max(-1)
    farthest = np.median(flat[distance >= 0.75 * distance.max()], axis=0)
    colours = list(dict.fromkeys(_usual_colour(channels) for channels in (commonest, farthest)))
    if len(colours) == 1 and distance.any():  # a blank mask stays flat, so this one has faint classes, such as 0 and 1
        return None
    return colours if _explains(colours, pixels) else None


def _usual_colour(channels: np.ndarray) -> Colour:
    levels = USUAL_LEVELS[np.abs(channels[:, None] - USUAL_LEVELS).argmin(-1)]
    return colour_name(*np.broadcast_to(levels, 3).tolist())


def _explains(colours: list[Colour], pixels: np.ndarray) -> bool:
    """Whether the pixels differ from these colours only as JPEG makes them: by ripples, and along edges."""
    indices = nearest(pixels, colours)
    table = np.array([channels_of(colour) for colour in colours], np.int16)
    error = np.abs(pixels - table[indices]).max(-1)
    contrast = np.ptp(table, axis=0).max() or WHITE
    # A further class is a patch or a line far from both colours. An edge is far from both too, but lies between them.
    is_far = error > contrast / 3
    is_between = np.logical_and.reduce([~interior((indices != index) | is_far, 5) for index in range(len(colours))])
    if interior(is_far, 3).any() or (is_far & ~is_between).sum() > MOST_STRAY_PIXELS:
        return False
    # A class close to one of the two shows in the local mean, in which ripples cancel.
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    drift = np.abs(np.atleast_3d(np.asarray(picture.filter(ImageFilter.BoxBlur(3)))) - table[indices]).max(-1)
    return all((drift[interior(indices == index, 9)] <= MOST_DRIFT).all() for index in range(len(colours)))


def was_jpeg(grey: np.ndarray) -> bool:
    """Whether a losslessly saved mask is black and white with ripples beside both. Real classes fill areas."""
    levels = set(np.flatnonzero(np.bincount(grey.ravel())).tolist())
    if len(levels) > FEW_LEVELS:  # strong compression dims small shapes, and may shift whole blocks a little
        is_bright, slack = not levels.isdisjoint(range(WHITE - 4 * NOISE, WHITE)), NOISE // 2
    else:
        is_bright, slack = WHITE in levels and not levels.isdisjoint(range(WHITE - NOISE, WHITE)), 0
    if not is_bright or BLACK not in levels or levels.isdisjoint(range(1, NOISE + 1)):
        return False
    others = (level for level in levels if BLACK + slack < level < WHITE - slack)
    return not any(interior(grey == level, 5).any() for level in others) and _explains([BLACK, WHITE], grey[..., None])


def is_speckled(indices: np.ndarray) -> bool:
    """Whether a 2-D mask has many values, of which most fill no area. Smoothing of any kind leaves that."""
    values = np.count_nonzero(np.bincount(indices.ravel()))
    if values <= FEW_LEVELS:
        return False
    is_flat = (indices[:-1, :-1] == indices[1:, :-1]) & (indices[:-1, :-1] == indices[:-1, 1:])
    return bool(len(np.unique(indices[:-1, :-1][interior(is_flat, 3)])) < values / 2)
