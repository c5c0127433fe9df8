"""YAML as people type it. PyYAML parses; the scalars are read here, since YAML 1.1 misreads `1e-4`, `010` and `1:30`."""

import re
from pathlib import Path
from typing import Any

import yaml

from modelzoo.common.params.problems import Key, Origin, Problems, origin_of, written
from modelzoo.common.text_files import TextFile
from modelzoo.errors import InputError

MAX_CHARS, MAX_DEPTH, MAX_VALUES = 1_000_000, 32, 100_000

_WORDS = dict.fromkeys(("", "~", "null", "none")) | dict.fromkeys(("true", "yes", "on"), True)
_WORDS |= dict.fromkeys(("false", "no", "off"), False)
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}(_[0-9]+){0,10})")
_FLOAT = re.compile(r"[-+]?([0-9]+(_[0-9]+)*\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_INVISIBLE = re.compile("[\u00a0\u2000-\u200f\u202f\u2060\u3000\ufeff]")
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


class _Composer(yaml.BaseLoader):
    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return None  # so that a tag on a node is one that the user wrote

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"it nests deeper than the limit of {MAX_DEPTH}", problem_mark=self.get_mark()
            )
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # the scanner runs ahead of the composer
            raise yaml.MarkedYAMLError(
                problem=f"it nests deeper than the limit of {MAX_DEPTH}", problem_mark=self.get_mark()
            )
        super().fetch_flow_collection_start(token_class)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """PyYAML quotes only what YAML 1.1 would misread. Quote also what we would, such as `1e-4` and `none`."""
        is_plain = _typed(text) is text and text.isascii()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(data: Any) -> str:
    """YAML that `parse`, and any other reader, reads back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_file(path: Path, problems: Problems) -> dict[str, Any]:
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no params file {path.absolute()}. Check the path.")
    problems.origins[()] = Origin(str(path))
    data = parse(TextFile(path).text(MAX_CHARS), str(path), problems)
    if data is None:
        raise InputError(
            f"{path} is empty. A params file needs a `trainer` section, or `model`, `optimizer` and so on."
        )
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a params file: expected `key: value` lines, with a space after each colon.")
    return data


def parse(text: str, name: str, problems: Problems, *, numbered: bool = True) -> Any:
    reader = _Reader(text, name, problems, numbered)
    try:
        roots = list(yaml.compose_all(text, _Composer))
    except yaml.MarkedYAMLError as error:
        raise InputError(reader.explain(error)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise InputError(
            f"{reader.where(line)}: character U+{error.character:04X} is not allowed. Delete it."
        ) from error
    roots = [root for root in roots if root.value != ""]
    if len(roots) > 1:
        raise InputError(f"{reader.where(roots[1].start_mark.line)}: a second document starts here. Remove the `---`.")
    return reader.value(roots[0], 0) if roots else None


def _typed(text: str) -> Any:
    """What an unquoted scalar stands for."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        number = float(text)
        return int(number) if "." not in text and number.is_integer() and abs(number) < 2**53 else number
    return float(text.replace(".", "")) if text.lower().lstrip("+-") in (".inf", ".nan") else text


class _Reader:
    def __init__(self, text: str, name: str, problems: Problems, numbered: bool) -> None:
        self.text, self.name, self.problems, self.numbered = text, name, problems, numbered
        self.values = 0

    def where(self, line: int) -> Origin:
        return Origin(self.name, line + 1 if self.numbered else 0)

    def explain(self, error: yaml.MarkedYAMLError) -> str:
        lines = self.text.split("\n")
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        nearby = [line for line in (*marks, marks[0] - 1) if 0 <= line < len(lines)]
        for pattern, cause in (
            (r"^[^#]*\t", "a tab is used here, and YAML allows only spaces. Replace the tabs with spaces."),
            (r"^[^#]*" + _INVISIBLE.pattern, "a no-break or invisible space is used here. Type ordinary spaces."),
            (r"^\s*[\w.]+:[^\s/\\]", "the colon needs a space after it."),
            (r"^\s*[\w.]+\s*=", "write `key: value`, not `key = value`."),
            (r'"[^"]*\\', "a backslash in double quotes starts an escape. Use single quotes or forward slashes."),
        ):
            for line in nearby:
                if re.search(pattern, lines[line]):
                    return f"{self.where(line)}: {cause}"
        context = f" ({error.context} from line {marks[-1] + 1})" if error.context and error.context_mark else ""
        return f"{self.where(marks[0])}: {error.problem}{context}. Check the indentation, colons, quotes and brackets."

    def refuse(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self.where(node.start_mark.line)}: {message}")

    def value(self, node: yaml.Node, depth: int) -> Any:
        """An alias becomes a copy, so that changing one use leaves the others alone."""
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise self.refuse(
                node, f"its aliases expand past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels."
            )
        if node.tag and node.tag not in _STANDARD_TAGS:
            raise self.refuse(node, f"the tag {node.tag} is not supported: params are plain data. Remove it.")
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        return self.scalar(node)

    def scalar(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if node.style == '"' and re.match(r'"(\w:|\.+)\\[^\\]', self.text[node.start_mark.index :][:8]):
            raise self.refuse(
                node, "a backslash in double quotes starts an escape. Use single quotes or forward slashes."
            )
        if (node.style and not node.tag) or (node.tag or "").endswith(":str"):
            return text
        if text[:1] in tuple("\u201c\u201d\u2018\u2019\u201e"):
            raise self.refuse(node, f"{text} has curly quotes, which YAML keeps as text. Type straight quotes.")
        if _INVISIBLE.match(text) or _INVISIBLE.match(text[-1:]):
            raise self.refuse(node, "a no-break or invisible space is used here. Type ordinary spaces.")
        return _typed(text)

    def mapping(self, node: yaml.MappingNode, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        inherited: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.refuse(key_node, "a key must be a plain name.")
            name, value = self.scalar(key_node), self.value(value_node, depth + 1)
            if name == "<<":
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise self.refuse(key_node, "`<<` merges mappings only.")
                    inherited = parent | inherited
                continue
            numeric = isinstance(name, int) and not isinstance(name, bool)
            key = name if numeric else Key.at(key_node.value, self.where(key_node.start_mark.line))
            if key in own:
                self.duplicate(key, own, value)
            own.setdefault(key, value)
        return own | {key: value for key, value in inherited.items() if key not in own}

    def duplicate(self, key: Any, mapping: dict[Any, Any], value: Any) -> None:
        first = origin_of(written(mapping, key)).line
        if mapping[key] == value:
            self.problems.warnings.append(f"{origin_of(key)}: `{key}` repeats line {first}, with the same value.")
        else:
            self.problems.error(key, f"`{key}` is also on line {first}, with another value. Keep one of the two.")
