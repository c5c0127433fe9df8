"""Loading stored weights into a run's model: added tokens grow the tables, and a head's rows follow their classes."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.conversion import Architecture, Converted
from modelzoo.common.checkpoints.resizing import Resized
from modelzoo.common.checkpoints.weights import WeightsDiffer, WeightSource, load_weights
from modelzoo.common.data.dataset import refuse_other_ids
from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.params.lora import LORA_KEY
from modelzoo.common.trainer.edits import reshaped_by_callbacks
from modelzoo.common.trainer.inheritance import Inheritance
from modelzoo.common.trainer.run_classes import RunClasses
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.console import log
from modelzoo.errors import InputError, count

Shapes = Mapping[str, tuple[int, ...]]


def report_inheritance(spec: RunSpec) -> None:
    """Say what the stored model has changed in the params, and refuse params that its weights cannot show to be wrong."""
    inheritance, schema = spec.inheritance, spec.model.config
    if inheritance is None or schema is None:
        return
    if inheritance.replaced:
        changes = ", ".join(
            f"{key} {_shown(new)} (not {_shown(old)})" for key, (old, new) in inheritance.replaced.items()
        )
        log.info("The architecture is that of %s: %s.", inheritance.stored.path, changes)
        rate_from = spec.params.problems.origin(("optimizer", "learning_rate")).source
        if inheritance.is_new_task and rate_from.endswith("tiny.yaml"):
            log.warning(
                "The learning rate is still tiny.yaml's, which suits a small model with new weights. To fine-tune, "
                "set optimizer.learning_rate, or name other --params."
            )
    is_checked = not (inheritance.continues_folder or spec.config.disable_strict_checkpoint_loading)
    if is_checked and any(f"model.{key}" in inheritance.contradicted for key in schema.fixed_on_resume):
        raise _contradiction(inheritance)
    if not spec.needs_weights:
        _warn_of_contradictions(inheritance)


def load_into(
    model: nn.Module,
    source: Checkpoint | Converted,
    write: Callable[[Tensor, Tensor], Any],
    spec: RunSpec,
    classes: RunClasses,
    *,
    is_resumed: bool,
) -> list[str]:
    """Load all that fits. A new run may have a head of its own, and a resumed one must be the same model.

    Returns the names of the weights that are new, or have other rows than the stored ones.
    """
    inheritance, architecture = spec.inheritance, spec.model.architecture
    heads = () if is_resumed else ModelOffer.of(model).head_prefixes
    resized = Resized(source)
    shapes = {name: tuple(weight.shape) for name, weight in model.state_dict().items() if isinstance(weight, Tensor)}
    if inheritance and architecture is None:
        _refuse_moved_classes(source, shapes, heads, inheritance, classes)
    if inheritance and architecture and not (is_resumed and spec.trains):
        _grow_tables(resized, shapes, architecture, inheritance)
        _fit_head(resized, shapes, spec, architecture, inheritance, classes)
        heads += architecture.class_layer if inheritance.is_new_task else ()
    fitted = resized if resized.is_changed else source
    is_strict = not spec.config.disable_strict_checkpoint_loading
    has_lora = bool(inheritance and inheritance.stored.settings.get(LORA_KEY))
    try:
        new = load_weights(model, fitted, write, strict=is_strict, heads=heads, has_lora=has_lora)
    except WeightsDiffer as error:
        if isinstance(source, Checkpoint) and reshaped_by_callbacks(source):
            raise InputError(
                f"A callback added, renamed or replaced weights of the model in {source.path}. To use them outside "
                "that training run, make the same change in model_fn."
            ) from error
        if inheritance and inheritance.contradicted and not _drops_lora(spec):
            raise _contradiction(inheritance) from error
        raise InputError(f"{error.problem} {_fix(error, is_resumed, spec.trains)}") from error
    if inheritance:
        _warn_of_contradictions(inheritance)
    return [*new, *resized.changed]


def _drops_lora(spec: RunSpec) -> bool:
    """Whether the params switch the stored adapters off. Then the better advice is to merge them."""
    return bool(spec.inheritance and spec.inheritance.gives_lora and not spec.lora)


def _warn_of_contradictions(inheritance: Inheritance) -> None:
    if inheritance.continues_folder:  # `changes.py` lists what has changed
        return
    for key, (own, stored) in inheritance.contradicted.items():
        log.warning("%s is %s, but %s was trained with %s.", key, _shown(own), inheritance.stored.path, _shown(stored))


def _fix(error: WeightsDiffer, is_resumed: bool, trains: bool) -> str:
    if error.fix:
        return error.fix
    anyhow = "To load the weights that both have, pass --disable_strict_checkpoint_loading."
    if not (is_resumed and trains):
        return anyhow
    return (
        "To start a new task from these weights, pass them as --checkpoint_path with --load_checkpoint_states model, "
        f"in a new --model_dir. {anyhow}"
    )


def _contradiction(inheritance: Inheritance) -> InputError:
    differences = inheritance.contradicted.items()
    lines = [f"{key} is {_shown(own)}, and it has {_shown(stored)}" for key, (own, stored) in differences]
    flags = " ".join(f"--set {key}={_as_argument(stored)}" for key, (_, stored) in differences)
    listing = "\n  ".join(lines)
    return InputError(
        f"The params contradict {inheritance.stored.path}:\n  {listing}\n"
        f"Leave those keys out, so that the weights decide, or pass {flags}"
    )


def _shown(value: object) -> str:
    """As a params file, and `--set`, would have it."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_shown, value))}]"
    return str(value).replace(" ", "").replace("'", "")


