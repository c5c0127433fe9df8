"""Each preprocessing task, and the vendor's scripts."""

import csv
import json
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import ROOT, SHARED, from_hub, needs_shared, python
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from shard_helpers import JSONL, decoded, make, records, rows

from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import Tokenizer, load_tokenizer
from modelzoo.data_preprocessing import create_hdf5_dataset, preprocess, preprocess_data
from modelzoo.data_preprocessing.samples import _topics, sample_folder
from modelzoo.errors import InputError


def test_finetune_puts_the_loss_on_the_completion():
    pairs = [
        {"prompt": "Q: the loop", "completion": " ends"},
        {"prompt": "word " * 40, "completion": " yes"},
        {"prompt": "x", "completion": ""},
    ]
    files = {"a.jsonl": "\n".join(map(json.dumps, pairs))}
    shards = make("finetune", files, max_seq_length=16)
    ((_, mask, labels),), tokenizer = rows(shards)["data"], Tokenizer.from_assets(shards.assets)
    assert tokenizer.decode(labels[mask > 0]) == " ends<|endoftext|>"
    assert shards.manifest["dropped"] == {"empty completion": 1, "too long": 1}
    _, mask, labels = rows(make("finetune", files, max_seq_length=16, too_long="truncate"))["data"][1]
    assert tokenizer.decode(labels[mask > 0]) == " yes<|endoftext|>"


@pytest.mark.parametrize("mlm_only", [False, True])
def test_bert_rows_hold_every_token_once(mlm_only):
    texts = _topics()[:12]
    shards = make(
        "bert", {f"{index}.txt": text for index, text in enumerate(texts)}, mlm_only=mlm_only, max_seq_length=32
    )
    table, tokenizer = rows(shards), Tokenizer.from_assets(shards.assets)
    is_random = table.get("next_sentence_label", 0)
    own = (table["input_ids"] > tokenizer.id_of("mask")) & (table["token_type_ids"] * is_random == 0)
    assert table["input_ids"][own].tolist() == [token for text in texts for token in tokenizer.encode(text)]
    assert mlm_only or 0.4 < is_random.mean() < 0.6


def test_parallel_files():
    languages = {"source_lang": "en", "target_lang": "de"}
    shards = make("translation", {"a.en": "one\ttab\n\nthree\n", "a.de": "eins\nzwei\ndrei\n\n"}, **languages)
    table, tokenizer = rows(shards), Tokenizer.from_assets(shards.assets)
    assert [tokenizer.decode(ids, special=False) for ids in (*table["input_ids"], *table["labels"])] == [
        "one\ttab",
        "three",
        "eins",
        "drei",
    ]
    with pytest.raises(InputError, match=r"a\.en has 2 lines and .*a\.de has 1"):
        make("translation", {"a.en": "one\ntwo\n", "a.de": "eins\n"}, **languages)


CELLS = [('"Good," she said', "1"), ('a 6" nail; fine', "0"), ('it ends in "quotes"', "1")]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in CELLS)),
        (
            "a.tsv",
            'Text\tLabel\r\n"""Good,"" she said"\t1\r\n"a 6"" nail; fine"\t0\r\n\t\r\n"it ends in ""quotes"""\t1\r\n'.encode(
                "utf-16"
            ),
        ),
        (
            "a.csv",
            'sep=;\nMy reviews;;\n\n LABEL ;text;\n1,0;"""Good,"" she said";\n0;"a 6"" nail; fine";\n1;it ends in "quotes";\n'.encode(
                "utf-8-sig"
            ),
        ),
    ],
    ids=["glue", "excel", "european"],
)
def test_tables_as_people_save_them(name, content):
    labels = rows(make("classify", {name: content}))["labels"]
    assert [(record["text"], str(label)) for record, label in zip(records(), labels, strict=True)] == CELLS


