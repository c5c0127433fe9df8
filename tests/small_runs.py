"""Folders of made-up data for every model, and cheap runs on them, for tests that compare two ways to do one thing."""

import itertools
import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import small_data
from PIL import Image

from modelzoo.cli.main import main
from modelzoo.common.data.shards import Shards
from modelzoo.common.run_utils import run
from modelzoo.data_preprocessing import preprocess
from modelzoo.models.catalog import model_folder

ALL, FIRST, SECOND = range(24), range(8), range(8, 24)  # example numbers


@dataclass(frozen=True)
class Job:
    """A model, and the kind of data that it reads: a preprocessing task, `digits` or `premasked`."""

    model: str
    task: str
    packed: bool = False

    def __str__(self):
        return f"{self.model.split('/')[-1]}-{self.task}"


# An example makes the same rows in whichever folder it is, so these can be split over folders.
JOBS = [
    Job("fc_mnist", "digits"),
    Job("bert", "premasked"),
    Job("bert/classifier", "classify"),
    Job("bert/token_classifier", "tokens"),
    Job("bert/qa", "qa"),
    Job("gpt2", "finetune"),
    Job("llama", "finetune"),
    Job("gptj", "finetune"),
    Job("t5", "translation"),
    Job("unet", "images"),
]
# Here a row depends on its neighbours, or is masked at random according to its place in the folder.
CORPUS_JOBS = [Job("bert", "bert"), Job("gpt2", "lm"), Job("t5", "t5")]

# Ways to name all the rows, in order. With each, the other keys below select every row once.
SOURCES = ["one folder", "mixture of one", "two folders", "mixture of two"]


def parts_of(source):
    return [ALL] if source in SOURCES[:2] else [FIRST, SECOND]


def _write_premasked(folder, numbers, max_seq_length=24):
    """BERT's rows with their masks drawn in advance, in a plain HDF5 file."""

    def row(number):
        random, real = np.random.default_rng(number), np.arange(max_seq_length) < 6 + 7 * (number % 3)
        ids = np.resize(random.integers(5, 20, 2), max_seq_length) * real
        positions = np.sort(random.permutation(real.sum())[:3])
        labels, ids[positions] = ids[positions], 4
        return {
            "input_ids": ids,
            "attention_mask": real,
            "token_type_ids": real & (np.arange(max_seq_length) > 2),
            "labels": labels,
            "masked_lm_positions": positions,
            "masked_lm_mask": np.arange(3) <= number % 3,
            "next_sentence_label": [number % 2],
        }

    rows = list(map(row, numbers))
    folder.mkdir()
    with h5py.File(folder / "rows.h5", "w") as file:
        for name in rows[0]:
            file[name] = np.array([one[name] for one in rows], np.int32)