def _as_argument(value: object) -> str:
    text = _shown(value)
    return shlex.quote(text) if " " in text else text


def _refuse_moved_classes(
    source: WeightSource, shapes: Shapes, heads: tuple[str, ...], inheritance: Inheritance, run: RunClasses
) -> None:
    """A model that does not declare its head's rows gets them as they are, so each class must have its old id."""
    is_moved = any(row not in (None, index) for index, row in enumerate(run.rows or ()))
    head = [name for name in shapes if name.startswith(heads) and name in source.shapes]
    if is_moved and all(shapes[name] == source.shapes[name] for name in head):
        refuse_other_ids(run.classes, inheritance.stored.classes.extended(run.classes))


def _grow_tables(source: Resized, shapes: Shapes, architecture: Architecture, inheritance: Inheritance) -> None:
    added, spare_rows = 0, inheritance.stored.settings.get(architecture.spare_rows or "", 0)
    for name in source.shapes.keys() & shapes.keys():
        stored, wanted = source.shapes[name], shapes[name]
        if not name.startswith(architecture.token_tables):
            continue
        if _is_rank_first(name):
            if stored[0] == wanted[0] and stored[1] < wanted[1]:
                source.grow_columns(name, wanted[1], spare_rows)
        elif stored[1:] == wanted[1:] and stored[0] < wanted[0]:
            source.grow(name, wanted[0], spare_rows)
            added = wanted[0] - stored[0]
    if added:
        say = log.info if inheritance.is_new_task else log.warning
        say(
            "The token tables of %s grow by %s, untrained: each is the mean of the others.",
            source.path,
            count(added, "row"),
        )


def _is_rank_first(name: str) -> bool:
    """The rows of an adapter's first factor are no tokens or classes."""
    return name.endswith(".lora_A")


def _fit_head(
    source: Resized,
    shapes: Shapes,
    spec: RunSpec,
    architecture: Architecture,
    inheritance: Inheritance,
    run: RunClasses,
) -> None:
    """Keep the stored head's rows for the classes that it knows. Whatever is lost, or untrained, is said."""
    own = [name for name in shapes if name.startswith(architecture.class_layer)]
    stored = [name for name in own if name in source.shapes]
    if not (own and spec.model.config):
        return
    if not stored:
        if not spec.trains:
            log.warning("%s has no head for this task, so the results are those of an untrained one.", source.path)
        return
    settings, head = inheritance.stored.settings, inheritance.stored.classes
    if settings and architecture.class_key(settings) != architecture.class_key(spec.model.config.model_fields):
        source.leave_out(stored)
        log.warning("The head of %s is for another task, so an untrained one takes its place.", source.path)
        return
    is_same_shape = all(source.shapes[name] == shapes[name] for name in stored)
    if not inheritance.is_new_task and not is_same_shape and inheritance.contradicted:
        raise _contradiction(inheritance)
    if run.rows is None or (is_same_shape and run.rows == list(range(len(run.rows)))):
        return
    kept = [row for row in run.rows if row is not None]
    if not kept:
        source.leave_out(stored)
        log.warning(
            "The head of %s is for other classes%s than the data's (%s), so an untrained one takes its place.",
            source.path,
            f" ({head})" if head else "",
            run.classes,
        )
        return
    by_class = [name for name in stored if not _is_rank_first(name)]
    if any(shapes[name][0] < len(run.rows) or source.shapes[name][0] <= max(kept) for name in by_class):
        source.leave_out(stored)
        log.warning(
            "The head of %s or the run's has one output for two classes, so an untrained one takes its place.",
            source.path,
        )
        return
    for name in by_class:
        source.pick(name, run.rows + [None] * (shapes[name][0] - len(run.rows)))
    if new := [str(name) for name, row in zip(run.classes.names, run.rows, strict=True) if row is None]:
        log.warning("The head of %s lacks %s, so it gains an untrained row for each.", source.path, ", ".join(new))
    if lost := [str(name) for index, name in enumerate(head.names) if index not in kept]:
        key = architecture.class_key(spec.model.config.model_fields)
        log.warning("The head of %s loses %s. To keep them, set model.%s to auto.", source.path, ", ".join(lost), key)
