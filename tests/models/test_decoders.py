"""Llama, Mistral, GPT-J and NeoX against transformers' and the Cerebras Model Zoo's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
import yaml
from helpers import DECODERS, SHARED, from_hub, needs_shared, tiny, train
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.testing import assert_close
from twins import DECODER_TWINS, command, edit_json, printed, refusal, save_decoder

from modelzoo.cli.main import main
from modelzoo.common.checkpoints.foreign import open_foreign
from modelzoo.common.pytorch.generation import generate_tokens
from modelzoo.common.pytorch.metrics import compute_all_metrics
from modelzoo.common.run_utils import ModelFolder, run
from modelzoo.errors import InputError
from modelzoo.models import load
from modelzoo.models.catalog import model_folder

IDS = torch.randint(1, 99, (3, 24), generator=torch.Generator().manual_seed(0))
ORIGINAL = {"original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.0, 2.0, 3.5, 6.0]}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0} | ORIGINAL,
    "yarn": {"rope_type": "yarn", "factor": 2.0} | ORIGINAL,
    "yarn, own ramp": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 2, "beta_slow": 0.3, "truncate": False} | ORIGINAL,
    "yarn, own factor": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.3} | ORIGINAL,
    "yarn, mscale": {"rope_type": "yarn", "factor": 2.0, "mscale": 2.0, "mscale_all_dim": 0.7} | ORIGINAL,
    "longrope": {"rope_type": "longrope", "factor": 2.0} | FACTORS | ORIGINAL,
}  # fmt: skip
VARIANTS = [
    ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "hidden_act": "gelu_pytorch_tanh"}),
    ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    ("gptj", {"rotary_dim": 8, "n_inner": 40, "tie_word_embeddings": True}),
    ("gpt-neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0, "rotary_emb_base": 50}),
    ("gpt-neox", {"rope_parameters": SCALINGS["yarn"] | {"rope_theta": 30.0, "partial_rotary_factor": 0.75}}),
    *(("llama", {"rope_parameters": scaling | {"rope_theta": 30.0}}) for scaling in SCALINGS.values()),
]


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=0)


def exported(source, *flags):
    main(["convert", str(source), "back", *flags])
    model, info = hf.AutoModelForCausalLM.from_pretrained("back", output_loading_info=True, dtype=torch.float32)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model.eval()


@pytest.mark.parametrize("name", DECODER_TWINS)
def test_twins_agree_in_logits_gradients_and_training(name):
    theirs = save_decoder(name).train()
    ours = load("twin").train()
    assert sum(weight.numel() for weight in ours.parameters()) == theirs.num_parameters()
    close(ours.logits(IDS), theirs(IDS).logits)
    optimizers = [torch.optim.SGD(model.parameters(), 0.02, momentum=0.5) for model in (ours, theirs)]
    for step in range(20):
        ids = torch.randint(1, 99, (3, 24), generator=torch.Generator().manual_seed(step))
        batch = {"input_ids": ids[:, :-1], "attention_mask": torch.ones(3, 23), "labels": ids[:, 1:]}
        losses = ours(batch), theirs(ids, labels=ids).loss
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step == 0:  # their gradients, saved as weights, load under our names
            theirs.save_pretrained("gradients", state_dict={key: w.grad for key, w in theirs.named_parameters()})
            gradients = {key: weight.grad for key, weight in ours.named_parameters()}
            assert_close(gradients, dict(load("gradients").named_parameters()), rtol=1e-4, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("name, keys", [*((name, {}) for name in DECODER_TWINS), *VARIANTS])
def test_settings_come_in_and_go_out(name, keys):
    theirs = save_decoder(name, **keys)
    main(["convert", "twin", "twin.mdl"])
    ours, back = load("twin.mdl"), exported("twin.mdl")
    for ids in (IDS[:, :16], IDS):  # LongRoPE changes its factors between the two
        close(ours.logits(ids), theirs(ids).logits)
        close(back(ids).logits, theirs(ids).logits)
        close(load("back").logits(ids), theirs(ids).logits)


@torch.no_grad()
@pytest.mark.parametrize("name", DECODER_TWINS)
def test_generation_with_a_cache_matches_transformers(name):
    theirs = save_decoder(name)
    expected = theirs.generate(IDS[:, :5], attention_mask=torch.ones(3, 5), max_new_tokens=20, do_sample=False)
    assert torch.cat(list(generate_tokens(load("twin").decoding(), IDS[:, :5], 20, None)), 1).equal(expected[:, 5:])


@torch.no_grad()
@pytest.mark.parametrize(
    "name, sets",
    [
        *((name, []) for name in DECODERS),
        ("llama", ["use_projection_bias_in_attention=true", "pos_scaling_factor=2"]),
        ("llama", ["pos_scaling_type=longrope", f"pos_scaling_extra_args={json.dumps(ORIGINAL | {key: 2 * value for key, value in FACTORS.items()})}"]),
        ("gptj", ["rotary_pairing=halves", "use_ffn_bias=false", "use_bias_in_output=false"]),
        ("gpt-neox", ["use_ffn_bias=false", "use_ffn_bias_in_attention=false", "hidden_size=88", "rotary_dim=6"]),
    ],
)  # fmt: skip
def test_a_model_trained_here_exports_whatever_its_pairing(name, sets):
    with torch.enable_grad():
        results = train(name, tiny(name, *(f"model.{one}" for one in [*sets, "initializer_range=0.2"])), 2)
    ids = torch.cat([IDS, IDS], 1)  # longer than Mistral's window
    close(exported(results.model_dir)(ids).logits, load(results.checkpoint).logits(ids))


@torch.no_grad()
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama", "gpt-neox"])
def test_shards_in_16_bits_come_in_and_go_out(name, dtype):
    save_decoder(name).to(getattr(torch, dtype)).save_pretrained("small", max_shard_size="20KB")
    expected = hf.AutoModelForCausalLM.from_pretrained("small", dtype=torch.float32)(IDS).logits
    close(load("small").logits(IDS), expected)
    close(exported("small", "--dtype", dtype, "--max_shard_gb", "2e-5")(IDS).logits, expected)
    assert len(list(Path("small").glob("*.safetensors"))) > 1 < len(list(Path("back").glob("*.safetensors")))
    assert {read().dtype for read in open_foreign("back").readers.values()} == {getattr(torch, dtype)}


def test_float16_is_refused_for_a_weight_that_it_cannot_hold(capsys):
    theirs = save_decoder("llama")
    theirs.model.norm.weight.data[0] = 1e6
    theirs.save_pretrained("twin")
    assert "model.norm.weight" in refusal(capsys, main, ["convert", "twin", "back", "--dtype", "float16"])
    assert not Path("back").exists()


@torch.no_grad()
def test_a_config_of_transformers_4_and_its_stored_constants():
    theirs = save_decoder("llama", rope_parameters=SCALINGS["linear"] | {"rope_theta": 30.0})
    edit_json("twin/config.json", rope_parameters=None, rope_theta=30.0, rope_scaling={"type": "linear", "factor": 3.0})
    Path("twin/model.safetensors").unlink()
    constants = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(theirs.state_dict() | constants, "twin/pytorch_model.bin")
    close(load("twin").logits(IDS), theirs(IDS).logits)


@pytest.mark.parametrize(
    "keys, named",
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type: dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act: mish"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(keys, named):
    save_decoder("mistral")
    edit_json("twin/config.json", **keys)
    with pytest.raises(InputError, match=named):
        load("twin")


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("llama", "rotary_dim", 8),
        ("llama", "norm_type", "layernorm"),
        ("llama", "embeddings_scale", 2.0),
        ("mistral", "use_ffn_bias", True),
        ("gptj", "rope_theta", 500.0),
        ("gpt-neox", "attention_sliding_window_length", 8),
    ],
)
def test_export_refuses_a_variant_by_name(name, key, value, capsys):
    results = train(name, tiny(name, f"model.{key}={value}"), 1, mode="train")
    assert f"{key}: {value}" in refusal(capsys, main, ["convert", str(results.checkpoint), "out"])


@pytest.mark.parametrize("name", DECODER_TWINS)
def test_hugging_face_weights_give_a_run_their_architecture(name):
    theirs = save_decoder(name, vocab_size=1024, max_position_embeddings=64)
    flags = ["--checkpoint_path", "twin", "--mode", "train"]
    for steps in ("1", "2"):  # the second resumes
        command(name, *flags, "--max_steps", steps, sets=["optimizer.learning_rate=0"])
    close(load("run").logits(IDS), theirs(IDS).logits)
    with pytest.raises(InputError, match=r"rotary_pairing is \w+, and it has"):
        wrong = "halves" if name == "gptj" else "adjacent"
        params = {"model": {"rotary_pairing": wrong}, "eval_input": {"data_dir": "sample://text", "batch_size": 2}}
        train(name, params, mode="eval", checkpoint_path="twin")


@torch.no_grad()
def test_smollm2():
    name = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The capital of France is Paris, and the capital of Italy is", return_tensors="pt").input_ids
    expected = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits
    close(load(name).logits(ids), expected)
    close(exported(name, "--dtype", "bfloat16")(ids).logits, expected)
    chat = [{"role": "user", "content": "Hello"}]
    assert hf.AutoTokenizer.from_pretrained("back").apply_chat_template(chat) == tokenizer.apply_chat_template(chat)


def vendor_batch(folder):
    return {name: torch.from_numpy(array) for name, array in np.load(folder / "batch.npz").items()}


@needs_shared
@torch.no_grad()
@pytest.mark.parametrize("case", ["llama/b", "mistral/a", "gptj/b"])
def test_vendor_checkpoints(case):
    folder = SHARED / "compat/checkpoints" / case
    expected, batch = json.loads((folder / "expected.json").read_text()), vendor_batch(folder)
    (logits,) = map(torch.from_numpy, np.load(folder / "logits.npz").values())
    model = load(folder / "checkpoint_8.mdl")
    assert model(batch).item() == pytest.approx(expected["loss"], abs=1e-4)
    assert compute_all_metrics(model) == pytest.approx(expected["metrics"], rel=1e-4)
    close(model.logits(batch["input_ids"]), logits)
    close(exported(folder / "checkpoint_8.mdl")(batch["input_ids"]).logits, logits)

    flags = ["--checkpoint_path", str(folder / "checkpoint_8.mdl"), "--compile_only"]
    report = command(case.split("/")[0], *flags, sets=["train_input.data_dir=absent", "eval_input.data_dir=absent"])
    assert report["parameters"] == expected["num_parameters"]


@needs_shared
@pytest.mark.parametrize("case, kind", [("llama/b", "LlamaModel"), ("gptj/b", "GPTJModel"), ("gpt2/a", "GPT2Model")])
def test_a_vendor_checkpoint_is_known_by_its_keys(case, kind):
    """Older files have no `name`. Under the name `llama`, GPT-2's keys still mean GPT-2."""
    folder = SHARED / "compat/checkpoints" / case
    stored = open_foreign(str(folder / "checkpoint_8.mdl"))
    torch.save({"model": {name: read() for name, read in stored.readers.items()}}, "bare.mdl")
    keys = yaml.safe_load((folder / "params.yaml").read_text())["trainer"]["init"]["model"]
    del keys["name"]
    assert type(load("bare.mdl", {"model": keys | ({"name": "llama"} if case == "gpt2/a" else {})})).__name__ == kind


