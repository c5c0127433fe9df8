"""`classify`: tables without a header, GLUE's folders, withheld labels, and several labels to a text."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shard_helpers import make, records, rows
from text_helpers import class_label, jsonl, list_of, parquet, tsv

from modelzoo.cli.main import main
from modelzoo.common.data.shards import Shards
from modelzoo.data_preprocessing.reading import label_cells
from modelzoo.errors import InputError


def texts(folder="out"):
    return [record["text"] for record in records(folder)]


def labels(folder="out"):
    """Each row's label by name: None, a class, or a list of classes."""
    shards = Shards(folder)
    names, column = shards.manifest["labels"], rows(shards)["labels"]
    if shards.manifest["multi_label"]:
        return [[names[index] for index in np.flatnonzero(row)] for row in column]
    return [None if index == -100 else names[index] for index in column]


SENTENCES = st.lists(st.sampled_from(["a", "text", "label", "2", "b,", '"c"']), min_size=2, max_size=4).map(" ".join)


@given(
    st.lists(st.tuples(SENTENCES, st.sampled_from(["1", "2", "review", "quality"])), min_size=1, max_size=5),
    st.sampled_from([("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")]),
    st.permutations([0, 1, 2]),
)
def test_no_row_of_a_table_without_a_header_is_lost(examples, form, order):
    examples = examples * 2
    cells = [(text, label, str(number)) for number, (text, label) in enumerate(examples, 1)]
    csv.writer(table := io.StringIO(), delimiter=form[1]).writerows([row[at] for at in order] for row in cells)
    positions = {"text_columns": str(order.index(0) + 1), "label_column": str(order.index(1) + 1)}
    make("classify", {form[0]: table.getvalue()}, quoting="csv", **positions)
    assert list(zip(texts(), labels(), strict=True)) == examples


@pytest.mark.parametrize("header", ["text,label\n", "tweet,stars\n", "My table\n\ntweet,label\n", ""])
def test_positions_skip_a_header_if_there_is_one(header):
    make("classify", {"a.csv": header + "so good,1\nso bad,0\n"}, text_columns="1", label_column="2")
    assert texts() == ["so good", "so bad"] and labels() == ["1", "0"]


@pytest.mark.parametrize("header, text, label", [("0,1", "0", "1"), ("2020,2021", "2020", "2021"), ("2,1", "2", "1")])
def test_a_number_in_the_header_is_a_name(header, text, label):
    make("classify", {"a.csv": f"{header}\nso good,x\nso bad,y\n"}, text_columns=text, label_column=label)
    assert texts() == ["so good", "so bad"] and labels() == ["x", "y"]


@pytest.mark.parametrize(
    "content",
    ['"g4"\t"1"\t""\t"So good."\n"g4"\t"0"\t"*"\t"Bad so."\n', "g4\t1.0\t\tSo good.\t\r\ng4\t0.0\t*\tBad so.\t\r\n", "sep=;\ng4;1;;So good.\ng4;0;*;Bad so.\n"],
)  # fmt: skip
def test_cola_saved_again_by_a_spreadsheet(content):
    make("classify", {"a.tsv": content})
    assert texts() == ["So good.", "Bad so."] and labels() == ["1", "0"]


def test_a_typed_table_with_spaces_and_positions_as_numbers():
    make("classify", {"a.csv": '1, "so, good"\n0, so bad\n'}, text_columns=2, label_column=1)
    assert texts() == ["so, good", "so bad"]


def test_position_zero_takes_no_row_for_a_header():
    with pytest.raises(InputError, match="counted from 1"):
        make("classify", {"a.csv": "1,so good\n0,so bad\n"}, text_columns="1", label_column="0")


