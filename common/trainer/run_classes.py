"""A run's classes: the stored head's and the data's, matched by name."""

from dataclasses import dataclass

from modelzoo.common.data.classes import Classes
from modelzoo.common.trainer.inheritance import head_classes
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
    elif is_new_task and size not in (None, len(head)):
        classes = Classes()
    keeps_head = bool(head) and (rows is None or any(row is not None for row in rows))

    for one in inputs:
        own = one.offer.info.classes
        if keeps_head and own.meet_by_position(head) and not (own.are_bare and head.are_bare):
            _warn_of_position(own, head)
        known, classes = classes, classes.extended(own)
        if len(classes) > (size or len(classes)) or (
            head and not is_new_task and not size and len(classes) > len(head)
        ):
            trained_already = bool(head) and not is_new_task
            raise _no_class(own, known, f"model.{key}", size, len(classes), trained_already)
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
    return (
        head_classes(stored, stored.settings[key])
        if key and key == architecture.class_key(stored.settings)
        else Classes()
    )


def _warn_of_position(data: Classes, head: Classes) -> None:
    bare, named = (data, head) if data.are_bare else (head, data)
    fix = (
        f"write the data's {data.noun}s as the model's"
        if data.are_bare
        else "preprocess again with --labels in the model's order"
        if data.noun == "label"
        else "paint the masks with the model's ids"
    )
    log.warning(
        "%s only numbers its classes, so 0, 1 and so on are taken to be %s, as in %s. If they are not, %s.",
        bare.source,
        named,
        named.source,
        fix,
    )


def _no_class(data: Classes, known: Classes, key: str, size: int | None, needed: int, trained: bool) -> InputError:
    if not known:
        return InputError(f"{key} is {size}, but {data.source} has {needed} {data.noun}s. Set it to that number.")
    unknown = data.unknown_to(known)
    if not unknown:  # the model is too small for the classes that it had already
        return InputError(f"{key} is {size}, but {known.source} has {needed} {data.noun}s. Set it to that number.")
    problem = f"{data.source} has the {data.noun} {unknown[0]!r}, and {known.source} has no such class ({known})."
    if trained:
        fix = "To learn it, start a new run from these weights with --load_checkpoint_states model"
        return InputError(f"{problem} Rename it in the data, if it is one of those. {fix}, in another --model_dir.")
    return InputError(f"{problem} Rename it in the data, or to give it a class of its own, set {key} to {needed}.")
