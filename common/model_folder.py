"""A model folder: `model.py` with `build_model`, `data.py` with the two loader functions, and `run.py`."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import modelzoo
from modelzoo import console
from modelzoo.common.arguments import parse_run_flags
from modelzoo.common.launch import run_command
from modelzoo.common.trainer import Callback, Results
from modelzoo.errors import InputError


class ModelFolder:
    """Imports the folder as a package, wherever it is, so that a copy runs its own code.

    Make it at the top level of `run.py`: a spawned loader worker imports that file again, and so finds the package.
    """

    def __init__(self, path: str | Path) -> None:
        path = Path(path).expanduser().resolve()
        self.path = top = path.parent if path.suffix == ".py" else path
        if not (self.path / "model.py").is_file():
            raise InputError(f"{self.path} is not a model folder: it has no model.py.")
        while (top.parent / "model.py").is_file() and (top.parent / "__init__.py").is_file():  # a head, such as bert/qa
            top = top.parent
        if top.parent == (Path(modelzoo.__file__).parent / "models").resolve():
            root = f"modelzoo.models.{top.name}"
        else:
            root = "model_" + hashlib.sha256(bytes(top)).hexdigest()[:12]
            if root not in sys.modules:
                spec = importlib.machinery.ModuleSpec(root, None, is_package=True)
                spec.submodule_search_locations = [str(top)]
                sys.modules[root] = importlib.util.module_from_spec(spec)
        self.package = ".".join([root, *self.path.relative_to(top).parts])

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")

    def code(self) -> tuple[Any, ...]:
        """The first three arguments of `run`."""
        data = self.module("data")
        return self.module("model").build_model, data.get_train_dataloader, data.get_eval_dataloader

    def run(self, callbacks: Sequence[Callback] = ()) -> Results:
        """Do what the command line says. Without `--params` it takes the folder's own `params.yaml`."""
        with console.command():
            flags, _ = parse_run_flags(None)
            if (self.path / "params.yaml").is_file():
                flags.setdefault("params", str(self.path / "params.yaml"))
            return run_command(self.code, flags, {}, callbacks)
