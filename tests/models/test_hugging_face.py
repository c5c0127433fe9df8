"""All that a Hugging Face folder says is honoured, survives export, or is refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers, processors
from twins import FAMILIES, VOCABULARY, command, edit_json, printed, refusal, save_twin, shards

from modelzoo.cli.main import main
from modelzoo.common.data.shards import Shards
from modelzoo.errors import InputError
from modelzoo.models import load

TASKS = ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
IDS = torch.tensor([[2, 5, 7, 6, 3, 9, 3], [2, 9, 10, 3, 0, 0, 0]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
REAL = IDS > 0
TEXT = "mira visits oslo the kettle is hot " * 12
STILL = ["optimizer.learning_rate=0", "optimizer.weight_decay=0"]


def their_output(model):
    output = model(**INPUTS)
    return torch.stack(output[:2], -1) if "start_logits" in output else output[0]


def assert_same(ours, theirs):
    ours, theirs = (side[REAL] if side.dim() == 3 else side for side in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_berts_relatives_load_and_export(family, task):
    theirs = save_twin(task, family=family, labels=["b", "c", "a"] if "Classification" in task else None)
    main(["convert", "twin", "twin.mdl"])
    ours = load("twin.mdl")
    assert sum(weight.numel() for weight in ours.parameters()) == theirs.num_parameters()
    assert_same(ours(INPUTS) if task == "Model" else ours.logits(INPUTS), their_output(theirs))

    main(["convert", "twin.mdl", "back"])
    config = hf.AutoConfig.from_pretrained("back")
    assert (config.architectures, config.model_type) == ([family + task], theirs.config.model_type)
    assert config.id2label == theirs.config.id2label
    back, info = type(theirs).from_pretrained("back", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_same(their_output(back.eval()), their_output(theirs))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_relative_is_fine_tuned_and_exported_as_itself(family):
    save_twin("ForMaskedLM", family=family)
    data = shards("classify", "text,label\nwarm note,joy\ndull note,gloom\n", "data")
    command("bert/classifier", "--checkpoint_path", "twin", "--max_steps", "3", train=data)
    main(["convert", "run", "out"])
    theirs = hf.AutoModelForSequenceClassification.from_pretrained("out").eval()
    assert type(theirs).__name__ == f"{family}ForSequenceClassification"
    assert theirs.config.id2label == {0: "gloom", 1: "joy"}
    assert_same(load("run").logits(INPUTS), their_output(theirs))


@pytest.mark.parametrize("task", TASKS)
def test_a_config_that_does_not_name_its_class(task):
    theirs = save_twin(task, labels=["O", "B-X", "I-X"] if "Token" in task else ["b", "a"] if "Seq" in task else None)
    edit_json("twin/config.json", architectures=None)
    main(["convert", "twin", "back"])
    config = hf.AutoConfig.from_pretrained("back")
    assert (config.architectures, config.id2label) == (["Bert" + task], theirs.config.id2label)


def test_an_exported_tagger_splits_words_as_it_was_trained_to():
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        [TEXT], 300, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"], show_progress=False
    )
    save_twin("ForMaskedLM", family="Roberta", vocab_size=pieces.get_vocab_size(), pad_token_id=1)
    pieces.save_model("twin")
    main(["convert", "twin", "plain"])
    for option in (False, True):
        source, export = (hf.AutoTokenizer.from_pretrained(one, add_prefix_space=option) for one in ("twin", "plain"))
        assert export("mira visits", "oslo").input_ids == source("mira visits", "oslo").input_ids
    data = shards("tokens", "mira B-PER\nvisits O\n\nmira B-PER\nis O\n", "data")
    command("bert/token_classifier", "--checkpoint_path", "twin", "--max_steps", "1", train=data)
    main(["convert", "run", "out"])
    ids = hf.AutoTokenizer.from_pretrained("out")(["mira", "visits"], is_split_into_words=True).input_ids
    assert ids == Shards(data).span("input_ids", 0, 1)[0, : len(ids)].tolist()


def test_rows_are_cut_and_typed_as_the_tokenizers_settings_say():
    save_twin("Model")
    edit_json("twin/tokenizer_config.json", truncation_side="left", model_input_names=["input_ids", "attention_mask"])
    pair = ["mira visits oslo the kettle is hot", "old fence"]
    row = Shards(
        shards("classify", f"sentence1,sentence2,label\n{','.join(pair)},a\n", "data", "--max_seq_length", "8")
    ).take([0])
    expected = hf.AutoTokenizer.from_pretrained("twin")(*pair, truncation=True, max_length=8)
    assert row["input_ids"][0].tolist() == expected.input_ids
    assert "token_type_ids" not in expected and not row["token_type_ids"].any()


def test_the_models_stop_token_stands_alone_until_it_is_trained_on_another():
    save_writer("gpt2", eos_token_id=7)
    main(["convert", "twin", "out"])
    assert (
        hf.GenerationConfig.from_pretrained("out").eos_token_id
        == hf.AutoConfig.from_pretrained("out").eos_token_id
        == 7
    )
    command("gpt2", "--checkpoint_path", "twin", "--max_steps", "1", train=shards("lm", TEXT, "data"))
    main(["convert", "run", "trained"])
    assert hf.GenerationConfig.from_pretrained("trained").eos_token_id == [7, 0]


def test_robertas_unused_pooler_does_not_replace_its_classifiers_first_layer():
    theirs = save_twin("ForSequenceClassification", family="Roberta")
    pooler = {"roberta.pooler.dense.weight": torch.ones(24, 24), "roberta.pooler.dense.bias": torch.ones(24)}
    save_file(load_file("twin/model.safetensors") | pooler, "twin/model.safetensors")
    assert_same(load("twin").logits(INPUTS), their_output(theirs))


def word_tokenizer(folder, words=("</s>", "<pad>", "<s>", *VOCABULARY[3:]), template=None):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, None, [("</s>", 0), ("<s>", 2)])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0]).save_pretrained(folder)


def save_writer(kind, template=None, **keys):
    torch.manual_seed(1)
    ids = {"vocab_size": len(VOCABULARY), "eos_token_id": 0}
    if kind == "gpt2":
        sizes = {
            "n_embd": 24,
            "n_layer": 1,
            "n_head": 3,
            "n_positions": 32,
            "initializer_range": 0.5,
            "bos_token_id": 2,
        }
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**ids | sizes | keys))
    else:
        sizes = {"d_model": 24, "d_kv": 5, "d_ff": 40, "num_layers": 1, "num_heads": 3, "initializer_factor": 3.0}
        model = hf.T5ForConditionalGeneration(
            hf.T5Config(**ids | sizes | {"decoder_start_token_id": 1, "pad_token_id": 1} | keys)
        )
    model.save_pretrained("twin")
    word_tokenizer("twin", template=template or ("$A </s>" if kind == "t5" else None))
    return model.eval()


@pytest.mark.parametrize(
    "kind, keys",
    [
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu_python", "layer_norm_epsilon": 0.1}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 7, "activation_function": "relu"}),
        ("t5", {"tie_word_embeddings": False, "num_decoder_layers": 2}),
        ("t5", {"feed_forward_proj": "gated-silu"}),
        ("t5", {"feed_forward_proj": "gated-gelu_python"}),
        ("t5", {"feed_forward_proj": "gelu_new"}),
    ],
)
def test_checkpoint_path_alone_gives_the_architecture(kind, keys):
    theirs = save_writer(kind, **keys)
    data = shards("lm" if kind == "gpt2" else "translation", *pairs_or_text(kind))
    command(kind, "--checkpoint_path", "twin", "--max_steps", "1", train=data, sets=STILL)
    inputs = INPUTS | {"decoder_input_ids": IDS} if kind == "t5" else {"input_ids": IDS}
    expected = theirs(**inputs).logits
    assert_same(load("run").logits(inputs if kind == "t5" else IDS), expected)
    main(["convert", "run", "out"])
    assert_same(type(theirs).from_pretrained("out").eval()(**inputs).logits, expected)


def pairs_or_text(kind):
    if kind == "gpt2":
        return TEXT, "data"
    Path("data.de").write_text("the kettle\nis hot\n")
    return "mira visits\noslo greets\n", "data", "--source_lang", "txt", "--target_lang", "de"


def test_the_same_command_resumes_and_later_commands_need_no_sizes(capsys):
    save_writer("gpt2", resid_pdrop=0.0, attn_pdrop=0.3)
    data = shards("lm", TEXT, "data")
    whole = command("gpt2", "--checkpoint_path", "twin", "--max_steps", "4", train=data, folder="whole")
    command("gpt2", "--checkpoint_path", "twin", "--max_steps", "2", train=data)
    assert "hidden_size 24 (not 64)" in printed(capsys)
    shutil.move("twin", "gone")
    assert command("gpt2", "--checkpoint_path", "twin", "--max_steps", "4", train=data)["loss"] == whole["loss"]
    assert "model." not in printed(capsys)  # no key is reported as changed
    assert load("run").config.attention_dropout_rate == 0.3
    assert command("gpt2", "--mode", "eval", evaluate=data)["step"] == 4


def test_a_checkpoint_whose_tokenizer_is_damaged_is_passed_over(capsys):
    save_writer("gpt2")
    data = shards("lm", TEXT, "data")
    command("gpt2", "--checkpoint_path", "twin", "--max_steps", "2", train=data, sets=["runconfig.checkpoint_steps=1"])
    newest = Path("run/checkpoint_2.mdl")
    newest.write_bytes(newest.read_bytes().replace(b"kettle", b"cattle"))
    assert command("gpt2", "--max_steps", "3", train=data)["step"] == 3
    assert "Using the last good checkpoint, checkpoint_1.mdl" in printed(capsys)


def test_compiling_takes_the_architecture_too_if_it_is_there(capsys):
    theirs = save_writer("gpt2")
    data = shards("lm", TEXT, "data")
    assert (
        command("gpt2", "--checkpoint_path", "twin", "--compile_only", train=data)["parameters"]
        == theirs.num_parameters()
    )
    assert command("gpt2", "--checkpoint_path", "/on/the/cluster.mdl", "--compile_only", train=data)["ok"]
    assert "checkpoint_path cannot be opened" in printed(capsys)


def test_every_contradiction_is_listed_and_the_advice_works(capsys):
    save_writer("gpt2")
    data, sets = (
        shards("lm", TEXT, "data"),
        ["model.hidden_size=48", "model.num_hidden_layers=3", "model.filter_size=8"],
    )
    flags = ["--checkpoint_path", "twin", "--max_steps", "1"]
    message = refusal(capsys, command, "gpt2", *flags, train=data, sets=sets)
    assert all(
        f"{key} is {own}, and it has {stored}" in message
        for key, own, stored in [("hidden_size", 48, 24), ("num_hidden_layers", 3, 1), ("filter_size", 8, 96)]
    )
    advised = message.partition("or pass ")[2].split()[1::2]
    assert command("gpt2", *flags, train=data, sets=sets + advised)["step"] == 1


def test_a_key_of_the_users_that_changes_only_the_arithmetic_wins_with_a_warning(capsys):
    save_writer("gpt2", scale_attn_weights=False)
    sets = ["model.attention_type=scaled_dot_product"]
    command("gpt2", "--checkpoint_path", "twin", "--max_steps", "1", train=shards("lm", TEXT, "data"), sets=sets)
    assert "attention_type is scaled_dot_product, but twin was trained with dot_product" in printed(capsys)
    assert load("run").config.attention_type == "scaled_dot_product"


def test_our_own_pre_training_gives_a_head_its_architecture():
    save_twin("Model")
    sets = ["model.hidden_size=12", "model.norm_first=true", "model.disable_nsp=true"]
    command("bert", "--max_steps", "1", train=shards("bert", TEXT, "text", "--mlm_only"), sets=sets, folder="first")
    data = shards("tokens", "mira B-PER\nvisits O\n\noslo B-LOC\n", "data")
    flags = ["--checkpoint_path", "first", "--load_checkpoint_states", "model", "--max_steps", "1"]
    command("bert/token_classifier", *flags, train=data, sets=STILL)
    torch.testing.assert_close(load("run").bert(INPUTS), load("first").bert(INPUTS))


@pytest.mark.parametrize("kind, keys", [("gpt2", {}), ("gpt2", {"tie_word_embeddings": False}), ("t5", {})])
def test_added_tokens_grow_the_tables(kind, keys):
    theirs = save_writer(kind, **keys)
    tokenizer = hf.AutoTokenizer.from_pretrained("twin")
    tokenizer.add_tokens(["<user>", "<bot>"])
    tokenizer.save_pretrained("grown")
    data = shards("lm" if kind == "gpt2" else "translation", *pairs_or_text(kind), tokenizer="grown")
    command(kind, "--checkpoint_path", "twin", "--max_steps", "1", train=data, sets=STILL)
    main(["convert", "run", "out"])
    grown = type(theirs).from_pretrained("out")
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, table)().weight for model in (theirs, grown))
        torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(2, -1)]))
    assert hf.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("<bot>") == len(VOCABULARY) + 1


def test_another_tokenizer_is_not_taken_for_added_tokens(capsys):
    save_writer("gpt2")
    word_tokenizer("other", ("</s>", *reversed(VOCABULARY), "a", "b"))
    flags = ["--checkpoint_path", "twin", "--max_steps", "1"]
    message = refusal(capsys, command, "gpt2", *flags, train=shards("lm", TEXT, "data", tokenizer="other"))
    assert "different tokenizers" in message and "--tokenizer twin" in message
    assert command("gpt2", *flags, train=shards("lm", TEXT, "again"))["step"] == 1


def test_the_file_that_is_named_is_loaded():
    save_twin("ForMaskedLM")
    weights = load_file("twin/model.safetensors")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, "twin/finetuned.safetensors")
    torch.testing.assert_close(load("twin/finetuned.safetensors").mlm_head.bias, 2 * weights["cls.predictions.bias"])

    save_twin("ForMaskedLM").save_pretrained("parts", max_shard_size="5KB")
    part = sorted(Path("parts").glob("model-*.safetensors"))[1]
    torch.testing.assert_close(load(part).state_dict(), load("twin").state_dict())


@pytest.mark.parametrize(
    "keys",
    [
        {"quantization_config": {"quant_method": "bitsandbytes"}},
        {"pruned_heads": {"0": [1]}},
        {"auto_map": {"AutoModel": "own.Model"}},
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"hidden_act": "laplace"},
        {"architectures": ["BertForMultipleChoice"]},
        {"model_type": "albert"},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keys):
    save_twin("ForMaskedLM")
    edit_json("twin/config.json", **keys)
    with pytest.raises(
        InputError,
        match="BertForMultipleChoice" if "architectures" in keys else keys.get("model_type", next(iter(keys))),
    ):
        load("twin")


def generated(capsys, source, *flags):
    capsys.readouterr()
    main(["generate", source, "--prompt", "mira visits", *flags])
    return capsys.readouterr().out.split()


def their_text(kind, source):
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    model = (hf.GPT2LMHeadModel if kind == "gpt2" else hf.T5ForConditionalGeneration).from_pretrained(source).eval()
    prompt = tokenizer("mira visits", return_tensors="pt").input_ids
    written = model.generate(prompt)[0, prompt.shape[1] if kind == "gpt2" else 1 :].tolist()
    stops = model.generation_config.eos_token_id
    written = [token for token in written if token not in (stops if isinstance(stops, list) else [stops])]
    return ["mira", "visits"] * (kind == "gpt2") + tokenizer.convert_ids_to_tokens(written)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize(
    "rule",
    ["stop", "repetition", "ngrams", "suppress", "begin", "bad words", "min_length", "min_new", "forced", "max_length"],
)
def test_generation_settings_give_transformers_text_and_survive_training(kind, rule, capsys):
    save_writer(kind)
    edit_json("twin/generation_config.json", do_sample=False, max_new_tokens=12, _from_model_config=False)
    plain = their_text(kind, "twin")
    new = hf.AutoTokenizer.from_pretrained("twin").convert_tokens_to_ids(plain[2 * (kind == "gpt2") :])
    settings = {
        "stop": {"eos_token_id": [0, new[-1]]},
        "repetition": {"repetition_penalty": 5.0},
        "ngrams": {"no_repeat_ngram_size": 2},
        "suppress": {"suppress_tokens": [new[1]]},
        "begin": {"begin_suppress_tokens": [new[0]]},
        "bad words": {"bad_words_ids": [new[:2], [0]]},
        "min_length": {"eos_token_id": [0, new[0]], "min_length": 6},
        "min_new": {"eos_token_id": [0, new[0]], "min_new_tokens": 3},
        "forced": {"forced_eos_token_id": 0, "forced_bos_token_id": 7},
        "max_length": {"max_new_tokens": None, "max_length": 6},
    }[rule]
    edit_json("twin/generation_config.json", **settings)
    expected = their_text(kind, "twin")
    assert expected != plain
    assert generated(capsys, "twin") == expected
    if rule in ("stop", "repetition"):
        data = shards("lm" if kind == "gpt2" else "translation", *pairs_or_text(kind))
        command(kind, "--checkpoint_path", "twin", "--max_steps", "1", train=data, sets=STILL)
        main(["convert", "run", "out"])
        assert generated(capsys, "run") == their_text(kind, "out") == expected
        if kind == "t5":
            assert command(kind, "--mode", "predict", evaluate=data)[0]["prediction"].split()[:12] == expected


def test_sampling_settings_are_the_defaults_and_flags_win(capsys):
    save_writer("gpt2")
    greedy = generated(capsys, "twin", "--temperature", "0", "--max_new_tokens", "12")
    for settings in ({"top_k": 1}, {"top_k": 0, "min_p": 1.0}):
        edit_json("twin/generation_config.json", do_sample=True, temperature=50.0, max_new_tokens=12, **settings)
        assert generated(capsys, "twin", "--seed", "1") == greedy
    edit_json("twin/generation_config.json", top_k=1, min_p=0)
    assert generated(capsys, "twin", "--seed", "1", "--top_k", "20") != greedy


def test_beam_search_is_refused_by_name_and_the_advice_works(capsys):
    save_writer("t5")
    Path("twin/generation_config.json").unlink()
    edit_json("twin/config.json", num_beams=4)  # where older models keep it
    message = refusal(capsys, generated, capsys, "twin")
    assert "num_beams: 4" in message
    assert generated(capsys, "twin", message.split()[-1].rstrip("."), "--temperature", "0")


def test_a_start_token_that_the_tokenizer_adds_is_added(capsys):
    save_writer("gpt2", template="<s> $A")
    edit_json("twin/generation_config.json", do_sample=False, max_new_tokens=12, _from_model_config=False)
    assert generated(capsys, "twin") == their_text("gpt2", "twin")


def test_the_tokenizers_other_settings_survive_export():
    save_writer("gpt2")
    edit_json("twin/tokenizer_config.json", model_max_length=32, padding_side="left")
    Path("twin/chat_template.jinja").write_text("{{ messages[0].content }} !")
    command("gpt2", "--checkpoint_path", "twin", "--max_steps", "1", train=shards("lm", TEXT, "data"))
    main(["convert", "run", "out"])
    tokenizer = hf.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.model_max_length, tokenizer.padding_side) == (32, "left")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hot"}], tokenize=False) == "hot !"
    assert json.loads(Path("out/config.json").read_text())["bos_token_id"] == 2
