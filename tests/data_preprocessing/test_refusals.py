"""Following a refusal's advice mends the problem, and folders from the first release stay usable."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from shard_helpers import make
from text_helpers import jsonl

from modelzoo.data_preprocessing import preprocess
from modelzoo.errors import InputError

RELEASE = ROOT / "tests/release/fixtures"
LANGUAGES = {"source_lang": "en", "target_lang": "de"}
POSITIONS = {"text_columns": "1", "label_column": "2"}
TWO_TEXTS = jsonl([{"text": "caf\u00e9"}, {"text": "two"}]).replace("\\u00e9", "\u00e9")
TWO_ROWS = "text,label\ncaf\u00e9,1\ntwo,0\n"
UNMARKED = {"encoding": "utf-16-le"}
ONTONOTES = "doc 0 0 Mira NNP B-x\ndoc 0 1 runs VBZ O\ndoc 0 2 far RB O\n\n" * 2

# The task, its files, the flags that are refused, and those that the refusal advises. Each input has two examples.
CASES = [
    ("lm", {"a.jsonl": TWO_TEXTS.encode("latin-1")}, {}, {"encoding": "cp1252"}),
    ("lm", {"a.jsonl": TWO_TEXTS.encode("utf-16-le")}, {}, UNMARKED),
    ("lm", {"a.txt": "a\nb".encode("utf-16-le")}, {"document_end": "line", "encoding": "utf-16"}, UNMARKED),
    ("lm", {"a.txt": "a\nb"}, {"document_end": "line", "encoding": "hex"}, {"encoding": "cp1252"}),
    ("lm", {"a.jsonl": jsonl([{"body": "a"}] * 2)}, {}, {"text_key": "body"}),
    ("lm", {"a.jsonl": TWO_TEXTS + "{"}, {}, {"skip_bad_records": True}),
    ("lm", {"a.jsonl": jsonl([{"text": ["a"], "body": "a"}] * 2)}, {}, {"text_key": "body"}),
    ("lm", {"a.csv": "1,so good\n2,so bad\n"}, {}, {"text_key": "2"}),
    ("lm", {"a.csv": "id,body\n1,good\n2,bad\n"}, {}, {"text_key": "body"}),
    ("finetune", {"a.jsonl": jsonl([{"q": "a", "a": "b"}] * 2)}, {}, {"prompt_key": "q", "completion_key": "a"}),
    ("finetune", {"a.tsv": "is it so\tit is\nand now\tno more\n"}, {}, {"prompt_key": "1", "completion_key": "2"}),
    ("finetune", {"a.jsonl": jsonl([{"q": "a", "more": "b", "output": "c"}] * 2)}, {"prompt_key": "q,mroe"}, {"prompt_key": "q,more"}),
    ("finetune", {"a.jsonl": jsonl([{"prompt": "a b c d", "completion": "e"}] * 2)}, {"max_seq_length": 2}, {"too_long": "truncate"}),
    ("finetune", {"a.jsonl": jsonl([{"prompt": "a", "completion": "e"}] * 2)}, {"min_seq_length": 9}, {"min_seq_length": 2}),
    ("translation", {"a.en": "a\nb\n", "a.de": "c\nd\n"}, {}, LANGUAGES),
    ("translation", {"a.en": "a\nb\n"}, LANGUAGES, {"target_lang": None}),
    ("translation", {"a.en": "a\nb\n".encode("utf-16-le"), "a.de": "c\nd".encode("utf-16-le")}, LANGUAGES, UNMARKED),
    ("translation", {"a.jsonl": jsonl([{"translation": {"en": "a", "fr": "b"}}] * 2)}, LANGUAGES, {"target_lang": "fr"}),
    ("translation", {"a.tsv": "the cat\tdie Katze\na dog\tein Hund\n"}, LANGUAGES, {"source_lang": "1", "target_lang": "2"}),
    ("classify", {"a.csv": TWO_ROWS.encode("utf-16-le")}, {}, UNMARKED),
    ("classify", {"a.csv": TWO_ROWS.encode("latin-1")}, {}, {"encoding": "cp1252"}),
    ("classify", {"a.csv": "so good,1\nso bad,0\n"}, {}, POSITIONS),
    ("classify", {"a.csv": "tweet,mood\na,x\nb,y\n"}, {}, {"text_columns": "tweet", "label_column": "mood"}),
    ("classify", {"a.csv": "tweet,mood\na,x\nb,y\n"}, POSITIONS, {"header": "yes"}),
    ("classify", {"a.csv": "good,x\nbad,y\n"}, POSITIONS, {"header": "no"}),
    ("classify", {"a.csv": "it broke,quality\nit tore,quality\n"}, {}, {"header": "no", **POSITIONS}),
    ("classify", {"a.csv": "so good,1\nso bad,0\n"}, {"text_columns": "3", "label_column": "2"}, POSITIONS),
    ("classify", {"a.csv": "text,mood\na,x\nb,y\n"}, {}, {"label_column": "mood"}),
    ("classify", {"a.csv": "text,mood\na,x\nb,y\n"}, {}, {"no_labels": True}),
    ("classify", {"train.csv": "text,mood\na,x\nb,y\n", "test.csv": "id,text\n1,a\n"}, {}, {"label_column": "mood"}),
    ("classify", {"a.csv": "title,body,label\na,b,x\nc,d,y\n"}, {}, {"text_columns": "title,body"}),
    ("classify", {"a.csv": "text,label\na,\nb,\n"}, {}, {"no_labels": True}),
    ("classify", {"a.csv": "text,label\na,0.5\nb,1\n"}, {}, {"regression": True}),
    ("classify", {"a.csv": 'text,label\na,"1,2"\nb,1\n'}, {}, {"multi_label": True}),
    ("classify", {"a.csv": "text,label\na,x\nb,y\n"}, {"regression": True}, {"regression": False}),
    ("classify", {"a.csv": "text,label\na,Yes\nb,yes\n"}, {}, {"labels": "Yes,yes"}),
    ("classify", {"a.csv": 'text,label\na,"x, y"\nb,z\n'}, {"labels": "z"}, {"labels": 'z,"x, y"'}),
    ("tokens", {"a.txt": "Hello\nGoodbye\n"}, {}, {"no_labels": True}),
    ("tokens", {"a.conll": "1 a NN x\n2 b VB y\n\n" * 2}, {}, {"tag_column": "3"}),
    ("tokens", {"a.conll": "a O\n\nb O\n"}, {"tag_column": "upos"}, {"tag_column": "2"}),
    ("tokens", {"a.conll": ONTONOTES}, {}, {"word_column": "4", "tag_column": "6"}),
    ("tokens", {"a.conll": "a O\n\nb O\n".encode("utf-16-le")}, {}, UNMARKED),
    ("tokens", {"a.jsonl": jsonl([{"forms": ["a"], "tags": ["O"]}] * 2)}, {}, {"word_column": "forms"}),
    ("tokens", {"a.jsonl": jsonl([{"tokens": ["a"], "marks": ["O"]}] * 2)}, {}, {"tag_column": "marks"}),
    ("qa", {"a.json": jsonl({"context": text, "question": "?"} for text in "ab").encode("utf-16-le")}, {}, UNMARKED),
]  # fmt: skip


@pytest.mark.parametrize(
    "task, files, refused, advised", CASES, ids=[f"{case[0]}-{'-'.join(case[3])}" for case in CASES]
)
def test_the_advised_flags_mend_the_problem(task, files, refused, advised):
    with pytest.raises(InputError) as refusal:
        make(task, files, **refused)
    assert all(f"--{flag}" in str(refusal.value) for flag in advised)
    assert "encoding" not in advised or advised["encoding"] in str(refusal.value)
    assert make(task, files, **refused | advised).manifest["kept"]["documents"] == 2


@pytest.mark.parametrize(
    "task, files, advice, mended",
    [
        ("lm", {"train.txt": "a", "test.txt": ""}, "test.txt.*Move those files", {"train.txt": "a"}),
        ("classify", {"a.csv": "text,label\na, b,1\n"}, "Put quotes around", {"a.csv": 'text,label\n"a, b",1\n'}),
        ("classify", {"a.csv": "text,label,Label\na,1,2\n"}, "Rename one", {"a.csv": "text,label,old\na,1,2\n"}),
        ("qa", {"a.jsonl": '{"passage": "a", "question": "b"}'}, "Name them context", {"a.jsonl": '{"context": "a", "question": "b"}'}),
    ],
)  # fmt: skip
def test_the_advised_change_to_the_files_mends_the_problem(task, files, advice, mended):
    with pytest.raises(InputError, match=advice):
        make(task, files)
    assert make(task, mended).manifest["kept"]["documents"] == 1


def run_again(task):
    for folder in ("tokenizers", f"raw/{task}"):
        shutil.copytree(RELEASE / folder, folder)
    options = json.loads((RELEASE / "shards.json").read_text())[task]["options"]
    return preprocess(task, f"raw/{task}", "out", **options)


@pytest.mark.parametrize("task", ["lm", "finetune", "bert", "t5", "translation", "classify", "tokens", "qa"])
def test_a_folder_that_the_first_release_finished_has_nothing_to_do(task, capsys):
    shutil.copytree(RELEASE / "shards" / task, "out")
    run_again(task)
    assert "Nothing to do" in capsys.readouterr().out


def test_a_job_that_the_first_release_left_unfinished_starts_again():
    finished = json.loads((RELEASE / "shards/qa/data_params.json").read_text())
    Path("out/.unfinished").mkdir(parents=True)
    job = {key: finished[key] for key in ("task", "settings", "tokenizer_sha256", "inputs")}
    Path("out/.unfinished/job.json").write_text(json.dumps(job))
    Path("out/.unfinished/train.json").write_text('{"chunks": 1, "bytes": 9, "documents": 1, "counts": {}}')
    assert run_again("qa")["kept"] == finished["kept"]
