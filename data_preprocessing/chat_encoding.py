"""A conversation's token ids, and which of them the assistant wrote."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from modelzoo.common.data.chat_sandbox import GENERATION_MARKS
from modelzoo.common.data.chat_template import ChatError, ChatTemplate, Message, any_of
from modelzoo.data_preprocessing.reading.chats import Chat
from modelzoo.data_preprocessing.reading.fields import is_identifier

TYPED_SPECIAL = "chats with a typed special token"
TYPED_MARKER = "chats with a typed end-of-turn marker"
LEFT_OUT = "dropped/turns that the chat template leaves out"
_FIELDS_LEFT_OUT = "dropped/turns' other fields that the chat template leaves out"

_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_PRIVATE_USE = range(0xF0000, 0x10FFFE)

TextSpan = tuple[int, int]
Token = tuple[int, TextSpan]


class Rendered(NamedTuple):
    text: str
    tokens: list[Token]


class ChatEncoder:
    """Tokenizes a rendered conversation whole, as transformers does, and finds the replies in it by their offsets."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        unknown = self.tokenizer.roles.get("unk")
        self._special = any_of(list(self.tokenizer.special.values()))
        self._marker_ids = {i for i in self.tokenizer.special if i != unknown or i == self.tokenizer.roles.get("eos")}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_parsing", "_literal")}

    @cached_property
    def _parsing(self) -> tokenizers.Tokenizer:
        """Reads a special token's text as that token."""
        return _with_exact_offsets(self.tokenizer.definition)

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """Reads it as text."""
        backend = _with_exact_offsets(self.tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        return backend

    def encode(self, chat: Chat, counts: Counter[str]) -> Rendered:
        """Special tokens that the template writes are tokens. Those typed in the chat stay text, as in other tasks."""
        text = self._render(chat)
        self._check_nothing_is_lost(chat, text, counts)
        tokens = _tokens(self._parsing, text, 0, len(text))
        marker = self.template.frame.marker
        if marker and not self._special.search(marker) and any(marker in typed for typed in _texts_in(chat)):
            counts[TYPED_MARKER] += 1
        if not self.tokenizer.parse_special and any(map(self._special.search, _texts_in(chat))):
            counts[TYPED_SPECIAL] += 1
            tokens = self._with_typed_as_text(chat, text, tokens)
        return Rendered(text, tokens)

    def loss_mask(self, chat: Chat, rendered: Rendered) -> np.ndarray:
        """For each token, whether it has a part of a reply or of the marker that ends one."""
        starts, ends = np.array([span for _, span in rendered.tokens], np.int64).reshape(-1, 2).T
        mask = np.zeros(len(starts), bool)
        for start, end in self._replies(chat, rendered.text):
            mask |= (starts < end) & (ends > start)
        if not mask[1:].any():
            raise ChatError("no token of the conversation is in the loss. Give it a reply of the assistant's.")
        return mask

    def _render(self, chat: Chat, **variables: Any) -> str:
        return self.template.render(chat.messages, tools=chat.tools, **variables)

    def _check_nothing_is_lost(self, chat: Chat, text: str, counts: Counter[str]) -> None:
        calls_tools = any(message.get("tool_calls") for message in chat.messages)
        for key, is_given in (("tools", chat.tools), ("tool_calls", calls_tools)):
            if is_given and key not in self.template.source:
                raise ChatError(f"the chat template does not write {key!r}. Give one that does with --chat_template.")
        for index, message in enumerate(chat.messages):
            if message.get("content", "").strip() not in text and not self._span_of_turn(chat, index, text):
                counts[LEFT_OUT] += 1
            others = (
                value for key, value in message.items() if key not in ("role", "content") and not is_identifier(key)
            )
            if any(isinstance(value, str) and value.strip() not in text for value in others):
                counts[_FIELDS_LEFT_OUT] += 1

    def _replies(self, chat: Chat, text: str) -> Iterator[TextSpan]:
        """Each reply with its marker. A template's own {% generation %} blocks say where, unless a turn has weight 0."""
        frame = self.template.frame
        weights = {i: turn.get("weight", 1) for i, turn in enumerate(chat.messages) if turn["role"] == "assistant"}
        if all(weights.values()) and _GENERATION_TAG.search(self.template.source):
            for start, end in self._generation_blocks(chat, text):
                has_marker = text[start:end].rstrip().endswith(frame.marker)
                yield start, end if has_marker else self._end_of_turn(text, end)
            return
        for index, weight in weights.items():
            if weight and (span := self._span_of_turn(chat, index, text)):
                start, end = span
                opened = max(n for n in range(len(frame.opening) + 1) if text.endswith(frame.opening[:n], 0, start))
                yield start - opened, self._end_of_turn(text, end)

    def _span_of_turn(self, chat: Chat, index: int, text: str) -> TextSpan | None:
        """Where a turn's own text is: the part that changes when a placeholder takes its place.

        Searching for the content would fail where it recurs, or where the template trims or rewrites it. Rendering the
        earlier turns alone would fail where the template treats the last turn specially.
        """
        placeholder = next(_absent_from(text))
        messages = list(chat.messages)
        messages[index] = _with_only(messages[index], placeholder)
        other = self._render(chat._replace(messages=messages))
        if placeholder not in other:
            return None
        start = _shared_start(text, other)
        return start, len(text) - _shared_start(text[start:][::-1], other[::-1])

    def _generation_blocks(self, chat: Chat, text: str) -> Iterator[TextSpan]:
        absent = _absent_from(text)
        opening, closing = next(absent), next(absent)
        marked = self._render(chat, **{GENERATION_MARKS: (opening, closing)})
        if marked.replace(opening, "").replace(closing, "") != text:
            raise ChatError(
                "the chat template edits the output of a {% generation %} block. Remove those tags from it."
            )
        for earlier, block in enumerate(re.finditer(f"{opening}(.*?){closing}", marked, re.DOTALL)):
            start = block.start() - 2 * earlier
            yield start, start + len(block[1])

    def _end_of_turn(self, text: str, reply_end: int) -> int:
        """Where the marker after a reply ends. A template may give some turns another than its usual one."""
        closing = self.template.frame.closing
        if text.startswith(closing, reply_end):
            return reply_end + len(closing)
        other = self._special.match(text, len(text) - len(text[reply_end:].lstrip()))
        return other.end() if other else reply_end

    def _with_typed_as_text(self, chat: Chat, text: str, tokens: list[Token]) -> list[Token]:
        """Tokenize again each stretch between the template's special tokens that holds a typed one.

        A second rendering, with the typed ones blotted out, tells the two kinds apart.
        """
        blot = next(_absent_from(text))
        blotted = self._render(Chat(*_blotted(list(chat), self._special, blot)))
        if len(blotted) != len(text):
            raise ChatError("the chat template acts on a special token in the text. Pass --parse_special_tokens.")

        def is_the_templates(token: Token) -> bool:
            return token[0] in self._marker_ids and blot not in blotted[slice(*token[1])]

        result: list[Token] = []
        for is_marker, group in groupby(tokens, is_the_templates):
            stretch = list(group)
            start, end = stretch[0][1][0], stretch[-1][1][1]
            if not is_marker and blot in blotted[start:end]:
                stretch = _tokens(self._literal, text, start, end)
                if stuck := [self.tokenizer.special[index] for index, _ in stretch if index in self._marker_ids]:
                    raise ChatError(
                        f"the tokenizer can read the typed {stuck[0]!r} only as a special token. "
                        "Remove it, or pass --parse_special_tokens."
                    )
            result += stretch
        return result


def _with_exact_offsets(definition: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.post_processor = None  # it may trim the spaces from them
    return backend


def _tokens(backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> list[Token]:
    encoding = backend.encode(text[start:end], add_special_tokens=False)
    spans = [(start + first, start + last) for first, last in encoding.offsets] if start else encoding.offsets
    return list(zip(encoding.ids, spans, strict=True))


def _with_only(message: Message, content: str) -> Message:
    """The turn without its own text, reasoning and tool calls."""
    return {key: message[key] for key in ("role", "name", "tool_call_id") if key in message} | {"content": content}


def _shared_start(first: str, second: str) -> int:
    """How many letters the two begin with alike."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect_left(sizes, True, key=lambda size: first[:size] != second[:size])


def _absent_from(text: str) -> Iterator[str]:
    return (letter for letter in map(chr, _PRIVATE_USE) if letter not in text)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _blotted(value: Any, pattern: re.Pattern[str], blot: str) -> Any:
    """The value with each match in its texts overwritten, letter for letter."""
    if isinstance(value, str):
        return pattern.sub(lambda match: blot * len(match[0]), value)
    if isinstance(value, dict):
        return {_blotted(key, pattern, blot): _blotted(item, pattern, blot) for key, item in value.items()}
    return [_blotted(item, pattern, blot) for item in value] if isinstance(value, list | tuple) else value
