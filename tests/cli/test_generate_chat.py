"""`modelzoo generate --chat`, and a template's way from the shards to a checkpoint and its export."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from chat_helpers import CHATML, MARKERS, STYLES, chat, chat_lines, save_tokenizer, their_ids
from helpers import from_hub
from twins import command, edit_json, printed, refusal

from modelzoo.cli.main import main
from modelzoo.data_preprocessing import preprocess
from modelzoo.models import writing

QUESTION = "who greets mira"


def save_model(template, markers=MARKERS):
    tokenizer = save_tokenizer(Path("twin"), template, markers)
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 96, "initializer_range": 0.3}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": None}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **rates, **ids)).eval()
    model.save_pretrained("twin")
    return tokenizer, model


def reply(capsys, source, *flags, prompt=QUESTION, most=24):
    capsys.readouterr()
    main(
        ["generate", source, "--chat", "--prompt", prompt, "--temperature", "0", "--max_new_tokens", str(most), *flags]
    )
    return capsys.readouterr().out.removesuffix("\n")


def their_reply(tokenizer, model, messages, most=24):
    prompt = torch.tensor([their_ids(tokenizer, messages, add_generation_prompt=True)])
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=most, do_sample=False)
    return written[0, prompt.shape[1] :]


@pytest.mark.parametrize("style, system", [("chatml", "be kind"), ("llama2", "be kind"), ("gemma", None)])
def test_the_reply_is_transformers(style, system, capsys):
    tokenizer, model = save_model(STYLES[style][0])
    expected = tokenizer.decode(their_reply(tokenizer, model, chat(QUESTION, system=system)))
    assert reply(capsys, "twin", *["--system", system] * bool(system)) == expected != ""


@pytest.mark.parametrize(
    "style, stop",
    [
        ("gemma", "</turn>"),
        ("gemma", "</s>"),
        ("gemma", "<unk>"),
        ("gemma", "<|eom|>"),
        ("plain", "[end]"),
        (None, "<|im_end|>"),
    ],
)
def test_every_stop_ends_the_reply(style, stop, capsys, monkeypatch):
    tokenizer, _ = save_model(style and STYLES[style][0])
    edit_json("twin/generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(["<unk>", "<|eom|>"]))
    script = iter(tokenizer.encode(f"the [en kettle{stop} and on it goes", add_special_tokens=False))
    monkeypatch.setattr(writing.Sampling, "choose", lambda self, logits: torch.tensor([[next(script)]]))
    assert reply(capsys, "twin") == "the [en kettle"
    assert tokenizer.decode(list(script)) == " and on it goes"


def test_what_cannot_be_a_chat_is_refused(capsys):
    save_model(STYLES["gemma"][0])
    assert "Add --chat" in refusal(capsys, main, ["generate", "twin", "--system", "be kind"])
    assert "Give it with --prompt" in refusal(capsys, main, ["generate", "twin", "--chat"])
    assert "(no system turns). Put the text of --system in --prompt" in refusal(
        capsys, reply, capsys, "twin", "--system", "x"
    )
    sizes = {"vocab_size": 320, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    hf.T5ForConditionalGeneration(hf.T5Config(**sizes)).save_pretrained("twin")
    assert "has an encoder" in refusal(capsys, reply, capsys, "twin")


def test_a_model_learns_packed_chats_and_keeps_their_template(capsys):
    save_model(CHATML)
    template, chats = STYLES["gemma"][0], [chat(QUESTION, "the kettle"), chat("is oslo hot", "old fence")]
    Path("chats.jsonl").write_text(chat_lines(*chats * 4))
    flags = {"max_seq_length": 64, "pack_documents": True}
    preprocess("finetune", "chats.jsonl", "data", tokenizer="twin", chat_template=template, **flags)
    command(
        "gpt2", "--checkpoint_path", "twin", "--max_steps", "80", train="data", sets=["optimizer.learning_rate=0.01"]
    )
    assert "has another chat template than" in printed(capsys)
    assert [reply(capsys, "run", prompt=turns[0]["content"]) for turns in chats] == ["the kettle", "old fence"]

    main(["convert", "run", "out"])
    assert hf.AutoTokenizer.from_pretrained("out").chat_template == template
    assert reply(capsys, "out") == "the kettle"
    preprocess("finetune", "chats.jsonl", "again", tokenizer="run", **flags)
    assert Path("again/shard_00000.h5").read_bytes() == Path("data/shard_00000.h5").read_bytes()


def test_a_real_models_greedy_reply_is_transformers(capsys):
    name, question = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), "What is the capital of France?"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    written = their_reply(tokenizer, hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), chat(question))
    assert written[-1] == tokenizer.eos_token_id
    assert reply(capsys, name, prompt=question) == tokenizer.decode(written[:-1])
