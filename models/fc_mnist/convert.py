"""FC-MNIST's weights in other formats."""

from modelzoo.kit.convert import VENDOR_SPELLINGS, Architecture, Conversion, Names

ARCHITECTURE = Architecture(
    keys=("depth", "hidden_size", "hidden_sizes", "input_size", "num_classes", "activation_fn", "use_bias")
)
CONVERSION = Conversion(vendor=Names({"*": "*"}, tidy=VENDOR_SPELLINGS), architecture=ARCHITECTURE)
