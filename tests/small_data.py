"""Made-up examples for every task, and the smallest models that read them.

Example number `n` is always the same, so folders made from `range(0, 8)` and `range(8, 24)` hold between them the rows
of one made from `range(0, 24)`.
"""

import json
import struct
from pathlib import Path

import numpy as np
from PIL import Image

from modelzoo.data_preprocessing import preprocess

PEOPLE = ["Ada", "Bo", "Cyril", "Dara"]
VERBS = ["feeds", "paints", "follows"]
ANIMALS = ["cat", "owl", "newt"]
PLACES = ["Oslo", "Lima", "New Delhi"]

# Rows are short enough that some tagged sentences and some questions take several.
OPTIONS = {
    "lm": {"max_seq_length": 16},
    "finetune": {"max_seq_length": 40},
    "bert": {"max_seq_length": 24},
    "t5": {"max_seq_length": 24},
    "translation": {"max_seq_length": 32, "source_lang": "en", "target_lang": "xx"},
    "classify": {"max_seq_length": 32, "labels": "cat,owl,newt"},
    "tokens": {"max_seq_length": 16, "labels": "O,B-person,B-place,I-place"},
    "qa": {"max_seq_length": 24, "doc_stride": 8},
    "images": {},
}
TOKENIZER_OF = {"lm": "bpe", "finetune": "bpe", "t5": "bpe", "translation": "bpe"} | dict.fromkeys(
    ("bert", "classify", "tokens", "qa"), "wordpiece"
)


def clauses(number):
    """One to three of (person, verb, animal, place)."""
    random = np.random.default_rng(number)
    return [[str(random.choice(words)) for words in (PEOPLE, VERBS, ANIMALS, PLACES)] for _ in range(1 + number % 3)]


def sentences(number):
    return [f"{person} {verb} the {animal} in {place} ." for person, verb, animal, place in clauses(number)]


def text(number):
    return " ".join(sentences(number))


def tagged(number):
    lines = []
    for person, verb, animal, place in clauses(number):
        lines += [f"{person} B-person", f"{verb} O", "the O", f"{animal} O", "in O"]
        lines += [f"{word} {edge}-place" for word, edge in zip(place.split(), "BI", strict=False)]
    return "\n".join(lines) + "\n\n"


def question(number):
    person, _, _, place = clauses(number)[-1]
    answer = {"text": place, "answer_start": text(number).rindex(place)}
    asked = {"id": f"q{number}", "question": f"where is {person} ?", "answers": [answer]}
    return {"context": text(number), "qas": [asked]}


def scene(number):
    """An 8x8 picture of a dim bar and a bright bar in noise, and each pixel's class."""
    random = np.random.default_rng(number)
    classes = np.zeros((8, 8), np.uint8)
    classes[random.integers(8), :], classes[:, random.integers(8)] = 1, 2
    return (classes * 100 + random.integers(50, size=(8, 8))).astype(np.uint8), classes


def write_raw(task, folder, numbers):
    """The files that a user would bring to `modelzoo preprocess TASK`."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    if task == "images":
        for kind, index in (("images", 0), ("labels", 1)):
            (folder / kind).mkdir()
            for number in numbers:
                Image.fromarray(scene(number)[index]).save(folder / kind / f"scene{number:03d}.png")
        return
    if task == "finetune":
        pairs = ({"prompt": text(n), "completion": " " + " ".join(clauses(n)[0][: 1 + n % 4])} for n in numbers)
        files = {"pairs.jsonl": "".join(json.dumps(pair) + "\n" for pair in pairs)}
    elif task == "translation":
        files = {
            "pairs.en": "".join(text(n) + "\n" for n in numbers),
            "pairs.xx": "".join(" ".join(animal for _, _, animal, _ in clauses(n)) + "\n" for n in numbers),
        }
    elif task == "classify":
        files = {"texts.tsv": "text\tlabel\n" + "".join(f"{text(n)}\t{clauses(n)[0][2]}\n" for n in numbers)}
    elif task == "tokens":
        files = {"words.conll": "".join(map(tagged, numbers))}
    elif task == "qa":
        files = {"questions.json": json.dumps({"data": [{"paragraphs": list(map(question, numbers))}]})}
    else:
        documents = ({"text": "\n".join(sentences(n) + sentences(n + 1000))} for n in numbers)
        files = {"documents.jsonl": "".join(json.dumps(document) + "\n" for document in documents)}
    for name, content in files.items():
        (folder / name).write_text(content)


def write_tokenizer(kind, folder, vocab_size=None):
    """By default it is large enough to give each word one token."""
    folder = Path(folder)
    corpus = folder.with_name(f"{folder.name}.txt")
    corpus.parent.mkdir(parents=True, exist_ok=True)
    corpus.write_text("".join(f"{text(n)} where is it ?\n" for n in range(40)))
    preprocess("tokenizer", corpus, folder, type=kind, vocab_size=vocab_size or {"bpe": 340, "wordpiece": 120}[kind])


def write_digits(folder, numbers):
    """MNIST's four files, with 8x8 pictures. The label is the column of the bright bar."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    images = np.stack([scene(number)[0] for number in numbers])
    labels = images.sum(1).argmax(1).astype(np.uint8)
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 0x803, *images.shape) + images.tobytes())
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 0x801, len(labels)) + labels.tobytes())


def small_model(name, dropout=0.0):
    """The `model` section."""
    blocks = {"hidden_size": 8, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 16, "dropout_rate": dropout}
    blocks |= {"vocab_size": "auto", "max_position_embeddings": "auto"}
    rotary = blocks | {"attention_dropout_rate": dropout, "embedding_dropout_rate": dropout, "rotary_dim": 4}
    rotary |= {"use_projection_bias_in_attention": False, "use_ffn_bias_in_attention": False, "use_ffn_bias": False}
    llama = {"position_embedding_type": "rotary", "norm_type": "rmsnorm", "nonlinearity": "swiglu"}
    llama |= {"attention_module": "multiquery_attention", "extra_attention_params": {"num_kv_groups": 1}}
    t5 = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_heads": 2, "encoder_num_hidden_layers": 1, "dropout_rate": dropout}
    unet = {"encoder_filters": [4, 8], "decoder_filters": [4], "norm_layer": "group", "norm_kwargs": {"num_groups": 2}}
    return {
        "fc_mnist": {"input_size": 64, "hidden_sizes": [16], "activation_fn": "relu", "dropout": dropout},
        "bert": blocks | {"pooler_nonlinearity": "tanh"},
        "bert/classifier": blocks | {"num_labels": "auto", "pooler_nonlinearity": "tanh", "task_dropout": dropout},
        "bert/token_classifier": blocks | {"num_classes": "auto"},
        "bert/qa": blocks,
        "gpt2": blocks | {"attention_dropout_rate": dropout},
        "llama": rotary | llama | {"attention_sliding_window_length": 12, "rotary_pairing": "halves"},
        "gptj": rotary | {"use_ffn_bias": True, "use_bias_in_output": True},
        "t5": t5 | {"src_vocab_size": "auto", "extra_ids": 4, "mlm_loss_scaling": "num_masked"},
        "unet": unet | {"loss": "ssce"},
    }[name]