A, B = '"Fine," she said', 'it is 6" long'
PAIR = ["index", "sentence1", "sentence2"]
MNLI = ["index", "genre", "sentence1_parse", "sentence1", "sentence2"]
MRPC = ["#1 ID", "#2 ID", "#1 String", "#2 String"]
# The header of the labelled files and a row, the same for test.tsv, the label, and the folder's other files.
GLUE = {
    "CoLA": (None, ["gj04", 0, "*", A], ["index", "sentence"], [0, A], "0", ["original/raw/in_domain_train.tsv"]),
    "SST-2": (["sentence", "label"], [A, 1], ["index", "sentence"], [0, A], "1", ["original/dictionary.txt"]),
    "MRPC": (["\ufeffQuality", *MRPC], [1, 7, 8, A, B], ["index", *MRPC], [0, 7, 8, A, B], "1", ["dev_ids.tsv", "msr_paraphrase_train.txt"]),
    "STS-B": (["index", "genre", "year", "sentence1", "sentence2", "score"], [0, "news", "2012test", A, B, "3.500"], PAIR, [0, A, B], 3.5, ["original/sts-dev.tsv"]),
    "QQP": (["id", "qid1", "qid2", "question1", "question2", "is_duplicate"], [0, 1, 2, A, B, 1], ["id", "question1", "question2"], [0, A, B], "1", ["original/quora_duplicate_questions.tsv"]),
    "MNLI": ([*MNLI, "label1", "gold_label"], [0, "slate", "(S)", A, B, "entailment", "neutral"], MNLI, [0, "slate", "(S)", A, B], "neutral", ["README.txt", "original/multinli_1.0_train.jsonl"]),
    "QNLI": (["index", "question", "sentence", "label"], [0, A, B, "entailment"], ["index", "question", "sentence"], [0, A, B], "entailment", []),
    "RTE": ([*PAIR, "label"], [0, A, B, "not_entailment"], PAIR, [0, A, B], "not_entailment", []),
    "WNLI": ([*PAIR, "label"], [0, A, B, 1], PAIR, [0, A, B], "1", []),
}  # fmt: skip


@pytest.mark.parametrize(
    "name, options", [*((name, {}) for name in GLUE), ("CoLA", {"text_columns": "4", "label_column": "2"})]
)
def test_glues_folders(name, options, capsys):
    header, row, test_header, test_row, label, others = GLUE[name]
    parts = ["_matched", "_mismatched"] if name == "MNLI" else [""]
    labelled = tsv(*filter(None, [header, row, row]))
    files = {"train.tsv": labelled} | dict.fromkeys(others, "1\t2\n")
    for part in parts:
        files |= {f"dev{part}.tsv": labelled, f"test{part}.tsv": tsv(test_header, test_row)}
    shards = make("classify", files, regression=name == "STS-B", **options)
    text = [A, B] if B in row else A
    assert (texts(), texts("out/val"), texts("out/test")) == ([text] * 2, [text] * 2 * len(parts), [text] * len(parts))
    assert (rows(shards)["labels"].tolist() if name == "STS-B" else labels()) == [label] * 2
    assert Shards("out/test").manifest["kept"]["without a label"] == len(parts)
    printed = capsys.readouterr().out
    assert sorted(shards.manifest["read_as"]["files_left_out"]) == others and all(file in printed for file in others)


def labelled_with(*values, key="label"):
    return [{"text": f"text {index}", key: value} for index, value in enumerate(values)]


@pytest.mark.parametrize("withheld", [-1, None])
def test_a_test_split_whose_labels_are_withheld(withheld):
    make("classify", {"train.jsonl": jsonl(labelled_with(1, 0)), "test.jsonl": jsonl(labelled_with(withheld))})
    assert json.loads(Path("out/labels.json").read_text()) == ["0", "1"] and labels("out/test") == [None]


@pytest.mark.parametrize("options", [{}, {"no_labels": True}, {"regression": True}])
def test_a_lone_file_of_withheld_labels_invents_no_class(options):
    shards = make("classify", {"a.jsonl": jsonl(labelled_with(-1, -1))}, **options)
    assert shards.manifest["kept"]["without a label"] == 2 and not Path("out/labels.json").exists()


def test_minus_one_among_other_training_labels():
    files = {"a.jsonl": jsonl(labelled_with(-1, 1, 0))}
    make("classify", files)
    assert labels() == ["-1", "1", "0"]
    assert rows(make("classify", files, regression=True))["labels"].tolist() == [-1, 1, 0]
    manifest = make("classify", files, labels="0,1").manifest
    assert labels() == ["1", "0"] and manifest["dropped"] == {"with the label -1": 1}
    assert manifest["kept"]["documents"] == 2


