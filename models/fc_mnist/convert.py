"""FC-MNIST's weights in other formats."""

from typing import Any

from modelzoo.kit.convert import VENDOR_SPELLINGS, Architecture, Conversion, Names, VendorModel, refuse_for_vendor

ARCHITECTURE = Architecture(
    keys=("depth", "hidden_size", "hidden_sizes", "input_size", "num_classes", "activation_fn", "use_bias")
)


def to_vendor(config: Any) -> VendorModel:
    refuse_for_vendor(config, {"input_size": (784,), "num_classes": (10,), "activation_fn": (None, "relu")})
    return VendorModel(
        "fc_mnist",
        order=("fc_layers.", "last_layer."),
        processor="MNISTDataProcessor",
        settings={"compute_eval_metrics": config.compute_eval_metrics},  # whose default differs there
        own_keys=("input_size", "num_classes"),
    )


CONVERSION = Conversion(vendor=Names({"*": "*"}, tidy=VENDOR_SPELLINGS), architecture=ARCHITECTURE, to_vendor=to_vendor)
