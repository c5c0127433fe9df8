"""The small data sets behind `sample://`, put through the real preprocessing on first use and cached."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from modelzoo.common.data.idx import read_mnist
from modelzoo.console import log, warnings_only
from modelzoo.data_preprocessing import preprocess
from modelzoo.errors import InputError
from modelzoo.files import cache_dir, locked

DIGITS = Path(__file__).parent / "digits"
VERSION = 1  # raise it when a recipe changes
SCENE_SIZE, DIGITS_PER_SCENE = 48, 2


def _topics() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _text_shards(task: str, kind: str, length: int, raw: Path, output: Path) -> None:
    lines = [json.dumps({"text": " ".join(text.split())}) for text in dict.fromkeys(_topics())]
    (raw / "topics.jsonl").write_text("\n".join(lines))
    preprocess(
        "tokenizer", raw / "topics.jsonl", raw / "tokenizer", type=kind, vocab_size=1024, lowercase=kind == "wordpiece"
    )
    options = {"tokenizer": raw / "tokenizer", "max_seq_length": length, "val_fraction": 0.1, "processes": 1}
    preprocess(task, raw / "topics.jsonl", output, **options)


def _sentences() -> list[list[str]]:
    sentences = (sentence.split() for text in _topics() for sentence in text.split(". "))
    return list({" ".join(words): words for words in sentences if 5 <= len(words) <= 24}.values())


def _quoted(word: str) -> bool:
    return word.startswith('"') and word.count('"') == 2


def _head_shards(task: str, raw: Path, output: Path) -> None:
    """Python's documentation puts code in quotes. The heads learn to find that code, with the quotes taken away."""
    sentences = _sentences()
    plain = [[word.replace('"', "") or "quote" for word in words] for words in sentences]
    marks = [list(map(_quoted, words)) for words in sentences]
    examples = list(zip(plain, marks, strict=True))
    if task == "classify":
        rows = (f"{' '.join(words)}\t{'code' if any(code) else 'prose'}" for words, code in examples)
        text = "sentence\tlabel\n" + "\n".join(rows)
    elif task == "tokens":
        text = "\n".join(
            "".join(f"{w}\t{'B-code' if c else 'O'}\n" for w, c in zip(*example, strict=True)) for example in examples
        )
    else:
        paragraphs = []
        for words, code in examples:
            if any(code):
                at = code.index(True)
                answer = {"text": words[at], "answer_start": sum(len(word) + 1 for word in words[:at])}
                paragraphs.append(
                    {"context": " ".join(words), "qas": [{"question": "Which code?", "answers": [answer]}]}
                )
        text = json.dumps({"data": [{"paragraphs": paragraphs}]})
    (raw / "input.txt").write_text(text, encoding="utf-8")
    preprocess(
        task,
        raw / "input.txt",
        output,
        tokenizer=sample_folder("text", "bert"),
        max_seq_length=64,
        val_fraction=0.15,
        processes=1,
    )


def _scenes(raw: Path, output: Path) -> None:
    """Digits on a noisy ground, among bright bars that are not digits. The mask marks the digits' strokes."""
    from PIL import Image

    random = np.random.default_rng(0)
    for split, scenes in (("train", 512), ("val", 64)):
        digits = read_mnist(DIGITS, split == "train")[0]
        for kind in ("images", "labels"):
            (raw / split / kind).mkdir(parents=True)
        for number in range(scenes):
            ink, ground = np.zeros((SCENE_SIZE, SCENE_SIZE), np.uint8), random.integers(0, 90, (SCENE_SIZE, SCENE_SIZE))
            ground[random.integers(SCENE_SIZE)], ground[:, random.integers(SCENE_SIZE)] = 230, 230
            for top, left in random.integers(0, SCENE_SIZE - 27, (DIGITS_PER_SCENE, 2)):
                patch = ink[top : top + 28, left : left + 28]
                np.maximum(patch, digits[random.integers(len(digits))], out=patch)
            Image.fromarray(np.maximum(ink, ground).astype(np.uint8)).save(raw / split / "images" / f"{number}.png")
            Image.fromarray((ink > 127).astype(np.uint8) * 255).save(raw / split / "labels" / f"{number}.png")
    preprocess("images", raw, output, processes=1)


_RECIPES: dict[tuple[str, str], Callable[[Path, Path], None]] = {
    ("text", "lm"): lambda raw, output: _text_shards("lm", "bpe", 64, raw, output),
    ("text", "t5"): lambda raw, output: _text_shards("t5", "bpe", 64, raw, output),
    ("text", "bert"): lambda raw, output: _text_shards("bert", "wordpiece", 64, raw, output),
    ("text", "classify"): lambda raw, output: _head_shards("classify", raw, output),
    ("text", "tokens"): lambda raw, output: _head_shards("tokens", raw, output),
    ("text", "qa"): lambda raw, output: _head_shards("qa", raw, output),
    ("scenes", "images"): _scenes,
}


def sample_folder(name: str, task: str) -> Path:
    """The shards of the sample `name`, as the preprocessing task `task` makes them."""
    if (name, task) not in _RECIPES:
        fitting = next(sample for sample, kind in _RECIPES if kind == task)
        raise InputError(f"This model has no sample://{name}. Its sample is sample://{fitting}.")
    # The text is the running Python's own documentation, so it goes with the version.
    folder = cache_dir() / "samples" / f"{name}-{task}-{VERSION}-python{sys.version_info[0]}.{sys.version_info[1]}"
    if not (folder / "shards").is_dir():
        with locked(folder, "", wait=True):
            if not (folder / "shards").is_dir():
                log.info("Preparing sample://%s, once, in %s", name, folder)
                shutil.rmtree(folder / "new", ignore_errors=True)
                with tempfile.TemporaryDirectory() as raw, warnings_only():
                    _RECIPES[name, task](Path(raw), folder / "new")
                (folder / "new").rename(folder / "shards")
    return folder / "shards"
