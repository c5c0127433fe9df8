"""Prompts and completions, with the loss on the completion."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.console import log
from modelzoo.data_preprocessing.packed_rows import GPT_FEATURES, PACKED_FEATURES, Tokens, write_packed
from modelzoo.data_preprocessing.reading.fields import UNREAD, RecordFile, text_problem
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import RECORD_KINDS, open_records
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import TextTask
from modelzoo.data_preprocessing.wording import listing, quoted
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

Pair = tuple[str, str]

# The fields of instruction data, as Alpaca and Dolly name them. A record need not have an input.
INSTRUCTION, INPUTS, OUTPUTS = "instruction", ("input", "context"), ("output", "response")
BETWEEN_FIELDS = "\n\n"
_SPOOLED_TOKEN = np.dtype([("id", "<i4"), ("is_counted", "?")])


class Finetuning(TextTask):
    """A prompt may be made of several fields, of which only the first must be in every record."""

    kinds, needs = RECORD_KINDS, ("eos",)

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Pair, int]]:
        options = self.options
        chosen = {"prompt_key": options.prompt_key.split(","), "completion_key": [options.completion_key]}
        file = open_records(reader, source, ("prompt", "completion", INSTRUCTION, *OUTPUTS), chosen)
        prompt_fields, completion_field = self._prompt_fields(file), self._completion_field(file)
        shown = [name for name in prompt_fields if name in file.columns]
        file.note(f"the prompt from {quoted(shown)}; the completion from {completion_field!r}")
        for place, record in file.records([*prompt_fields, completion_field]):
            present = [prompt_fields[0], *(name for name in prompt_fields[1:] if record.get(name) is not None)]
            problems = [text_problem(record, name, "prompt_key") for name in present]
            problems.append(text_problem(record, completion_field, "completion_key"))
            if any(problems):
                reader.broken(source, place, " Also, ".join(filter(None, problems)))
                continue
            texts = [record[name].strip() if options.strip else record[name] for name in (*present, completion_field)]
            prompt, completion = BETWEEN_FIELDS.join(filter(None, texts[:-1])), texts[-1]
            if completion:
                yield (prompt, completion), len(prompt) + len(completion)
            else:
                reader.counts["dropped/empty completion"] += 1

    def _prompt_fields(self, file: RecordFile) -> list[str]:
        key = self.options.prompt_key
        if whole := file.find(key):
            return [whole]
        if key == "prompt" and (instruction := file.find(INSTRUCTION)):
            return [instruction, *(file.find(name) or name for name in INPUTS)]
        first, *others = (name.strip() for name in key.split(","))
        if unknown := [name for name in others if not file.find(name) and name not in INPUTS]:
            raise InputError(
                f"{file.path} has no field {unknown[0]!r}, only {quoted(file.columns)}. Correct --prompt_key."
            )
        return [file.find(name) or name for name in (first, *others)]

    def _completion_field(self, file: RecordFile) -> str:
        key = self.options.completion_key
        return file.find(key, *(OUTPUTS if key == "completion" else ())) or key

    def survey(self, counts: Counter[str]) -> None:
        if unread := [key.removeprefix(UNREAD) for key in counts if key.startswith(UNREAD)]:
            advice = "To put a field in the prompt, add it to --prompt_key after a comma."
            log.warning("The text in %s is left out. %s", listing(unread), advice)

    def encode(self, records: list[Pair], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        token = self.tokenizer.backend.token_to_id(self.options.separator)
        separator = [token] if token in self.tokenizer.special else self.tokenizer.encode(self.options.separator)
        prompts, completions = (self.tokenize(texts, counts) for texts in zip(*records, strict=True))
        for prompt, completion in zip(prompts, completions, strict=True):
            # Without a prompt, end-of-text gives the first token something to follow.
            prompt, completion = prompt + separator or [self.ids["eos"]], [*completion, self.ids["eos"]]
            surplus = len(prompt) + len(completion) - (self.length + 1)
            if surplus > 0 and self.options.too_long == "drop":
                counts["dropped/too long"] += 1
            elif len(prompt) + len(completion) < self.options.min_seq_length:
                counts["dropped/too short"] += 1
            else:
                if surplus > 0:  # the start of the prompt goes first, then the end of the completion
                    counts["dropped/tokens cut from long examples"] += surplus
                    prompt = prompt[min(surplus, len(prompt) - 1) :]
                tokens = np.array([(i, False) for i in prompt] + [(i, True) for i in completion], _SPOOLED_TOKEN)
                yield tokens[: self.length + 1].tobytes(), True

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        def read(start: int, end: int) -> Tokens:
            tokens = np.frombuffer(documents.read(start, end), _SPOOLED_TOKEN)
            writer.counts["tokens"] += len(tokens)
            writer.counts["tokens in the loss"] += int(tokens["is_counted"][1:].sum())
            return tokens["id"], tokens["is_counted"]

        if self.options.pack_documents:
            write_packed(documents.spans(), _SPOOLED_TOKEN.itemsize, read, self.length, self.tokenizer.pad_id, writer)
            return
        for span in documents.spans():
            ids, is_counted = read(*span)
            writer.add_row(data=np.stack([self.padded(ids[:-1]), self.padded(is_counted[1:], 0), self.padded(ids[1:])]))

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"features": PACKED_FEATURES if self.options.pack_documents else GPT_FEATURES}
