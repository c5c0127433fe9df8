"""Typed sections: declare a model's or loader's keys once, and every mistake in them is refused with its line."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from modelzoo.common.params import vendor_keys
from modelzoo.common.params.legacy_dialect import DATA_SECTIONS
from modelzoo.common.params.limits import LIMITS
from modelzoo.common.params.load import as_params
from modelzoo.common.params.problems import KeyPath, Problems
from modelzoo.common.params.view import HARNESS_KEYS, Params, Tracked, own_keys, plain
from modelzoo.errors import ArgumentError, nearest, suggest

Positive = Annotated[int, Field(gt=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Rate = Annotated[float, Field(ge=0)]
Above0 = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, le=1)]

# A positive number, or `auto` for one that `Section.complete` takes from the data. Where other mistakes keep the data
# from being read, 1 stands in, so that the rest of the section is still checked.
Auto = Annotated[Positive, BeforeValidator(lambda value: 1 if value == "auto" else value)]

MOST_KEYS_LISTED = 15  # in the hint for an unknown key

Function = TypeVar("Function", bound=Callable[..., Any])


class Invalid(ValueError):
    """Raised in a validator to blame one key of the section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class OldSwitch(NamedTuple):
    """An older release's switch, which at the setting `when` means that today's `key` has `value`."""

    when: bool
    key: str
    value: object


def _mentions(annotation: Any, kinds: tuple[Any, ...]) -> bool:
    return (
        annotation in kinds or type(annotation) in kinds or any(_mentions(part, kinds) for part in get_args(annotation))
    )


class Section(BaseModel):
    """The keys of one section of the params, as a frozen pydantic model. A field's docstring is its documentation.

    `read` gives the typed section. The first call fills in what follows from the data and validates the result; the
    params remember it, so the model and the loaders all get that same object.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    no_effect: ClassVar[tuple[str, ...]] = ()  # keys that are accepted and reported
    auto_by_default: ClassVar[tuple[str, ...]] = ()  # keys that come from the data when they are left out
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()  # keys that reshape the model without reshaping a tensor
    old_spellings: ClassVar[Mapping[str, OldSwitch]] = {}  # translated before validation, so no model sees them

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and not _mentions(cls.model_fields[str(info.field_name)].annotation, (bool, Any)):
            raise ValueError(f"this is not a switch, so it cannot be {str(value).lower()}.")
        return value

    @field_validator("*")
    @classmethod
    def _within_limit(cls, value: Any, info: ValidationInfo) -> Any:
        limit = LIMITS.get(str(info.field_name))
        if limit and isinstance(value, int) and value > limit:
            raise ValueError(f"expected at most {limit:,}, got {value:,}.")
        return value

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        """Fill in keys of `section` that follow from other sections or from the data. The result is saved."""

    def example_batch(self, params: Params) -> Any:
        """For a data section: a batch of the right shapes, for compiling without the data."""
        return None

    @classmethod
    def read(cls, params: "Mapping[str, Any] | Section", name: str) -> Self:
        """The section `name` of params in any dialect.

        A mapping without sections is taken as the section itself, and a typed section is returned as it is.
        """
        if isinstance(params, cls):
            return params
        if isinstance(params, Section):
            raise TypeError(f"Expected params or a {cls.__name__}, got a {type(params).__name__}.")
        params = as_params(params, name)
        typed = cls.resolve(params, name)
        params.problems.raise_errors()
        assert typed is not None
        if isinstance(section := params[name], Tracked):
            section.mark_all_read()
        return typed

    @classmethod
    def resolve(cls, params: Params, name: str) -> Self | None:
        """Complete the section and validate it, once. Gives None if it has mistakes, which join `params.problems`."""
        section, problems = params[name], params.problems
        if isinstance(known := params.resolved.find(cls, name, section), cls):
            return known
        try:
            if not problems.errors:  # no data is read or prepared for params that will be refused anyway
                cls.complete(section, params, name)
        except Exception:
            # A mistake in the section may be why it could not be completed, and is the better thing to report.
            cls.check(section, (name,), problems)
            if problems.errors:
                return None
            raise
        typed = cls.check(section, (name,), problems)
        if typed is not None:
            params.resolved.add(cls, name, section, typed)
        return typed

    @classmethod
    def check(cls, section: Mapping[str, Any], path: KeyPath, problems: Problems) -> Self | None:
        """The typed section as it stands, or None with its mistakes added to `problems`."""
        others = own_keys(str(path[0]), section) if len(path) == 1 else section
        given = {key: value for key, value in plain(section).items() if key in cls.model_fields or key in others}
        for key in cls.no_effect:
            if key in given:
                problems.no_effect.append(f"{path[0]}.{key}")
                del given[key]
        cls._respell(given, path, problems)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            _report(error, cls, path, problems)
            return None

    @classmethod
    def _respell(cls, given: dict[str, Any], path: KeyPath, problems: Problems) -> None:
        for old, switch in cls.old_spellings.items():
            if old not in given:
                continue
            setting = given.pop(old)
            if setting not in (True, False):
                problems.error_at((*path, old), f"expected true or false, got {setting!r}.")
            elif setting == switch.when:
                given[switch.key] = switch.value


def reads(schema: type[Section]) -> Callable[[Function], Function]:
    """Mark a model or loader function with its section's type, so that the harness checks it before any work."""

    def mark(function: Function) -> Function:
        function.params_schema = schema  # type: ignore[attr-defined]
        return function

    return mark


