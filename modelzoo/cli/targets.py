"""For the commands that take a reference model or a user's script, and do something else in place of its run."""

from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

from modelzoo import compat
from modelzoo.cli import run
from modelzoo.errors import InputError

TARGET_HELP = "a model's name, its folder, or a PyTorch or TensorFlow script"


def run_with_request(target: str, flags: Sequence[str], variable: ContextVar[Any], request: object) -> NoReturn:
    """Run the target with the request set. The rest of a script expects a trained model, so the request must exit."""
    path = Path(target)
    script = path if path.suffix == ".py" else path / "run.py"
    token = variable.set(request)
    try:
        if script.is_file() or path.suffix == ".py":
            compat.run_script(str(script), flags)
        else:
            run.main([target, *flags])
    finally:
        variable.reset(token)
    raise InputError(f"{target} ended without training or compiling, so there was nothing to measure.")
