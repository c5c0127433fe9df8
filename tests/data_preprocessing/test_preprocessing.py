"""Raw files to shards: nothing lost, nothing misread, and the same bytes however the job ran."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from helpers import python
from hypothesis import given
from hypothesis import strategies as st
from shard_helpers import JSONL, TEXTS, contents, decoded, make, rows
from text_helpers import zstd

from modelzoo.cli.main import main
from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import Tokenizer, load_tokenizer
from modelzoo.data_preprocessing import fast_tokenizer, pipeline, preprocess
from modelzoo.data_preprocessing.reading import documents as reading
from modelzoo.data_preprocessing.samples import _topics, sample_folder
from modelzoo.errors import InputError


def parquet():
    import pyarrow as arrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(arrow.table({"id": range(5), "Text": TEXTS}), sink := arrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", ("\n" + JSONL.replace("}\n", "}\r\n\r\n")).encode("utf-8-sig")),
        ("a.JSONL", JSONL.replace('"text"', '"Text"').encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())),
        ("a.jsonl.zst", zstd.compress(JSONL[:30].encode()) + zstd.compress(JSONL[30:].encode())),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1)),
        ("a.parquet", parquet()),
    ],
    ids=range(7),
)
def test_every_container_gives_the_documents_back(name, content):
    assert decoded(make("lm", {name: content})) == TEXTS


@given(st.lists(st.text(max_size=900), min_size=1, max_size=5).filter(any), st.booleans())
def test_any_text_round_trips_however_it_is_cut(texts, fast):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "PIECE_CHARS", 40)
        patch.setattr(reading, "_AROUND_CUT", 10)
        patch.setattr(pipeline, "CHUNK_CHARS", 30)
        patch.setattr("modelzoo.data_preprocessing.tasks.base.Task.allow_fast", fast)
        shards = make("lm", {"a.jsonl": "\n".join(json.dumps({"text": text}) for text in texts)})
    assert decoded(shards) == [text for text in texts if text]
    assert shards.manifest["dropped"].get("empty", 0) == texts.count("")


def test_a_long_document_gets_the_ids_it_would_whole():
    text = "\n".join(_topics())
    shards = make("lm", {"a.txt": text})
    assert len(text) > 3 * reading.PIECE_CHARS
    assert shards.span("data", 0, len(shards) - 1).tolist() == Tokenizer.from_assets(shards.assets).encode(text)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ["# a\nb\n \n# c\n"]),
        ({"document_end": "line"}, ["# a", "b", "# c"]),
        ({"document_end": "blank_line"}, ["# a\nb", "# c"]),
        ({"document_pattern": "^# "}, ["# a\nb\n \n", "# c\n"]),
    ],
)
def test_what_ends_a_document(options, expected):
    assert decoded(make("lm", {"a.txt": "# a\r\nb\r\n \r\n# c\r\n"}, **options)) == expected


@pytest.mark.parametrize(
    "line, message",
    [(b"{oops", "not one JSON object"), (b'{"body": "x"}', "only 'body'"), (b'{"text": null}', "null"), (b'{"text": "\xe9"}', "0xE9"),
     (b'{"text": "\\ud800"}', "half of a character"), (b"[" * 9999, "not one JSON")],
    ids=range(6),
)  # fmt: skip
def test_a_broken_record_is_named_and_skipped_only_on_request(line, message):
    files = {"a.jsonl": JSONL.encode() + line}
    with pytest.raises(InputError, match=f"a.jsonl:6: .*{message}"):
        make("lm", files)
    shards = make("lm", files, skip_bad_records=True)
    assert decoded(shards) == TEXTS and shards.manifest["dropped"] == {"broken": 1}


@pytest.mark.parametrize("name, compress", [("a.jsonl.gz", gzip.compress), ("a.jsonl.zst", zstd.compress)])
def test_a_truncated_archive_is_refused(name, compress):
    with pytest.raises(InputError, match="truncated"):
        make("lm", {name: compress(JSONL.encode())[:-9]})


def test_cleaning_and_special_tokens_are_opt_in():
    files = {"a.jsonl": json.dumps({"text": "caf\u00c3\u00a9 \ufb01 a @-@ b<|endoftext|>c"})}
    assert decoded(make("lm", files, ftfy=True, wikitext_detokenize=True)) == ["caf\u00e9 fi a-b<|endoftext|>c"]
    assert decoded(make("lm", files, parse_special_tokens=True))[1] == "c"


@pytest.mark.parametrize("length", [2, 7, 500])
def test_packed_samples_make_every_token_after_the_first_a_label_once(length):
    corpus = make("lm", {"a.jsonl": JSONL})
    tokens = corpus.span("data", 0, len(corpus))
    inputs, mask, labels = rows(
        make("lm", {"a.jsonl": JSONL}, format="samples", max_seq_length=length, shard_mb=0.0002)
    )["data"].swapaxes(0, 1)
    assert inputs[mask > 0].tolist() == tokens[:-1].tolist() and labels[mask > 0].tolist() == tokens[1:].tolist()
    mask = rows(make("lm", {"a.jsonl": JSONL}, no_pack=True, max_seq_length=length))["data"][:, 1]
    assert mask.sum() == len(tokens) - len(TEXTS)


def test_split_dedup_and_shuffle():
    texts = [f"document {number % 50}" for number in range(80)]
    files, options = (
        {"a.txt": "\n".join(texts)},
        {"document_end": "line", "dedup": True, "shuffle": True, "val_fraction": 0.2},
    )
    train, held = decoded(make("lm", files, **options)), decoded(Shards("out/val"))
    assert sorted(train + held) == sorted(set(texts)) and len(held) == 10 and train != sorted(train, key=texts.index)
    assert Shards("out").manifest["dropped"] == {"duplicate": 30}
    assert decoded(make("lm", files, **options)) == train != decoded(make("lm", files, **options, seed=1))
    lone, tail = make("lm", files, val_fraction=0.25), Shards("out/val")
    assert len(tail) == round((len(lone) + len(tail)) / 4) and files["a.txt"].endswith(decoded(tail)[0])


def word_tokenizer(size, special):
    built = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    built.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    built.add_special_tokens(special)
    built.enable_truncation(2)
    built.enable_padding(length=9)
    built.save("words.json")
    return "words.json"


def test_large_ids_and_a_tokenizer_that_would_cut():
    shards = make("lm", {"a.txt": "w70000 w1 w2 w3"}, tokenizer=word_tokenizer(70_001, ["</s>"]))
    assert shards.span("data", 0, 99).tolist() == [70_000, 1, 2, 3, 70_001]
    with pytest.raises(InputError, match=r"words\.json has no end-of-text token"):
        make("lm", {"a.txt": "w1"}, tokenizer=word_tokenizer(3, []))


def test_one_huge_line_takes_bounded_memory():
    Path("big.jsonl").write_text(json.dumps({"text": "some words, " * 1_000_000}))
    tokenizer = sample_folder("text", "lm")
    tracemalloc.start()
    preprocess("lm", "big.jsonl", "out", tokenizer=tokenizer, processes=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * Path("big.jsonl").stat().st_size


def test_gigatoken_gives_the_same_ids_or_is_dropped(monkeypatch, capsys):
    tokenizer, texts = load_tokenizer(str(sample_folder("text", "lm"))), [*TEXTS, *_topics()]
    assert [
        ids.tolist() for ids in fast_tokenizer.FastTokenizer.of(tokenizer).encode_many(texts)
    ] == tokenizer.encode_many(texts)

    class Wrong:
        def encode(self, text):
            return np.zeros(1)

    monkeypatch.setattr(
        fast_tokenizer.FastTokenizer, "of", lambda tokenizer: fast_tokenizer.FastTokenizer(tokenizer, Wrong())
    )
    assert decoded(make("lm", {"a.jsonl": JSONL})) == TEXTS and "without gigatoken" in capsys.readouterr().out


KILLED = """
import os, sys
from modelzoo.cli.main import main
from modelzoo.data_preprocessing import spool, writer
spool.SECONDS_BETWEEN_COMMITS = 0
owner, name = {"encoding": (spool.Spool, "commit"), "writing": (writer.ShardWriter, "_flush")}[sys.argv[1]]
real, calls = getattr(owner, name), []
setattr(owner, name, lambda self: os.kill(os.getpid(), 9) if calls.append(1) or len(calls) == 3 else real(self))
main(sys.argv[2:])
"""


@pytest.mark.parametrize("phase", ["encoding", "writing"])
def test_a_killed_job_resumes_to_the_same_bytes_with_any_number_of_processes(phase):
    Path("a.txt").write_text("\n".join(_topics()) * 4)
    command = [
        "preprocess",
        "lm",
        "--input_dir",
        "a.txt",
        "--tokenizer",
        str(sample_folder("text", "lm")),
        "--shard_mb",
        "0.2",
    ]
    command += ["--document_end", "blank_line", "--shuffle", "--val_fraction", "0.1"]
    main([*command, "--output_dir", "whole", "--processes", "1"])
    python("-c", KILLED, phase, *command, "--output_dir", "killed", "--processes", "2", status=-9)
    with pytest.raises(InputError, match="half written"):
        Shards("killed")
    assert "Carrying on" in python("-m", "modelzoo", *command, "--output_dir", "killed", "--processes", "3")
    assert contents("killed") == contents("whole")


def test_a_folder_made_otherwise_is_not_overwritten(capsys):
    make("lm", {"a.jsonl": JSONL})
    before, tokenizer = contents("out"), sample_folder("text", "lm")
    preprocess("lm", "in", "out", tokenizer=tokenizer)
    assert "Nothing to do" in capsys.readouterr().out
    with pytest.raises(InputError, match="--shuffle was False"):
        preprocess("lm", "in", "out", tokenizer=tokenizer, shuffle=True)
    Path("in/a.jsonl").write_text(JSONL.replace("First", "Third"))
    with pytest.raises(InputError, match="other input"):
        preprocess("lm", "in", "out", tokenizer=tokenizer)
    with pytest.raises(InputError, match="not empty"):
        preprocess("lm", "in/a.jsonl", "in", tokenizer=tokenizer)
    assert contents("out") == before
