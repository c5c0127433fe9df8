"""The shapes that are timed. `python workloads.py NAME FOLDER [shrunk]` writes one's data, params and batches."""

import gzip
import json
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

PRODUCT_SIZES = {"cpu": 2048, "cuda": 8192}  # of the square product that gives the machine's ceiling
PEERS_RECORDS = 8  # in a padded batch of fine-tuning, which is the default of transformers' Trainer
PROMPT, NEW_TOKENS = list(range(1000, 1016)), 48


class Workload(NamedTuple):
    title: str
    model: str
    keys: dict[str, Any]
    data: dict[str, Any]
    steps: int = 1  # in a round
    speed: float | None = None  # the targets: over the peer with our allocator setting, and over the default peer
    memory: float | None = None
    length: int = 128  # of the preprocessed rows
    task: str | None = None  # of the preprocessing, if it is not the model's usual one


def _gpt(width: int, layers: int, heads: int, vocabulary: int = 50257) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_heads": heads, "filter_size": 4 * width}
    return sizes | {
        "vocab_size": vocabulary,
        "nonlinearity": "gelu_new",
        "dropout_rate": 0.0,
        "attention_dropout_rate": 0.0,
    }


def _llama(width: int, layers: int, heads: int, key_heads: int, inner: int, vocabulary: int) -> dict[str, Any]:
    return _gpt(width, layers, heads, vocabulary) | {
        "filter_size": inner,
        "max_position_embeddings": 2048,
        "attention_module": "multiquery_attention",
        "extra_attention_params": {"num_kv_groups": key_heads},
        "nonlinearity": "swiglu",
        "norm_type": "rmsnorm",
        "position_embedding_type": "rotary",
        "rotary_dim": width // heads,
        "share_embedding_weights": True,
        **dict.fromkeys(("use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias"), False),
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
_BERT_BASE = _BERT | {"hidden_size": 768, "num_hidden_layers": 12, "num_heads": 12, "filter_size": 3072}
_T5_BASE = _T5 | {"d_model": 768, "d_ff": 3072, "num_heads": 12, "encoder_num_hidden_layers": 12}
_UNET_WIDE = _UNET | {"encoder_filters": [64, 128, 256, 512], "decoder_filters": [256, 128, 64]}
_SMOLLM2, _LLAMA_1B = _llama(576, 30, 9, 3, 1536, 49152), _llama(2048, 16, 32, 8, 8192, 128256)


def _masked(batch_size: int, predictions: int) -> dict[str, Any]:
    return {"batch_size": batch_size, "max_predictions_per_seq": predictions}


def _rows(batch_size: int, length: int) -> dict[str, Any]:
    return {"batch_size": batch_size, "max_sequence_length": length}


def _images(batch_size: int) -> dict[str, Any]:
    return {"batch_size": batch_size, "normalize_data_method": "zero_one"}


def _spans(batch_size: int, source: int, target: int) -> dict[str, Any]:
    return {"batch_size": batch_size, "src_max_sequence_length": source, "tgt_max_sequence_length": target}


ON_CPU = {
    "gpt_small": Workload("GPT small", "gpt2", _gpt(256, 4, 4), _rows(8, 256), speed=1.3, memory=0.6),
    "gpt2": Workload("GPT-2 124M", "gpt2", _gpt(768, 12, 12), _rows(2, 256), speed=1.15, memory=0.9),
    "llama": Workload("Llama 135M", "llama", _SMOLLM2, _rows(2, 256), speed=1.2, memory=0.9),
    "bert": Workload("BERT", "bert", _BERT, _masked(16, 19), speed=3.2, memory=0.7),
    "t5": Workload("T5", "t5", _T5, _spans(16, 128, 32), speed=1.45, memory=0.9),
    "unet": Workload("UNet", "unet", _UNET, _images(4), speed=1.1, memory=1.1),
    "fc_mnist": Workload("FC-MNIST", "fc_mnist", _MNIST, {"batch_size": 128}, steps=62, speed=14),
}  # fmt: skip
ON_GPU = {
    "gpt2_124m": Workload("GPT-2 124M", "gpt2", _gpt(768, 12, 12), _rows(8, 1024), steps=5, length=1024),
    "llama_1b": Workload("Llama 1B", "llama", _LLAMA_1B, _rows(2, 2048), steps=3, length=2048),
    "bert_base": Workload("BERT-base", "bert", _BERT_BASE, _masked(32, 76), steps=5, length=512),
    "t5_base": Workload("T5-base", "t5", _T5_BASE, _spans(8, 512, 128), steps=5, length=512),
    "unet_wide": Workload("UNet", "unet", _UNET_WIDE, _images(64), steps=5),
}  # fmt: skip
WORKLOADS = ON_CPU | ON_GPU
WORKLOADS["finetune"] = Workload(
    "Packed fine-tuning", "llama", _SMOLLM2, {"batch_size": 2}, speed=2.0, length=512, task="finetune"
)
WORKLOADS["gpt_tiny"] = Workload("Tiny GPT-2", "gpt2", _gpt(64, 2, 4, 1024), _rows(16, 64))
WORKLOADS["gpt2_large"] = Workload("GPT-2 large", "gpt2", _gpt(1280, 36, 20), _rows(1, 128))


def shrunk(work: Workload) -> Workload:
    """One layer and two rows, to rehearse a GPU's workload on a CPU."""
    sizes = {key: 1 for key in work.keys if key.endswith("num_hidden_layers")}
    sizes |= {"vocab_size": 1024} if "vocab_size" in work.keys else {}
    lengths = {key: min(value, 128) for key, value in work.data.items() if key.endswith("sequence_length")}
    return work._replace(keys=work.keys | sizes, data=work.data | lengths | {"batch_size": 2}, steps=1, length=128)


def _data(work: Workload, folder: Path) -> str:
    """Real text and digits, through the real preprocessing. The text is one document, so that every row is full."""
    import numpy as np
    from PIL import Image

    from modelzoo.common.data.idx import read_mnist
    from modelzoo.data_preprocessing import preprocess, samples

    model = work.model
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
    elif work.task == "finetune":  # each paragraph of the text answers the one before it
        paragraphs = [
            " ".join(one.split()) for topic in dict.fromkeys(samples._topics()) for one in topic.split("\n\n")
        ]
        pairs = zip(paragraphs[::2], paragraphs[1::2], strict=False)
        records = [json.dumps({"prompt": first, "completion": second}) for first, second in pairs if first and second]
        (folder / "records.jsonl").write_text("\n".join(records))
        options: dict[str, Any] = {"tokenizer": samples.sample_folder("text", "lm"), "max_seq_length": work.length}
        preprocess("finetune", folder / "records.jsonl", folder / "shards", pack_documents=True, **options)
    else:
        task = model if model in ("bert", "t5") else "lm"
        (folder / "raw").mkdir()
        for half in (0, 1):
            (folder / "raw" / f"{half}.txt").write_text(" ".join(" ".join(samples._topics()[half::2]).split()))
        preprocess(
            task,
            folder / "raw",
            folder / "shards",
            tokenizer=samples.sample_folder("text", task),
            max_seq_length=work.length,
        )
    return str(folder / "shards")


def _padded_batches(packed: list[Any]) -> list[dict[str, Any]]:
    """The same records in random order, and each batch padded to its longest, as transformers' collator does."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    records = []
    for batch in packed:
        for ids, spans, counted in zip(
            batch["input_ids"], batch["attention_span"], batch["attention_mask"], strict=True
        ):
            labels, start = ids.long().masked_fill(counted.roll(1) == 0, -100), 0
            while start < len(ids) and (span := int(spans[start])):
                records.append((ids[start : start + span + 1].long(), labels[start : start + span + 1]))
                start += span + 1
    records.sort(key=lambda record: record[0].tolist())  # whatever order the loader had
    random.Random(0).shuffle(records)
    batches = []
    for start in range(0, len(records), PEERS_RECORDS):
        ids, labels = zip(*records[start : start + PEERS_RECORDS], strict=True)
        mask = pad_sequence([torch.ones_like(row) for row in ids], True)
        batches.append(
            {
                "input_ids": pad_sequence(list(ids), True),
                "labels": pad_sequence(list(labels), True, -100),
                "attention_mask": mask,
            }
        )
    return batches


def prepare(work: Workload, folder: Path) -> None:
    import itertools

    import torch
    from torch.utils._pytree import tree_map

    from modelzoo.common.params import load_params
    from modelzoo.common.run_utils import run
    from modelzoo.models.catalog import model_folder

    optimizer = {"optimizer_type": "AdamW", "learning_rate": 1e-4, "weight_decay": 0.01, "max_gradient_norm": 1.0}
    if work.model == "fc_mnist":
        optimizer = {"optimizer_type": "SGD", "learning_rate": 0.001, "momentum": 0.9}
    params = {
        "model": work.keys,
        "train_input": work.data | {"data_dir": _data(work, folder)},
        "optimizer": optimizer,
        "runconfig": {"seed": 1, "max_steps": 10**6, "log_steps": 100},
    }
    (folder / "params.yaml").write_text(json.dumps(params))
    code = model_folder(work.model).code()
    loader = code[1](load_params(params).for_section("train_input"))
    batches = list(loader if work.task == "finetune" else itertools.islice(loader, 4))
    if work.task == "finetune":
        steps, batches = len(batches), _padded_batches(batches)
        tokens = [int(batch["attention_mask"].sum()) for batch in batches]
        (folder / "tokens.json").write_text(json.dumps({"ours": sum(tokens) / steps, "peer": tokens}))
    torch.save(tree_map(lambda x: x if x.is_floating_point() else x.long(), batches), folder / "batches.pt")
    run(*code, params=params, compile_only=True, model_dir=folder)  # its report has the FLOPs


if __name__ == "__main__":
    chosen = WORKLOADS[sys.argv[1]]
    prepare(shrunk(chosen) if "shrunk" in sys.argv[3:] else chosen, Path(sys.argv[2]))