def build(name, *sets):
    params = tiny(name, "model.vocab_size=99", *(f"model.{one}" for one in sets))
    return model_folder(name).code()[0](params)


@pytest.mark.parametrize(
    "name, setting, advice",
    [
        ("llama", "position_embedding_type=learned", "expected 'rotary'"),
        ("llama", "attention_module=aiayn_attention", "needs `attention_module: multiquery_attention`"),
        ("llama", "extra_attention_params={num_kv_groups: 3}", r"\(3\) must divide num_heads \(4\)"),
        ("llama", "extra_attention_params={num_kv_group: 2}", "Did you mean 'num_kv_groups'"),
        ("llama", "attention_inner_dim=66", "multiple of num_heads"),
        ("llama", "attention_inner_dim=32", r"rotary_dim.*at most a head's width \(8\)"),
        ("llama", "pos_scaling_type=yarn", "needs original_max_position_embeddings"),
        ("llama", "pos_scaling_extra_args={beta_fast: 3}", "linear scaling takes no beta_fast"),
        ("llama", "embedding_layer_norm=true", "not supported"),
        ("gptj", "attention_sink_tokens=4", "needs attention_sliding_window_length"),
        ("gptj", "use_parallel_residual=false", "Set use_untied_layer_norm"),
    ],
)
def test_a_wrong_key_is_named(name, setting, advice):
    with pytest.raises(InputError, match=advice):
        build(name, setting)


