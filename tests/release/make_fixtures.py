"""Write fixtures/ with the code that is installed: `PYTHONPATH=tests python tests/release/make_fixtures.py FOLDER`.

The folder beside this file was written by commit 319cb48, and stands for what that release left on its users' disks.
Never write it again to make a test pass. A later release that adds a format gets a folder of its own.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pinned
import small_data
import surface
import yaml

from modelzoo.cli.main import main
from modelzoo.data_preprocessing import preprocess
from modelzoo.device.emulator.findings import CODES
from modelzoo.models import load


def write_json(name, value, depth):
    """Indented down to `depth`, so that each record takes one line."""

    def text(value, level):
        if level == depth or not isinstance(value, dict | list) or not value:
            return json.dumps(value)
        keys = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
        items = value.values() if isinstance(value, dict) else value
        lines = (" " * (level + 1) + key + text(item, level + 1) for key, item in zip(keys, items, strict=True))
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        return f"{opening}\n" + ",\n".join(lines) + f"\n{' ' * level}{closing}"

    Path(f"{name}.json").write_text(text(value, 0) + "\n")


def write_params():
    """Dropout, shuffling, Adam and a schedule, so that a resume needs every part of the checkpoint."""
    Path("params").mkdir()
    schedule = {"scheduler": "Linear", "initial_learning_rate": 0.02, "end_learning_rate": 0.002, "total_iters": 8}
    for model, data_dir in pinned.DATA_OF.items():
        params = {
            "model": small_data.small_model(model, dropout=0.1),
            "train_input": {"data_dir": data_dir, "batch_size": 3},
            "eval_input": {"batch_size": 8},
            "optimizer": {"optimizer_type": "AdamW", "weight_decay": 0.01, "learning_rate": schedule},
            "runconfig": {
                "model_dir": f"runs/{pinned.name_of(model)}",
                "target_device": "CPU",
                "seed": 1,
                "max_steps": pinned.END,
                "checkpoint_steps": pinned.MIDDLE,
                "eval_frequency": pinned.MIDDLE,
            },
        }
        Path(f"params/{pinned.name_of(model)}.yaml").write_text(yaml.safe_dump(params, sort_keys=False))


def write_shards():
    for kind in ("bpe", "wordpiece"):
        small_data.write_tokenizer(kind, f"tokenizers/{kind}")
    for task in small_data.OPTIONS:
        small_data.write_raw(task, f"raw/{task}", range(20))
    small_data.write_digits("digits", range(20))
    expected = {}
    for name, (task, options, _) in pinned.SHARDS.items():
        options = small_data.OPTIONS[task] | options | {"val_fraction": 0.25, "val_split": "tail", "processes": 1}
        if task != "images":
            options["tokenizer"] = f"tokenizers/{small_data.TOKENIZER_OF[task]}"
        preprocess(task, f"raw/{task}", f"shards/{name}", **options)
        expected[name] = {
            "options": options,
            "rows": {split: pinned.digests(Path("shards", name, split)) for split in (".", "val")},
            "history": pinned.train_on(name),
        }
        shutil.rmtree(f"on_{name}")
    write_json("shards", expected, 3)


def keep_only(model_dir, *patterns):
    """Logs and TensorBoard's events name the machine, and no run reads them."""
    for path in Path(model_dir).iterdir():
        if not any(map(path.match, patterns)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_runs():
    expected = {}
    for model in pinned.DATA_OF:
        results = pinned.run_model(model)
        keep_only(results.model_dir, "*.mdl", "params.yaml", "metrics.jsonl")
        middle = load(results.model_dir / f"checkpoint_{pinned.MIDDLE}.mdl")
        expected[model] = {
            "loss_of_first_batch": middle(pinned.first_batch(model)).item(),
            "history": pinned.history(results, after=pinned.MIDDLE),
            "metrics": results.metrics,
        }
    write_json("runs", expected, 3)


def write_estimator():
    estimator, input_fn = pinned.line_estimator("estimator")
    estimator.train(input_fn, max_steps=pinned.MIDDLE)
    keep_only("estimator", "checkpoint", "model.ckpt*", "*.json*")
    shutil.copytree("estimator", "continued")
    write_json("estimator", pinned.continue_estimator("continued"), 1)
    shutil.rmtree("continued")


def write_forks():
    def anonymous(member):
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return member

    for fork in pinned.FORKS:
        if "/" not in fork:  # BERT's heads come with it
            main(["new", f"forks/{fork}", "--from", fork])
    with tarfile.open("forks.tar.xz", "w:xz") as archive:
        archive.add("forks", filter=anonymous)
    expected = {}
    for fork in pinned.FORKS:
        expected[fork] = pinned.use_fork(fork)
        shutil.rmtree("out")
        shutil.rmtree("compiled")
    shutil.rmtree("forks")
    write_json("forks", expected, 3)


def write_surface():
    strategies = ("weight_streaming", "pipeline")
    described = {
        "modules": {module: surface.describe_module(module) for module in surface.MODULES},
        "commands": {command: surface.describe_command(command) for command in surface.COMMANDS},
        "params keys": {title: surface.describe_section(title) for title in surface.SECTIONS},
        "finding codes": list(CODES),
        "report.json": {strategy: surface.report_fields(strategy) for strategy in strategies},
        "imported by model folders": surface.imported_by_model_folders(),
    }
    for strategy in strategies:
        shutil.rmtree(strategy)
    write_json("surface", described, 3)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    for write in (write_params, write_shards, write_runs, write_forks, write_estimator, write_surface):
        write()
