"""The dict that a user's model and loaders receive."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from modelzoo.common.params.legacy_dialect import NO_EFFECT, SECTIONS
from modelzoo.common.params.problems import Problem, Problems
from modelzoo.errors import InputError, nearest

# Keys that sit in a user's sections and that the harness itself acts on.
HARNESS_KEYS = {"model": ("name", "mixed_precision", "fp16_type", "lora_params")} | {
    name: ("micro_batch_size",) for name in SECTIONS if name.endswith("_input")
}


def own_keys(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """A section without the keys that the harness has dealt with."""
    taken = (*HARNESS_KEYS.get(name, ()), *NO_EFFECT.get(name, "").split())
    return {key: value for key, value in plain(section).items() if key not in taken}


def plain(value: Any) -> Any:
    """A deep copy in ordinary dicts and lists, which does not count as reading."""
    if isinstance(value, Mapping):
        items = dict.items(value) if isinstance(value, dict) else value.items()
        return {key: plain(item) for key, item in items}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


class MissingKey(InputError, KeyError):
    """The user's code reads a key that the params lack."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class Tracked(dict[str, Any]):
    """A section that notes which keys were asked for, so that none is ignored in silence."""

    def __init__(self, content: Mapping[str, Any], name: str, problems: Problems) -> None:
        super().__init__(content)
        self.name, self.problems = name, problems
        self.asked: set[str] = set()

    def mark_all_read(self) -> None:
        self.asked |= dict.keys(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.mark_all_read()  # reads of a copy cannot be seen
        return dict, (plain(self),)

    def __missing__(self, key: str) -> Any:
        match = nearest(str(key), [str(name) for name in dict.keys(self) - self.asked])
        origin = self.problems.origin((self.name, match or key))
        hint = f"There is a `{match}`: is that a misspelling?" if match else "Add it."
        raise MissingKey(Problem(f"the code reads {self.name}.{key}, which is not set. {hint}", origin))

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self:
            self.asked.add(key)
        super().__setitem__(key, value)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.asked.add(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().setdefault(key, default)

    def __iter__(self) -> Iterator[str]:
        self.mark_all_read()
        return super().__iter__()

    def items(self) -> Any:
        self.mark_all_read()
        return super().items()

    def check_unread(self) -> list[str]:
        """The keys nobody read. One that nearly matches a key the code looked for in vain is a mistake."""
        unread = [str(key) for key in own_keys(self.name, self) if key not in self.asked]
        missed = [str(key) for key in self.asked if key not in self]
        for key in unread:
            for match in difflib.get_close_matches(key, missed, n=1, cutoff=0.85):
                self.problems.error_at((self.name, key), f"nothing reads this key. Did you mean '{match}'?")
        return [f"{self.name}.{key}" for key in unread]


class Resolved:
    """The typed sections made so far. Each is found by its content, so one that a user's code edits is read afresh."""

    def __init__(self) -> None:
        self._entries: list[tuple[tuple[type, str, Any], object]] = []

    def add(self, schema: type, name: str, section: Mapping[str, Any], typed: object) -> None:
        self._entries.append(((schema, name, plain(section)), typed))

    def find(self, schema: type, name: str, section: Mapping[str, Any]) -> object | None:
        wanted = (schema, name, plain(section))
        return next((typed for key, typed in self._entries if key == wanted), None)


class Params(dict[str, Any]):
    """The sections by their short names. A callable may also read its own section's keys directly."""

    def __init__(
        self, sections: Mapping[str, Any] = {}, problems: Problems | None = None, own: str | None = None
    ) -> None:
        super().__init__(sections)
        self.problems = problems or Problems()
        self.own = own
        self.resolved = Resolved()

    def for_section(self, name: str, section: Mapping[str, Any] | None = None) -> "Params":
        """The view for the callable that reads `name`. `section` picks one of several evaluation sets."""
        view = Params({**self, name: self.get(name, {}) if section is None else section}, self.problems, name)
        view.resolved = self.resolved
        return view

    @property
    def trains(self) -> bool:
        """Whether the run reads the training data, as it does by default."""
        return self._run_setting("mode") not in ("eval", "eval_all", "predict")

    @property
    def predicts(self) -> bool:
        return self._run_setting("mode") == "predict"

    @property
    def compiles_only(self) -> bool:
        return bool(self._run_setting("compile_only") or self._run_setting("validate_only"))

    def _run_setting(self, key: str) -> object:
        return self.get("runconfig", {}).get(key)

    def _holder(self, key: str) -> dict[str, Any] | None:
        return None if self.own is None or key in SECTIONS else super().__getitem__(self.own)

    def __missing__(self, key: str) -> Any:
        if (holder := self._holder(key)) is None:
            raise MissingKey(f"The code reads the section `{key}`, which the params lack. Add it.")
        return holder[key]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or key in (self._holder(key) or ())

    def __setitem__(self, key: str, value: Any) -> None:
        holder = self._holder(key)
        super().__setitem__(key, value) if holder is None else holder.__setitem__(key, value)

    def get(self, key: str, default: Any = None) -> Any:
        holder = self._holder(key)
        return super().get(key, default) if holder is None else holder.get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        holder = self._holder(key)
        return super().pop(key, *default) if holder is None else holder.pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        holder = self._holder(key)
        return super().setdefault(key, default) if holder is None else holder.setdefault(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return Params, (dict(self), None, self.own)
