"""Reading our shards and the Cerebras Model Zoo's folders."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, tiny, train
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader

from modelzoo.cli.main import main
from modelzoo.common.data.permutation import permute
from modelzoo.common.data.shards import Shards
from modelzoo.data_preprocessing.samples import sample_folder
from modelzoo.errors import InputError
from modelzoo.models.catalog import model_folder
from modelzoo.models.t5 import spans


def loader(name, *overrides, training=True):
    return model_folder(name).code()[1 if training else 2](tiny(name, *overrides))


def write_h5(path, **datasets):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file[name] = data


@given(st.integers(1, 3000), st.integers(0, 9))
def test_the_shuffle_is_a_permutation(size, seed):
    order = permute(np.arange(size), size, seed)
    assert sorted(order) == list(range(size))
    assert size < 200 or abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.25


@needs_shared
@pytest.mark.parametrize("case", ["lm-default", "lm-noftfy", "lm-unpacked", "finetune", "mlm"])
def test_vendor_shards_give_what_h5py_gives(case):
    folder = SHARED / "compat/shards" / case / "output"
    files = [h5py.File(path, locking=False) for path in sorted(folder.glob("*.h5"))]
    expected = np.concatenate([file["data"] for file in files]).swapaxes(0, 1)
    expected = dict(zip(["input_ids", "attention_mask", "labels"], expected, strict=False))
    settings = [
        f"eval_input.data_dir={folder}",
        "eval_input.batch_size=999",
        "model.vocab_size=50257",
        "model.max_position_embeddings=128",
    ]
    if case == "mlm":
        expected |= zip(
            ["labels", "masked_lm_positions", "masked_lm_mask"], files[0]["labels"][()].swapaxes(0, 1), strict=True
        )
        settings += ["model.disable_nsp=true", "eval_input.data_processor=BertHDF5DataProcessor"]
    (batch,) = loader("bert" if case == "mlm" else "gpt2", *settings, training=False)
    assert all(np.array_equal(batch[name], values) for name, values in expected.items())


def test_a_corpus_is_cut_across_files():
    write_h5("a/0.h5", data=np.arange(7, dtype=np.uint16))
    write_h5("a/1.h5", data=np.arange(7, 12, dtype=np.uint16))
    settings = ["eval_input.data_dir=a", "eval_input.max_sequence_length=4", "model.vocab_size=12"]
    (batch,) = loader("gpt2", *settings, training=False)
    assert batch["labels"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    (batch,) = loader("gpt2", *settings, "eval_input.pad_last=true", training=False)
    assert batch["labels"][batch["attention_mask"] > 0].tolist() == list(range(1, 12))
    with pytest.raises(InputError, match=r"token id 7, but model\.vocab_size is 5"):
        train("gpt2", tiny("gpt2", *settings, "model.vocab_size=5", "eval_input.num_workers=1"), mode="eval")


def test_mixtures_and_subsets():
    write_h5("a/0.h5", data=np.arange(100, dtype=np.int32).repeat(6).reshape(100, 3, 2))
    write_h5("b/0.h5", data=np.full((4, 3, 2), 500, np.int32))
    mixture = "train_input.mixture=[{data_dir: a, weight: 1, data_subset: 0.0-0.5}, {data_dir: b, weight: 3}]"
    batches = loader("gpt2", mixture, "train_input.data_dir=null", "train_input.num_samples=40", "model.vocab_size=999")
    seen = Counter(int(first) for _ in range(5) for batch in batches for first in batch["input_ids"][:, 0])
    assert seen == dict.fromkeys(range(50), 1) | {500: 150}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same_batches_after_a_read_in_the_parent(start):
    alone = loader("bert", "train_input.num_samples=32")
    assert alone.dataset[0]["input_ids"].shape == (64,)
    options = {"batch_sampler": list(alone.batch_sampler), "collate_fn": alone.collate_fn}
    together = DataLoader(alone.dataset, num_workers=2, multiprocessing_context=start, **options)
    assert_close(list(together), list(DataLoader(alone.dataset, **options)), rtol=0, atol=0)


@pytest.mark.parametrize("whole_word", [False, True])
def test_masking(whole_word):
    dataset = loader("bert", f"train_input.mask_whole_word={whole_word}").dataset
    rows, tokenizer = np.arange(600), dataset.tokenizer
    original, batch = dataset.table.take(rows)["input_ids"], dataset.batch(rows, 0)
    row, column = np.nonzero(batch["masked_lm_mask"])
    at = (row, batch["masked_lm_positions"][row, column])
    assert np.array_equal(batch["labels"][row, column], original[at]) and original[at].min() > tokenizer.id_of("mask")
    assert len(row) / batch["attention_mask"].sum() == pytest.approx(0.15, abs=0.015)
    assert (batch["input_ids"][at] == tokenizer.id_of("mask")).mean() == pytest.approx(0.8, abs=0.03)
    assert (batch["input_ids"][at] == original[at]).mean() == pytest.approx(0.1, abs=0.03)
    chosen = np.zeros(original.shape, bool)
    chosen[at] = True
    assert np.array_equal(batch["input_ids"][~chosen], original[~chosen])
    inside = tokenizer.continues_word[original[:, 1:]] & (original[:, :-1] > tokenizer.id_of("mask"))
    assert (chosen[:, 1:] == chosen[:, :-1])[inside].all() == whole_word
    assert not np.array_equal(dataset.batch(rows, 1)["labels"], batch["labels"])


@given(st.integers(2, 600))
def test_span_corruption_loses_nothing(length):
    source, target = spans.corrupt(np.arange(length), range(-1, -99, -1), np.random.default_rng(length))
    assert sorted(token for token in source + target if token >= 0) == list(range(length))
    assert [token for token in source if token < 0] == [token for token in target if token < 0]
    assert (spans.raw_length(512), sum(spans.noise_of(568)) + 1) == (568, 114)


def test_grouping_by_length_keeps_every_row_and_resumes():
    batches = loader("bert/classifier", "train_input.group_by_length=true", "train_input.drop_last=false")
    order = [indices.tolist() for indices in batches.batch_sampler.starting_at(0)]
    assert sorted(row for indices in order for row in indices) == list(range(len(batches.dataset)))
    assert [indices.tolist() for indices in batches.batch_sampler.starting_at(8 * 70)] == order[70:]
    assert np.mean([batch["attention_mask"].float().mean() for batch in batches]) > 0.8


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_a_damaged_shard_is_refused(damage, capsys):
    shard = Path(shutil.copytree(sample_folder("text", "bert"), "copy")) / "shard_00000.h5"
    main(["inspect", "copy"])
    out = capsys.readouterr().out
    assert "[CLS]" in out and "intact" in out
    data = bytearray(shard.read_bytes())
    data[600_000] ^= 1
    shard.unlink() if damage == "delete" else shard.write_bytes(data if damage == "flip" else data[:-1])
    with pytest.raises(InputError, match=r"shard_00000\.h5 is damaged"):
        (shards := Shards("copy")).take(np.arange(len(shards)))
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "copy"])


def csv_folder(rows):
    Path("csv").mkdir()
    with open("csv/a-1.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    Path("csv/meta.dat").write_text(f"a-1.csv {len(rows)}\n")
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\n,\n")
    Path("labels.json").write_text(json.dumps({"O": 0, "B-x": 1}))
    return [
        "train_input.data_dir=csv",
        "train_input.vocab_file=vocab.txt",
        "train_input.max_sequence_length=8",
        "model.vocab_size=8",
        "model.max_position_embeddings=8",
    ]


IDS, REAL, SEGMENTS = [2, 5, 7, 3, 6, 3, 0, 0], [1] * 6 + [0, 0], [0, 0, 0, 0, 1, 1, 0, 0]
PIECES = ["[CLS]", "the", ",", "[SEP]", "cat", "[SEP]"]


@pytest.mark.parametrize(
    "name, row, extra",
    [
        ("bert", {"tokens": PIECES, "segment_ids": SEGMENTS[:6], "is_random_next": 1}, ["train_input.data_processor=BertCSVDynamicMaskDataProcessor"]),
        ("bert", {"input_ids": IDS, "attention_mask": REAL, "token_type_ids": SEGMENTS, "masked_lm_weights": [1, 0],
                  "masked_lm_positions": [4, 0], "labels": [6, 0], "next_sentence_label": 1}, []),
        ("bert/token_classifier", {"tokens": " ".join(PIECES), "labels": "O O O O B-x O"}, ["model.num_classes=2", "train_input.label_vocab_file=labels.json"]),
        ("bert/qa", {"input_ids": IDS, "input_mask": REAL, "segment_ids": SEGMENTS, "start_position": 4, "end_position": 4, "unique_id": 1}, []),
    ],
)  # fmt: skip
def test_the_vendors_bert_csv(name, row, extra):
    settings = csv_folder([row] * 8) + extra
    (batch,) = loader(name, *settings)
    assert batch["attention_mask"][0].tolist() == REAL and (batch["input_ids"][0] != torch.tensor(IDS)).sum() <= (
        name == "bert"
    )
    assert train(name, tiny(name, *settings), 1).step == 1


def test_a_csv_cell_is_never_evaluated():
    settings = csv_folder([{"tokens": "open('ran', 'w')"}] * 8)
    with pytest.raises(InputError, match=r"a-1\.csv:2: the row cannot be read"):
        loader("bert", *settings)
    assert not Path("ran").exists()


def test_glue_files_are_read_directly():
    settings = csv_folder([{"unused": 1}])
    Path("csv/train.tsv").write_text("sentence1\tsentence2\tgold_label\n" + "the,\tcat\tneutral\n" * 8)
    (batch,) = loader(
        "bert/classifier", *settings, "model.num_labels=3", "train_input.data_processor=MNLIDataProcessor"
    )
    assert [batch[name][0].tolist() for name in ("input_ids", "token_type_ids", "labels")] == [IDS, SEGMENTS, 1]


def test_the_vendors_t5_text():
    Path("text").mkdir()
    Path("vocab.txt").write_text("<pad>\n<s>\n</s>\n<unk>\na\nb\n")
    Path("text/one").write_text("a b zzz\n" * 40)
    Path("text/two").write_text("b b\n" * 40)
    settings = [
        "train_input.data_dir=text",
        "train_input.src_vocab_file=vocab.txt",
        "model.src_vocab_size=6",
        "train_input.src_max_sequence_length=8",
    ]
    Path("text/meta.dat").write_text("one 40\n")
    batch = next(iter(loader("t5", *settings, "train_input.shuffle=false")))
    assert batch["input_ids"][0].tolist() == [4, 5, 3, 4, 5, 3, 4, 37] and batch["labels"][0].tolist() == [37, 5, 2]
    Path("text/meta.dat").write_text("text/one text/two 40\n")
    batch = next(
        iter(
            loader(
                "t5",
                *settings,
                "train_input.tgt_max_sequence_length=4",
                "train_input.data_processor=TransformerDynamicDataProcessor",
            )
        )
    )
    assert [batch[name][0, :4].tolist() for name in ("input_ids", "decoder_input_ids", "labels")] == [
        [4, 5, 3, 0],
        [1, 5, 5, 2],
        [5, 5, 2, 0],
    ]


def test_a_shard_that_the_user_has_open_is_still_read():
    write_h5("a/0.h5", data=np.arange(7, dtype=np.uint16))
    with h5py.File("a/0.h5"):
        assert Shards("a").span("data", 0, 7).tolist() == list(range(7))
