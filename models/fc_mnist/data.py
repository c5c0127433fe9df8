"""MNIST in memory. A batch is (images [B, 1, 28, 28], labels [B]), sliced out of one array."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from modelzoo.errors import MissingData
from modelzoo.kit.config import Params, as_params, reads
from modelzoo.kit.data import BatchDataset, DataInfo, fingerprint_of, permute, read_mnist

from .config import MnistData

MEAN, STD = 0.1307, 0.3081


class Digits(BatchDataset):
    """Normalised images, each moved by up to `max_shift` pixels afresh in every epoch."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, max_shift: int) -> None:
        self.images, self.labels, self.max_shift = images, labels.astype(np.int32), max_shift
        self.fingerprint = fingerprint_of([images.tobytes(), labels.tobytes()])
        if max_shift:
            self.images = np.pad(images, ((0, 0), (max_shift, max_shift), (max_shift, max_shift)))

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        if margin := 2 * self.max_shift:
            size = [length - margin for length in self.images.shape[1:]]
            windows = np.lib.stride_tricks.sliding_window_view(self.images, size, (1, 2))
            draws = permute(rows, 1 << 32, self.seed, epoch)  # a random number for each row and epoch
            images = windows[rows, draws % (margin + 1), (draws >> 16) % (margin + 1)]
        else:
            images = self.images[rows]
        pixels = torch.from_numpy(images[:, None].astype(np.float32))
        return pixels.mul_(1 / (255 * STD)).sub_(MEAN / STD), self.labels[rows]

    def info(self) -> DataInfo:
        sizes = {"input_size": self.batch(np.zeros(1, int), 0)[0].numel(), "num_classes": int(self.labels.max()) + 1}
        return DataInfo(sizes=sizes, fingerprints=(self.fingerprint,))


def _loader(params: Params, name: str) -> DataLoader[Any] | None:
    params = as_params(params, name)
    config = MnistData.read(params, name)
    training = name == "train_input" if config.split is None else config.split == "train"

    def open_folder(folder: Path) -> Digits:
        if config.use_fake_data:
            size = 60_000 if training else 10_000
            return Digits(np.zeros((size, 28, 28), np.uint8), np.zeros(size), 0)
        try:
            return Digits(*read_mnist(folder, training), config.max_shift)
        except MissingData:
            if not config.download:
                raise
        from torchvision.datasets import MNIST

        try:
            MNIST(folder, download=True)
        except (RuntimeError, OSError) as error:
            raise MissingData(f"MNIST could not be downloaded. Put its four IDX files in {folder}.") from error
        return Digits(*read_mnist(folder, training), config.max_shift)

    return config.loader(params, name, open_folder)


@reads(MnistData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "train_input")


@reads(MnistData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "eval_input")
