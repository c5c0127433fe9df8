"""The Jinja environment of chat templates: transformers' options and helpers, with limits on time and memory."""

import json
from collections.abc import Iterable, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_STEPS, STEPS_PER_MESSAGE = 200_000, 1000  # rounds of loops and calls, in one rendering
MAX_SIZE = 1 << 26  # of a text or a list that a template builds
MAX_NUMBER_BITS = 1 << 14
GENERATION_MARKS = "_generation_marks"  # a variable with the two texts to put round each {% generation %} block


class SandboxedTemplate:
    """A compiled template. It may come from a stranger, so it cannot reach Python's objects, or loop for long."""

    def __init__(self, source: str, now: datetime) -> None:
        self._environment = _MeteredSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self._environment.filters |= {"tojson": _to_json, "_metered": _metered, "_bounded": _bounded}
        self._environment.globals |= {"raise_exception": _raise_exception, "strftime_now": now.strftime}
        tree = _AddLimits().visit(self._environment.parse(source))
        self._template = self._environment.from_string(tree.set_environment(self._environment))

    def render(self, variables: Mapping[str, Any]) -> str:
        self._environment.steps_left = MAX_STEPS + STEPS_PER_MESSAGE * len(variables["messages"])
        return self._template.render(variables)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _GenerationTag(Extension):
    """`{% generation %}`, with which a template says what the assistant wrote."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked", [nodes.ContextReference()]), [], [], body, lineno=line)

    def _marked(self, context: Context, caller: Any) -> str:
        opening, closing = context.get(GENERATION_MARKS, ("", ""))
        return opening + caller() + closing


class _MeteredSandbox(ImmutableSandboxedEnvironment):
    """Counts steps, not seconds, so that a template passes or fails alike on every machine."""

    intercepted_binops = frozenset(["+", "*", "**"])
    steps_left = 0

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise jinja2.TemplateError("it takes too many steps")

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        self.spend(1)
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return _bounded(left + right)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_NUMBER_BITS:
                raise jinja2.TemplateError("it computes too large a number")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int):
                _check_size(len(items) * times)
        return super().call_binop(context, operator, left, right)

    def concat(self, parts: Iterable[str]) -> str:
        """Jinja joins the output of a template, a macro or a block with this."""
        held, size = [], 0
        for part in parts:
            held.append(part)
            size += len(part)
            _check_size(size)
        return "".join(held)


class _AddLimits(NodeTransformer):
    """The sandbox has no hook for a loop or for `~`, so a filter is put on each."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.iter = _filtered(loop.iter, "_metered")
        return loop

    def visit_Concat(self, joined: nodes.Concat) -> nodes.Node:
        self.generic_visit(joined)
        return _filtered(joined, "_bounded")


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@jinja2.pass_context
def _metered(context: Any, items: Iterable[Any]) -> list[Any]:
    rounds = list(items)
    context.environment.spend(len(rounds))
    return rounds


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise jinja2.TemplateError(f"it builds a text or a list longer than {MAX_SIZE:,}")
