"""Small Hugging Face folders, saved by transformers itself, and text to go with them."""

import copy
import json
from pathlib import Path

import torch
import transformers as hf

from modelzoo.cli.main import main

WORDS = [
    "mira",
    "oslo",
    "visits",
    "greets",
    "the",
    "kettle",
    "is",
    "hot",
    "old",
    "fence",
    "warm",
    "kind",
    "note",
    "dull",
    "who",
    "where",
]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
SIZES = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 34, "initializer_range": 0.3}
BERT = SIZES | {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 40}
FAMILIES = {
    "Bert": lambda **keys: hf.BertConfig(**BERT | keys),
    "Roberta": lambda **keys: hf.RobertaConfig(**BERT | {"type_vocab_size": 1, "pad_token_id": 0} | keys),
    "XLMRoberta": lambda **keys: hf.XLMRobertaConfig(**BERT | {"type_vocab_size": 1, "hidden_act": "relu"} | keys),
    "DistilBert": lambda **keys: hf.DistilBertConfig(
        **SIZES | {"dim": 24, "n_layers": 1, "n_heads": 3, "hidden_dim": 40} | keys
    ),
}


def save_twin(task, folder="twin", family="Bert", labels=None, **keys):
    """`task` ends the class's name, as in ForMaskedLM."""
    torch.manual_seed(0)
    if labels:
        keys |= {"id2label": dict(enumerate(labels)), "label2id": {name: index for index, name in enumerate(labels)}}
    model = getattr(hf, family + task)(FAMILIES[family](**keys)).eval()
    for weight in model.parameters():  # biases of 0 and norms of 1 would hide a wrong name
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    Path(folder, "vocab.txt").write_text("\n".join(VOCABULARY))
    return model


def edit_json(path, **keys):
    path = Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def shards(task, text, folder, *flags, tokenizer="twin"):
    source = Path(f"{folder}.{ {'classify': 'csv', 'qa': 'json', 'tokens': 'conll'}.get(task, 'txt') }")
    source.write_text(text)
    length = [] if "--max_seq_length" in flags else ["--max_seq_length", "16"]
    main(
        [
            "preprocess",
            task,
            "--input_dir",
            str(source),
            "--output_dir",
            folder,
            "--tokenizer",
            tokenizer,
            "--processes",
            "1",
            *length,
            *flags,
        ]
    )
    return folder


def command(model, *flags, train=None, evaluate=None, sets=(), folder="run"):
    """`modelzoo run` with the default params, which are the shipped tiny ones. Returns the last record or the predictions."""
    sets = [*sets, *[f"train_input.data_dir={train}", "train_input.batch_size=2"] * bool(train)]
    sets += [f"eval_input.data_dir={evaluate}"] * bool(evaluate)
    main(["run", model, *flags, "--model_dir", folder, *(word for one in sets for word in ("--set", one))])
    if "--compile_only" in flags:
        return json.loads(Path(folder, "compile/report.json").read_text())
    name = "predictions.jsonl" if "predict" in flags else "metrics.jsonl"
    records = [json.loads(line) for line in Path(folder, name).read_text().splitlines()]
    return records if "predict" in flags else records[-1]


def refusal(capsys, call, *args, **keys):
    """The message of a command that ends with status 2."""
    capsys.readouterr()
    try:
        call(*args, **keys)
    except SystemExit as stop:
        assert stop.code == 2
        return capsys.readouterr().err
    raise AssertionError("it was not refused")


def printed(capsys):
    return "".join(capsys.readouterr())


_DECODER = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER |= {"max_position_embeddings": 32, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
_LLAMA = _DECODER | {"intermediate_size": 48, "num_key_value_heads": 2}
DECODER_TWINS = {
    "llama": (hf.LlamaConfig, _LLAMA),
    "mistral": (hf.MistralConfig, _LLAMA | {"sliding_window": 6, "head_dim": 12}),
    "gptj": (hf.GPTJConfig, _DECODER | {"rotary_dim": 4}),
    "gpt-neox": (hf.GPTNeoXConfig, _DECODER | {"intermediate_size": 48, "rotary_pct": 0.5}),
}


def save_decoder(name, folder="twin", **keys):
    torch.manual_seed(0)
    kind, sizes = DECODER_TWINS[name]
    model = hf.AutoModelForCausalLM.from_config(kind(**copy.deepcopy(sizes | keys))).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model
