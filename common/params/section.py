"""Typed sections: declare a model's or loader's keys once, and every mistake in them is refused with its line."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from modelzoo.common.params.load import as_params
from modelzoo.common.params.problems import KeyPath, Problems
from modelzoo.common.params.view import Params, Tracked, own_keys, plain
from modelzoo.errors import ArgumentError, nearest, suggest

Positive = Annotated[int, Field(gt=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Rate = Annotated[float, Field(ge=0)]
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
            _report(error, list(cls.model_fields), path, problems)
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


def _report(error: ValidationError, keys: list[str], path: KeyPath, problems: Problems) -> None:
    """Turn pydantic's findings into one problem for each key."""
    details = error.errors()
    unknown = [str(item["loc"][0]) for item in details if item["type"] == "extra_forbidden"]
    misspelt = {nearest(key, keys) for key in unknown}
    wrong_values: dict[str, list[ErrorDetails]] = {}  # a union fails once for each alternative
    for item in details:
        cause = item.get("ctx", {}).get("error")
        blamed = cause.key if isinstance(cause, Invalid) else ""
        key = str(item["loc"][0]) if item["loc"] else blamed
        where = (*path, key) if key else path
        if item["type"] == "extra_forbidden":
            can_suggest = nearest(key, keys) or len(keys) <= MOST_KEYS_LISTED
            hint = suggest(key, keys) if can_suggest else "Remove it, or see docs/params.md."
            problems.error_at(where, f"unknown key. {hint}")
        elif item["type"] == "missing" and len(item["loc"]) == 1:
            if key not in misspelt:
                problems.error_at(where, "this key is required. Add it.")
        elif item["type"] == "value_error":
            problems.error_at(where, cause.problem if isinstance(cause, ArgumentError) else str(cause))
        else:
            wrong_values.setdefault(key, []).append(item)
    for key, items in wrong_values.items():
        expected = " or ".join(dict.fromkeys(map(_expectation, items)))
        got = "nothing" if items[0]["input"] is None else repr(items[0]["input"])[:80]
        problems.error_at((*path, key), f"expected {expected}, got {got}.")


def _expectation(item: ErrorDetails) -> str:
    """From pydantic's "Input should be a valid integer, unable to parse…" to "an integer"."""
    text = item["msg"].split(", unable")[0].removeprefix("Input should be ")
    return text.replace("a valid integer", "an integer").replace("a valid ", "a ")
