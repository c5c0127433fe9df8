"""UNet's weights in other formats."""

from modelzoo.kit.convert import VENDOR_SPELLINGS, Architecture, Conversion, Names

TABLE = {
    "encoder.*": "encoder.unet_blocks.*",
    "decoder.*": "decoder.unet_blocks.*",
    "upsample.*": "decoder.transpose_layers.*",
    "final_conv.*": "final_conv.0.*",
}
ARCHITECTURE = Architecture(
    keys=(
        "encoder_filters",
        "decoder_filters",
        "input_channels",
        "use_conv3d",
        "convs_per_block",
        "nonlinearity",
        "norm_layer",
        "norm_kwargs",
        "enable_bias",
        "downscale_method",
        "downscale_first_conv",
        "downscale_encoder_blocks",
        "downscale_bottleneck",
        "skip_connect",
        "residual_blocks",
        "initial_conv_filters",
    ),
    class_keys=("num_classes",),
    class_layer=("final_conv.",),
    head_keys=("loss",),
    input_keys=("normalize_data_method",),
)
CONVERSION = Conversion(vendor=Names(TABLE, tidy=VENDOR_SPELLINGS), architecture=ARCHITECTURE)
