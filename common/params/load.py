"""From a file or a dict, in any dialect, with overrides from the command line, to `Params`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelzoo.common.params import legacy_dialect, trainer_dialect, yaml_file
from modelzoo.common.params.legacy_dialect import SECTIONS
from modelzoo.common.params.problems import Key, Origin, Problems
from modelzoo.common.params.view import Params, plain
from modelzoo.errors import InputError, suggest

Source = str | os.PathLike[str] | Mapping[str, Any]


def load_params(source: Source, overrides: Sequence[str] = (), flags: Mapping[str, Any] = {}) -> Params:
    """`overrides` are `KEY=VALUE` strings as for `--set`; `flags` are `runconfig` keys, and win over both."""
    params = read_params(source, overrides, flags)
    params.problems.raise_errors()
    return params


def read_params(
    source: Source, overrides: Sequence[str] = (), flags: Mapping[str, Any] = {}, renamed: Mapping[str, str] = {}
) -> Params:
    """The same, leaving the mistakes in `params.problems` so that more can join them. `renamed` adds older names of keys."""
    problems = Problems()
    data = plain(source) if isinstance(source, Mapping) else yaml_file.read_file(Path(source).expanduser(), problems)
    legacy_dialect.check_layout(data, problems)
    settings = [_parse_override(override, problems) for override in overrides]
    settings += [([Key("runconfig"), Key.at(name, Origin(f"--{name}"))], value) for name, value in flags.items()]
    for path, value in settings:
        if path[0] == "trainer":
            _assign(data, path, value)
    if "trainer" in data:
        mode = next((value for path, value in reversed(settings) if path == ["runconfig", "mode"]), None)
        data = trainer_dialect.translate(data, mode, problems)
    legacy_dialect.normalise(data, problems, renamed)
    for path, value in settings:
        if path[0] != "trainer":
            _assign(data, path, value)
    typed: dict[str, Any] = {path[-1]: value for path, value in settings}
    if (typed.get("fp16_type") or typed.get("use_cbfloat16")) and not {"mixed_precision", "enabled"} & typed.keys():
        data["model"]["mixed_precision"] = True  # whoever types a format wants it used, whatever the file says
    warnings, problems.warnings = problems.warnings, []
    legacy_dialect.normalise(data, problems, renamed, overriding=True)
    problems.warnings = warnings
    return Params(problems.locate(data), problems)


def as_params(params: Mapping[str, Any], section: str) -> Params:
    """Params as they are, or translated from a dict. A dict without sections is taken as the section `section`."""
    if isinstance(params, Params):
        return params
    return load_params(params if {"trainer", *SECTIONS} & params.keys() else {section: params})


def _parse_override(override: str, problems: Problems) -> tuple[list[Key], Any]:
    name, equals, text = override.partition("=")
    parts = name.strip().split(".")
    if not equals or (len(parts) < 2 and parts != ["sparsity"]) or not all(parts):
        raise InputError(f"--set {override}: expected SECTION.KEY=VALUE, such as --set train_input.batch_size=32.")
    if parts[0] not in (*SECTIONS, "sparsity", "trainer", "csconfig"):
        hint = suggest(parts[0], (*SECTIONS, "sparsity"))
        raise InputError(f"--set {override}: there is no section `{parts[0]}`. {hint}")
    # Only lists, mappings and quotes go through YAML's syntax: a `#` or `: ` in a path is just text.
    text = text.strip()
    simple = (
        text[:1] in tuple("[{'\"") or text.replace(".", "").replace("-", "").replace("+", "").replace("_", "").isalnum()
    )
    value = yaml_file.parse(text, f"--set {name}", problems, numbered=False) if simple or not text else text
    if parts == ["sparsity"]:  # so that a later --set can add to it
        value = legacy_dialect.sparsity_section(value, Origin("--set"))
    return [Key.at(part, Origin("--set")) for part in parts], value


def _assign(node: Any, path: Sequence[Key], value: Any) -> None:
    key, *rest = path
    if isinstance(node, list) and not key.isdigit():  # several evaluation sets: each of them
        for item in node:
            _assign(item, path, value)
    elif isinstance(node, list) and int(key) < len(node):
        if rest:
            _assign(node[int(key)], rest, value)
        else:
            node[int(key)] = value
    elif not isinstance(node, dict):
        raise InputError(f"--set: there is no `{key}` inside {node!r}. Set the whole value instead.")
    elif rest:
        if node.get(key) is None:
            node[key] = {}
        _assign(node[key], rest, value)
    else:
        node.pop(key, None)
        node[key] = value
