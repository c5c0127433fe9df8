"""Chats, and prompts with their completions. The loss is on what the model should write."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.chat_template import ChatError, ChatTemplate
from modelzoo.common.data.tokenizer_settings import CHAT_TEMPLATE, read_template
from modelzoo.console import log
from modelzoo.data_preprocessing.chat_encoding import LEFT_OUT, TYPED_MARKER, TYPED_SPECIAL, ChatEncoder
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.packed_rows import Tokens, row_features, write_packed
from modelzoo.data_preprocessing.reading.chats import Chat
from modelzoo.data_preprocessing.reading.examples import ChatRecord, Pair, read_examples
from modelzoo.data_preprocessing.reading.fields import UNREAD
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import RECORD_KINDS
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import TextTask
from modelzoo.data_preprocessing.wording import listing
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError, count

_SPOOLED_TOKEN = np.dtype([("id", "<i4"), ("is_counted", "?")])
_CHATS = "read/chats"  # the slash keeps a count out of the summary
_CHAT_WARNINGS = {
    TYPED_SPECIAL: "Special tokens that are typed in {chats} stay text. If they are meant, pass --parse_special_tokens.",
    TYPED_MARKER: "In {chats}, the text holds {marker!r}, which a model cannot tell from the end of a turn. Remove it.",
    LEFT_OUT: "The chat template leaves out {turns}. To keep them, give another with --chat_template.",
}


class Finetuning(TextTask):
    """Each example is encoded as its ids and, for each, whether it is in the loss. It is never split over two rows."""

    kinds, needs = RECORD_KINDS, ("eos",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.template = ChatTemplate(self.tokenizer, _given_template(options.chat_template), options.end_of_turn_token)
        self._chat_encoder = ChatEncoder(self.template)
        self._has_chats = options.chat  # or else it is known once the input has been read

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Pair | ChatRecord, int]]:
        for example in read_examples(reader, source):
            if isinstance(example, Pair):
                yield example, len(example.prompt) + len(example.completion)
                continue
            if self.options.separator:
                raise InputError(f"{source} is read as chats, whose template parts the turns. Leave out --separator.")
            reader.counts[_CHATS] += 1
            yield example, len(str(example.chat))

    def encode(self, records: list[Pair | ChatRecord], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        for kind, run in groupby(records, type):
            encode: Any = self._encode_pairs if kind is Pair else self._encode_chats
            for ids, is_counted in encode(list(run), counts):
                tokens = np.empty(len(ids), _SPOOLED_TOKEN)
                tokens["id"], tokens["is_counted"] = ids, is_counted
                yield self._truncated(tokens, counts).tobytes(), True

    def _encode_pairs(self, pairs: list[Pair], counts: Counter[str]) -> Iterator[Tokens]:
        token = self.tokenizer.backend.token_to_id(self.options.separator)
        separator = [token] if token in self.tokenizer.special else self.tokenizer.encode(self.options.separator)
        prompts, completions = (self.tokenize(texts, counts) for texts in zip(*pairs, strict=True))
        for prompt, completion in zip(prompts, completions, strict=True):
            # Without a prompt, end-of-text gives the first token something to follow.
            prompt = self.tokenizer.with_start(prompt + separator) or [self.ids["eos"]]
            ids = np.array([*prompt, *completion, self.ids["eos"]])
            if self._keeps(len(ids), counts):
                yield ids, np.arange(len(ids)) >= len(prompt)

    def _encode_chats(self, records: list[ChatRecord], counts: Counter[str]) -> Iterator[Tokens]:
        _ = self.template.frame  # a fault of the template's own is not blamed on a record
        reader = Reader(self.options)
        for record in records:
            chat = self._cleaned_chat(record.chat)
            try:
                rendered = self._chat_encoder.encode(chat, counts)
                ids = [index for index, _ in rendered.tokens]
                self.count_unknown([ids], counts)
                if self._keeps(len(ids), counts):
                    yield np.array(ids), self._chat_encoder.loss_mask(chat, rendered)
            except ChatError as error:
                reader.broken(record.path, record.place, str(error))
        counts.update(reader.counts)

    def _cleaned_chat(self, chat: Chat) -> Chat:
        def cleaned(text: str) -> str:
            return self.cleaned([text.strip() if self.options.strip else text])[0]

        turns = [turn | {"content": cleaned(turn["content"])} if "content" in turn else turn for turn in chat.messages]
        return chat._replace(messages=turns)

    def _keeps(self, tokens: int, counts: Counter[str]) -> bool:
        if tokens > self.length + 1 and self.options.too_long == "drop":
            counts["dropped/too long"] += 1
            return False
        if tokens < self.options.min_seq_length:
            counts["dropped/too short"] += 1
            return False
        return True

    def _truncated(self, tokens: np.ndarray, counts: Counter[str]) -> np.ndarray:
        """A chat's later exchanges go first, then the start of the prompt, and then the end of the reply."""
        room = self.length + 1
        if len(tokens) <= room:
            return tokens
        is_label = np.concatenate([[False], tokens["is_counted"][1:], [False]])
        reply_starts, reply_ends = (1 + np.flatnonzero(np.diff(is_label))).reshape(-1, 2).T
        end = max(reply_ends[reply_ends <= room], default=reply_ends[0])
        start = min(max(0, end - room), reply_starts[0] - 1)
        kept = tokens[start:end][:room]
        if start and self.tokenizer.start_ids == [tokens["id"][0]]:
            kept[0] = tokens[0]  # the start token stays
        counts["dropped/tokens cut from long examples"] += len(tokens) - len(kept)
        return kept

    def survey(self, counts: Counter[str]) -> None:
        self._has_chats = bool(counts[_CHATS])
        if unread := [key.removeprefix(UNREAD) for key in counts if key.startswith(UNREAD)]:
            advice = "To put a field in the prompt, add it to --prompt_key after a comma."
            if self._has_chats and not self.options.chat:
                advice = "To train on a field, put its text in a turn."
            log.warning("The text in %s is left out. %s", listing(unread), advice)
        if self._has_chats:
            self._warn_about_chats(counts)

    def _warn_about_chats(self, counts: Counter[str]) -> None:
        marker = self.template.frame.marker
        if not marker:
            log.warning("The chat template puts no marker after a reply, so a model will not learn to stop. Add one.")
        for key, text in _CHAT_WARNINGS.items():
            if number := counts[key]:
                log.warning("%s", text.format(chats=count(number, "chat"), turns=count(number, "turn"), marker=marker))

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

    def describe_input(self, writer: ShardWriter) -> dict[str, Any]:
        if not self._has_chats:
            return super().describe_input(writer)
        origin = "from --chat_template" if self.options.chat_template else "the tokenizer's own"
        if self.template.is_fallback:
            origin = "ChatML, as the tokenizer has none"
        about = f"{origin}; a reply ends with {self.template.frame.marker!r}"
        return {"chat template": about, **super().describe_input(writer)}

    def assets(self) -> dict[str, str]:
        return super().assets() | ({CHAT_TEMPLATE: self.template.source} if self._has_chats else {})

    def facts(self) -> dict[str, Any]:
        features = row_features(self.options.pack_documents)
        return super().facts() | {"features": features} | ({"has_chats": True} if self._has_chats else {})


def _given_template(value: str | None) -> str | None:
    """`--chat_template` is a template's text, as in the vendor's configs, or the name of its file."""
    if value is None or "{{" in value or "{%" in value:
        return value
    path = Path(value).expanduser()
    if not path.is_file():
        raise InputError(f"--chat_template: there is no file {path.absolute()}. Check the path.")
    text = read_template(path)
    if path.suffix == ".json" or not text.strip():
        raise InputError(f"--chat_template: {path} is not a template. Name a file with only the template's Jinja text.")
    return text
