"""The names of mask colours: a grey level or other plain value is a number, and any other colour is `#rrggbb`."""

import re
from collections.abc import Iterable

from modelzoo.errors import InputError

Colour = int | str

BLACK, WHITE = 0, 255
IGNORED = 255  # among class ids, marks pixels without a label
MAX_CLASSES = 200


def colour_name(red: int, green: int, blue: int) -> Colour:
    return red if red == green == blue else f"#{red:02x}{green:02x}{blue:02x}"


def channels_of(colour: Colour) -> tuple[int, ...]:
    return (colour,) * 3 if isinstance(colour, int) else tuple(bytes.fromhex(colour[1:]))


def in_order(colours: Iterable[Colour]) -> list[Colour]:
    """Numbers first, then the other colours by their red, green and blue."""
    return sorted(set(colours), key=lambda colour: (isinstance(colour, str), colour))


def are_class_ids(values: Iterable[Colour]) -> bool:
    """Whether the values count from about 0, perhaps with gaps and with 255 for pixels that do not count."""
    ids = set(values) - {IGNORED}
    return len(ids) > 1 and all(value in range(2 * len(ids) + 8) for value in ids)


def parse_colours(text: str) -> list[Colour]:
    """The value of `--mask_colours`. A shell takes `#` for a comment, so it may be left out."""
    colours: list[Colour] = []
    for word in map(str.strip, text.split(",")):
        if re.fullmatch("#?[0-9a-fA-F]{6}", word):
            colours.append(colour_name(*bytes.fromhex(word.removeprefix("#"))))
        elif re.fullmatch("[0-9]{1,3}", word) and int(word) <= WHITE:
            colours.append(int(word))
        else:
            raise InputError(f"--mask_colours: {word!r} is no colour. Write grey as 0 to 255, and red as ff0000.")
    if not 2 <= len(set(colours)) == len(colours) <= MAX_CLASSES:
        raise InputError(f"--mask_colours takes 2 to {MAX_CLASSES} colours. List each once, as in 0,128,255.")
    return colours
