"""Seeded loss curves. `python benchmarks/curves.py benchmarks/curves.json` renews the ones that the tests hold us to."""

import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import measures
from measures import Measure

from modelzoo.common.run_utils import run
from modelzoo.data_preprocessing.samples import _topics
from modelzoo.models.catalog import MODELS, model_folder, shipped_params

STEPS = 12
# The emulator's curve is in 16 bits with a loss scale, so that it covers what the CPU's does not.
SETTINGS = {"CPU": [], "CSX": ["model.fp16_type=cbfloat16", "optimizer.loss_scaling_factor=1024"]}
TEXT = f"{zlib.crc32(''.join(_topics()).encode()):08x}"  # the sample text differs between releases of Python


def curve(name: str, device: str) -> list[Measure]:
    """The gradient's norm is kept too: Adam would hide a wrong scale from the losses."""
    with tempfile.TemporaryDirectory() as folder:
        flags: dict[str, Any] = {
            "target_device": device,
            "mode": "train",
            "max_steps": STEPS,
            "log_steps": 1,
            "logging": "ERROR",
        }
        overrides = ["optimizer.log_summaries=true", *SETTINGS[device]]
        history = run(
            *model_folder(name).code(),
            params=shipped_params(name)["tiny"],
            overrides=overrides,
            model_dir=folder,
            **flags,
        ).history
    data = "" if name in ("fc_mnist", "unet") else f", text {TEXT}"
    return [
        Measure(f"{name} on {device}{data}: {key}", [round(row[key], 5) for row in history], key)
        for key in ("loss", "grad_norm")
    ]


if __name__ == "__main__":
    measures.save(Path(sys.argv[1]), [one for name in MODELS for device in SETTINGS for one in curve(name, device)], {})
