"""LoRA against peft's, in training and as an export, and against the Cerebras Model Zoo's."""

import json
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf
import yaml
from helpers import SHARED, needs_shared
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from twins import printed, refusal, save_decoder, save_twin

from modelzoo.cli.main import main
from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.conversion import VENDOR_SPELLINGS, Converted, Names, vendor_block
from modelzoo.common.checkpoints.foreign import Foreign
from modelzoo.common.params.lora import LoraConfig
from modelzoo.common.pytorch.lora import adapters_of, add_lora, is_adapter_weight, merge_lora
from modelzoo.common.pytorch.metrics import compute_all_metrics
from modelzoo.common.run_utils import Callback, run
from modelzoo.models import load
from modelzoo.models.catalog import model_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The following rank_pattern keys")

IDS = torch.randint(5, 20, (4, 12), generator=torch.Generator().manual_seed(0))
ONES = torch.ones_like(IDS)
BATCH = {"input_ids": IDS, "attention_mask": ONES, "labels": IDS}
T5_BATCH = BATCH | {"decoder_input_ids": IDS.flip(1), "decoder_attention_mask": ONES}
QV = {"r": 2, "alpha": 6, "target_modules": ["q_proj", "v_proj"]}
EVERYTHING = {"r": 3, "alpha": 2}
MIXED = [{"r": 1, "alpha": 3, "target_modules": ["v_proj"]}, {"r": 4, "alpha": 2, "target_modules": ["all-linear"]}]


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=0)


def save_gpt2():
    config = hf.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, n_positions=16, initializer_range=0.2)
    hf.GPT2LMHeadModel(config).save_pretrained("twin")


def save_t5(**keys):
    sizes = {"vocab_size": 30, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, **keys)).save_pretrained("twin")


class Shake(Callback):
    """Moves every trained weight far enough from its start that a misplaced one shows."""

    def on_train_start(self, trainer):
        for weight in trainer.model.parameters():
            if weight.requires_grad:
                weight.data += 0.2 * torch.randn_like(weight)


def tune(name, lora_params, batch=BATCH, source="twin", **model):
    """One step on the source, into the folder `run`. Returns the model."""
    params = {
        "model": {"lora_params": lora_params} | model,
        "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.001},
        "runconfig": {"max_steps": 1, "seed": 0, "model_dir": "run", "target_device": "CPU"},
    }
    build_model = model_folder(name).module("model").build_model
    loader = DataLoader([batch], batch_size=None)
    return run(
        build_model, lambda params: loader, params=params, checkpoint_path=source, callbacks=[Shake()]
    ).model.eval()


def in_peft(kind, base="twin", **keys):
    """The adapter of `run`, loaded by peft, which warns of any weight that the file lacks."""
    main(["convert", "run", "adapter", "--format", "peft"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(kind.from_pretrained(base, **keys), "adapter").eval()


def merged(kind):
    main(["convert", "run", "merged"])
    model, info = kind.from_pretrained("merged", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model.eval()


def test_logits_gradients_and_twenty_steps_are_those_of_peft():
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
    base = save_decoder("llama", tie_word_embeddings=True)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, target_modules=layers)).train()
    ours = load("twin", {"model": {"lora_params": {"r": 3, "alpha": 5}}}).train()
    close(ours.logits(IDS), theirs(IDS).logits)  # before training, both are the base

    trained = [[weight for weight in model.parameters() if weight.requires_grad] for model in (ours, theirs)]
    pairs = list(zip(*trained, strict=True))
    for own, other in pairs:
        own.data.copy_(other.data.add_(0.05 * torch.randn_like(other)))
    close(ours.logits(IDS), theirs(IDS).logits)
    optimizer = torch.optim.SGD([*trained[0], *trained[1]], 0.01, momentum=0.5)
    for step in range(20):
        ids = torch.randint(1, 99, (3, 24), generator=torch.Generator().manual_seed(step))
        batch = {"input_ids": ids[:, :-1], "attention_mask": torch.ones(3, 23), "labels": ids[:, 1:]}
        own_loss, their_loss = ours(batch), theirs(ids, labels=ids).loss
        assert own_loss.item() == pytest.approx(their_loss.item(), rel=1e-5)
        optimizer.zero_grad()
        (own_loss + their_loss).backward()
        for own, other in pairs:
            assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-4 * float(other.grad.abs().max()))
        optimizer.step()
    assert all(is_adapter_weight(name) for name, weight in ours.named_parameters() if weight.grad is not None)


def test_convolutions_are_those_of_peft():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 5, 3, stride=2, padding=1), nn.Conv2d(5, 4, (1, 3), dilation=2))

    ours, images = network(), torch.randn(2, 3, 12, 12)
    add_lora(ours, [LoraConfig(r=2, alpha=3)])
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["0", "1"], init_lora_weights=False)
    theirs = peft.get_peft_model(network(), config)
    for own, other in zip(*(filter(lambda w: w.requires_grad, m.parameters()) for m in (ours, theirs)), strict=True):
        own.data.copy_(other)
    assert_close(ours(images), theirs(images))
    merge_lora(ours)
    assert_close(ours(images), theirs(images))


