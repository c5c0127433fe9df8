"""Typed sections: declare a model's or loader's keys once, and every mistake in them is refused with its line."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from modelzoo.common.params.load import as_params
from modelzoo.common.params.problems import KeyPath, Problems
from modelzoo.common.params.view import Params, own_keys, plain
from modelzoo.errors import nearest, suggest

Positive = Annotated[int, Field(gt=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Rate = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]

# A positive number, or `auto` for one that `Section.complete` takes from the data.
Auto = Annotated[Positive, BeforeValidator(lambda value: 1 if value == "auto" else value)]

Reader = TypeVar("Reader", bound=Callable[..., Any])


class Invalid(ValueError):
    """Raised in a validator to blame one key of the section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _mentions(annotation: Any, kinds: tuple[Any, ...]) -> bool:
    return annotation in kinds or any(_mentions(part, kinds) for part in get_args(annotation))


class Section(BaseModel):
    """A field's docstring is its documentation."""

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

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and not _mentions(cls.model_fields[str(info.field_name)].annotation, (bool, Any)):
            raise ValueError(f"this is not a switch, so it cannot be {str(value).lower()}.")
        return value

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        """Fill in keys of `section` that follow from other sections or from the data. The result is saved."""

    @classmethod
    def check(cls, section: Mapping[str, Any], path: KeyPath, problems: Problems) -> Self | None:
        """The typed section, or None with its mistakes added to `problems`."""
        others = own_keys(str(path[0]), section) if len(path) == 1 else section
        given = {key: value for key, value in plain(section).items() if key in cls.model_fields or key in others}
        problems.no_effect += [f"{path[0]}.{key}" for key in cls.no_effect if key in given]
        try:
            return cls.model_validate({key: value for key, value in given.items() if key not in cls.no_effect})
        except ValidationError as error:
            report(error, list(cls.model_fields), path, problems)
            return None

    @classmethod
    def read(cls, params: Mapping[str, Any], name: str) -> Self:
        """The section `name` of params in any dialect. A mapping without sections is taken as the section itself."""
        params = as_params(params, name)
        section = params[name]
        if cls.check(section, (name,), params.problems) is not None:
            cls.complete(section, params, name)
        typed = cls.check(section, (name,), params.problems)
        params.problems.raise_errors()
        assert typed is not None
        getattr(section, "asked", set()).update(section)
        return typed


def reads(schema: type[Section]) -> Callable[[Reader], Reader]:
    """Mark a model or loader function with its section's type, so that the harness checks it before any work."""

    def mark(reader: Reader) -> Reader:
        reader.params_schema = schema  # type: ignore[attr-defined]
        return reader

    return mark


def schema_of(reader: Any) -> type[Section] | None:
    # Not inherited: a subclass may well have keys of its own.
    return getattr(reader, "__dict__", {}).get("params_schema")


def report(error: ValidationError, keys: list[str], path: KeyPath, problems: Problems) -> None:
    details = error.errors()
    unknown = [str(item["loc"][0]) for item in details if item["type"] == "extra_forbidden"]
    misspelt = {nearest(key, keys) for key in unknown}
    expected: dict[str, list[Any]] = {}
    for item in details:
        cause = item.get("ctx", {}).get("error")
        key = str(item["loc"][0]) if item["loc"] else getattr(cause, "key", "")
        where = (*path, key) if key else path
        if item["type"] == "extra_forbidden":
            hint = suggest(key, keys) if nearest(key, keys) or len(keys) < 16 else "Remove it, or see docs/params.md."
            problems.error_at(where, f"unknown key. {hint}")
        elif item["type"] == "missing" and len(item["loc"]) == 1:
            if key not in misspelt:
                problems.error_at(where, "this key is required. Add it.")
        elif item["type"] == "value_error":
            problems.error_at(where, str(cause))
        else:
            expected.setdefault(key, []).append(item)
    for key, items in expected.items():  # a union fails once for each alternative
        wants = dict.fromkeys(item["msg"].split(", unable")[0].removeprefix("Input should be ") for item in items)
        got = "nothing" if items[0]["input"] is None else repr(items[0]["input"])[:80]
        problems.error_at(
            (*path, key),
            f"expected {' or '.join(wants).replace('a valid ', 'a ').replace('a integer', 'an integer')}, got {got}.",
        )
