"""GPT-J's loaders. `Windows` reads the shards, and `LanguageModel` says what a batch holds."""

from typing import Any

from torch.utils.data import DataLoader

from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import window_loader

from .config import GPTJConfig, GPTJData


@reads(GPTJData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return window_loader(params, "train_input", GPTJConfig)


@reads(GPTJData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return window_loader(params, "eval_input", GPTJConfig)
