"""The examples for fine-tuning in a file of records: prompts with their completions, or chats."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from modelzoo.common.data.chat_template import ChatError
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.chats import BESIDE_TURNS, CHAT_FIELDS, Chat, read_chat
from modelzoo.data_preprocessing.reading.fields import Place, RecordFile, text_problem
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import open_records
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.errors import InputError

# The fields of instruction data, as Alpaca and Dolly name them. A record need not have an input.
INSTRUCTION, INPUTS, OUTPUTS = "instruction", ("input", "context"), ("output", "response")
BETWEEN_FIELDS = "\n\n"


class Pair(NamedTuple):
    prompt: str
    completion: str


class ChatRecord(NamedTuple):
    """A chat and where it was read, since its template may still refuse it."""

    chat: Chat
    path: Path
    place: Place


def read_examples(reader: Reader, path: Path) -> Iterator[Pair | ChatRecord]:
    options = reader.options
    if options.messages_key:
        chosen = {"messages_key": [options.messages_key]}
    else:
        chosen = {"prompt_key": options.prompt_key.split(","), "completion_key": [options.completion_key]}
    file = open_records(reader, path, (*CHAT_FIELDS, "prompt", "completion", INSTRUCTION, *OUTPUTS), chosen)
    if field := _chat_field(file, options):
        yield from _chats(file, field)
        return
    for place, pair in _pairs(file):
        if options.chat:
            turns = [{"role": "user", "content": pair.prompt}, {"role": "assistant", "content": pair.completion}]
            yield ChatRecord(Chat(turns), path, place)
        else:
            yield pair


def _chat_field(file: RecordFile, options: Options) -> str | None:
    """None for a file of pairs. One that has both a pair and a list of turns is that, unless a flag says otherwise."""
    if options.messages_key or options.turn_keys:
        names = [options.messages_key] if options.messages_key else CHAT_FIELDS
        return file.find(*names) or names[0]
    has_pair = file.find("prompt", INSTRUCTION) and file.find("completion", *OUTPUTS)
    return None if has_pair or options.names_pair_fields else file.find(*CHAT_FIELDS)


def _chats(file: RecordFile, field: str) -> Iterator[ChatRecord]:
    file.note(f"a chat from each record's {field!r}")
    for place, record in file.records([field, *BESIDE_TURNS]):
        try:
            yield ChatRecord(read_chat(record, field, file.reader.options.turn_keys), file.path, place)
        except ChatError as error:
            file.reader.broken(file.path, place, str(error))


def _pairs(file: RecordFile) -> Iterator[tuple[Place, Pair]]:
    """A prompt may be made of several fields, of which only the first must be in every record."""
    reader, options = file.reader, file.reader.options
    prompt_fields = _prompt_fields(file, options.prompt_key)
    completion_field = _completion_field(file, options.completion_key)
    shown = [name for name in prompt_fields if name in file.columns]
    file.note(f"the prompt from {quoted(shown)}; the completion from {completion_field!r}")
    for place, record in file.records([*prompt_fields, completion_field]):
        present = [prompt_fields[0], *(name for name in prompt_fields[1:] if record.get(name) is not None)]
        problems = [text_problem(record, name, "prompt_key") for name in present]
        problems.append(text_problem(record, completion_field, "completion_key"))
        if any(problems):
            if prompt_fields[0] not in record and any(isinstance(value, list) for value in record.values()):
                problems.append("for a list of turns, set --messages_key instead.")
            elif isinstance(record.get(prompt_fields[0]), list):
                problems.append("if both are lists of turns, join them into one list called 'messages'.")
            reader.broken(file.path, place, " Also, ".join(filter(None, problems)))
            continue
        texts = [record[name].strip() if options.strip else record[name] for name in (*present, completion_field)]
        if texts[-1]:
            yield place, Pair(BETWEEN_FIELDS.join(filter(None, texts[:-1])), texts[-1])
        else:
            reader.counts["dropped/empty completion"] += 1


def _prompt_fields(file: RecordFile, key: str) -> list[str]:
    if whole := file.find(key):
        return [whole]
    if key == "prompt" and (instruction := file.find(INSTRUCTION)):
        return [instruction, *(file.find(name) or name for name in INPUTS)]
    first, *others = (name.strip() for name in key.split(","))
    if unknown := [name for name in others if not file.find(name) and name not in INPUTS]:
        raise InputError(f"{file.path} has no field {unknown[0]!r}, only {quoted(file.columns)}. Correct --prompt_key.")
    return [file.find(name) or name for name in (first, *others)]


def _completion_field(file: RecordFile, key: str) -> str:
    return file.find(key, *(OUTPUTS if key == "completion" else ())) or key
