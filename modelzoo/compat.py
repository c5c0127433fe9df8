"""The vendor's import paths, for scripts written against its guides.

    python -m modelzoo.compat [FLAGS] script.py ARGS

or `import modelzoo.compat; modelzoo.compat.install()` at the top of the script. It lasts for that process alone, so
the vendor's own `cerebras` package can stay installed.
"""

import importlib
import importlib.util
import runpy
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from modelzoo import console
from modelzoo.common import script_flags
from modelzoo.errors import InputError

__all__ = ["install"]

_CSTORCH = "modelzoo.common.cstorch"
_ESTIMATOR_MODULES = [
    *(
        f"{root}.{name}"
        for root in ("cerebras.models.common.estimator.tf", "modelzoo.common.tf.estimator")
        for name in ("cs_estimator", "cs_estimator_spec", "run_config")
    ),
    "cerebras.tf.cs_slurm_cluster_resolver",
]
ALIASES = dict.fromkeys(_ESTIMATOR_MODULES, "modelzoo.estimator") | {
    "cerebras.modelzoo": "modelzoo",
    "cerebras.pytorch.metrics": "modelzoo.common.pytorch.metrics",
    "cerebras_pytorch.metrics": "modelzoo.common.pytorch.metrics",
    "cerebras.pytorch.optim.optimizers": "modelzoo.common.pytorch.optim.optimizers",
    "cerebras.pytorch": _CSTORCH,
    "cerebras_pytorch": _CSTORCH,
}
_TF1_TRAIN = """AdagradOptimizer AdamOptimizer GradientDescentOptimizer MomentumOptimizer
    RMSPropOptimizer get_global_step get_or_create_global_step"""


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for alias, ours in ALIASES.items():
            if f"{name}.".startswith(f"{alias}."):
                real = ours + name.removeprefix(alias)
                return ModuleSpec(name, self, loader_state=real) if importlib.util.find_spec(real) else None
        on_the_way = any(alias.startswith(f"{name}.") for alias in ALIASES) and name not in (
            "modelzoo",
            "modelzoo.common",
        )
        return ModuleSpec(name, self, is_package=True) if on_the_way else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and module.__spec__.loader_state:  # the very same module, so its classes and state are too
            sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


class _AfterTensorFlow(MetaPathFinder):
    """Waits for the script to import TensorFlow, so that one for PyTorch never pays for it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "tensorflow":
            return None
        spec: Any = next(
            filter(None, (other.find_spec(name, path) for other in sys.meta_path if other is not self)), None
        )
        if spec:
            execute = spec.loader.exec_module

            def execute_and_supply(module: ModuleType) -> None:
                execute(module)
                _supply_old_names(sys.modules[name])

            spec.loader.exec_module = execute_and_supply
        return spec


class _Estimator(SimpleNamespace):
    """`tf.estimator`. Ours is imported on first use, since it may be what is importing TensorFlow."""

    def __getattr__(self, name: str) -> Any:
        ours = {"Estimator": "CerebrasEstimator", "RunConfig": "CSRunConfig"}.get(name, name)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("modelzoo.estimator"), ours)


def _supply_old_names(tf: Any) -> None:
    v1 = tf.compat.v1
    tf.estimator = v1.estimator = _Estimator()
    tf.nn.softmax_cross_entropy_with_logits_v2 = v1.nn.softmax_cross_entropy_with_logits_v2
    for name in _TF1_TRAIN.split():
        setattr(tf.train, name, getattr(v1.train, name))


def install() -> None:
    """Make the vendor's import paths lead to our modules, for the rest of this process."""
    if any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        return
    if {"cerebras", "cerebras_pytorch"} & sys.modules.keys():
        raise InputError(
            "The vendor's own cerebras package is imported already. Call install() before any such import."
        )
    sys.meta_path[:0] = [_Aliases(), _AfterTensorFlow()]
    if "tensorflow" in sys.modules:
        _supply_old_names(sys.modules["tensorflow"])


def run_script(script: str, arguments: Sequence[str]) -> None:
    """As `python script arguments` would."""
    if not Path(script).is_file():
        raise InputError(f"There is no script {script}. Check the path.")
    install()
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    failure = None
    try:
        runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except (Exception, SystemExit) as error:
        if _CSTORCH not in sys.modules:
            raise
        failure = error
    if _CSTORCH in sys.modules:
        importlib.import_module(f"{_CSTORCH}.ending").end_script(failure)


def main(argv: Sequence[str]) -> None:
    options = vars(script_flags.parser().parse_args(argv or ["--help"]))
    script, arguments = options.pop("script"), options.pop("arguments")
    if argv[-len(arguments) - 1] == "--" and argv[-len(arguments) - 2 :][0] == script:  # argparse drops it
        arguments.insert(0, "--")
    flags = script_flags.ScriptFlags(**options)
    token = script_flags.requested.set(flags)
    try:
        run_script(script, arguments)
    finally:
        script_flags.requested.reset(token)
    if flags.given and not flags.were_taken:
        raise InputError(
            f"{script} made no cstorch backend and called no run(), so --{next(iter(flags.given))} had no effect."
        )


if __name__ == "__main__":
    with console.command():
        importlib.import_module("modelzoo.compat").main(sys.argv[1:])
