import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import agree, tiny, train
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from modelzoo.data_preprocessing import preprocess
from modelzoo.errors import InputError
from modelzoo.models.unet.model import UNet

BASE = {"encoder_filters": [4, 8, 8], "decoder_filters": [8, 4], "input_channels": 2, "num_classes": 2, "loss": "ssce"}


@pytest.mark.parametrize("loss", ["bce", "multilabel_bce", "ssce", "ssce_dice"])
def test_losses(loss):
    model, images, masks = UNet(BASE | {"loss": loss}), torch.randn(3, 2, 9, 14), torch.randint(2, (3, 9, 14))
    logits = model.logits(images)
    if "bce" in loss:
        expected = F.binary_cross_entropy_with_logits(
            logits, (masks[:, None] if loss == "bce" else F.one_hot(masks).movedim(3, 1)).float()
        )
    else:
        expected = F.cross_entropy(logits, masks)
    if loss == "ssce_dice":
        chance = logits.softmax(1)[:, 1]
        expected = (expected + 1 - (2 * (chance * masks).sum((1, 2)) / (chance + masks).sum((1, 2))).mean()) / 2
    torch.testing.assert_close(model((images, masks)), expected)
    if loss == "ssce":
        masks[0] = 255
        torch.testing.assert_close(model((images, masks)), F.cross_entropy(logits, masks, ignore_index=255))


def test_tiles_give_the_whole_images_prediction():
    model, images = UNet(BASE | {"predict_tile": 16}).eval(), torch.randn(1, 2, 101, 70)
    assert model.predict((images, None)).equal(model.logits(images).argmax(1).byte())


@pytest.mark.parametrize(
    "settings",
    [
        "model.downscale_method=strided_conv model.norm_layer=batchnorm2d model.norm_kwargs=null",
        "model.downscale_method=strided_conv model.downscale_first_conv=true model.downscale_bottleneck=true model.downscale_encoder_blocks=[false,true]",
        "model.residual_blocks=true model.skip_connect=false model.initial_conv_filters=4 model.convs_per_block=[1x1_conv,3x3_dw_conv] model.loss=bce",
    ],
)
def test_variants_agree_on_the_emulator(settings):
    cpu, emulated = (train("unet", tiny("unet", *settings.split(), exact=True), 3, device) for device in ("CPU", "CSX"))
    agree([*emulated.losses, emulated.metrics["loss"]], [*cpu.losses, cpu.metrics["loss"]])
    assert (
        EventAccumulator(str(emulated.model_dir / "eval")).Reload().Images("image, truth, prediction")[0].width
        == 3 * 48
    )


def test_volumes_in_the_vendors_layout():
    Path("shards").mkdir()
    with h5py.File("shards/a.h5", "w") as file:
        file.attrs["n_examples"] = 8
        for index in range(8):
            file[f"example_{index}/image"] = volume = np.random.default_rng(index).random((1, 6, 8, 8))
            file[f"example_{index}/label"] = volume > 0.5
    settings = ["model.use_conv3d=true", "model.num_classes=2", "model.input_channels=1", "model.loss=ssce_dice"]
    settings += [
        "train_input.data_dir=shards",
        "train_input.crop_size=null",
        "train_input.normalize_data_method=standard_score",
    ]
    losses = train("unet", tiny("unet", *settings), 12, "CSX").losses
    assert losses[-1] < losses[0]


def test_masks_for_new_images_of_any_size():
    trained = train("unet", None, 1)
    Path("new").mkdir()
    for name, size in (("wide", (50, 17)), ("tall", (9, 33))):
        Image.new("L", size).save(f"new/{name}.png")
    preprocess("images", "new", "shards", no_labels=True)
    train("unet", tiny("unet", "eval_input.data_dir=shards"), mode="predict", model_dir=trained.model_dir)
    records = map(json.loads, (trained.model_dir / "predictions.jsonl").read_text().splitlines())
    assert {record["image"]: Image.open(record["mask"]).size for record in records} == {
        "wide": (50, 17),
        "tall": (9, 33),
    }


def test_a_data_set_without_a_raw_reader_says_how_to_make_shards():
    settings = [
        "train_input.data_processor=CityscapesDataProcessor",
        "train_input.data_dir=.",
        "model.num_classes=2",
        "model.input_channels=3",
    ]
    with pytest.raises(InputError, match="modelzoo preprocess images"):
        train("unet", tiny("unet", *settings))
