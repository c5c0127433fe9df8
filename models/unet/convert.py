"""UNet's weights in other formats."""

from modelzoo.kit.convert import VENDOR_SPELLINGS, Conversion, Names

TABLE = {
    "encoder.*": "encoder.unet_blocks.*",
    "decoder.*": "decoder.unet_blocks.*",
    "upsample.*": "decoder.transpose_layers.*",
    "final_conv.*": "final_conv.0.*",
}
CONVERSION = Conversion(vendor=Names(TABLE, tidy=VENDOR_SPELLINGS))