def _report(error: ValidationError, schema: type[Section], path: KeyPath, problems: Problems) -> None:
    """Turn pydantic's findings into one problem for each key."""
    details = error.errors()
    hints = {
        item["loc"]: _unknown_key(str(item["loc"][-1]), _keys_at(schema, item["loc"][:-1]), (*path, *item["loc"][:-1]))
        for item in details
        if item["type"] == "extra_forbidden"
    }
    wrong_values: dict[str, list[ErrorDetails]] = {}  # a union fails once for each alternative
    for item in details:
        cause, location = item.get("ctx", {}).get("error"), item["loc"]
        blamed = cause.key if isinstance(cause, Invalid) else ""
        key = str(location[0]) if location else blamed
        where = (*path, key) if key else path
        if item["type"] == "extra_forbidden":
            problems.error_at((*path, *location), hints[location])
        elif item["type"] == "missing" and isinstance(location[-1], str):
            if not any(f"'{location[-1]}'" in hint for hint in hints.values()):  # then renaming mends both
                problems.error_at((*path, *location), "this key is required. Add it.")
        elif item["type"] == "value_error":
            problems.error_at(where, cause.problem if isinstance(cause, ArgumentError) else str(cause))
        elif off := _only_setting(schema, key):
            problems.error_at(where, f"this is not supported. To run without its effect, set it to {off}.")
        else:
            wrong_values.setdefault(key, []).append(item)
    for key, items in wrong_values.items():
        expected = " or ".join(dict.fromkeys(map(_expectation, items)))
        got = "nothing" if items[0]["input"] is None else repr(items[0]["input"])[:80]
        problems.error_at((*path, key), f"expected {expected}, got {got}.")


def _unknown_key(key: str, keys: list[str], path: KeyPath) -> str:
    """A key that is valid upstream, or in another section, is no typo, however like one of `keys` it looks."""
    section = "train_input" if path[0] in DATA_SECTIONS else str(path[0])
    if len(path) == 1:
        keys = [*keys, *HARNESS_KEYS.get(section, ())]
    elif path[1] in ("learning_rate", "tagged_schedulers"):
        section = "schedule"
    else:
        section = ""
    if refusal := vendor_keys.unsupported(key, section, keys):
        return refusal
    if section in vendor_keys.KEYS and (home := vendor_keys.home_of(key)):
        return f"this key is not supported in this place. It belongs under `{home}`."
    can_suggest = nearest(key, keys) or len(keys) <= MOST_KEYS_LISTED
    return "unknown key. " + (suggest(key, keys) if can_suggest else "Remove it, or see docs/params.md.")


def _keys_at(schema: type[BaseModel], location: KeyPath) -> list[str]:
    """The keys of the section, or of one that is nested in it, such as an entry of a list."""
    for name in location:
        if name in schema.model_fields:
            schema = _nested_schema(schema.model_fields[str(name)].annotation) or schema
    return list(schema.model_fields)


def _nested_schema(annotation: Any) -> type[BaseModel] | None:
    if not get_args(annotation):
        return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
    return next(filter(None, map(_nested_schema, get_args(annotation))), None)


def _only_setting(schema: type[Section], key: str) -> str | None:
    """A key is declared as `None` or `Literal[False]` when a file may have it, but only switched off."""
    if key not in schema.model_fields:
        return None
    annotation = schema.model_fields[key].annotation
    if annotation in (None, type(None)):
        return "null"
    return "false" if annotation == Literal[False] else None


def _expectation(item: ErrorDetails) -> str:
    """From pydantic's "Input should be a valid integer, unable to parse…" to "an integer"."""
    text = item["msg"].split(", unable")[0].removeprefix("Input should be ")
    return text.replace("a valid integer", "an integer").replace("a valid ", "a ")
