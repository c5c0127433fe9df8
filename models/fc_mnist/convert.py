"""FC-MNIST's weights in other formats."""

from modelzoo.kit.convert import VENDOR_SPELLINGS, Conversion, Names

CONVERSION = Conversion(vendor=Names({"*": "*"}, tidy=VENDOR_SPELLINGS))
