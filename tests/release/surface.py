"""Describing the public surface as plain data, and finding what a later description has lost.

A description maps each name to a line of text, such as a signature. Additions are no loss: a new name, a new optional
parameter after the old ones, a new choice.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

from pinned import run_model
from small_data import OPTIONS, small_model

import modelzoo
from modelzoo.cli.main import main
from modelzoo.common.params.problems import Problems

MODULES = [
    "modelzoo.common.run_utils",
    "modelzoo.common.params",
    "modelzoo.errors",
    "modelzoo.common.pytorch.layers",
    "modelzoo.common.pytorch.optim",
    "modelzoo.common.pytorch.optim.lr_scheduler",
    "modelzoo.common.pytorch.metrics",
    "modelzoo.common.pytorch.summaries",
    "modelzoo.common.pytorch.heads",
    "modelzoo.common.pytorch.generation",
    "modelzoo.models",
    "modelzoo.data_preprocessing",
    "modelzoo.device",
    "modelzoo.device.numerics",
    "modelzoo.estimator",
    "modelzoo.compat",
]
COMMANDS = [
    *("run gpt2", "new", "inspect", "convert", "generate", "serve", "analyze-input"),
    *(f"preprocess {task}" for task in (*OPTIONS, "tokenizer")),
]

_MODEL_CLASSES = {
    "fc_mnist": ("MnistConfig", "MnistData"),
    "bert": ("BertConfig", "BertData"),
    "bert/classifier": ("ClassifierConfig", "ClassifierData"),
    "bert/token_classifier": ("TaggerConfig", "TaggerData"),
    "bert/qa": ("QAConfig", "QAData"),
    "gpt2": ("GPTConfig", "GPTData"),
    "t5": ("T5Config", "T5Data"),
    "unet": ("UNetConfig", "UNetData"),
}
_FROM_DATA = {"unet": {"num_classes": "auto", "input_channels": "auto"}}
# Each set of params keys: its section, the class that checks it, and the least that the class accepts.
# The keys are promised and the classes are not, so change this table when one of them moves.
SECTIONS = {
    "runconfig": ("runconfig", "modelzoo.common.params.runconfig.RunConfig", {}),
    "precision": ("model", "modelzoo.common.params.runconfig.Precision", {}),
    "batching": ("train_input", "modelzoo.common.params.runconfig.Batching", {}),
    "optimizer": ("optimizer", "modelzoo.common.pytorch.optim.from_params.OptimizerConfig", {"optimizer_type": "SGD"}),
    "system file": ("system", "modelzoo.common.params.system_file.SystemFile", {}),
}
for _model, (_config, _data) in _MODEL_CLASSES.items():
    _module = f"modelzoo.models.{_model.replace('/', '.')}.config"
    SECTIONS[f"{_model} model"] = ("model", f"{_module}.{_config}", small_model(_model) | _FROM_DATA.get(_model, {}))
    SECTIONS[f"{_model} data"] = ("train_input", f"{_module}.{_data}", {"batch_size": 4})


def find(dotted_name):
    """What `from module import name` gives."""
    module, name = dotted_name.rsplit(".", 1)
    owner = importlib.import_module(module)
    return getattr(owner, name) if hasattr(owner, name) else importlib.import_module(dotted_name)


# Names and signatures


class _Source(str):
    """Prints without quotes."""

    __repr__ = str.__str__


def signature(function):
    """Such as `(x, /, y=1, *, z=None)`, without annotations."""

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and (callable(default) or re.search("<.*>", repr(default))):
            default = _Source(getattr(default, "__name__", "..."))
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([bare(one) for one in inspect.signature(function).parameters.values()]))


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("modelzoo")


def _describe_class(name, kind):
    """Its constructor, methods and attributes, leaving out what it inherits from other libraries."""
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    has_constructor = any("__init__" in vars(base) for base in ours)
    described = {name: signature(kind) if has_constructor else "exists"}
    members = {member for base in ours for member in vars(base) if member == "__call__" or not member.startswith("_")}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in sorted(members - {"model_config"}):
        value = getattr(kind, member, None)
        described[f"{name}.{member}"] = signature(value) if inspect.isroutine(value) and _is_ours(value) else "exists"
    return described


def describe_module(module_name):
    module, described = importlib.import_module(module_name), {}
    for name in ["on_host"] if module_name == "modelzoo.device" else module.__all__:
        value = find(f"{module_name}.{name}")
        if inspect.isclass(value):
            described |= _describe_class(name, value)
        else:
            described[name] = signature(value) if inspect.isroutine(value) and _is_ours(value) else "exists"
    return described


def _parse(text):
    """The positional parameters in order, the default of every parameter (None if it has none), and the keywords."""
    arguments = ast.parse(f"def f{text}: pass").body[0].args
    positional = [one.arg for one in arguments.posonlyargs + arguments.args]
    named = [one.arg for one in arguments.kwonlyargs]
    values = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    defaults = {name: value and ast.unparse(value) for name, value in zip(positional + named, values, strict=True)}
    defaults |= {star: "any" for star, given in (("*", arguments.vararg), ("**", arguments.kwarg)) if given}
    return positional, defaults, {one.arg for one in arguments.args} | set(named)


def takes_the_same_calls(old, new):
    """Whether every call that the signature `old` took means the same to `new`."""
    if not new.startswith("("):
        return False
    (old_order, old_defaults, old_keywords), (order, defaults, keywords) = _parse(old), _parse(new)
    return (
        order[: len(old_order)] == old_order
        and old_keywords <= keywords
        and all(name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items())
        and all(value is not None for name, value in defaults.items() if name not in old_defaults)
    )


# Commands


class _Caught(BaseException):
    """Carries a parser out of a command before it does anything."""


def describe_command(command):
    def catch(parser, *args, **kwargs):
        raise _Caught(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
            main([*command.split(), "--help"])
    except _Caught as caught:
        actions = caught.args[0]._actions
    positional = [action for action in actions if not action.option_strings]
    described = {}
    for action in actions:
        about = {"values": 1 if action.nargs is None else action.nargs, "required": action.required}
        if action.choices:
            about["choices"] = list(action.choices)
        if action.default and action.default is not argparse.SUPPRESS:
            about["default"] = str(action.default)
        described |= dict.fromkeys(action.option_strings or [f"argument {positional.index(action) + 1}"], about)
    return described


def _is_kept(old, new):
    if isinstance(old, dict):
        same = all(new.get(key) == old[key] for key in ("values", "default") if key in old)
        chosen = "choices" not in new or ("choices" in old and set(old["choices"]) <= set(new["choices"]))
        return same and chosen and new["required"] <= old["required"]
    return old == "exists" or takes_the_same_calls(old, new)


def losses(old, new):
    """What the description `old` of a module or a command promised and `new` does not keep."""
    lost = [f"{name} is gone" for name in old if name not in new]
    lost += [
        f"{name} was {old[name]} and is {new[name]}"
        for name in old
        if name in new and not _is_kept(old[name], new[name])
    ]
    added = (name for name, about in new.items() if name not in old and isinstance(about, dict))
    return lost + [f"{name} is new and required" for name in added if new[name]["required"]]


# Params keys


def check_section(title, keys):
    """The typed section with these keys added to the least that it needs, or None if it is refused."""
    section, kind, least = SECTIONS[title]
    return find(kind).check(least | keys, (section,), Problems())


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) in (list, tuple, dict):
        return []
    return [True, False] if annotation is bool else [one for part in get_args(annotation) for one in _choices(part)]


def describe_section(title):
    """For each key, its default and some values that are accepted: all of them, where there is a list."""
    _, kind, least = SECTIONS[title]
    kind, described = find(kind), {key: {"accepts": [1]} for key in find(kind).no_effect}
    kind.model_rebuild()
    for name, field in kind.model_fields.items():
        default = {} if field.is_required() else {"default": field.get_default(call_default_factory=True)}
        values = _choices(field.annotation) or [least[name] if name in least else default["default"]]
        for key in getattr(field.validation_alias, "choices", [name]):
            accepted = [value for value in values if check_section(title, {key: value}) is not None]
            described[key] = default | {"accepts": accepted}
    return described


def lost_keys(title, old):
    """A key may stop being a field of its class, as an old spelling does, but it must still be accepted."""
    fields, lost = find(SECTIONS[title][1]).model_fields, []
    for key, about in old.items():
        lost += [
            f"{key}: {value!r} is refused" for value in about["accepts"] if check_section(title, {key: value}) is None
        ]
        if "default" in about and key in fields:
            default = fields[key].get_default(call_default_factory=True)
            if (list(default) if isinstance(default, tuple) else default) != about["default"]:
                lost.append(f"{key} was {about['default']!r} by default and is {default!r}")
    return lost


# Reports and imports


def _paths(value, path):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {f"{path}.{key}"} | _paths(item, f"{path}.{key}")}
    return {found for item in value for found in _paths(item, f"{path}[]")} if isinstance(value, list) else set()


def report_fields(strategy):
    """The fields of report.json, such as `findings[].code`, for the stored GPT."""
    run_model("gpt2", target_device="CSX", compile_only=True, execution_strategy=strategy, model_dir=strategy)
    report = json.loads(Path(strategy, "compile/report.json").read_text())
    return sorted(path.removeprefix(".") for path in _paths(report, ""))


def imported_by_model_folders():
    """Each of our modules that a model folder imports from, with the names that it takes."""
    imported = {}
    for path in (Path(modelzoo.__file__).parent / "models").resolve().glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("modelzoo"):
                imported.setdefault(node.module, set()).update(alias.name for alias in node.names)
    return {module: sorted(names) for module, names in sorted(imported.items())}