def test_class_names_come_from_parquet_or_from_the_flag():
    content = parquet(labelled_with(2, -1, 0), label=class_label("yes", "maybe", "no"))
    shards = make("classify", {"data/train-00000-of-00001.parquet": content, "dataset_infos.json": "{}"})
    assert shards.manifest["labels"] == ["yes", "maybe", "no"] and labels() == ["no", "yes"]
    make("classify", {"a.jsonl": jsonl(labelled_with(2, 0))}, labels="yes,maybe,no")
    assert labels() == ["no", "yes"]


def test_a_data_set_in_two_formats_is_read_once():
    make("classify", {"train.csv": "text,label\na,x\n", "train.jsonl": jsonl(labelled_with("x"))})
    assert texts() == ["a"]


SEVERAL = [["joy"], [], ["fear", "joy"]]


@pytest.mark.parametrize(
    "name, content, options",
    [
        ("a.csv", 'text,labels\na,joy\nb,\nc,"joy, fear"\n', {}),
        ("a.csv", "text,label\na,['joy']\nb,[]\nc,\"['joy', 'fear']\"\n", {}),
        ("a.csv", "text,mood\na,joy\nb,\nc,joy|fear\n", {"multi_label": True, "label_column": "mood"}),
        ("a.csv", "text,fear,joy\na,0,1\nb,0,0\nc,1,1\n", {"multi_label": True, "label_column": "fear,joy"}),
        ("a.jsonl", jsonl(labelled_with(*SEVERAL)), {}),
        ("a.jsonl", jsonl(labelled_with([0.0, 1.0], [0.0, 0.0], [1.0, 1.0], key="labels")), {"labels": "fear,joy"}),
        ("a.parquet", parquet(labelled_with([1], [], [1, 0], key="labels"), labels=list_of(class_label("fear", "joy"))), {}),
    ],
    ids=["commas", "brackets", "bars", "columns", "lists", "multi-hot", "parquet"],
)  # fmt: skip
def test_several_labels_to_a_text(name, content, options, capsys):
    shards = make("classify", {name: content}, **options)
    assert labels() == SEVERAL and shards.columns["labels"] == ((2,), np.uint8)
    assert "without a label" not in shards.manifest["kept"]
    assert shards.manifest["read_as"]["labels"] == {"fear": 1, "joy": 2}
    capsys.readouterr()
    main(["inspect", "out"])
    assert "labels: ['joy']" in capsys.readouterr().out


def test_one_split_with_several_labels_decides_for_all():
    make("classify", {"train.csv": "text,labels\na,x\n", "dev.csv": 'text,labels\na,"x,y"\n', "test.csv": "text\na\n"})
    assert (labels(), labels("out/val"), labels("out/test")) == ([["x"]], [["x", "y"]], [[]])
    assert Shards("out/test").manifest["kept"]["without a label"] == 1


def test_classes_that_look_like_lists_are_pointed_out(capsys):
    make("classify", {"a.csv": "text,label\na,joy\nb,joy;fear\n"})
    assert "Each of 'joy;fear' is one class. If they list several, pass --multi_label." in capsys.readouterr().out


def test_a_comma_need_not_mean_several_labels():
    files = {"a.csv": 'text,labels\na,"Food, drink"\nb,Toys\n'}
    assert make("classify", files, single_label=True, labels='Toys,"Food, drink"').manifest["num_labels"] == 2
    assert labels() == ["Food, drink", "Toys"]
    make("classify", {"a.csv": "text;labels\na;1,0\nb;0,0\n"})
    assert labels() == ["1", "0"]


@given(st.lists(st.text(st.characters(codec="utf-8")) | st.integers(), max_size=4), st.sampled_from([json.dumps, repr]))
def test_a_list_written_in_a_cell_comes_back(items, write):
    assert label_cells.items_of(write(items)) == items