class Lab:
    """Makes each folder and each checkpoint once, when it is first asked for."""

    def __init__(self, root):
        self.root, self._numbers = root, itertools.count()
        self.tokenizer, self.folder, self.trained = map(cache, (self._tokenizer, self._folder, self._trained))

    def new_path(self):
        return self.root / str(next(self._numbers))

    def _tokenizer(self, kind, swapped):
        """`swapped` exchanges the ids of two words, and changes nothing else."""
        folder = self.new_path()
        if not swapped:
            small_data.write_tokenizer(kind, folder)
            return folder
        path = shutil.copytree(self.tokenizer(kind, False), folder) / "tokenizer.json"
        content = json.loads(path.read_text(encoding="utf-8"))
        ids = content["model"]["vocab"]
        cat, owl = (next(token for token in ids if token.endswith(word)) for word in ("cat", "owl"))
        ids[cat], ids[owl] = ids[owl], ids[cat]
        path.write_text(json.dumps(content))
        return folder

    def _folder(self, job, numbers=ALL, swapped_tokens=False, mask_colours=None, **options):
        """A `data_dir` with these examples. `options` are those of `preprocess`."""
        raw, folder = self.new_path(), self.new_path()
        if job.task == "digits":
            small_data.write_digits(folder, numbers)
        elif job.task == "premasked":
            _write_premasked(folder, numbers, **options)
        else:
            small_data.write_raw(job.task, raw, numbers)
            for path in raw.glob("labels/*.png") if mask_colours else ():
                Image.fromarray(np.array(mask_colours, np.uint8)[np.array(Image.open(path))]).save(path)
            if job.task in small_data.TOKENIZER_OF:
                options["tokenizer"] = str(self.tokenizer(small_data.TOKENIZER_OF[job.task], swapped_tokens))
            options |= {"pack_documents": True} if job.packed else {}
            preprocess(job.task, raw, folder, processes=1, **small_data.OPTIONS[job.task] | options)
        return str(folder)

    def examples_by_row(self, job, numbers=ALL):
        """The number of the example behind each row. A long tagged sentence or question takes several rows."""
        if job.task not in ("tokens", "qa"):
            return list(numbers)
        shards = Shards(self.folder(job, numbers))
        return [numbers[index] for index in shards.take(np.arange(len(shards)))["record"]]

    def rows(self, job, numbers=ALL):
        if job in CORPUS_JOBS:
            get_eval_dataloader = model_folder(job.model).code()[2]
            return len(get_eval_dataloader(self.params(job, {"data_dir": self.folder(job, numbers), "batch_size": 1})))
        return len(Shards(self.folder(job, numbers)) if job.packed else self.examples_by_row(job, numbers))

    def rows_in(self, job, source):
        return sum(self.rows(job, numbers) for numbers in parts_of(source))

    def all_rows(
        self, job, source, data_subset=False, num_samples=False, group_by_length=False, other_label_order=False
    ):
        """Data keys that select each row once. With `other_label_order` the last folder numbers its labels backwards."""
        parts = parts_of(source)
        folders = [self.folder(job, numbers) for numbers in parts]
        if other_label_order:
            backwards = ",".join(reversed(small_data.OPTIONS[job.task]["labels"].split(",")))
            folders[-1] = self.folder(job, parts[-1], labels=backwards)
        if source.startswith("mixture"):
            weights = [self.rows(job, numbers) for numbers in parts]
            keys = {"mixture": [{"data_dir": one, "weight": size} for one, size in zip(folders, weights, strict=True)]}
        else:
            keys = {"data_dir": folders if len(folders) > 1 else folders[0]}
        keys |= {"data_subset": "0.0-0.3,0.3-1.0"} if data_subset else {}
        keys |= {"num_samples": self.rows_in(job, source)} if num_samples else {}
        return keys | ({"group_by_length": True} if group_by_length else {})

    def params(self, job, data=None, eval_data=None):
        """SGD without dropout or augmentation, under which runs must agree. Evaluation reads `data` by default."""
        data = data or {"data_dir": self.folder(job, ALL)}
        model = small_data.small_model(job.model)
        if job.task == "premasked":  # the folder has no manifest to take these from
            model |= {"vocab_size": 20, "max_position_embeddings": 64}
        fixed = {"augment_data": False, "normalize_data_method": "zero_one"} if job.model == "unet" else {}
        return {
            "model": model,
            "train_input": {"batch_size": 8} | fixed | data,
            "eval_input": {"batch_size": 7} | fixed | (eval_data or data),
            "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.05, "momentum": 0.9, "max_gradient_norm": 1},
            "runconfig": {"seed": 1, "max_steps": 4, "target_device": "CPU"},
        }

    def run(self, job, params, **flags):
        return run(*model_folder(job.model).code(), params=params, **{"model_dir": self.new_path()} | flags)

    def _trained(self, job):
        """A checkpoint that has learnt enough for its metrics and predictions to tell one example from another."""
        params = self.params(job) | {"optimizer": {"optimizer_type": "Adam", "learning_rate": 0.02}}
        return str(self.run(job, params, mode="train", max_steps=60, log_steps=0).checkpoint)

    def exported(self, job):
        """The trained checkpoint as a Hugging Face folder."""
        folder = Path(self.trained(job)).with_name("exported")
        if not folder.exists():
            main(["convert", self.trained(job), str(folder)])
        return str(folder)

    def metrics(self, job, data):
        """What evaluation says of the trained checkpoint on this data."""
        return self.run(job, self.params(job, None, data), mode="eval", checkpoint_path=self.trained(job)).metrics

    def predictions(self, job, data):
        """What the trained checkpoint predicts for this data."""
        params = self.params(job, None, data)
        return read_predictions(self.run(job, params, mode="predict", checkpoint_path=self.trained(job)).model_dir)


def read_predictions(model_dir):
    """The records, with a mask's pixels in place of its path, and with floats that allow for rounding."""
    lines = (model_dir / "predictions.jsonl").read_text(encoding="utf-8").splitlines()
    records = [json.loads(line, parse_float=_NearFloat) for line in lines]
    with_masks = [record for record in records if "mask" in record]
    assert sorted(Path(record["mask"]) for record in with_masks) == sorted(model_dir.glob("masks/*"))
    for record in with_masks:
        record["mask"] = np.array(Image.open(record["mask"])).tolist()
    return records


class _NearFloat(float):
    def __eq__(self, other):
        return float(self) == pytest.approx(float(other), abs=1e-4)
