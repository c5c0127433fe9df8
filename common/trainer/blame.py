"""Naming the params key behind a finding. The compiler sees only a graph, and so can give only clues."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from modelzoo.common.params.problems import dotted
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.device import Report
from modelzoo.device.emulator.findings import Finding


def with_params_keys(report: Report, spec: RunSpec) -> Report:
    return replace(report, findings=tuple(_with_key(finding, spec) for finding in report.findings))


def _with_key(finding: Finding, spec: RunSpec) -> Finding:
    matches = (
        path
        for clue in finding.clues
        for path, value in _settings(spec)
        if fnmatchcase(f"{path[-1]}={value}".lower(), clue)
    )
    path = tuple(finding.key.split(".")) if finding.key else next(matches, None)
    if path is None:
        return finding
    return replace(finding, key=dotted(path), key_origin=str(spec.params.problems.origins.get(path, "")))


def _settings(spec: RunSpec) -> Iterator[tuple[tuple[str, str], object]]:
    """The keys that can shape a step, with their values: first those that are set, then a model's defaults."""
    for section in ("model", "train_input"):
        for key, value in spec.resolved.get(section, {}).items():
            yield (section, key), value
    for key, field in spec.model.config.model_fields.items() if spec.model.config else ():
        if key not in spec.resolved["model"]:
            yield ("model", key), field.default