def test_llama_keeps_the_vendors_defaults_and_says_so(caplog):
    params = tiny("llama")
    del params["model"]["norm_type"]
    assert type(train("llama", params, 1).model.norm) is torch.nn.LayerNorm
    assert "set norm_type (rmsnorm) under `model`" in caplog.text
    del params["model"]["position_embedding_type"]
    with pytest.raises(InputError, match="run gpt2"):
        train("llama", params, 1)


@pytest.mark.parametrize("mup", [[], ["mup_base_hidden_size=32", "mup_base_filter_size=64", "embeddings_scale=3"]])
def test_llama_is_gpt2_with_other_keys_as_it_is_upstream(mup):
    """The same file gives the same distributions, the same rates and, from the same weights, the same logits."""
    params = tiny(
        "llama",
        "model.vocab_size=999",
        "model.hidden_size=128",
        "model.share_embedding_weights=true",
        *(f"model.{one}" for one in mup),
    )
    for key in ("attention_module", "extra_attention_params"):
        del params["model"][key]
    llama, gpt2 = (model_folder(name).code()[0](params) for name in ("llama", "gpt2"))
    stored = {}
    for name, weight in gpt2.named_parameters():
        stored |= gpt2.conversion.vendor.theirs(name, weight.detach())
    for name, weight in llama.named_parameters():
        (theirs,) = llama.conversion.vendor.theirs(name, weight)
        assert weight.std().item() == pytest.approx(stored[theirs].std().item(), rel=0.05)
        weight.data = stored[theirs]
    assert llama.lr_factors == gpt2.lr_factors and llama.lr_groups.keys() == gpt2.lr_groups.keys()
    assert_close(llama.logits(IDS), gpt2.logits(IDS))


