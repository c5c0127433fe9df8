"""The flags before a script's name in `python -m modelzoo.compat`, which override what the script itself chooses."""

import argparse
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any

from modelzoo.common.arguments import DEVICES, Parser, whole_number
from modelzoo.errors import InputError

EXAMPLES = """examples:
  python -m modelzoo.compat train.py --lr 0.1
  python -m modelzoo.compat --validate_only train.py --lr 0.1

Flags after the script's name are the script's own."""

_FOR_EMULATOR = ("validate_only", "compile_only", "system", "num_csx", "cs_ip", "weight_store")


@dataclass
class ScriptFlags:
    """Each is None where it was not given."""

    target_device: str | None = None
    validate_only: bool | None = None
    compile_only: bool | None = None
    system: str | None = None
    num_csx: int | None = None
    cs_ip: str | None = None
    weight_store: str | None = None
    max_steps: int | None = None
    precision: str | None = None
    model_dir: str | None = None

    def __post_init__(self) -> None:
        self.were_taken = False  # by a backend, or by a run of the harness
        if for_emulator := [name for name in _FOR_EMULATOR if getattr(self, name)]:
            if self.target_device not in (None, "CSX"):
                raise InputError(
                    f"--{for_emulator[0]} is for the emulated device, not the {self.target_device}. Leave one out."
                )
            self.target_device = "CSX"
        for name in ("num_csx", "max_steps"):
            if (number := getattr(self, name)) is not None and number < 1:
                raise InputError(f"--{name}: expected a number above 0, got {number}.")

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


requested: ContextVar[ScriptFlags | None] = ContextVar("script flags", default=None)


def take() -> ScriptFlags:
    flags = requested.get() or ScriptFlags()
    flags.were_taken = True
    return flags


def parser() -> Parser:
    about = "Run a script that imports cerebras.pytorch, cerebras.modelzoo or the vendor's estimator."
    made = Parser("python -m modelzoo.compat", description=about, epilog=EXAMPLES)
    add = made.add_argument
    add("--validate_only", action="store_true", default=None, help="report what would not compile, and run no step")
    add("--compile_only", action="store_true", default=None, help="also plan memory and estimate speed")
    add("--target_device", type=str.upper, choices=DEVICES, help="in place of the script's backend")
    add("--max_steps", type=whole_number, metavar="N", help="the most steps that each executor takes")
    add("--precision", choices=("float32", "float16", "bfloat16", "cbfloat16"), help="in place of the script's")
    add("--system", metavar="NAME", help="cs1, cs2 (the default), cs3 or a YAML file")
    add("--num_csx", type=whole_number, metavar="N", help="systems to plan for")
    add("--cs_ip", metavar="HOST[:PORT]", help="run on a `modelzoo serve` process")
    add("--weight_store", metavar="DIR", help="keep weights and optimizer state on disk")
    add("-o", "--model_dir", metavar="DIR", help="where reports go; by default the backend's artifact_dir")
    add("script", metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS")
    return made
