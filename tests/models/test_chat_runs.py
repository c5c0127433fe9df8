"""Runs on chats: whose template a checkpoint gets, and what LoRA does about a template's added tokens."""

from pathlib import Path

import numpy as np
import pytest
from chat_helpers import MARKERS, chat, chat_lines, save_tokenizer
from helpers import tiny, train
from twins import save_decoder

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.data.shards import Shards
from modelzoo.data_preprocessing import preprocess
from modelzoo.errors import InputError

OWN, OTHER = (f"{{% for turn in messages %}}{sign}{{{{ turn.content }}}}</s>{{% endfor %}}" for sign in "#>")


def shards(task, folder, messages=None, tokenizer="twin", **options):
    source = Path(f"{folder}.jsonl")
    source.write_text(
        4 * (chat_lines(messages or chat("Hi", "Hello")) if task == "finetune" else '{"text": "Hi there"}\n')
    )
    preprocess(task, source, folder, tokenizer=tokenizer, max_seq_length=16, processes=1, **options)
    return folder


def tune(data_dir, start="twin", **keys):
    params = tiny("llama") | {"model": keys, "train_input": {"data_dir": data_dir, "batch_size": 1}}
    return train("llama", params, 1, mode="train", checkpoint_path=start, load_checkpoint_states="model")


def template_of(results):
    return Checkpoint(results.checkpoint).assets["chat_template.jinja"]


@pytest.fixture(autouse=True)
def twin(in_empty_folder):
    size = len(save_tokenizer(Path("twin"), OWN, markers=MARKERS[:3]))
    save_decoder("llama", vocab_size=size + 64)  # with rows to spare, as Pythia has


def test_only_chats_decide_the_template():
    text, chats = shards("lm", "text"), shards("finetune", "chats", chat_template=OTHER)
    mixed = tune([text, chats])
    assert template_of(mixed) == template_of(tune(text, start=str(mixed.checkpoint))) == OTHER
    with pytest.raises(InputError, match=r"chats in different templates.*--tokenizer chats"):
        tune([chats, shards("finetune", "own")])
    assert template_of(tune([chats, shards("finetune", "mended", tokenizer="chats")])) == OTHER


def test_lora_trains_the_tables_when_added_tokens_take_spare_rows():
    save_tokenizer(Path("larger"), OWN)
    for tokenizer, has_added_tokens in (("twin", False), ("larger", True)):
        data = shards("finetune", f"for_{tokenizer}", tokenizer=tokenizer)
        model = tune(data, lora_params={"r": 2, "target_modules": ["q_proj"]}).model
        assert model.embedding.weight.requires_grad == model.lm_head.weight.requires_grad == has_added_tokens


def test_train_false_is_a_weight_of_0():
    def counted(key, value):
        messages = chat("a", "b", "c", "d")
        messages[1][key] = value
        return Shards(Path(shards("finetune", key, messages))).take(np.array([0]))["data"][0, 1].tolist()

    assert counted("train", False) == counted("weight", 0) != counted("training", True)