def test_only_gptj_applies_sink_tokens():
    changed = IDS.clone()
    changed[:, 0] += 1
    for name, sees_the_first_token in (("gptj", True), ("llama", False)):
        model = build(name, "attention_sliding_window_length=4", "attention_sink_tokens=1")
        assert model.logits(IDS)[:, -1].equal(model.logits(changed)[:, -1]) != sees_the_first_token


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_evaluating_a_long_row_in_pieces_changes_nothing(device, monkeypatch):
    whole = train("llama", device=device, mode="eval").metrics
    monkeypatch.setattr("modelzoo.common.pytorch.heads.POSITIONS_AT_ONCE", 24)
    assert train("llama", device=device, mode="eval").metrics == pytest.approx(whole, rel=1e-5)


def test_an_export_stops_at_the_chat_templates_end_of_turn():
    save_decoder("llama", eos_token_id=0)
    backend = Tokenizer(WordLevel({"</s>": 0, "<end>": 1, "?": 2}, "?"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", extra_special_tokens=["<end>"])
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}<end>{% endfor %}"
    tokenizer.save_pretrained("twin")
    assert exported("twin").generation_config.eos_token_id == [0, 1]


@pytest.mark.parametrize("stored, given", [(None, 2), (6, None)])
def test_a_window_that_the_weights_lack_is_kept_and_pointed_out(stored, given, caplog):
    save_decoder("mistral", sliding_window=stored, vocab_size=1024, max_position_embeddings=64)
    params = tiny("mistral", "runconfig.eval_steps=1") | {"model": {"attention_sliding_window_length": given}}
    results = train("mistral", params, mode="eval", checkpoint_path="twin")
    assert results.model.blocks[0].attention.window == given
    assert f"attention_sliding_window_length is {json.dumps(given)}, but twin was trained with" in caplog.text


def test_llama_takes_the_keys_of_gpt2_that_change_nothing():
    expected = build("llama").state_dict().keys()
    assert (
        build("llama", "use_position_embedding=true", "num_relative_attention_buckets=32").state_dict().keys()
        == expected
    )


def test_a_fork_is_not_taken_for_the_reference_model(capsys):
    main(["new", "fork", "--from", "llama"])
    run(*ModelFolder("fork").code(), params=tiny("llama"), model_dir="forked", max_steps=1, target_device="CPU")
    main(["convert", "forked", "out", "--model", "fork"])
    assert "transformers will run these weights with its own code" in printed(capsys)
    train("llama", mode="eval", checkpoint_path="forked")
    assert "was made by your own code, and this is the reference model" in printed(capsys)