@given(st.lists(st.text('ab ,;"\t\n', min_size=1).filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;|"))
def test_the_table_reader_inverts_pythons_writer(texts, separator):
    with open("made", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *((text, "x") for text in texts)])
    make("classify", {"a.csv": Path("made").read_bytes()})
    assert [record["text"] for record in records()] == texts


def test_tabs_and_open_quotes_inside_tsv_text():
    make("classify", {"a.tsv": 'sentence\tlabel\n"opens\t1\nhas\ta tab\t0\ncloses"\t1\n'})
    assert [record["text"] for record in records()] == ['"opens', "has\ta tab", 'closes"']


@pytest.mark.parametrize(
    "content, message",
    [("good,1\nbad,0\n", "no header"), ("text,label\na, b,1\n", "a.csv:2: the row has 3 cells"), ('text,label\n"a,1\nb,0\n', "a.csv:2: a quote"),
     ("text,label\na,\n", "a.csv:2: the label is missing"), ("text,label\na,0.5\n", "--regression"), ("text,mood\na,x\n", "--label_column"),
     ("text,label\na,Yes\nb,yes\n", "differ only in case"), ("text,label\na,s\u00ed\nb,si\u0301.\n", "Unicode form")],
)  # fmt: skip
def test_a_doubtful_table_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        make("classify", {"a.csv": content})


def test_a_stray_label_is_pointed_out(capsys):
    make("classify", {"a.csv": "text,label\na,0\nb,1\nc,0\nd,1\nTotal,2\n"})
    assert "only once, and each becomes a class: '2'." in capsys.readouterr().out


def test_conll_with_tab_only_breaks_and_long_sentences():
    shards = make(
        "tokens", {"a.conll": "-DOCSTART- -X- O\n\nthe\tO\n#\tB-x\n\t\n" + "the DT I-x\n" * 10}, max_seq_length=8
    )
    table = rows(shards)
    assert [len(record["words"]) for record in records()] == [2, 10] and table["record"].tolist() == [0, 1, 1]
    assert [shards.manifest["labels"][index] for index in table["labels"][table["loss_mask"] > 0]] == [
        "O",
        "B-x",
        *["I-x"] * 10,
    ]


def test_qa_windows_cover_the_context_and_point_at_the_answer():
    context = "the value is " * 20 + "Forty Two" + " and so on" * 20
    question = {"id": "q", "question": "what?", "answers": [{"text": "Forty Two", "answer_start": context.index("F")}]}
    squad = {"data": [{"paragraphs": [{"context": context, "qas": [question]}]}]}
    table = rows(make("qa", {"a.json": json.dumps(squad)}, max_seq_length=32, doc_stride=12))
    spans = [
        context[offsets[start, 0] : offsets[end, 1]]
        for offsets, (start, end) in zip(table["offsets"], table["labels"], strict=True)
        if start
    ]
    assert set(spans) == {"Forty Two"} and len(spans) < len(table["labels"]) and table["offsets"].max() == len(context)
    question["answers"][0]["answer_start"] += 1
    with pytest.raises(InputError, match="is not at character"):
        make("qa", {"a.json": json.dumps(squad)})


@pytest.mark.parametrize("kind", ["0/255", "classes", "palette", "colours", "volume"])
def test_masks_of_every_kind(kind):
    classes = np.arange(48, dtype=np.uint8).reshape(6, 8) % (2 if kind == "0/255" else 3)
    image = np.random.default_rng(0).integers(255, size=(6, 8, 3), dtype=np.uint8)
    for folder in ("images", "masks"):
        Path("in", folder).mkdir(parents=True)
    if kind == "volume":
        image, classes = image.astype(np.float32), np.stack([classes] * 3, -1)
        np.save("in/images/a.npy", image)
        np.save("in/masks/a.npy", classes)
    else:
        colours = np.array([[0, 0, 0], [0, 200, 0], [200, 0, 0]], np.uint8)
        mask = Image.fromarray({"0/255": classes * 255, "colours": colours[classes]}.get(kind, classes))
        if kind == "palette":
            mask.putpalette(colours[::-1].tobytes())
        Image.fromarray(image).save("in/images/a.png")
        mask.save("in/masks/a_mask.png")
    assert preprocess("images", "in", "out")["num_classes"] == classes.max() + 1
    with h5py.File("out/shard_00000.h5") as file:
        assert np.array_equal(file["example_0/label"][0], classes) and file.attrs["n_examples"] == 1
        assert np.array_equal(file["example_0/image"], image[None] if kind == "volume" else image.transpose(2, 0, 1))


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram", "char"])
def test_trained_tokenizers(kind):
    Path("a.txt").write_text("\n".join(_topics()[:20]))
    assert preprocess("tokenizer", "a.txt", "made", type=kind, vocab_size=400)["vocab_size"] <= 400
    tokenizer, text = load_tokenizer("made"), "the assert statement"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert not {tokenizer.roles.get("eos"), tokenizer.roles.get("sep")} & set(
        tokenizer.encode("a </s> [SEP] <|endoftext|>")
    )
    if kind != "unigram":  # the same again, or this would be refused
        preprocess("tokenizer", "a.txt", "made", type=kind, vocab_size=400)
    if kind in ("bpe", "wordpiece"):
        source = ",".join(tokenizer.backend.model.save("."))
        assert load_tokenizer(source).encode(_topics()[3]) == tokenizer.encode(_topics()[3])


def test_the_vendors_scripts(capsys):
    Path("in").mkdir()
    Path("in/a.jsonl").write_text(JSONL)
    tokenizer = str(sample_folder("text", "lm"))
    expected = preprocess("lm", "in", "ours", tokenizer=tokenizer, format="samples", max_seq_length=8)["kept"]
    flags = ["--input_dir", "in", "--huggingface_tokenizer", tokenizer, "--max_seq_length", "8", "--use_ftfy", "False"]
    create_hdf5_dataset.main(["LMData", *flags, "--files_per_record", "2", "--output_name", "x"])
    assert Shards("data_dir").manifest["kept"] == expected and Shards("data_dir").manifest["shards"][0]["rows"] == 2
    assert "No effect here: output_name" in capsys.readouterr().out
    with pytest.raises(InputError, match="short_seq_prob"):
        create_hdf5_dataset.main(["LMData", *flags, "--short_seq_prob", "0.1"])
    python(
        ROOT / "data_preprocessing/create_bert_dataset.py",
        *flags[:2],
        "--tokenizer",
        sample_folder("text", "bert"),
        "--output_dir",
        "b",
    )
    assert Shards("b").task == "bert"


@needs_shared
@pytest.mark.parametrize(
    "case, task", [("lm-default", "lm"), ("lm-unpacked", "lm"), ("finetune", "finetune"), ("mlm", "bert")]
)
def test_the_vendors_configs(case, task):
    from_hub("openai-community/gpt2")
    Path("input").symlink_to(SHARED / "compat/shards" / case / "input")
    preprocess_data.main(["--config", str(SHARED / "compat/shards" / case / "config.yaml")])
    ours, theirs = Shards("output"), Shards(SHARED / "compat/shards" / case / "output")
    assert ours.task == task and len(ours) >= len(theirs)
    if task == "lm":
        assert rows(ours)["data"][0, 0, :5].tolist() == rows(theirs)["data"][0, 0, :5].tolist()


@needs_shared
def test_real_text_comes_back_exactly():
    gpt2, folder = from_hub("openai-community/gpt2"), SHARED / "data/wikitext-2-raw"
    preprocess("lm", folder, "wiki", tokenizer=gpt2)
    assert decoded(Shards("wiki")) == [path.read_text() for path in sorted(folder.iterdir())]
    path = SHARED / "compat/shards/lm-default/input/docs.jsonl"
    preprocess("lm", path, "docs", tokenizer=gpt2)
    assert decoded(Shards("docs")) == [
        text for line in path.read_bytes().splitlines() if (text := json.loads(line)["text"])
    ]


@needs_shared
def test_real_tagged_words_are_all_read():
    manifest = preprocess("tokens", SHARED / "data/wnut17", "out", tokenizer=sample_folder("text", "bert"))
    assert manifest["kept"]["documents"] == 3394 and len(manifest["labels"]) == 13
    assert Counter(len(records(folder)) for folder in ("out/val", "out/test")) == {1009: 1, 1287: 1}
