"""Finding the function that builds a user's model, in a model folder or in a lone script."""

import ast
import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from modelzoo.common.launch import RunIntercepted, intercepting_runs
from modelzoo.common.model_folder import ModelFolder
from modelzoo.common.model_spec import ModelFn
from modelzoo.errors import InputError, suggest


def model_fn_in(place: str) -> ModelFn:
    """`place` is a folder, `script.py` or `script.py:NAME`.

    A script is imported and not run, so what it has under `if __name__ == "__main__"` does not happen.
    """
    file, marker, name = place.rpartition(".py:")
    path = Path(f"{file}.py" if marker else place).expanduser()
    if path.suffix != ".py" or (not marker and _is_part_of_model_folder(path)):
        return ModelFolder(path).module("model").build_model
    if not path.is_file():
        raise InputError(f"There is no script {path}. Check the path.")

    module, given_to_run = _imported(path)
    names = {key: value for key, value in vars(module).items() if callable(value) and not key.startswith("_")}
    if marker:
        if name not in names:
            raise InputError(f"{path} defines no {name}. {suggest(name, names)}")
        return names[name]
    if given_to_run:
        return given_to_run
    candidates = _first_arguments_of_run(path) & names.keys() or {"build_model"} & names.keys()
    if len(candidates) != 1:
        raise InputError(f"Say which class or function of {path} builds the model from its params: {path}:NAME")
    return names[candidates.pop()]


def _first_arguments_of_run(path: Path) -> set[str]:
    """The names that the script's source passes as `model_fn`."""
    calls = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call))
    given = []
    for call in calls:
        if ast.unparse(call.func).rpartition(".")[2] == "run":
            given += [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "model_fn")]
    return {argument.id for argument in given if isinstance(argument, ast.Name)}


def _is_part_of_model_folder(path: Path) -> bool:
    model = path.with_name("model.py")
    return path.name in ("run.py", "model.py") and model.is_file() and b"build_model" in model.read_bytes()


def _imported(path: Path) -> tuple[ModuleType, ModelFn | None]:
    """A script without a guard is stopped where it calls `run`. Also returns the `model_fn` of that call."""
    path = path.resolve()
    spec = importlib.util.spec_from_file_location("script_" + hashlib.sha256(bytes(path)).hexdigest()[:12], path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, str(path.parent))
    try:
        with intercepting_runs():
            spec.loader.exec_module(module)
    except RunIntercepted as call:
        return module, call.model_fn
    except SystemExit as error:
        raise InputError(
            f'{path} exits when it is imported. Put what it does as a command under `if __name__ == "__main__":`.'
        ) from error
    finally:
        sys.argv = arguments
        sys.path.remove(str(path.parent))
    return module, None
