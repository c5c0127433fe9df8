"""What runs reach: the tiny models in cbfloat16, and the recipes of the model READMEs on real data."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measures import Measure, load
from processes import HERE, whole

# A recipe is the first shell block under its heading. Each has its model, its metric and the target, if there is one.
RECIPES: dict[str, tuple[str, str, float | None]] = {
    "MNIST": ("fc_mnist", "accuracy", 0.98),
    "Tiny Shakespeare": ("gpt2", "loss", 1.88),
    "Shakespeare in 700 steps": ("llama", "loss", 1.88),
    "Chat fine-tuning with LoRA": ("llama", "loss", None),
    "WikiText-2 perplexity": ("gpt2", "eval/lm_perplexity", None),
    "Pre-training on WikiText-2": ("bert", "loss", None),
    "SST-2": ("bert", "eval/accuracy", 0.88),
    "WNUT-17": ("bert", "eval/entity_f1", None),
    "SQuAD": ("bert", "eval/f1", None),
    "Multi30k": ("t5", "eval/perplexity_lm", None),
    "ISBI 2012": ("unet", "eval/accuracy", 0.90),
}


def last_evaluation(model_dir: Path) -> dict[str, Any]:
    return json.loads((model_dir / "metrics.jsonl").read_text().splitlines()[-1])


def curves(scratch: Path) -> list[Measure]:
    whole(HERE / "curves.py", scratch / "curves.json")
    return load(scratch / "curves.json")


def cbfloat16(scratch: Path) -> Iterator[Measure]:
    narrow = ["CSX", "--set", "model.fp16_type=cbfloat16", "--set", "optimizer.loss_scaling_factor=dynamic"]
    narrow += ["--set", "optimizer.initial_loss_scale=32768"]
    for name in ("fc_mnist", "bert", "gpt2", "llama", "gptj", "t5", "unet"):
        losses = []
        for flags in (["CPU"], narrow):
            folder = scratch / f"{name}-{flags[0]}"
            run = whole("-m", "modelzoo", "run", name, *flags, "--model_dir", folder)
            losses.append(last_evaluation(folder)["loss"])
            if flags is not narrow:
                yield Measure(f"Tiny {name}: whole run on the CPU", run.seconds[0], "s", "lower", 60)
        yield Measure(
            f"Tiny {name}: final loss in cbfloat16, off by", 100 * abs(losses[1] / losses[0] - 1), "%", "lower", 3
        )


def commands(recipe: str) -> str:
    text = (HERE.parent / "models" / RECIPES[recipe][0] / "README.md").read_text()
    return re.findall(rf"(?s)# {re.escape(recipe)}\n.*?```sh\n(.*?)```", text)[0]


def real_data(scratch: Path, data: Path, only: list[str] | None) -> Iterator[Measure]:
    environment = os.environ | {
        "DATA": str(data.resolve()),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    for recipe in only or RECIPES:
        (folder := scratch / recipe.replace(" ", "_")).mkdir()
        _, metric, target = RECIPES[recipe]
        began = time.perf_counter()
        subprocess.run(["bash", "-ec", commands(recipe)], cwd=folder, env=environment, check=True)
        yield Measure(f"{recipe}: time", (time.perf_counter() - began) / 60, "min", "lower", 30)
        value = last_evaluation(next(folder.glob("runs/*")))[metric]
        yield Measure(
            f"{recipe}: {metric}", value, "", "lower" if re.search("loss|perplexity", metric) else "higher", target
        )
