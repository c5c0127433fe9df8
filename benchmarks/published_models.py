"""The models of published runs, written as our reference models, and the profile of a training step of each."""

import csv
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modelzoo import console
from modelzoo.common.model_spec import ModelSpec
from modelzoo.common.trainer.compiling import example_workload
from modelzoo.common.trainer.inputs import open_inputs
from modelzoo.common.trainer.run import build_run
from modelzoo.common.trainer.run_spec import resolve, translate
from modelzoo.common.trainer.starting import Start
from modelzoo.device import DeviceOptions, EmulatorOptions, open_device
from modelzoo.device.emulator.compiler.step_profile import StepProfile, profile_of
from modelzoo.models.catalog import model_folder

_LLAMA = {
    "nonlinearity": "swiglu",
    "norm_type": "rmsnorm",
    "position_embedding_type": "rotary",
    "share_embedding_weights": False,
    "use_ffn_bias": False,
    "use_projection_bias_in_attention": False,
    "use_ffn_bias_in_attention": False,
    "dropout_rate": 0,
    "attention_dropout_rate": 0,
}
_GROUPED = _LLAMA | {"attention_module": "multiquery_attention", "extra_attention_params": {"num_kv_groups": 8}}
_ALIBI = {"position_embedding_type": "alibi"}

# By the start of a model's name: the reference model, and its keys apart from the sizes. The first match counts.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "bert-base": ("bert/classifier", {"num_labels": 2}),
    "bert-large": ("bert", {}),
    "esm": ("bert", {"disable_nsp": True}),
    "gpt-j": ("gptj", {"rotary_dim": 64, "share_embedding_weights": False}),
    "gpt": ("gpt2", {}),
    "bloom": ("gpt2", _ALIBI),
    "btlm": ("gpt2", _ALIBI | {"nonlinearity": "swiglu"}),
    "jais": ("gpt2", _ALIBI | {"nonlinearity": "swiglu"}),
    "llama3": ("llama", _GROUPED),
    "llama": ("llama", _LLAMA),
    "mistral": ("llama", _GROUPED | {"attention_sliding_window_length": 4096}),
    "gemma": ("llama", _GROUPED | {"nonlinearity": "geglu"}),
    "fc-mnist": ("fc_mnist", {"depth": 10, "hidden_size": 50}),
}
SIZE_KEYS = {
    "hidden": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_heads",
    "filter": "filter_size",
    "vocab": "vocab_size",
}


class Model(NamedTuple):
    family: str
    sizes: tuple[int, ...]  # in the order of `SIZE_KEYS`; none for FC-MNIST
    length: int


def read_table(path: str | Path) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def model_of(row: dict[str, str]) -> Model | None:
    """None for one that our models cannot express: ViT, DiT and mixtures of experts."""
    family = next((start for start in FAMILIES if row["model"].lower().startswith(start)), None)
    sizes = tuple(int(row[column]) for column in SIZE_KEYS if row[column])
    return Model(family, sizes, int(row["seq_len"] or 0)) if family else None


def step_profile(model: Model, rows: int = 7) -> StepProfile:
    """In 16 bits and with AdamW. A profile serves any batch size, so `rows` only has to differ from the model's sizes."""
    name, keys = FAMILIES[model.family]
    keys = keys | dict(zip(SIZE_KEYS.values(), model.sizes, strict=False)) | {"mixed_precision": True}
    data = {"batch_size": rows}
    if model.length:
        keys["max_position_embeddings"] = data["max_sequence_length"] = model.length
    params = {"model": keys, "train_input": data, "optimizer": {"optimizer_type": "AdamW", "learning_rate": 1e-4}}

    code = ModelSpec.of(*model_folder(name).code())
    spec = resolve(code, translate(code, params, flags={"compile_only": True, "mode": "train"}))
    options = DeviceOptions(mixed_dtype="bfloat16", emulator=EmulatorOptions(optimizer_slots=2))
    with console.level_kept(), closing(open_device("CSX", options)) as device:
        console.set_level("ERROR")
        run = build_run(spec, device, Start(), 0, partial(open_inputs, spec, 0))
        compiled = device.compile([example_workload(run, run.inputs.training)], validate_only=True)
    return profile_of(compiled.programs[0], compiled.report.target)