@pytest.mark.parametrize(
    "name, lora_params, keys",
    [
        ("llama", QV, {}),
        ("llama", EVERYTHING, {"tie_word_embeddings": True}),
        ("llama", QV | {"modules_to_save": ["embedding", "norm"]}, {"tie_word_embeddings": True}),
        ("mistral", MIXED, {}),
        ("gptj", EVERYTHING, {}),
        ("gpt-neox", QV | {"modules_to_save": ["blocks.0.attention.k_proj", "lm_head"]}, {}),
        ("gpt-neox", [*MIXED, EVERYTHING], {}),
        ("gpt2", QV, {}),
        ("gpt2", [*MIXED, EVERYTHING], {}),
    ],
)
def test_a_decoders_adapter_loads_in_peft_and_merges(name, lora_params, keys):
    base = save_gpt2() if name == "gpt2" else save_decoder(name, **keys)
    logits = tune(name, lora_params).logits(IDS)
    assert base is None or (logits - base(IDS).logits).abs().max() > 0.1
    close(in_peft(hf.AutoModelForCausalLM)(IDS).logits, logits)
    close(peft.AutoPeftModelForCausalLM.from_pretrained("adapter").eval()(IDS).logits, logits)
    close(merged(hf.AutoModelForCausalLM)(IDS).logits, logits)
    main(["convert", "run", "merged.mdl"])
    close(load("merged.mdl").logits(IDS), logits)
    assert Checkpoint("merged.mdl").header["version"] == 1 and not adapters_of(load("merged.mdl"))


@pytest.mark.parametrize("family, lora_params", [("Bert", QV), ("Roberta", EVERYTHING), ("DistilBert", MIXED)])
def test_a_new_head_is_trained_and_exported_with_the_adapters(family, lora_params):
    save_twin("ForMaskedLM", family=family)
    batch = BATCH | {"labels": torch.tensor([0, 1, 2, 0])}
    ours = tune("bert/classifier", lora_params, batch, num_labels=3)
    whole = {name for name, weight in ours.named_parameters() if weight.requires_grad and not is_adapter_weight(name)}
    assert whole == {
        f"{layer}.{part}" for layer in ("classifier", "bert.pooler.stages.0.linear") for part in ("weight", "bias")
    }
    kind = hf.AutoModelForSequenceClassification
    close(in_peft(kind, num_labels=3)(IDS).logits, ours.logits(batch))
    close(merged(kind)(IDS).logits, ours.logits(batch))


@pytest.mark.parametrize("keys", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}])
def test_t5s_adapter_loads_in_peft(keys):
    save_t5(**keys)
    logits = tune("t5", MIXED, T5_BATCH).logits(T5_BATCH)
    close(in_peft(hf.AutoModelForSeq2SeqLM)(input_ids=IDS, decoder_input_ids=IDS.flip(1)).logits, logits)


def test_t5s_shared_table_merges_but_is_refused_for_peft(capsys):
    save_t5()
    logits = tune("t5", EVERYTHING, T5_BATCH).logits(T5_BATCH)
    message = refusal(capsys, main, ["convert", "run", "adapter", "--format", "peft"])
    assert "encoder_embedding.word_embeddings.weight" in message and not Path("adapter").exists()
    close(merged(hf.AutoModelForSeq2SeqLM)(input_ids=IDS, decoder_input_ids=IDS.flip(1)).logits, logits)
    main(["convert", "run", "merged.mdl"])
    close(load("merged.mdl").logits(T5_BATCH), logits)


MASKED_BATCH = BATCH | {"token_type_ids": 0 * ONES}


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_adapters_on_berts_tied_table_and_head_load_in_peft_and_merge(family):
    save_twin("ForMaskedLM", family=family)
    logits = tune("bert", EVERYTHING, MASKED_BATCH).logits(MASKED_BATCH)
    close(in_peft(hf.AutoModelForMaskedLM)(IDS).logits, logits)
    close(merged(hf.AutoModelForMaskedLM)(IDS).logits, logits)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_a_head_that_peft_cannot_express_is_refused(name, capsys):
    if name == "bert":
        save_twin("ForMaskedLM")
        tune(name, QV | {"modules_to_save": ["mlm_head"]}, MASKED_BATCH)
    else:
        save_t5(tie_word_embeddings=False)
        tune(name, QV | {"target_modules": ["lm_head"]}, T5_BATCH)
    message = refusal(capsys, main, ["convert", "run", "adapter", "--format", "peft"])
    assert "peft cannot express" in message and "lm_head." in message


