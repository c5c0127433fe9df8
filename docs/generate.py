"""Write the reference tables in docs/ from the code: `make docs`. A table lies between its two marks in a page."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from modelzoo.common.data.config import DataConfig
from modelzoo.common.model_spec import schema_of
from modelzoo.common.params.runconfig import Batching, Precision, RunConfig
from modelzoo.common.params.system_file import SystemFile
from modelzoo.common.pytorch.optim.from_params import SCHEDULES, OptimizerConfig
from modelzoo.data_preprocessing.options import TASKS, Options
from modelzoo.device.emulator import ops
from modelzoo.device.emulator.compiler.systems import FIGURES, SYSTEMS
from modelzoo.device.emulator.evidence import ASSUMED, KNOWN
from modelzoo.device.emulator.findings import CODES
from modelzoo.device.emulator.refusals import REFUSALS
from modelzoo.device.emulator.tracing import patterns
from modelzoo.kit.config import DecoderConfig, DecoderData, RotaryDecoderConfig, Section, TransformerConfig
from modelzoo.models.catalog import MODELS, model_folder

SHARED_BY_MODELS = (TransformerConfig, DecoderConfig, RotaryDecoderConfig)


def table(head: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = (" | ".join(map(str, row)) for row in rows)
    return "\n".join(f"| {line} |" for line in (head, " | ".join(["---"] * (head.count("|") + 1)), *lines))


def code(names: Iterable[Any]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def values(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return code(parts).replace("False", "false")
    if origin in (list, tuple, dict):
        return "mapping" if origin is dict else "list"
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return "mapping"
    if hasattr(annotation, "__metadata__"):
        return values(parts[0])
    names = {int: "integer", float: "number", str: "text", bool: "true, false", type(None): "null"}
    return ", ".join(dict.fromkeys(map(values, parts))) if parts else names.get(annotation, "any")


def keys(*sections: type[Section], without: Iterable[type[Section]] = ()) -> str:
    def row(name: str, field: Any) -> list[str]:
        default = "required" if field.is_required() else "" if field.default is None else f"`{field.default}`"
        about = " ".join((field.description or "").split())
        return [f"`{name}`", values(field.annotation), default.replace("True", "true").replace("False", "false"), about]

    for section in (*sections, *without):
        section.model_rebuild()
    shown = [row(*pair) for base in without for pair in base.model_fields.items()]
    rows = [row(*pair) for section in sections for pair in section.model_fields.items()]
    for section in sections:
        inherited = {old for base in without for old in base.old_spellings}
        for old, switch in section.old_spellings.items():
            if old in inherited:
                continue
            about = f"{switch.when} is the 1.x spelling of `{switch.key}: {switch.value}`."
            rows.append([f"`{old}`", "true, false", "", about])
    return table("Key | Values | Default | Meaning", [one for one in rows if one not in shown])


def model_keys() -> str:
    parts, seen = [], set()
    bert: list[Any] = [schema_of(reader) for reader in model_folder("bert").code()[:2]]
    for name in MODELS:
        model, data = (schema_of(reader) for reader in model_folder(name).code()[:2])
        if model and data and model not in seen:
            seen.add(model)
            is_head = "/" in name
            shared = [base for base in SHARED_BY_MODELS if issubclass(model, base)]
            own = keys(model, without=bert[:1] if is_head else shared)
            parts.append(f"### {name}\n\nThe `model` section:\n\n{own}")
            if not issubclass(data, DecoderData):
                parts.append(f"The data sections:\n\n{keys(data, without=bert[1:] if is_head else [DataConfig])}")
    return "\n\n".join(parts)


def flags() -> str:
    def row(item: Any) -> list[str]:
        tasks, about = item.metadata["tasks"], item.metadata["help"].replace("<|endoftext|>", "end-of-text marker")
        missing = [task for task in TASKS if task not in tasks]
        where = ", ".join(tasks) if len(missing) > 2 else f"all but {', '.join(missing)}" if missing else "all"
        choices = f": {code(item.metadata['choices'])}" if item.metadata["choices"] else ""
        return [f"`--{item.name}`", where, f"`{item.default}`" if item.default else "", about + choices]

    return table("Flag | Tasks | Default | Meaning", map(row, fields(Options)[3:]))


def systems() -> str:
    def cell(system: Any, figure: str) -> str:
        value = getattr(system, figure)
        text = str(value).lower() if isinstance(value, bool) else f"{value:,.6g}" if value < 1e6 else f"{value:.3g}"
        return text + " (assumed)" * (figure in system.assumed)

    SystemFile.model_rebuild()
    rows = (
        [f"`{name}`", *(cell(one, name) for one in SYSTEMS.values()), SystemFile.model_fields[name].description]
        for name in FIGURES
    )
    return table(f"Key | {' | '.join(SYSTEMS)} | Meaning", rows)


def schedules() -> str:
    hidden = ("optimizer", "param_group_tags", "last_epoch")
    rows = (
        [f"`{name}`", code(item.name for item in fields(kind) if item.name not in hidden)]
        for name, kind in SCHEDULES.items()
    )
    return table("Schedule | Arguments", rows)


def ops_by_evidence() -> str:
    known = {evidence: names.split() for evidence, names in KNOWN.items()}
    refused = {name for name in REFUSALS if "." not in name}
    others = {name for row in ops.TABLE.values() for name in row.names.split()}.difference(refused, *known.values())
    rows = (known | {ASSUMED: sorted(others)}).items()
    return table("Evidence | Source | Ops", ([*evidence, code(names)] for evidence, names in rows))


def tensorflow_ops() -> str:
    from modelzoo.estimator.ops import LOWERINGS
    from modelzoo.estimator.translator import KNOWN_OPS

    kinds = {
        "arithmetic": "Arithmetic, reductions and products",
        "arrays": "Making, joining and looking up",
        "slices": "Slicing",
        "images": "Convolution, pooling and normalisation",
        "losses": "Softmax and losses",
        "random": "Random numbers",
        "updates": "Variables and optimizers",
        "sparse_rows": "A table's gradient",
    }
    names: dict[str, list[str]] = {module: [] for module in kinds}
    for name, lowering in sorted(LOWERINGS.items()):
        names[lowering.__module__.rpartition(".")[2]].append(name)
    rows = [[about, code(names[module])] for module, about in kinds.items() if names[module]]
    return table("Kind | Ops", [*rows, ["Shapes, constants and control", code(sorted(KNOWN_OPS - LOWERINGS.keys()))]])


PUBLIC_MODULES = """models common.run_utils errors common.params common.sparsity data_preprocessing compat device.numerics
    common.pytorch.layers common.pytorch.heads common.pytorch.language_model common.pytorch.generation common.pytorch.metrics
    common.pytorch.summaries common.pytorch.optim common.pytorch.optim.lr_scheduler kit.config kit.data kit.convert"""


def parameters(function: Any) -> str:
    """Their names alone, since annotations and defaults print differently from one release of Python to the next."""
    if not inspect.isfunction(function) or not function.__module__.startswith("modelzoo"):
        return ""
    names: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(name.startswith("*") for name in names):
            names.append("*")
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(parameter.kind.name, "")
        names.append(stars + parameter.name + "=" * (parameter.default is not parameter.empty))
    return f"({', '.join(name for name in names if name != 'self')})"


def python_names(*module_names: str) -> str:
    parts = []
    for module in (importlib.import_module(f"modelzoo.{name}") for name in module_names):
        rows, others = [], []
        for name in module.__all__:
            value = getattr(module, name)
            if not (inspect.isclass(value) or inspect.isfunction(value)) or not value.__module__.startswith("modelzoo"):
                others.append(name)
                continue
            if not value.__doc__ or value.__doc__.startswith(f"{value.__name__}("):  # a dataclass makes one up
                raise ValueError(f"{module.__name__}.{name} is public, so it needs a docstring")
            call = name + parameters(value.__init__ if inspect.isclass(value) else value)
            prose = (part for part in inspect.cleandoc(value.__doc__).split("\n\n") if not part.startswith(" "))
            rows.append([f"`{call}`", " ".join(" ".join(prose).split()).replace("|", "\\|")])
        also = f"\n\nConstants, types and torch's own: {code(others)}." if others else ""
        about = " ".join((module.__doc__ or "").split("\n\n")[0].split())
        parts.append(f"## {module.__name__}\n\n{about}\n\n{table('Name | Is', rows)}{also}")
    return "\n\n".join(parts)


TABLES: dict[str, Callable[[], str]] = {
    "runconfig": lambda: keys(RunConfig),
    "optimizer": lambda: keys(OptimizerConfig),
    "precision": lambda: keys(Precision),
    "data": lambda: keys(DataConfig, Batching),
    "transformer": lambda: keys(TransformerConfig),
    "decoder": lambda: keys(DecoderConfig, without=[TransformerConfig]),
    "decoder data": lambda: keys(DecoderData, without=[DataConfig]),
    "rotary decoder": lambda: keys(RotaryDecoderConfig, without=[DecoderConfig]),
    "models": model_keys,
    "schedules": schedules,
    "tasks": lambda: table("Task | Input", ([f"`{name}`", about] for name, about in TASKS.items())),
    "flags": flags,
    "systems": systems,
    "findings": lambda: table("Code | Meaning", ([f"`{name}`", about] for name, about in CODES.items())),
    "ops": ops_by_evidence,
    "refusals": lambda: table(
        "Op | On the hardware | Rewrite", ([f"`{op}`", one.how, one.rewrite] for op, one in REFUSALS.items())
    ),
    "python": lambda: python_names(*PUBLIC_MODULES.split()),
    "patterns": lambda: table("The port failed on | Try", patterns.PATTERNS),
}
if find_spec("tensorflow"):
    TABLES["tensorflow"] = tensorflow_ops
    TABLES["python for tensorflow"] = lambda: python_names("estimator")


def with_tables(page: str) -> str:
    """Without TensorFlow, its tables stay as they are."""
    marks = rf"(?s)<!-- generated: ({'|'.join(TABLES)}) -->.*?<!-- end -->"
    return re.sub(marks, lambda match: f"<!-- generated: {match[1]} -->\n{TABLES[match[1]]()}\n<!-- end -->", page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
