"""`modelzoo new DIR --from MODEL`: a copy of a reference model that is the user's to edit."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from modelzoo.common.arguments import Parser
from modelzoo.console import log
from modelzoo.errors import InputError
from modelzoo.models import catalog

SOURCES = (*catalog.FORKABLE, "blank")

TEST = '''"""Run with pytest."""

from pathlib import Path

import pytest

from modelzoo.common.run_utils import ModelFolder, run

HERE = Path(__file__).parent


def losses(device, model_dir):
    settings = {"target_device": device, "model_dir": model_dir, "mode": "train", "max_steps": 30, "log_steps": 1}
    return run(*ModelFolder(HERE).code(), params=HERE / "params.yaml", **settings).losses


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_the_loss_falls(device, tmp_path):
    curve = losses(device, tmp_path)
    assert sum(curve[-5:]) < sum(curve[:5])
'''
README = """# {name}

A fork of modelzoo's `{source}`. Edit anything here.

```sh
python run.py                  # train and evaluate with params.yaml
python run.py --compile_only   # check it for the emulated device
pytest
```

`model.py` builds the model, whose `forward(batch)` returns the loss, and `data.py` builds the loaders.
{keys}"""
LOOP_README = """# {name}

A training loop for `cerebras.pytorch`. Edit anything in `train.py`.

```sh
python -m modelzoo.compat --compile_only train.py   # check it for the device
python -m modelzoo.compat train.py                  # train on the emulator
python train.py                                     # on the cluster, where the vendor's package is installed
```
"""


def main(argv: Sequence[str]) -> None:
    example = "example:\n  modelzoo new my_model --from gpt2\n  python my_model/run.py"
    parser = Parser("modelzoo new", description="Start a model of your own.", epilog=example)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the new folder")
    parser.add_argument(
        "--from", dest="source", choices=SOURCES, default="blank", help="what to start from (default: blank)"
    )
    parser.add_argument(
        "--loop", action="store_true", help="a cerebras.pytorch loop of your own, in place of the harness"
    )
    args = parser.parse_args(argv)
    if args.loop and args.source != "blank":
        raise InputError("--loop starts from blank, since the reference models need modelzoo. Leave out --from.")
    folder = args.folder.expanduser()
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Choose another name.")
    code = Path(catalog.__file__).parent / args.source / ("loop" if args.loop else "")
    try:
        shutil.copytree(
            code,
            folder,
            ignore=shutil.ignore_patterns("__pycache__", "README.md", "tf", "loop"),
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror or 'copying failed'}. Choose another folder."
        ) from error
    if args.loop:
        (folder / "README.md").write_text(LOOP_README.format(name=folder.name))
        log.info("Made %s. Train it with: python -m modelzoo.compat %s", folder, folder / "train.py")
        return
    for model in (path.parent.relative_to(folder) for path in folder.rglob("run.py")):
        shutil.copyfile(catalog.shipped_params(str(args.source / model))["tiny"], folder / model / "params.yaml")
    keys = "Declare a new params key in `config.py`.\n" if (folder / "config.py").exists() else ""
    (folder / "test_model.py").write_text(TEST)
    (folder / "README.md").write_text(README.format(name=folder.name, source=args.source, keys=keys))
    log.info("Made %s. Train it with: python %s", folder, folder / "run.py")
