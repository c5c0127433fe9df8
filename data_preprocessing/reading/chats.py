"""Conversations in records: OpenAI's `messages` and ShareGPT's `conversations`."""

import ast
import json
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from modelzoo.common.data.chat_template import ChatError, Message
from modelzoo.data_preprocessing.reading.fields import Record, lone_surrogate, with_names
from modelzoo.data_preprocessing.wording import quoted

CHAT_FIELDS = ("messages", "conversations", "conversation")
BESIDE_TURNS = ("system", "tools")  # fields of a record that belong to its conversation

_TURN_KEYS = (("role", "content"), ("from", "value"))
_INSTRUCTING_ROLES = ("system", "developer")
_ROLES = (*_INSTRUCTING_ROLES, "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TRAINING_KEYS = ("train", "training")  # true or false, in place of a weight of 1 or 0
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Chat(NamedTuple):
    """A conversation in the form that chat templates take."""

    messages: list[Message]
    tools: list[Any] | None = None


def read_chat(record: Record, field: str, turn_keys: str | None) -> Chat:
    """The conversation in a record's `field`, or a `ChatError` that says what to mend."""
    if field not in record:
        raise ChatError(f"the record has no {field!r}, only {quoted(record) or 'nothing'}. Set --messages_key.")
    turns = _as_list(record[field])
    if turns is None and isinstance(record[field], str) and record[field].lstrip().startswith("["):
        raise ChatError(f"the list in {field!r} is not valid JSON. Save it with json.dumps.")
    if not turns:
        raise ChatError(f'{field!r} is not a list of turns such as [{{"role": "user", "content": "Hi"}}]. Mend it.')
    messages = [_message(turn, f"turn {number}", turn_keys) for number, turn in enumerate(turns, 1)]
    _check_order([message["role"] for message in messages])

    if system := record.get("system"):
        if not isinstance(system, str):
            raise ChatError("'system' is not text. Mend it.")
        if messages[0]["role"] not in _INSTRUCTING_ROLES:
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0].get("content") != system:
            raise ChatError("the field 'system' and the first turn give different system prompts. Remove one.")
    tools = _as_list(record.get("tools") or [])
    if tools is None:
        raise ChatError("'tools' is not a list. Mend it.")
    if problem := lone_surrogate(json.dumps([messages, tools], ensure_ascii=False, default=str)):
        raise ChatError(problem)
    return Chat(messages, tools or None)


def _as_list(value: Any) -> list[Any] | None:
    """A table's cell holds a list as JSON or, from pandas, as Python. `datasets` may store a list for each key."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                value = parse(value.strip())
                break
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        with suppress(ValueError):
            return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return value if isinstance(value, list) else None


def _message(turn: Any, name: str, turn_keys: str | None) -> Message:
    """With `role` and `content` as text. Other keys, such as `tool_calls`, are left for the template."""
    if not isinstance(turn, dict):
        raise ChatError(f'{name} is not an object such as {{"role": "user", "content": "Hi"}}. Mend it.')
    spellings = [[key.strip() for key in turn_keys.split(",")]] if turn_keys else _TURN_KEYS
    turn = with_names(turn, [key for keys in spellings for key in keys])
    message = {str(key): value for key, value in turn.items() if value is not None}  # Parquet fills gaps with null
    role_key, content_key = next((keys for keys in spellings if keys[0] in message), spellings[0])
    calls_tools = bool(message.get("tool_calls"))
    for key in (role_key,) if calls_tools else (role_key, content_key):
        if key not in message:
            raise ChatError(
                f"{name} has no {key!r}, only {quoted(message) or 'nothing'}. "
                "Mend it, or name its two keys with --turn_keys ROLE,CONTENT."
            )
    role = _role(message.pop(role_key), name)
    if content_key in message:
        message["content"] = _text(message.pop(content_key), name)
    if role in ("user", "assistant") and not calls_tools and not message["content"].strip():
        raise ChatError(f"{name}, the {role}'s, is empty. Give it text.")
    for key in _TRAINING_KEYS:
        if key in message:
            message.setdefault("weight", message.pop(key))
    if message.get("weight", 1) not in (0, 1):
        raise ChatError(f"{name} has the weight {message['weight']!r}. Give 0 to leave it out of the loss, or 1.")
    if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}  # templates read either
    return message | {"role": role}


def _role(written: Any, name: str) -> str:
    role = str(written).strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise ChatError(
            f"{name} has the unknown role {quoted([str(written)])}. "
            "Change it to system, user (or human), assistant (or gpt) or tool."
        )
    return role


def _text(content: Any, name: str) -> str:
    def is_text(part: Any) -> bool:
        kind = part.get("type") or "text" if isinstance(part, dict) else None
        return kind in _TEXT_PARTS and isinstance(part.get("text"), str)

    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ChatError(f"the content of {name} is not text or a list of text parts. Put it in quotes.")
    if not all(map(is_text, content)):
        raise ChatError(f'{name} has a part that is not {{"type": "text", "text": ...}}. Remove that part.')
    return "".join(part["text"] for part in content)


def _check_order(roles: list[str]) -> None:
    for number, (before, role) in enumerate(pairwise(roles), 2):
        if role in _INSTRUCTING_ROLES and before not in _INSTRUCTING_ROLES:
            raise ChatError(f"turn {number} is a {role} turn after the conversation has begun. Put it first.")
        if role == before != "tool":
            raise ChatError(f"turns {number - 1} and {number} both have the role {role!r}. Join them, or correct one.")
    if roles[-1] != "assistant":
        raise ChatError(
            f"the last turn, number {len(roles)}, has the role {roles[-1]!r}, so nothing is learned from it. "
            "End the conversation with the assistant's reply."
        )
