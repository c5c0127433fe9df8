"""Rows for encoders are laid out as the tokenizer itself lays them out."""

import json

import pytest
import tokenizers
from helpers import from_hub
from shard_helpers import make, rows
from tokenizers import processors

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "warm", "kind", "note", "."]
SPECIAL = [("<s>", 0), ("</s>", 2)]
PROCESSORS = {
    "bert": processors.BertProcessing(*reversed(SPECIAL)),
    "roberta": processors.RobertaProcessing(*reversed(SPECIAL), trim_offsets=False),
    "special last": processors.TemplateProcessing("$A </s> <s>:2", "$A </s> $B:1 </s>:1 <s>:2", SPECIAL),
    "in a sequence": processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", SPECIAL)]
    ),
}


def saved(processor):
    built = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    built.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if processor:
        built.post_processor = processor
    built.add_special_tokens(WORDS[:5])
    built.save("words.json")
    return built


def first_row(shards):
    table = rows(shards)
    real = table["attention_mask"][0] > 0
    return table["input_ids"][0][real].tolist(), table["token_type_ids"][0][real].tolist()


def pair(first, second):
    return {"a.csv": f"sentence1,sentence2,label\n{first},{second},x\n"}


@pytest.mark.parametrize("name", PROCESSORS)
def test_every_task_follows_the_post_processor(name):
    built, options = saved(PROCESSORS[name]), {"tokenizer": "words.json", "max_seq_length": 12}

    def expected(*texts):
        encoding = built.encode(*texts)
        return encoding.ids, encoding.type_ids

    assert first_row(make("classify", pair("warm note", "kind"), **options)) == expected("warm note", "kind")
    assert len(first_row(make("classify", pair("warm " * 9, "kind " * 9), **options))[0]) == 12
    assert first_row(make("classify", {"a.csv": "text\nwarm note\n"}, **options)) == expected("warm note")

    shards = make("tokens", {"a.conll": "warm O\nnote O\n"}, **options)
    assert first_row(shards) == expected("warm note")
    assert rows(shards)["input_ids"][rows(shards)["loss_mask"] > 0].tolist() == [5, 7]

    question = {"context": "warm kind note", "question": "note", "answers": [{"text": "kind", "answer_start": 5}]}
    shards = make("qa", {"a.jsonl": json.dumps(question)}, **options)
    table = {name: column[0] for name, column in rows(shards).items()}
    assert first_row(shards) == expected("note", "warm kind note")
    assert table["input_ids"][table["labels"]].tolist() == [6, 6]
    assert table["offsets"][table["labels"][0]].tolist() == [5, 9]

    ids, types = first_row(make("bert", {"a.txt": "warm " * 99}, **options))
    layouts = [expected("warm " * first, "warm " * second) for first in range(1, 10) for second in range(1, 10)]
    assert (ids, types) in layouts and len(ids) == 12


@pytest.mark.parametrize("processor", [None, processors.ByteLevel()])
def test_berts_layout_where_the_tokenizer_has_none(processor):
    saved(processor)
    shards = make("classify", pair("warm", "kind"), tokenizer="words.json")
    assert first_row(shards) == ([0, 5, 2, 6, 2], [0, 0, 0, 1, 1])


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-uncased"])
def test_published_tokenizers(name):
    shards = make("classify", pair("A warm note.", "Is it kind?"), tokenizer=from_hub(name))
    encoding = tokenizers.Tokenizer.from_str(shards.assets["tokenizer.json"]).encode("A warm note.", "Is it kind?")
    assert first_row(shards) == (encoding.ids, encoding.type_ids)
