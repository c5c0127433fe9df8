"""What may import what. `make lint` checks the order of the layers, with the contracts in pyproject.toml."""

import ast
import graphlib
import re

import grimp
from helpers import ROOT

FOR_FORKS = {
    "modelzoo.common.pytorch.generation",
    *(f"modelzoo.kit.{name}" for name in ("config", "convert", "data")),
    *(f"modelzoo.common.pytorch.{name}" for name in ("heads", "language_model", "layers", "metrics", "summaries")),
    "modelzoo.common.run_utils",
    "modelzoo.errors",
}


def absolute_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_no_module_imports_itself_through_others():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("modelzoo", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 200


def test_model_folders_import_only_the_modules_for_forks():
    """A folder reaches its own files by relative imports alone, or a copy would run ours."""
    folders = [model.parent for model in (ROOT / "models").glob("*/model.py")]
    files = [path for folder in folders for path in folder.rglob("*.py") if path.parent.name != "tf"]
    imported = {name for path in files for name in absolute_imports(path)}
    assert {name for name in imported if name.split(".")[0] in ("modelzoo", "models", "common")} == FOR_FORKS


def test_private_torch_names_are_in_one_module():
    private = re.compile(r"\b(torch|aten|nn|init|dist)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    sources = [
        path
        for folder in ("modelzoo", "common", "data_preprocessing", "models")
        for path in (ROOT / folder).rglob("*.py")
    ]
    assert {path.name for path in sources if private.search(path.read_text())} == {"torch_internals.py"}
