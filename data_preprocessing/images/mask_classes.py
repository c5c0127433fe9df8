"""The classes of a data set, from the values in all its masks.

A class is a colour, however a file stores it. The exception is masks that hold class ids, which keep them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from modelzoo.console import log
from modelzoo.data_preprocessing.images.colours import (
    BLACK,
    IGNORED,
    MAX_CLASSES,
    WHITE,
    Colour,
    are_class_ids,
    in_order,
)
from modelzoo.data_preprocessing.images.masks import (
    BOOLEAN,
    FEW_BITS,
    JPEG,
    LIST_COLOURS,
    PALETTE,
    SIXTEEN_BITS,
    Value,
)
from modelzoo.data_preprocessing.wording import listing
from modelzoo.errors import InputError

VOC_BORDER = "#e0e0c0"  # the colour of index 255 in Pascal VOC's palette
FEW_CLASSES = 8


class MaskClasses:
    """`ids` has the class id of each value that some pixel has, and `names` has the name of each id."""

    def __init__(self, pixels: Mapping[Value, int], listed: Sequence[Colour], hold: str) -> None:
        """`pixels` counts each value in all the masks. It is 0 for a palette's unused entries.

        `listed` and `hold` are `--mask_colours` and `--masks_hold`.
        """
        self._pixels = {value: number for value, number in pixels.items() if number}
        self._palette = [value for value in pixels if value.form == PALETTE]
        self._keys = self._colours()  # values with the same key are one class
        self._palette_names: dict[Colour, Colour] = {}  # each index's colour, where indices are the keys
        self._read_16_bits()
        if hold == "ids":
            self._read_as_ids()
        elif hold == "auto":
            self._read_few_bits()
            self._read_palettes()
        self.names: list[Colour]
        ids = self._number_listed(listed) if listed else self._number(hold)
        self.ids = {value: ids[key] for value, key in self._keys.items()}
        # The names that no pixel has, and that only keep the other ids in their places.
        self.gaps = [] if listed else [name for index, name in enumerate(self.names) if index not in self.ids.values()]
        if not listed:
            self._check_for_smoothing()
            self._check_that_forms_agree()
        if len(set(self.ids.values())) == 1:
            log.warning(
                "The masks hold one value, %s, so they mark nothing. Check the files.", next(iter(self.ids)).colour
            )

    def _of_form(self, *forms: str) -> list[Value]:
        return [value for value in self._pixels if value.form in forms]

    def _keys_outside(self, *forms: str) -> set[Colour]:
        return {key for value, key in self._keys.items() if value.form not in forms}

    def _use_numbers(self, values: list[Value]) -> None:
        self._keys |= {value: value.number for value in values if value.number is not None}

    def _colours(self) -> dict[Value, Colour]:
        """Each value's colour, with transparency as the background, which is named as black is."""
        colours = {value: value.colour for value in self._pixels}
        transparent = [value for value in self._pixels if value.is_transparent]
        black = [value for value in self._pixels if value.is_paint and value.colour == BLACK]
        paints = {value.colour for value in self._pixels if value.is_paint}
        hidden = {value.colour for value in transparent}
        is_mostly_black = self._area(black) > self._area(transparent)
        if is_mostly_black and (paints != {BLACK} or BLACK not in hidden):
            log.warning(
                "The masks have transparent parts, but more opaque black, which is taken for the background. "
                "If black is paint, save the masks without transparency, and with that paint in another colour."
            )
            return colours
        if black and any(value.colour == BLACK and value not in (*black, *transparent) for value in self._pixels):
            log.warning(
                "Black is paint in the partly transparent masks, and the background in the opaque ones. "
                "If it is one class, save all the masks without transparency."
            )
        black_paint = "#000000" if WHITE in paints else WHITE
        return colours | dict.fromkeys(transparent, BLACK) | dict.fromkeys(black, black_paint)

    def _area(self, values: list[Value]) -> int:
        return sum(self._pixels[value] for value in values)

    def _read_16_bits(self) -> None:
        deep = self._of_form(SIXTEEN_BITS)
        if any(value.number != int(value.colour) * 257 for value in deep):  # 8-bit grey is widened by that factor
            self._use_numbers(deep)

    def _read_few_bits(self) -> None:
        """Masks of under 8 bits hold either grey levels or ids. The other masks tell which."""
        others = self._keys_outside(FEW_BITS, BOOLEAN, PALETTE)
        if are_class_ids(others | {0}):
            self._use_numbers(self._of_form(FEW_BITS, BOOLEAN))
            if WHITE in others and any(value.colour == WHITE for value in self._of_form(FEW_BITS)):
                log.warning(
                    "Some masks have under 8 bits, and their white is read as a class id, not as the 255 of the others. "
                    "If it is that, save them with 8 bits."
                )
        elif WHITE not in self._keys_outside(BOOLEAN):
            self._use_numbers(self._of_form(BOOLEAN))

    def _read_palettes(self) -> None:
        """A palette's indices are kept where all files agree on them. Otherwise they mean nothing."""
        used = self._of_form(PALETTE)
        colours = {self._keys[value] for value in used}
        if not used or are_class_ids(colours):  # a GIF stores grey ids in a palette
            return
        pairs = {(value.number, self._keys[value]) for value in used if value.number is not None}
        indices = {index for index, _ in pairs}
        entries = {(value.number, value.colour) for value in self._palette if value.number in indices}
        others = self._keys_outside(PALETTE)
        others_hold_ids = are_class_ids(others | {0}) or (others <= indices and not others <= colours | {0, WHITE})
        is_one_to_one = len(pairs) == len(indices) == len(colours)
        is_one_palette = len(entries) == len(indices)
        if is_one_to_one and others_hold_ids:
            self._use_numbers(used)
        elif is_one_to_one:
            self._keep_indices(dict(pairs), others)
        elif is_one_palette and (others_hold_ids or others <= {0}):
            self._use_numbers(used)
            log.warning(
                "The masks' palette gives several indices one colour. Each index is read as a class. "
                "To make each colour a class, pass --masks_hold colours."
            )
        elif others_hold_ids:
            raise InputError(
                "Some masks hold class ids, and others have palettes that differ from file to file. If their indices "
                "are those ids, pass --masks_hold ids. If not, save all the masks in one way."
            )
        else:
            log.warning(
                "The masks' palettes disagree on their indices, so each colour is read as a class. "
                "If the indices are the classes, pass --masks_hold ids."
            )

    def _keep_indices(self, palette: dict[Colour, Colour], others: set[Colour]) -> None:
        """Number the classes by index and name them by colour, unless the masks without a palette would disagree."""
        index_of = {colour: index for index, colour in palette.items()}
        is_voc = palette.get(IGNORED) == VOC_BORDER and others <= index_of.keys()
        if is_voc or all(index_of.get(colour) == colour for colour in others):
            self._keys = {value: index_of[colour] for value, colour in self._keys.items()}
            self._palette_names = palette

    def _read_as_ids(self) -> None:
        self._use_numbers(list(self._pixels))
        if wrong := [key for key in in_order(self._keys.values()) if key not in (*range(MAX_CLASSES), IGNORED)]:
            raise InputError(f"The masks hold {wrong[0]}, which is no class id. Leave out --masks_hold ids.")

    def _number_listed(self, listed: Sequence[Colour]) -> dict[Colour, int]:
        self.names = list(listed)
        return {key: self.names.index(key) for key in self._keys.values()}

    def _number(self, hold: str) -> dict[Colour, int]:
        """The id of each key."""
        keys = in_order(self._keys.values())
        has_ids = hold == "ids" or (hold == "auto" and are_class_ids(keys))
        is_ignored = IGNORED in keys and (has_ids or self._palette_names.get(IGNORED) == VOC_BORDER)
        classes = [key for key in keys if not (is_ignored and key == IGNORED)]
        if has_ids:
            classes = list(range(max(map(int, classes), default=0) + 1))
        self.names = self._named(classes) if self._palette_names else classes
        ids = {key: index for index, key in enumerate(classes)}
        return ids | {IGNORED: IGNORED} if is_ignored else ids

    def _named(self, indices: list[Colour]) -> list[Colour]:
        """The colours of palette indices. One that no pixel has is named by its entry, if that is unambiguous."""
        names = dict(self._palette_names)
        for index in indices:
            if index not in names:
                colours = {value.colour for value in self._palette if value.number == index}
                is_clear = len(colours) == 1 and colours.isdisjoint(names.values())
                names[index] = colours.pop() if is_clear else f"unused {index}"
        return [names[index] for index in indices]

    def _check_for_smoothing(self) -> None:
        if len(colours := in_order(value.colour for value in self._of_form(JPEG))) > 2:
            raise InputError(
                f"The JPEG masks have more than two colours, about {listing(map(str, colours))}. {LIST_COLOURS}"
            )
        keys = set(self._keys.values())
        if len(self.names) > MAX_CLASSES or (len(keys) > FEW_CLASSES and keys >= {BLACK, WHITE - 1, WHITE}):
            raise InputError(
                f"The masks hold {len(keys)} values, so they look smoothed or JPEG-compressed. {LIST_COLOURS}"
            )

    def _check_that_forms_agree(self) -> None:
        painted: dict[str, set[Colour]] = defaultdict(set)
        for value, key in self._keys.items():
            if key != BLACK:
                painted[value.form].add(key)
        for form, keys in sorted(painted.items()):
            if len(painted) > 1 and keys.isdisjoint(self._keys_outside(form)):
                log.warning(
                    "The %s masks hold %s, which no other mask has. If those are the others' classes, save all the "
                    "masks in one way.",
                    form,
                    listing(map(str, in_order(keys))),
                )
                return
