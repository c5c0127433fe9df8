"""Choosing the weights that each algorithm masks."""

import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from modelzoo.common.params import load_params
from modelzoo.common.params.problems import Problems
from modelzoo.common.params.sparsity import ParamFilter, SparsityEntry, read_sparsity
from modelzoo.common.sparsity.candidates import Candidate, candidates
from modelzoo.console import log
from modelzoo.device.sparsity.algorithms import SparsityAlgorithm
from modelzoo.device.sparsity.transform import Part, Sparsify
from modelzoo.errors import ArgumentError, InputError

MOST_NAMES_SHOWN = 12


def sparsify(model: nn.Module, sparsity: Any, seed: int = 0) -> Sparsify:
    """The transform that keeps the model sparse, for `Stepper(transforms=[...])`.

    `sparsity` is an algorithm, for the default filter; a dict from filters to algorithms, where a filter is a glob or a
    function of a name and a weight; or what a params file would have. `seed` decides the random masks.
    """
    problems = Problems()
    if isinstance(sparsity, SparsityAlgorithm):
        entries: Sequence[SparsityEntry] = [SparsityEntry(sparsity)]
    elif isinstance(sparsity, Mapping) and all(isinstance(one, SparsityAlgorithm) for one in sparsity.values()):
        entries = [SparsityEntry(one, [key] if isinstance(key, str) else key) for key, one in sparsity.items()]
    else:
        entries = read_sparsity(load_params({"sparsity": sparsity}).get("sparsity"), problems)
    if not (entries or problems.errors):
        raise InputError(
            f"sparsify was given no sparsity, but {sparsity!r}. For a dense model, leave the transform out."
        )
    return select(model, entries, seed, problems)


def select(model: nn.Module, entries: Sequence[SparsityEntry], seed: int, problems: Problems) -> Sparsify:
    """Raises `ParamsError` for an entry that is left without any weight."""
    everything = list(candidates(model))
    taken: dict[int, int] = {}  # from a candidate's place to its entry's
    for number, entry in enumerate(entries):
        matched = _matching(everything, entry.param_filter)
        own = [place for place in matched if place not in taken]
        if not own:
            problems.error_at((*entry.path, "param_filter"), _nothing_selected(entry, everything, bool(matched)))
        _check_shapes(entry, [everything[place] for place in own], problems)
        taken |= dict.fromkeys(own, number)
    _check_dense_gradients(model, [everything[place] for place in taken], problems)
    problems.raise_errors()

    parts: dict[str, list[Part]] = {}
    for place, number in sorted(taken.items()):
        one = everything[place]
        parts.setdefault(one.name, []).append(Part(one.start, one.stop, math.prod(one.shape), number))
    return Sparsify([entry.algorithm for entry in entries], parts, seed)


def _matching(everything: list[Candidate], param_filter: ParamFilter) -> set[int]:
    if param_filter is None:
        return {place for place, one in enumerate(everything) if one.is_default}
    if callable(param_filter):
        return {place for place, one in enumerate(everything) if param_filter(one.name, one.weight)}
    by_glob = {glob: _matching_glob(everything, glob) for glob in param_filter}
    for glob, matched in by_glob.items():
        if not matched and any(by_glob.values()):
            log.warning("The sparsity filter %r matches no weight.", glob)
    return set().union(*by_glob.values())


def _matching_glob(everything: list[Candidate], glob: str) -> set[int]:
    """By the vendor's names if it matches any of those, so that it means what it does there; or else by ours."""
    theirs = {
        place for place, one in enumerate(everything) if any(fnmatchcase(name, glob) for name in one.vendor_names)
    }
    return theirs or {place for place, one in enumerate(everything) if fnmatchcase(one.name, glob)}


def _nothing_selected(entry: SparsityEntry, everything: list[Candidate], were_taken: bool) -> str:
    if were_taken:
        return "an earlier entry takes every weight that this one selects. Put this one first, or remove it."
    matrices = [one for one in everything if len(one.shape) > 1] or everything
    if not matrices:
        return "the model has no weight that may be sparse. Remove `sparsity`."
    ours = (re.sub(r"(?<![^.])\d+(?=\.)", "*", one.name, count=1) for one in matrices)
    names = list(dict.fromkeys(ours))
    listed = ", ".join(map(repr, names[:MOST_NAMES_SHOWN])) + (" and more" if names[MOST_NAMES_SHOWN:] else "")
    subject = "the default filter selects" if entry.param_filter is None else "this selects"
    return f"{subject} no weight. A glob must match a whole name, and `*` crosses dots. These would match: {listed}."


def _check_shapes(entry: SparsityEntry, selected: list[Candidate], problems: Problems) -> None:
    for one in selected:
        try:
            entry.algorithm.check_shape(one.shape)
        except ArgumentError as error:
            fix = "Choose a divisor, or leave that weight out of param_filter."
            problems.error_at((*entry.path, error.argument), f"{error.problem}, the shape in {one.name}. {fix}")
            return


def _check_dense_gradients(model: nn.Module, selected: list[Candidate], problems: Problems) -> None:
    tables = {module.weight for module in model.modules() if getattr(module, "sparse", False) is True}
    for one in selected:
        if one.weight in tables:
            fix = "Build it without sparse=True, or leave it out of param_filter."
            problems.error_at(("sparsity",), f"{one.name} has sparse gradients, which cannot be masked. {fix}")
