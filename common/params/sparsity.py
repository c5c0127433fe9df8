"""The `sparsity` section: one mapping or a list of them, each an algorithm with its settings and a filter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from modelzoo.common.params.problems import KeyPath, Problems
from modelzoo.device.sparsity.algorithms import ALGORITHMS, SparsityAlgorithm, Static
from modelzoo.errors import ArgumentError, suggest
from modelzoo.signatures import constructor_arguments

# Globs, or a function of a weight's name and the weight. None is the default filter.
ParamFilter = Sequence[str] | Callable[[str, Tensor], bool] | None


class SparsityEntry(NamedTuple):
    """An algorithm, and the weights that it is for. Of several entries, a weight takes the first that selects it."""

    algorithm: SparsityAlgorithm
    param_filter: ParamFilter = None
    path: KeyPath = ("sparsity",)  # in the params


def read_sparsity(section: Any, problems: Problems) -> tuple[SparsityEntry, ...]:
    """The entries, which are none for a dense run. Mistakes join `problems`."""
    if not section:
        return ()
    if isinstance(section, list):
        entries = [_entry(keys, ("sparsity", index), problems) for index, keys in enumerate(section)]
    else:
        entries = [_entry(section, ("sparsity",), problems)]
    return tuple(filter(None, entries))


def _entry(given: Any, path: KeyPath, problems: Problems) -> SparsityEntry | None:
    if not isinstance(given, dict):
        problems.error_at(
            path, f"expected a fraction such as 0.75, a mapping or a list of mappings, got {given!r:.80}."
        )
        return None
    keys, errors_before = dict(given), len(problems.errors)
    if keys.pop("add_summaries", None) is not None:
        problems.no_effect.append("sparsity.add_summaries (the sparsity is always logged)")
    globs = _globs(keys.pop("param_filter", None), (*path, "param_filter"), problems)

    name = str(keys.pop("algorithm", None) or "static")
    if (kind := ALGORITHMS.get(name.lower())) is None:
        problems.error_at((*path, "algorithm"), f"there is no algorithm {name!r:.80}. {suggest(name, ALGORITHMS)}")
        return None
    _check_keys(kind, keys, path, problems)
    if len(problems.errors) > errors_before:
        return None
    try:
        return SparsityEntry(kind(**keys), globs, path)
    except ArgumentError as error:
        problems.error_at((*path, *error.argument.split(".")), error.problem)
        return None


def _globs(value: Any, path: KeyPath, problems: Problems) -> list[str] | None:
    globs = [value] if isinstance(value, str) else value
    if globs is None or (isinstance(globs, list) and globs and all(isinstance(glob, str) for glob in globs)):
        return globs
    problems.error_at(path, f"expected a glob such as '*linear_layer.weight', or a list of them, got {value!r:.80}.")
    return None


def _check_keys(kind: type[SparsityAlgorithm], keys: dict[str, Any], path: KeyPath, problems: Problems) -> None:
    arguments = constructor_arguments(kind)
    unknown = [key for key in keys if key not in arguments]
    for key in unknown:
        owners = [name for name, other in ALGORITHMS.items() if key in constructor_arguments(other)]
        if owners:
            default = ", which is the default" if kind is Static else ""
            hint = (
                f"this is no key of {kind.__name__}{default}. Remove it, or set `algorithm` to {' or '.join(owners)}."
            )
        else:
            hint = f"unknown key. {suggest(str(key), ['algorithm', 'param_filter', *arguments])}"
        problems.error_at((*path, key), hint)
    for key, parameter in arguments.items():
        if parameter.default is parameter.empty and keys.get(key) is None and not unknown:
            problems.error_at((*path, key), "this key is required. Add it.")
