"""CoNLL's dialects, SQuAD 2.0, instruction data, and the forms in which Hugging Face `datasets` saves them."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shard_helpers import decoded, make, records, rows
from text_helpers import class_label, jsonl, list_of, parquet, tsv

from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.data_preprocessing import preprocess
from modelzoo.data_preprocessing.samples import sample_folder
from modelzoo.errors import InputError

FORMS = {"jsonl": jsonl, "json": jsonl, "parquet": parquet}


def tagged(folder="out"):
    """The words of each sentence, and all the tags."""
    shards = Shards(folder)
    table, names = rows(shards), shards.manifest["labels"]
    ids = table["labels"][table["loss_mask"] > 0]
    return [record["words"] for record in records(folder)], [None if index < 0 else names[index] for index in ids]


def conllu_row(number, word, upos="_", xpos="_"):
    return [number, word, "_", upos, xpos, "_", 0, "dep", "_", "SpaceAfter=No"]


LAYOUTS = {
    "two columns": lambda number, word, tag: f"{word}\t{tag}",
    "CoNLL-2003": lambda number, word, tag: f"{word} NN B-NP {tag}",
    "numbered": lambda number, word, tag: f"{number}\t{word}\t{tag}\t-\t-",
    "from zero": lambda number, word, tag: f"{number - 1} {word} NN B-NP {tag}",
    "GermEval": lambda number, word, tag: f"{number}\t{word}\t{tag}\tO",
    "CoNLL-U": lambda number, word, tag: tsv(conllu_row(number, word, tag)).rstrip("\n"),
}
WORDS = st.sampled_from(["Oslo", "#", "#tag", "1", "2", "1-2", "_", "O"])
BIOES = st.sampled_from(["O", "B-x", "I-x", "E-x", "S-x"])


@given(st.lists(st.lists(st.tuples(WORDS, BIOES), min_size=1, max_size=4), max_size=3), st.sampled_from(list(LAYOUTS)))
def test_every_layout_of_columns_gives_the_words_and_tags_back(sentences, layout):
    sentences = [[("Mira", "S-x"), ("runs", "O")]] * 3 + sentences
    blocks = ("".join(LAYOUTS[layout](at, *pair) + "\n" for at, pair in enumerate(pairs, 1)) for pairs in sentences)
    make("tokens", {"a.conll": "\n".join(blocks)})
    words = [[word for word, _ in pairs] for pairs in sentences]
    assert tagged() == (words, [tag for pairs in sentences for _, tag in pairs])


TREE = "# newdoc\n# text = del mar\n" + tsv(
    conllu_row("1-2", "del"),
    conllu_row(1, "de", "ADP", "$,"),
    conllu_row(2, "el", "DET", "$."),
    conllu_row("2.1", "es", "AUX", "V"),
    conllu_row(3, "10 000", "NUM", "Z"),
)


@pytest.mark.parametrize(
    "column, tags", [(None, ["ADP", "DET", "NUM"]), ("XPOS", ["$,", "$.", "Z"]), ("8", ["dep"] * 3)]
)
def test_a_treebank(column, tags):
    files = {"es-ud-train.conllu": TREE, "es-ud-train.txt": "del mar", "LICENSE.txt": "free to use"}
    manifest = make("tokens", files, tag_column=column).manifest
    assert tagged() == ([["de", "el", "10 000"]], tags)
    assert manifest["dropped"] == {"multiword ranges": 1, "empty nodes": 1}


def test_conll_2003s_folder(capsys):
    files = {
        f"eng.{name}": f"-DOCSTART- -X- O O\n\n{name} NNP I-NP I-ORG\n" for name in ("train", "testa", "testb", "raw")
    }
    make("tokens", files | {"README.txt": "About the data"})
    assert [tagged(folder)[0] for folder in ("out", "out/val", "out/test")] == [[["train"]], [["testa"]], [["testb"]]]
    assert "Left out 2 files: README.txt, eng.raw." in capsys.readouterr().out


@pytest.mark.parametrize(
    "content",
    ["a b\nc\n", "a\nb\n\nc\n", "a\tO\nb\tB-x\n\nc\tO\n", tsv(conllu_row(1, "a"), conllu_row(2, "b"), [], conllu_row(1, "c"))],
)  # fmt: skip
def test_sentences_for_prediction(content):
    make("tokens", {"a.txt": content}, no_labels=True)
    assert tagged() == ([["a", "b"], ["c"]], [None] * 3) and not Path("out/labels.json").exists()


def test_a_test_file_without_tags():
    make("tokens", {"train.conll": "a O\n", "test.conll": "a\nb\n\nc\n"})
    assert tagged("out/test") == ([["a", "b"], ["c"]], [None] * 3)
    assert Shards("out/test").manifest["kept"]["without a label"] == 2


def test_tagged_records():
    sentences = [{"id": "0", "tokens": ["Mira", "runs"], "pos_tags": [0, 0], "ner_tags": [1, 0]}]
    expected = ([["Mira", "runs"]], ["B-PER", "O"])
    make("tokens", {"train-00000-of-00001.parquet": parquet(sentences, ner_tags=list_of(class_label("O", "B-PER")))})
    assert tagged() == expected
    make("tokens", {"a.jsonl": jsonl(sentences)}, labels="O,B-PER")
    assert tagged() == expected
    with pytest.raises(InputError, match=r"a\.jsonl:1: .*a tag for each of the 2 words"):
        make("tokens", {"a.jsonl": jsonl([sentences[0] | {"ner_tags": [1]}])})


CONTEXT = "mira owns kites"
ANSWERED = {"id": "a", "question": "what?", "answers": [{"text": "kites", "answer_start": 10}]}
IMPOSSIBLE = {"id": "b", "question": "why?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "x"}]}


def squad(*questions):
    return json.dumps({"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": questions}]}]})


@pytest.mark.parametrize("form", FORMS)
def test_questions_as_records_give_the_rows_of_nested_squad(form):
    nested = rows(make("qa", {"a.json": squad(ANSWERED, IMPOSSIBLE)}))
    expected = records()
    assert nested["labels"][1].tolist() == [0, 0] and [record["answers"] for record in expected] == [["kites"], []]
    flat = [
        {"id": "a", "context": CONTEXT, "question": "what?", "answers": {"text": ["kites"], "answer_start": [10]}},
        {"id": "b", "context": CONTEXT, "question": "why?", "answers": {"text": [], "answer_start": []}},
    ]
    shards = make("qa", {f"train-00000-of-00001.{form}": FORMS[form](flat)})
    assert all((rows(shards)[name] == column).all() for name, column in nested.items()) and records() == expected
    assert shards.manifest["has_unanswerable"] and shards.manifest["kept"]["documents"] == 1


def test_one_unanswerable_question_marks_every_split():
    make("qa", {"train.json": squad(ANSWERED), "dev.json": squad(IMPOSSIBLE)})
    assert Shards("out").manifest["has_unanswerable"] is Shards("out/val").manifest["has_unanswerable"] is True


@pytest.mark.parametrize("question, no_labels", [({"question": "why?"}, False), (ANSWERED, True), (IMPOSSIBLE, True)])
def test_a_question_without_answers_is_not_unanswerable(question, no_labels):
    manifest = make("qa", {"a.json": squad(question)}, no_labels=no_labels).manifest
    assert manifest["has_unanswerable"] is False and manifest["kept"]["without a label"] == 1


ALPACA = [
    {"instruction": "Name it.", "input": "a lime", "output": " Green."},
    {"instruction": "Count.", "input": "", "output": " One."},
    {"instruction": "Stop.", "output": " Done."},
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"prompt_key": "instruction,input", "completion_key": "output"}])
def test_instruction_records(form, options):
    shards = make("finetune", {f"a.{form}": FORMS[form](ALPACA)}, max_seq_length=32, **options)
    tokenizer = Tokenizer.from_assets(shards.assets)
    texts = [tokenizer.decode(inputs, special=False) for inputs, _, _ in rows(shards)["data"]]
    assert texts == ["Name it.\n\na lime Green.", "Count. One.", "Stop. Done."] and shards.manifest["dropped"] == {}


def test_a_field_that_is_left_out_is_counted(capsys):
    shards = make("finetune", {"a.jsonl": jsonl(ALPACA)}, prompt_key="instruction")
    assert shards.manifest["dropped"] == {"values of the unread field 'input'": 1}
    assert "The text in 'input' is left out" in capsys.readouterr().out


PAIRS = [{"de": "die Katze", "en": "the cat"}, {"de": "ein Hund", "en": "a dog"}]


@pytest.mark.parametrize(
    "name, content",
    [
        *((f"train-00000-of-00001.{form}", write([{"translation": pair} for pair in PAIRS])) for form, write in FORMS.items()),
        ("a.jsonl", jsonl(PAIRS)),
        ("a.tsv", tsv(PAIRS[0], *(pair.values() for pair in PAIRS))),
    ],
    ids=range(5),
)  # fmt: skip
def test_translations_as_records(name, content):
    shards = make("translation", {name: content}, source_lang="en", target_lang="de")
    table, tokenizer = rows(shards), Tokenizer.from_assets(shards.assets)
    for column, language in (("input_ids", "en"), ("labels", "de")):
        assert [tokenizer.decode(ids, special=False) for ids in table[column]] == [pair[language] for pair in PAIRS]


@pytest.mark.parametrize("form", FORMS)
def test_the_splits_of_a_data_set_from_the_hub(form):
    names = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001", "test-00000-of-00001"]
    make("lm", {f"data/{name}.{form}": FORMS[form]([{"text": name}]) for name in names} | {"dataset_info.json": "{}"})
    assert [decoded(Shards(folder)) for folder in ("out", "out/val", "out/test")] == [names[:2], names[2:3], names[3:]]


def test_how_the_input_was_read_is_printed_as_text_and_kept(capsys):
    content = jsonl([{"text": "the value", "label": "\x1b[2J[red]", "no\x1bte": "aside", "id": "x1"}] * 2)
    read_as = make("classify", {"a\x1b.jsonl": content, "b\x1b.md": ""}).manifest["read_as"]
    assert read_as["files"] == [{"names": ["a\x1b.jsonl"], "layout": "JSON; text from 'text'; the label from 'label'"}]
    assert read_as["labels"] == {"\x1b[2J[red]": 2} and read_as["example"][0] == "inputs: '[CLS] the value [SEP]'"
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"labels: '\x1b[2J[red]' (2)" in printed and read_as["example"][0] in printed
    assert r"dropped: 2 values of the unread field 'no\x1bte'" + "\n" in printed
    with pytest.raises(InputError, match=r"a\\x1b\.csv has the columns"):
        make("classify", {"a\x1b.csv": "text,\x1b\na,b\n"})


def test_a_test_split_without_any_answer_withholds_them():
    assert (
        make("qa", {"train.json": squad(ANSWERED), "test.json": squad(IMPOSSIBLE)}).manifest["has_unanswerable"]
        is False
    )


def test_two_class_numbers_that_look_like_a_decimal_are_a_list_among_plain_numbers():
    shards = make("classify", {"a.csv": 'text,labels\nfirst,"1,0"\nsecond,2\n'})
    assert rows(shards)["labels"].tolist() == [[1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "name, content, words",
    [("a.jsonl", '{"text": "a", "labels": [0.2, 0.8]}\n', "soft labels"), ("a.jsonl.bz2", "BZh", "Unpack it")],
)
def test_what_is_not_read_is_named(name, content, words):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=words):
        preprocess("classify", name, "out", tokenizer=sample_folder("text", "classify"), processes=1)
