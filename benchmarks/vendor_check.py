"""Checks what `modelzoo convert --format cerebras` and `modelzoo new --loop` write, with the vendor's own package.

python benchmarks/vendor_check.py PYTHON CHECKPOINTS

PYTHON is the interpreter of an environment that has cerebras-pytorch 2.10, which needs an older torch than ours.
CHECKPOINTS is a folder of the vendor's, laid out as MODEL/CASE/checkpoint_8.mdl with a params.yaml beside each.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from modelzoo.common.checkpoints.vendor_optimizer import TRANSFERABLE
from modelzoo.common.params import load_params
from modelzoo.common.params.view import plain
from modelzoo.common.run_utils import run
from modelzoo.models.catalog import shipped_params
from modelzoo.models.fc_mnist.model import MNISTModel

VENDOR_SIDE = Path(__file__).with_name("vendor_side.py")
EXPORTED_AT, LAST_STEP = 4, 10
SCHEDULE = [
    {"scheduler": "Linear", "initial_learning_rate": 0.001, "end_learning_rate": 0.003, "total_iters": 3},
    {"scheduler": "CosineDecay", "initial_learning_rate": 0.003, "end_learning_rate": 0.0, "total_iters": 10},
]
NO_EPS = {"eps": 1e-20}  # the vendor's Adam adds it before the bias correction, and torch's after
VARIANTS: list[dict[str, Any]] = [
    *({"optimizer_type": name} | (NO_EPS if name in ("Adam", "AdamW") else {}) for name in TRANSFERABLE),
    {"optimizer_type": "SGD", "momentum": 0.9, "weight_decay": 0.1},
    {"optimizer_type": "Adam", "weight_decay": 0.1, **NO_EPS},
    {"optimizer_type": "AdamW", "weight_decay": 0.1, "amsgrad": True, **NO_EPS},
    {"optimizer_type": "AdamW", "weight_decay": 0.1, "correct_bias": False},
]


def modelzoo(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "modelzoo", *map(str, arguments)], check=True, capture_output=True)


def continued_here(optimizer: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Trains FC-MNIST on one batch, and exports it midway. The vendor's side should then give the same losses."""
    generator = torch.Generator().manual_seed(0)
    batch = torch.rand(16, 784, generator=generator), torch.randint(10, (16,), generator=generator)

    def batches(params: object) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return itertools.repeat(batch)

    params = plain(load_params(shipped_params("fc_mnist")["tiny"], ["model.dropout=0"]))
    params["optimizer"] = optimizer | {"learning_rate": SCHEDULE}
    params["runconfig"] |= {"max_steps": LAST_STEP, "checkpoint_steps": EXPORTED_AT, "log_steps": 1}
    result = run(MNISTModel, batches, params=params, mode="train", model_dir=folder, logging="ERROR")
    (checkpoint,) = folder.glob(f"checkpoint_{EXPORTED_AT}.*")
    modelzoo("convert", checkpoint, folder / "job", "--format", "cerebras")
    torch.save(batch, folder / "batch.pt")
    return {
        "title": str(optimizer),
        "checkpoint": str(folder / "job" / f"checkpoint_{EXPORTED_AT}.mdl"),
        "init": yaml.safe_load((folder / "job/params.yaml").read_text())["trainer"]["init"],
        "batch": str(folder / "batch.pt"),
        "losses": result.losses[EXPORTED_AT:],
    }


def main(python: str, checkpoints: Path, scratch: Path) -> None:
    pairs = []
    for number, source in enumerate(sorted(checkpoints.glob("*/*/checkpoint_8.mdl"))):
        modelzoo("convert", source, scratch / f"export{number}", "--format", "cerebras")
        pairs.append([str(source), str(scratch / f"export{number}" / source.name)])
    runs = [continued_here(variant, scratch / f"run{number}") for number, variant in enumerate(VARIANTS)]
    (scratch / "cases.json").write_text(json.dumps({"pairs": pairs, "runs": runs}))
    subprocess.run([python, VENDOR_SIDE.absolute(), "cases.json"], cwd=scratch, check=True)

    modelzoo("new", scratch / "loop", "--from", "blank", "--loop")
    subprocess.run([python, "loop/train.py", "--backend", "CPU"], cwd=scratch, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(sys.argv[2]).absolute(), Path(temporary))