def test_the_base_may_come_back_in_another_format(capsys):
    save_decoder("gpt-neox")
    logits = tune("gpt-neox", QV).logits(IDS)
    main(["convert", "twin", "twin.mdl"])
    save_decoder("gpt-neox", initializer_range=0.1)
    assert "twin is not the base" in refusal(capsys, main, ["convert", "run", "merged.mdl"])
    main(["convert", "run", "merged.mdl", "--lora_base", "twin.mdl"])
    close(load("merged.mdl").logits(IDS), logits)


def test_grown_tables_are_trained_and_exported(capsys):
    save_decoder("llama")
    ours = tune("llama", QV, vocab_size=103)
    assert ours.embedding.weight.requires_grad and ours.lm_head.weight.requires_grad
    main(["convert", "run", "adapter", "--format", "peft"])
    assert "resize_token_embeddings" in printed(capsys)
    base = hf.AutoModelForCausalLM.from_pretrained("twin")
    base.resize_token_embeddings(103, mean_resizing=False)
    close(peft.PeftModel.from_pretrained(base, "adapter")(IDS + 83).logits, ours.logits(IDS + 83))


def test_adapters_on_a_table_grow_with_it():
    save_decoder("llama", tie_word_embeddings=True)
    before = tune("llama", EVERYTHING).logits(IDS)
    Path("run").rename("first")
    params = {"model": {"vocab_size": 103}, "eval_input": {"batch_size": 4}}
    build_model, loader = model_folder("llama").code()[0], DataLoader([BATCH], batch_size=None)
    after = run(build_model, None, lambda params: loader, params=params, mode="eval", checkpoint_path="first").model
    close(after.eval().logits(IDS)[..., :99], before)


def test_a_base_that_is_stored_nowhere_is_written_beside_the_adapter():
    """Our default pairing also differs from transformers', so the rows of q and k move."""
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 24}
    kind = {"nonlinearity": "swiglu", "norm_type": "rmsnorm", "position_embedding_type": "rotary", "rotary_dim": 8}
    ours = tune("llama", MIXED, source=None, max_position_embeddings=16, initializer_range=0.3, **sizes, **kind)
    assert ours.config.rotary_pairing == "adjacent"
    close(in_peft(hf.AutoModelForCausalLM, "adapter/base")(IDS).logits, ours.logits(IDS))


def test_convert_refuses_what_makes_no_sense(capsys):
    save_decoder("llama")
    assert "no LoRA adapters" in refusal(capsys, main, ["convert", "twin", "out", "--format", "peft"])
    assert "writes a folder" in refusal(capsys, main, ["convert", "twin", "out.mdl", "--format", "peft"])
    assert "--dtype is only" in refusal(capsys, main, ["convert", "twin", "out.mdl", "--dtype", "float16"])


def test_the_vendors_adapters_on_q_k_and_v_find_their_places_beside_a_stacked_weight():
    vendor = Foreign("vendor.mdl", "vendor", {})
    for part, shape in (("weight", (8, 8)), ("lora_A", (2, 8)), ("lora_B", (8, 2))):
        for x in "qkv":
            vendor.add(f"model.stack.layers.0.self_attn.proj_{x}_dense_layer.{part}", shape, None)
    shapes = Converted(vendor, Names(vendor_block("decoder", "stack"), tidy=VENDOR_SPELLINGS)).shapes
    assert shapes["decoder.layers.0.self_attn.in_proj_weight"] == (24, 8)
    assert shapes["decoder.layers.0.self_attn.k_proj.lora_B"] == (8, 2) and len(shapes) == 7


@needs_shared
def test_the_vendors_checkpoint_and_its_params():
    folder = SHARED / "compat/checkpoints/llama/lora"
    expected, checkpoint = json.loads((folder / "expected.json").read_text()), str(folder / "checkpoint_8.mdl")
    batch = {name: torch.from_numpy(array) for name, array in np.load(folder / "batch.npz").items()}
    (logits,) = map(torch.from_numpy, np.load(folder / "logits.npz").values())
    model = load(checkpoint)
    assert model(batch).item() == pytest.approx(expected["loss"], abs=1e-4)
    assert compute_all_metrics(model) == pytest.approx(expected["metrics"], rel=1e-4)
    close(model.logits(batch["input_ids"]), logits)
    assert sum(weight.numel() for weight in model.parameters()) == expected["num_parameters"]

    params, loader = yaml.safe_load((folder / "params.yaml").read_text()), DataLoader([batch], batch_size=None)
    params["trainer"]["fit"] = params["trainer"]["validate"] = {}
    results = run(
        model_folder("llama").code()[0],
        lambda params: loader,
        params=params,
        model_dir="run",
        checkpoint_path=checkpoint,
    )
    assert results.history[0]["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert sum(w.numel() for w in results.model.parameters() if w.requires_grad) == expected["num_trainable_parameters"]
    theirs = in_peft(hf.AutoModelForCausalLM, "adapter/base")
    close(theirs(batch["input_ids"].long()).logits, results.model.eval().logits(batch["input_ids"]))
