"""Your data. Any DataLoader will do. This one asks whether a point lies inside a circle."""

from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset


def _loader(section: dict[str, Any], training: bool) -> DataLoader[Any]:
    points = torch.randn(section["num_points"], 2, generator=torch.Generator().manual_seed(int(training)))
    dataset = TensorDataset(points, (points.norm(dim=1) < 1.2).long())
    return DataLoader(dataset, section["batch_size"], shuffle=training, drop_last=training)


def get_train_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _loader(params["train_input"], training=True)


def get_eval_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _loader(params["eval_input"], training=False)
