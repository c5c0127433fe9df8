"""A tokenizer's chat template: a conversation as the text that transformers' `apply_chat_template` gives."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from modelzoo.common.data.chat_sandbox import SandboxedTemplate
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.errors import InputError

Message = dict[str, Any]  # has `role` and, unless it only calls tools, `content`

_CHATML_END = "<|im_end|>"
_CHATML = r"""{% for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + message.content + END + '\n' -}}
{% endfor %}
{% if add_generation_prompt %}
{{- '<|im_start|>assistant\n' -}}
{% endif %}
"""
_PROBE_REPLY = "\ue000"  # of private use, so no template has it


class ChatError(InputError):
    """One conversation cannot be used. The message reads on from the name of its place."""


class ReplyFrame(NamedTuple):
    """What a model writes round the text of its reply."""

    opening: str  # after the generation prompt, such as Llama 2's space
    closing: str  # up to the end of the marker
    marker: str  # what ends the turn: an added token, plain text, or nothing


class ChatTemplate:
    """Renders conversations with `source`, else with the tokenizer's own template, else as ChatML.

    The end-of-turn marker is found by rendering a short conversation, unless `end_of_turn` names it.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None = None, end_of_turn: str | None = None) -> None:
        self.tokenizer, self._given, self._end_of_turn = tokenizer, source, end_of_turn
        self.is_fallback = not (source or tokenizer.settings.get("chat_template"))
        self._now = datetime.now()  # every record and worker of a job sees one time

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def source(self) -> str:
        """The Jinja text, as it is stored with shards and checkpoints."""
        if self.is_fallback:
            return _CHATML.replace("END", repr(self._chatml_end()))
        if self._given:
            return self.tokenizer.with_stated_tokens(self._given)
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{self.tokenizer.name} has several chat templates, and none is named default. "
                "Save the one to use as chat_template.jinja beside its tokenizer.json."
            )
        return self.tokenizer.chat_template

    def _chatml_end(self) -> str:
        """Where ChatML's marker is no token, end-of-text takes its place, so that a model can stop on one token."""
        if self._end_of_turn:
            return self._end_of_turn
        if _CHATML_END in self._added_tokens:
            return _CHATML_END
        return str(self.tokenizer.backend.id_to_token(self.tokenizer.id_of("eos")))

    @cached_property
    def _compiled(self) -> SandboxedTemplate:
        source = self.source
        try:
            return SandboxedTemplate(source, self._now)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f" on its line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InputError(f"The chat template is not valid Jinja{line}: {error} Mend the template.") from error

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        return self.tokenizer.config

    @cached_property
    def _added_tokens(self) -> list[str]:
        tokens = self.tokenizer.backend.get_added_tokens_decoder().values()
        return [token.content for token in tokens if token.content.strip()]

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False, **variables: Any) -> str:
        """The conversation as text. `variables`, such as `tools`, go to the template."""
        template = self._compiled
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt, **variables}
        try:
            return template.render({"tools": None, "documents": None, **self._special_tokens, **given})
        except Exception as error:  # a template is a program, and can raise anything
            cause = (str(error) or type(error).__name__).rstrip(".")
            raise ChatError(f"the chat template refuses the conversation ({cause}).") from error

    @cached_property
    def frame(self) -> ReplyFrame:
        """Raises an `InputError` if the template cannot serve any conversation."""
        prompt, whole = self._probe()
        before, reply, after = whole.rpartition(_PROBE_REPLY)
        if not reply:
            raise InputError("The chat template does not write an assistant's `content`. Use another template.")
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if opening.strip() and "add_generation_prompt" not in self.source:
            opening = ""  # it is the role's header
        marker = self._marker_in(after)
        return ReplyFrame(opening, after[: after.index(marker) + len(marker)], marker)

    def _probe(self) -> tuple[str, str]:
        """A question with the generation prompt, and with its reply."""

        def both(*roles: str) -> tuple[str, str]:
            start = [{"role": role, "content": "Hello"} for role in roles]
            return self.render(start, True), self.render([*start, {"role": "assistant", "content": _PROBE_REPLY}])

        try:
            return both("user")
        except ChatError as error:
            with suppress(ChatError):  # it may demand a system turn
                return both("system", "user")
            raise InputError(f"Even for one question and its reply, {error} Use another template.") from error

    def _marker_in(self, after_reply: str) -> str:
        """The first added token on the first line that is not blank, or else that whole line."""
        if self._end_of_turn:
            if self._end_of_turn not in after_reply:
                raise InputError(
                    f"The chat template ends a reply with {after_reply!r}, not with the end_of_turn_token "
                    f"{self._end_of_turn!r}. Leave that setting out."
                )
            return self._end_of_turn
        line = after_reply.strip().partition("\n")[0].strip()
        token = any_of(self._added_tokens).search(line)
        return token[0] if token else line

    @property
    def stop_id(self) -> int | None:
        """The id of the end-of-turn marker, if that is one added token."""
        marker = self.frame.marker
        return self.tokenizer.backend.token_to_id(marker) if marker in self._added_tokens else None


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """A pattern that prefers the longest of the texts, as a tokenizer does with its added tokens."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
