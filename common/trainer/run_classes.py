"""A run's classes: the stored head's and the data's, matched by name."""

from dataclasses import dataclass
from itertools import product

from modelzoo.common.data.classes import LABELS, Classes
from modelzoo.common.trainer.inputs import Inputs
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.console import log
from modelzoo.errors import InputError


@dataclass(frozen=True)
class RunClasses:
    """What each output of the run's model means, and which row of the stored head it starts from."""

    classes: Classes
    # In a new run from a trained head: each class's row in it, or None for one that starts untrained.
    rows: list[int | None] | None = None


def match_classes(spec: RunSpec, inputs: Inputs) -> RunClasses:
    """Settle the run's classes, and have every data set give its labels as their ids."""
    key, size = _class_count(spec)
    head = _stored_head(spec, key)
    if spec.mode == "predict":  # the data's labels, if it has any, are not read
        return RunClasses(head or inputs.info.classes)

    training = inputs.training.offer.info.classes if inputs.training else Classes()
    is_new_task = spec.inheritance is not None and spec.inheritance.is_new_task
    classes, rows = head, None
    if head and is_new_task and training:
        classes, rows = head.for_new_task(training, size or len(training))
    elif is_new_task and size not in (None, len(head)):  # the data names no classes, and the head does not fit
        classes = Classes()
    keeps_head = bool(head) and (rows is None or any(row is not None for row in rows))
    is_head_final = bool(head) and not is_new_task
    room = size or (len(head) if is_head_final else None)

    for own in dict.fromkeys(one.offer.info.classes for one in inputs):
        known, classes = classes, classes.extended(own)
        if room and len(classes) > room:
            raise _no_class(own, known, f"model.{key}", room, is_head_final)
    folders = list(dict.fromkeys(own for one in inputs for own in one.offer.own_classes))
    _warn_of_positions([head, *folders] if keeps_head else folders, head)
    for one in inputs:
        one.offer.match_classes(classes)
    return RunClasses(classes, rows)


def _class_count(spec: RunSpec) -> tuple[str | None, int | None]:
    """The key that says how many classes the model has, and its value, if the model declares one."""
    schema, architecture = spec.model.config, spec.model.architecture
    key = architecture.class_key(schema.model_fields) if schema and architecture else None
    return key, getattr(schema.read(spec.params, "model"), key) if schema and key else None


def _stored_head(spec: RunSpec, key: str | None) -> Classes:
    """The classes of the stored head, if it is one for this model's task."""
    if spec.inheritance is None:
        return Classes()
    stored, architecture = spec.inheritance.stored, spec.model.architecture
    if architecture is None or not stored.settings:
        return stored.classes
    if key is None or key != architecture.class_key(stored.settings):
        return Classes()
    return stored.head_classes(stored.settings[key])


def _warn_of_positions(lists: list[Classes], head: Classes) -> None:
    """Say where bare numbers have been given names by their order alone."""
    for bare, named in product(lists, repeat=2):
        if not (bare and bare.are_bare) or named.are_bare or not bare.meet_by_position(named):
            continue
        if named.asset != LABELS:
            if len(named) == 2 and named.names[0] == 0:  # black and one colour can only be 0 and 1
                continue
            fix = "preprocess the coloured masks again with --mask_colours in the order of the numbers"
        elif bare is head:
            fix = "preprocess again with --labels in the model's order"
        else:
            fix = "preprocess again with --labels, which names the data's numbers in order"
        log.warning(
            "%s only numbers its classes, so 0, 1 and so on are taken to be %s, as in %s. If they are not, %s.",
            bare.source,
            named,
            named.source,
            fix,
        )
        return


def _no_class(data: Classes, known: Classes, key: str, size: int, is_head_final: bool) -> InputError:
    """The error for data whose classes, with those `known` before it, are more than the model has."""
    needed, unknown = len(known.extended(data)), data.unknown_to(known)
    if not known or not unknown:
        return InputError(
            f"{key} is {size}, but {(known or data).source} has {needed} {data.noun}s. Set it to that number."
        )
    problem = f"{data.source} has the {data.noun} {unknown[0]!r}, and {known.source} has no such class ({known})."
    if known.are_bare and data.asset != LABELS:
        problem += " If the masks' palette only illustrates class ids, preprocess them with --masks_hold ids."
    if is_head_final:
        fix = "To learn it, start a new run from these weights with --load_checkpoint_states model"
        return InputError(f"{problem} Rename it in the data, if it is one of those. {fix}, in another --model_dir.")
    return InputError(f"{problem} Rename it in the data, or to give it a class of its own, set {key} to {needed}.")
