"""The shapes that are timed. `python workloads.py NAME FOLDER` writes one's data, params and batches."""

import gzip
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

PRODUCT_SIZE = 2048  # of the square product that gives the machine's ceiling
PROMPT, NEW_TOKENS = list(range(1000, 1016)), 48


class Workload(NamedTuple):
    title: str
    model: str
    keys: dict[str, Any]
    data: dict[str, Any]
    steps: int = 1  # in a round
    speed: float | None = None  # the targets, as ratios to the peer
    memory: float | None = None


def _gpt(width: int, layers: int, heads: int, vocabulary: int = 50257) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_heads": heads, "filter_size": 4 * width}
    return sizes | {
        "vocab_size": vocabulary,
        "nonlinearity": "gelu_new",
        "dropout_rate": 0.0,
        "attention_dropout_rate": 0.0,
    }


_BERT = {
    "vocab_size": 30522,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_heads": 4,
    "filter_size": 1024,
    "pooler_nonlinearity": "tanh",
}
_T5 = {
    "src_vocab_size": 32128,
    "d_model": 256,
    "d_kv": 64,
    "d_ff": 1024,
    "num_heads": 4,
    "encoder_num_hidden_layers": 4,
    "dropout_rate": 0.1,
}
_UNET = {
    "encoder_filters": [32, 64, 128, 256],
    "decoder_filters": [128, 64, 32],
    "norm_layer": "batchnorm2d",
    "loss": "ssce",
}

_MNIST = {"depth": 10, "hidden_size": 50, "activation_fn": "relu"}
_SPANS = {"batch_size": 16, "src_max_sequence_length": 128, "tgt_max_sequence_length": 32}

WORKLOADS = {
    "gpt_small": Workload("GPT small", "gpt2", _gpt(256, 4, 4), {"batch_size": 8, "max_sequence_length": 256}, 1, 2.0, 0.6),
    "gpt2": Workload("GPT-2 124M", "gpt2", _gpt(768, 12, 12), {"batch_size": 2, "max_sequence_length": 256}, 1, 1.35, 0.9),
    "bert": Workload("BERT", "bert", _BERT, {"batch_size": 16, "max_predictions_per_seq": 19}, 1, 3.5, 0.7),
    "t5": Workload("T5", "t5", _T5, _SPANS, 1, 1.6, 0.9),
    "unet": Workload("UNet", "unet", _UNET, {"batch_size": 4, "normalize_data_method": "zero_one"}, 1, 1.15, 1.1),
    "fc_mnist": Workload("FC-MNIST", "fc_mnist", _MNIST, {"batch_size": 128}, 62, 12),
    "gpt_tiny": Workload("Tiny GPT-2", "gpt2", _gpt(64, 2, 4, 1024), {"batch_size": 16, "max_sequence_length": 64}),
    "gpt2_large": Workload("GPT-2 large", "gpt2", _gpt(1280, 36, 20), {"batch_size": 1, "max_sequence_length": 128}),
}  # fmt: skip


def _data(model: str, folder: Path) -> str:
    """Real text and digits, through the real preprocessing. The text is one document, so that every row is full."""
    import numpy as np
    from PIL import Image

    from modelzoo.common.data.idx import read_mnist
    from modelzoo.data_preprocessing import preprocess, samples

    if model == "fc_mnist":
        (raw := folder / "MNIST/raw").mkdir(parents=True)
        for path in samples.DIGITS.glob("*.gz"):
            (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        return str(folder)
    if model == "unet":
        sheets = (
            read_mnist(samples.DIGITS, True)[0][:1600].reshape(64, 5, 5, 28, 28).swapaxes(2, 3).reshape(64, 140, 140)
        )
        for kind, pictures in (("images", sheets), ("labels", (sheets > 127).astype(np.uint8))):
            (folder / "raw" / kind).mkdir(parents=True)
            for number, picture in enumerate(pictures):
                Image.fromarray(picture[:128, :128]).save(folder / "raw" / kind / f"{number}.png")
        preprocess("images", folder / "raw", folder / "shards")
    else:
        task = "lm" if model == "gpt2" else model
        (folder / "raw").mkdir()
        for half in (0, 1):
            (folder / "raw" / f"{half}.txt").write_text(" ".join(" ".join(samples._topics()[half::2]).split()))
        preprocess(
            task, folder / "raw", folder / "shards", tokenizer=samples.sample_folder("text", task), max_seq_length=128
        )
    return str(folder / "shards")


def prepare(name: str, folder: Path) -> None:
    import itertools

    import torch
    from torch.utils._pytree import tree_map

    from modelzoo.common.params import load_params
    from modelzoo.common.run_utils import run
    from modelzoo.models.catalog import model_folder

    work = WORKLOADS[name]
    optimizer = {"optimizer_type": "AdamW", "learning_rate": 1e-4, "weight_decay": 0.01, "max_gradient_norm": 1.0}
    if name == "fc_mnist":
        optimizer = {"optimizer_type": "SGD", "learning_rate": 0.001, "momentum": 0.9}
    params = {
        "model": work.keys,
        "train_input": work.data | {"data_dir": _data(work.model, folder)},
        "optimizer": optimizer,
        "runconfig": {"seed": 1, "max_steps": 10**6, "log_steps": 100},
    }
    (folder / "params.yaml").write_text(json.dumps(params))
    code = model_folder(work.model).code()
    batches = list(itertools.islice(code[1](load_params(params).for_section("train_input")), 4))
    torch.save(tree_map(lambda x: x if x.is_floating_point() else x.long(), batches), folder / "batches.pt")
    if work.speed:
        run(*code, params=params, compile_only=True, model_dir=folder)  # its report has the FLOPs


if __name__ == "__main__":
    prepare(sys.argv[1], Path(sys.argv[2]))
