"""Finding the function that builds a user's model, in a model folder or in a lone script."""

import ast
import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from modelzoo.common.model_folder import ModelFolder
from modelzoo.common.model_spec import ModelFn
from modelzoo.errors import InputError, suggest

_GUARD = '`if __name__ == "__main__":`'


def model_fn_in(place: str) -> ModelFn:
    """`place` is a folder, `script.py` or `script.py:NAME`. A script is imported, and not run."""
    file, marker, name = place.rpartition(".py:")
    path = Path(f"{file}.py" if marker else place).expanduser()
    if path.suffix != ".py" or (not marker and _is_part_of_model_folder(path)):
        return ModelFolder(path).module("model").build_model
    if not path.is_file():
        raise InputError(f"There is no script {path}. Check the path.")

    source = ast.parse(path.read_bytes(), str(path))
    runs = _calls_of_run(source)
    # Whatever such a script does before its run would happen too, and that may be to empty the model_dir.
    if line := _unguarded_line(source, runs):
        raise InputError(f"{path}:{line} would start a run when the script is imported. Put that under {_GUARD}")
    names = {key: value for key, value in vars(_imported(path)).items() if callable(value) and not key.startswith("_")}
    if marker:
        if name not in names:
            raise InputError(f"{path} defines no {name}. {suggest(name, names)}")
        return names[name]

    given = {ast.unparse(argument) for call in runs for argument in _model_fn_argument(call)} or {"build_model"}
    if len(given) > 1 or not given <= names.keys():
        raise InputError(f"Say which class or function of {path} builds the model from its params: {path}:NAME")
    return names[given.pop()]


def _is_part_of_model_folder(path: Path) -> bool:
    model = path.with_name("model.py")
    return path.name in ("run.py", "model.py") and model.is_file() and b"build_model" in model.read_bytes()


def _calls_of_run(source: ast.Module) -> list[ast.Call]:
    """Of ours, under whatever name it was imported, and not of `subprocess.run` and the like."""
    imported = {
        alias.asname or alias.name: alias.name
        for node in ast.walk(source)
        if isinstance(node, ast.ImportFrom) and (node.module or "").endswith("run_utils")
        for alias in node.names
    }

    def is_ours(callee: str) -> bool:
        is_folders = "ModelFolder" in imported.values() and callee.endswith(".run")
        return imported.get(callee) == "run" or callee.endswith("run_utils.run") or is_folders

    return [node for node in ast.walk(source) if isinstance(node, ast.Call) and is_ours(ast.unparse(node.func))]


def _model_fn_argument(call: ast.Call) -> list[ast.expr]:
    return [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "model_fn")]


def _unguarded_line(source: ast.Module, runs: list[ast.Call]) -> int | None:
    """The first statement at the top level that calls `run`, itself or through the script's own functions."""
    starters: set[str] = set()
    for statement in source.body * 2:  # twice, since a function may call one that is defined after it
        nodes = list(ast.walk(statement))
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        if not any(call in runs or ast.unparse(call.func) in starters for call in calls):
            continue
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            starters.add(statement.name)
        elif not (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)):
            return statement.lineno
    return None


def _imported(path: Path) -> ModuleType:
    path = path.resolve()
    spec = importlib.util.spec_from_file_location("script_" + hashlib.sha256(bytes(path)).hexdigest()[:12], path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    arguments, sys.argv, earlier = sys.argv, [str(path)], set(sys.modules)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except SystemExit as error:
        raise InputError(f"{path} exits when it is imported. Put what it does as a command under {_GUARD}") from error
    finally:
        sys.argv = arguments
        sys.path.remove(str(path.parent))
        for name in sys.modules.keys() - earlier:  # another script may have neighbours of the same names
            file = Path(getattr(sys.modules[name], "__file__", None) or "/")
            top = path.parent / name.partition(".")[0]
            if top.name != "modelzoo" and (file.is_relative_to(top) or file == top.with_suffix(".py")):
                del sys.modules[name]
    return module
