"""MNIST as an estimator's `input_fn`."""

from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.idx import read_mnist
from modelzoo.data_preprocessing.samples import DIGITS
from modelzoo.errors import MissingData
from modelzoo.estimator import ModeKeys
from modelzoo.estimator.framework import tf

from .config import DataConfig

MEAN, STD = 0.1307, 0.3081


def input_fn(params: dict[str, Any], mode: str) -> Any:
    training = mode == ModeKeys.TRAIN
    config = DataConfig.read(params, "train_input" if training or "eval_input" not in params else "eval_input")
    source = config.data_dir or params["train_input"].get("data_dir") or "."
    try:
        images, labels = read_mnist(DIGITS if source == "sample://digits" else Path(source).expanduser(), training)
    except MissingData:
        if not (params["runconfig"].get("compile_only") or params["runconfig"].get("validate_only")):
            raise
        images, labels = np.zeros((1, 28, 28), np.uint8), np.zeros(1)  # compiling needs only the shapes

    dataset = tf.data.Dataset.from_tensor_slices((images.reshape(len(images), -1), labels.astype(np.int32)))
    if training:
        dataset = (dataset.shuffle(len(labels)) if config.shuffle else dataset).repeat()
    dataset = dataset.batch(config.batch_size, drop_remainder=training)
    return dataset.map(lambda pixels, digits: ((tf.cast(pixels, tf.float32) / 255 - MEAN) / STD, digits)).prefetch(4)
