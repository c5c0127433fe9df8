"""Documents that share rows: every target counted once, none across documents, and little padding."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from chat_helpers import save_tokenizer
from helpers import SHARED, from_hub, needs_shared
from hypothesis import given
from hypothesis import strategies as st
from shard_helpers import contents, make, rows

from modelzoo.cli.main import main
from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import load_tokenizer
from modelzoo.data_preprocessing import bin_packing, create_hdf5_dataset, pipeline, preprocess, preprocess_data, spool
from modelzoo.data_preprocessing.samples import _sentences, sample_folder
from modelzoo.errors import InputError

FEATURES = ["input_ids", "attention_mask", "labels", "attention_span", "position_ids"]
COMPAT = SHARED / "compat/shards"


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def records_for(task, number=300):
    sentences = [" ".join(words) for words in _sentences()[:number]]
    return [
        {"text": text} if task == "lm" else {"prompt": text[:20], "completion": text[20:] + "."} for text in sentences
    ]


def packed_pieces(shards):
    """The (input, is counted, label) triples of each piece. The spans, positions and padding are checked on the way."""
    pieces = Counter()
    for row in rows(shards)["data"]:
        start = 0
        while row[1, start:].any():
            length = row[3, start] + 1
            piece = row[:, start : start + length]
            assert piece[4].tolist() == list(range(length)) == piece[3, ::-1].tolist()
            pieces[tuple(map(tuple, piece[:3].T.tolist()))] += 1
            start += length
        assert start > 0 and not row[[1, 3, 4], start:].any()
    return pieces


def unpacked_pieces(shards):
    real = (row[:, : np.flatnonzero(row[1])[-1] + 1] for row in rows(shards)["data"])
    return Counter(tuple(map(tuple, piece.T.tolist())) for piece in real)


def padding(lengths, capacity):
    return 1 - sum(lengths) / capacity / len(list(bin_packing.pack(lengths, int, capacity)))


@given(st.data(), st.sampled_from([1, 7, 40, 301, 5000]), st.integers(1, 50))
def test_every_piece_gets_one_row_and_no_row_overflows(data, capacity, window):
    lengths = data.draw(st.lists(st.integers(1, capacity), max_size=30))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bin_packing, "WINDOW", window)
        packed = list(bin_packing.pack(range(len(lengths)), lengths.__getitem__, capacity))
    assert sorted(index for row in packed for index in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in row) <= capacity for row in packed)


def test_rows_of_a_few_similar_pieces_are_planned(monkeypatch):
    lengths = (24 + np.random.default_rng(0).gamma(4, 3, 3000)).astype(int).tolist()
    assert padding(lengths, 104) < 0.01
    monkeypatch.setattr(bin_packing, "ACCEPTED_PADDING", 1)
    assert padding(lengths, 104) > 0.05


def test_small_windows_bound_the_lookahead_and_leave_one_short_row(monkeypatch):
    monkeypatch.setattr(bin_packing, "WINDOW", 30)
    upcoming = iter([5] * 1001)
    packed = bin_packing.pack(upcoming, int, 100)
    assert len(next(packed)) == 20 and upcoming.__length_hint__() == 1001 - 30
    assert [len(row) for row in packed] == [20] * 49 + [1]


@given(st.lists(st.text("ab c", min_size=1, max_size=60), min_size=1, max_size=12), st.integers(2, 20))
def test_every_target_of_every_document_is_counted_once(texts, length):
    shards = make(
        "lm", {"a.jsonl": jsonl({"text": text} for text in texts)}, pack_documents=True, max_seq_length=length
    )
    tokenizer, expected = load_tokenizer("out"), Counter()
    for text in texts:
        ids = [*tokenizer.encode(text), tokenizer.id_of("eos")]
        targets = [(ids[at], 1, ids[at + 1]) for at in range(len(ids) - 1)]
        expected.update(tuple(targets[at : at + length]) for at in range(0, len(targets), length))
    assert packed_pieces(shards) == expected
    assert shards.manifest["features"] == FEATURES and shards.columns["data"] == ((5, length), np.int32)


@pytest.mark.parametrize("task, flags", [("lm", {}), ("finetune", {}), ("finetune", {"too_long": "truncate"})])
def test_packed_rows_hold_exactly_the_unpacked_ones(task, flags, capsys):
    files, flags = {"a.jsonl": jsonl(records_for(task))}, flags | {"max_seq_length": 48, "shard_mb": 0.02}
    apart = make(task, files, no_pack=task == "lm", **flags)
    expected, dropped = unpacked_pieces(apart), apart.manifest["dropped"]
    packed = make(task, files, pack_documents=True, **flags)
    assert packed_pieces(packed) == expected and packed.manifest["dropped"] == dropped
    assert len(packed.manifest["shards"]) > 1 and bool(dropped) == (task == "finetune")

    share = 1 - sum(map(len, expected.elements())) / (len(packed) * 48)
    assert f"padding: {share:.2%}" in capsys.readouterr().out
    main(["inspect", "out"])
    shown = capsys.readouterr().out
    assert f"padding: {share:.2%}" in shown and "document 1:" in shown and "every checksum matches" in shown


@pytest.mark.parametrize("task", ["lm", "finetune"])
def test_splits_share_no_document_and_the_bytes_do_not_depend_on_how_the_job_ran(task, monkeypatch):
    flags = {"pack_documents": True, "max_seq_length": 128, "tokenizer": sample_folder("text", "lm")}
    everything = packed_pieces(make(task, {"a.jsonl": jsonl(records_for(task))}, **flags))
    flags |= {"val_fraction": 0.2, "shuffle": True}
    preprocess(task, "in", "plain", processes=1, **flags)
    train, val = packed_pieces(Shards("plain")), packed_pieces(Shards("plain/val"))
    assert train + val == everything and val.total() == 60 and not train & val

    monkeypatch.setattr(pipeline, "CHUNK_RECORDS", 40)
    append = spool.Spool.append

    def interrupted(self, encoded):
        append(self, encoded)
        if self.state["chunks"] == 3:
            self.commit()
            raise KeyboardInterrupt

    monkeypatch.setattr(spool.Spool, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        preprocess(task, "in", "resumed", processes=1, **flags)
    preprocess(task, "in", "resumed", processes=2, **flags)
    assert contents("resumed") == contents("plain")


@pytest.mark.parametrize("length, warns", [(16, True), (160, False)])
def test_high_padding_gets_a_warning_whose_advice_works(length, warns, capsys):
    make("lm", {"a.jsonl": jsonl([{"text": "\x01" * 10}] * 33)}, pack_documents=True, max_seq_length=length)
    assert ("A higher --max_seq_length" in capsys.readouterr().out) == warns


@pytest.mark.parametrize("flags", [{"no_pack": True}, {"min_seq_length": 5}])
def test_flags_that_contradict_packing_are_refused(flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags))}"):
        make("lm", {"a.txt": "text"}, pack_documents=True, **flags)


@pytest.mark.parametrize("mode, task", [("LMData_VSL", "lm"), ("Summarization_VSL", "finetune")])
def test_the_vendors_older_modes_pack(mode, task):
    expected = rows(make(task, {"a.jsonl": jsonl(records_for(task, 40))}, pack_documents=True, max_seq_length=64))
    flags = ["--input_dir", "in", "--huggingface_tokenizer", "out", "--max_seq_length", "64", "--use_ftfy", "False"]
    create_hdf5_dataset.main([mode, *flags, "--files_per_record", "3"])
    shards = Shards("data_dir")
    assert np.array_equal(rows(shards)["data"], expected["data"]) and shards.manifest["shards"][0]["rows"] == 3


def run_vendor_case(case):
    Path("input").symlink_to(COMPAT / case / "input")
    Path("config.yaml").write_text((COMPAT / case / "config.yaml").read_text().replace("..", str(COMPAT)))
    preprocess_data.main(["--config", "config.yaml"])
    return Shards("output"), Shards(COMPAT / case / "output")


@needs_shared
def test_the_vendors_packed_text_is_a_part_of_ours(capsys):
    ours, theirs = run_vendor_case("vsl-lm")
    assert ours.manifest["features"] == theirs.manifest["features"] and ours.columns == theirs.columns
    with np.load(COMPAT / "vsl-lm/batch.npz") as batch:
        assert np.array_equal(rows(theirs)["data"], np.stack([batch[name] for name in FEATURES], 1))

    def targets(shards):  # the vendor also predicts the next document from end-of-text
        triples = (triple for piece in packed_pieces(shards).elements() for triple in piece)
        return Counter(triple for triple in triples if triple[0] != ours.manifest["eos_id"])

    assert targets(theirs) < targets(ours)
    main(["inspect", str(theirs.folder), "--tokenizer", "output"])
    assert f"packed; padding: {1 - rows(theirs)['data'][:, 1].mean():.2%}" in capsys.readouterr().out


@needs_shared
@pytest.mark.parametrize("case", ["chat", "vsl-chat"])
def test_the_vendors_chat_configs_give_its_examples(case):
    ours, theirs = run_vendor_case(case)
    assert ours.manifest["dropped"] == {"broken": 1, "too long": 1} and len(ours) <= len(theirs)
    if case == "chat":
        assert np.array_equal(rows(ours)["data"], rows(theirs)["data"])
    else:
        assert packed_pieces(ours) == unpacked_pieces(Shards(COMPAT / "chat/output"))


@needs_shared
def test_real_text_leaves_little_padding():
    flags = {"document_end": "line", "max_seq_length": 256, "pack_documents": True, "processes": 1}
    text = SHARED / "data/wikitext-2-raw/wiki.valid.raw"
    preprocess("lm", text, "out", tokenizer=from_hub("openai-community/gpt2"), **flags)
    assert rows(Shards("out"))["data"][:, 1].mean() > 0.99


@pytest.mark.parametrize("options", [{}, {"pack_documents": True}])
@pytest.mark.parametrize("task", ["lm", "finetune"])
def test_each_text_begins_with_the_start_token_if_the_tokenizer_adds_one(task, options, monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_CHARS", 10)
    theirs, texts = save_tokenizer(Path("llama"), sentence_pieces=True), ["th h t", "h th"]
    records = [{"text": text} if task == "lm" else {"prompt": text, "completion": "t"} for text in texts]
    data = rows(make(task, {"a.jsonl": jsonl(records)}, tokenizer="llama", max_seq_length=32, **options))["data"]
    stream = (data if data.ndim == 1 else data[:, 0]).flatten().tolist()
    starts = [index for index, token in enumerate(stream) if token == theirs.bos_token_id]
    expected = [theirs(text).input_ids for text in texts]
    assert [stream[start : start + len(ids)] for start, ids in zip(starts, expected, strict=True)] == expected
