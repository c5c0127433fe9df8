"""Our models against transformers' and the Cerebras Model Zoo's, in both directions."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import SHARED, from_hub, needs_shared, tiny, train
from twins import command

from modelzoo.cli.main import main
from modelzoo.common.checkpoints.foreign import open_foreign
from modelzoo.common.pytorch.generation import Sampling, generate_tokens
from modelzoo.common.pytorch.metrics import compute_all_metrics
from modelzoo.errors import InputError
from modelzoo.models import load

BERT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
BERT |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2}
GPT = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16, "initializer_range": 0.2}
GPT |= {"resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0}
T5 |= {"decoder_start_token_id": 0}
TWINS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT)),
    "gpt2 untied": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT, tie_word_embeddings=False)),
    "bert": lambda: hf.BertForPreTraining(hf.BertConfig(**BERT)),
    "bert mlm": lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
    "bert classifier": lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=3)),
    "bert tagger": lambda: hf.BertForTokenClassification(hf.BertConfig(**BERT, num_labels=5)),
    "bert qa": lambda: hf.BertForQuestionAnswering(hf.BertConfig(**BERT)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)),
    "t5 gated": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    ),
}


def both_losses(name, ours, theirs, seed):
    random = torch.Generator().manual_seed(seed)
    ids, targets = torch.randint(1, 99, (2, 3, 12), generator=random)
    real = (torch.arange(12) < torch.tensor([[12], [7], [9]])).long()
    inputs = {"input_ids": ids, "attention_mask": real}
    ignored = targets.masked_fill(real == 0, -100)
    if name.startswith("gpt2"):
        batch = {"input_ids": ids[:, :-1], "attention_mask": real[:, 1:], "labels": ids[:, 1:]}
        return ours(batch), theirs(ids, labels=ids.masked_fill(real == 0, -100)).loss
    if name.startswith("t5"):
        inputs["decoder_input_ids"] = targets.roll(1, 1)
        return ours(inputs | {"labels": targets, "decoder_attention_mask": real}), theirs(**inputs, labels=ignored).loss
    inputs["token_type_ids"] = (torch.arange(12) > 4) * real
    if name == "bert classifier":
        return ours(inputs | {"labels": targets[:, 0] % 3}), theirs(**inputs, labels=targets[:, 0] % 3).loss
    if name == "bert tagger":
        loss = ours(inputs | {"labels": targets % 5, "loss_mask": real}) * 3 / real.sum()
        return loss, theirs(**inputs, labels=(targets % 5).masked_fill(real == 0, -100)).loss
    if name == "bert qa":
        spans = targets[:, :2] % 7
        return ours(inputs | {"labels": spans}) / 2, theirs(
            **inputs, start_positions=spans[:, 0], end_positions=spans[:, 1]
        ).loss
    pairs = {"next_sentence_label": targets[:, 0] % 2} if name == "bert" else {}
    batch = inputs | pairs | {"labels": ignored, "mlm_loss_scale": torch.ones(3, 1)}
    return ours(batch), theirs(**inputs, **pairs, labels=ignored).loss


@pytest.mark.parametrize("name", TWINS)
def test_twins_agree_in_gradients_training_and_export(name):
    torch.manual_seed(0)
    theirs = TWINS[name]()
    theirs.save_pretrained("twin")
    ours = load("twin").train()
    assert sum(weight.numel() for weight in ours.parameters()) == theirs.num_parameters()
    optimizers = [torch.optim.SGD(model.parameters(), 0.01, momentum=0.5) for model in (ours, theirs.train())]
    for step in range(20):
        losses = both_losses(name, ours, theirs, step)
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        expected = {
            key.replace("qa_outputs", "classifier").replace("wi_1", "wi"): w.grad
            for key, w in theirs.named_parameters()
        }
        for key, weight in ours.named_parameters() if step == 0 else ():
            for their_key, gradient in ours.conversion.hugging_face.theirs(key, weight.grad).items():
                torch.testing.assert_close(gradient, expected[their_key], rtol=1e-4, atol=1e-5)

    main(["convert", "twin", "twin.mdl"])
    main(["convert", "twin.mdl", "back"])
    back, info = type(theirs).from_pretrained("back", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    losses = both_losses(name, load("twin.mdl"), back.eval(), 0)
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)


def close(ours, theirs):
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


@torch.no_grad()
@pytest.mark.parametrize(
    "name, kind, prompt",
    [
        ("openai-community/gpt2", "AutoModelForCausalLM", "The meaning of life is"),
        ("google-bert/bert-base-uncased", "AutoModelForPreTraining", "Paris is the [MASK] of France."),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: The house is wonderful."),
    ],
)
def test_real_weights(name, kind, prompt, capsys):
    ours, theirs = load(from_hub(name)), getattr(hf, kind).from_pretrained(name).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = dict(tokenizer(prompt, return_tensors="pt"))
    if "bert" not in name:
        expected = theirs.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
        capsys.readouterr()
        main(["generate", name, "--prompt", prompt, "--max_new_tokens", "16", "--temperature", "0"])
        assert capsys.readouterr().out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    if "t5" in name:
        inputs["decoder_input_ids"] = expected[None]
    logits = ours.logits(inputs["input_ids"] if "gpt2" in name else inputs)
    close(logits, theirs(**inputs)[0])
    main(["convert", name, "exported"])
    close(logits, getattr(hf, kind).from_pretrained("exported").eval()(**inputs)[0])
    assert hf.AutoTokenizer.from_pretrained("exported")(prompt).input_ids == inputs["input_ids"][0].tolist()


@needs_shared
@pytest.mark.parametrize("case", ["gpt2/a", "gpt2/c", "gpt2/sparse", "bert/a", "bert/b", "t5/a", "fc_mnist/a"])
def test_vendor_checkpoints(case):
    folder = SHARED / "compat/checkpoints" / case
    expected = json.loads((folder / "expected.json").read_text())
    batch = {name: torch.from_numpy(array) for name, array in np.load(folder / "batch.npz").items()}
    model = load(folder / "checkpoint_8.mdl")
    loss = model(tuple(batch.values()) if case.startswith("fc") else batch)
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-4)
    assert sum(weight.numel() for weight in model.parameters()) == expected["num_parameters"]
    assert compute_all_metrics(model) == pytest.approx(expected["metrics"], rel=1e-4)


@needs_shared
@pytest.mark.parametrize("case", ["gpt2/a", "gpt2/c", "bert/a", "t5/a", "fc_mnist/a"])
def test_a_vendor_checkpoint_gives_a_run_its_architecture(case):
    name, folder = case.split("/")[0], SHARED / "compat/checkpoints" / case
    flags = ["--checkpoint_path", str(folder / "checkpoint_8.mdl"), "--compile_only"]
    report = command(name, *flags, sets=["train_input.data_dir=absent", "eval_input.data_dir=absent"])
    assert report["parameters"] == json.loads((folder / "expected.json").read_text())["num_parameters"]


@needs_shared
def test_a_1x_checkpoint_needs_its_params():
    folder = SHARED / "compat/checkpoints/gpt2/a"
    new = open_foreign(str(folder / "checkpoint_8.mdl"))
    old = {name.removeprefix("model.").replace(".embed.", "."): read() for name, read in new.readers.items()}
    torch.save({"model": old, "global_step": 8}, "old.mdl")
    with pytest.raises(InputError, match="params"):
        load("old.mdl")
    torch.testing.assert_close(load("old.mdl", folder / "params.yaml").state_dict(), load(new.path).state_dict())


class Runs:
    def __reduce__(self):
        return open, ("ran", "w")


def test_a_pickle_is_never_run(tmp_path):
    torch.save({"model": Runs()}, "saved.mdl")
    (tmp_path / "bare.mdl").write_bytes(pickle.dumps(Runs(), protocol=2))
    for name in ("saved.mdl", "bare.mdl"):
        with pytest.raises(InputError):
            load(name)
    assert not (tmp_path / "ran").exists()


def test_export_refuses_a_variant_by_name(tmp_path, capsys):
    results = train("gpt2", tiny("gpt2", "model.position_embedding_type=rotary", "model.nonlinearity=swiglu"), 1)
    with pytest.raises(SystemExit):
        main(["convert", str(results.checkpoint), "out"])
    assert "position_embedding_type: rotary, nonlinearity: swiglu" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_trained_model_exports_with_its_tokenizer_and_zero_biases():
    results = train("gpt2", tiny("gpt2", "model.use_ffn_bias=false"), 3)
    main(["convert", str(results.model_dir), "out"])
    ids = hf.AutoTokenizer.from_pretrained("out")("The while statement", return_tensors="pt").input_ids
    close(load(results.checkpoint).logits(ids), hf.AutoModelForCausalLM.from_pretrained("out")(ids).logits)


def test_foreign_weights_start_a_run_and_must_match():
    hf.GPT2LMHeadModel(hf.GPT2Config(**GPT | {"vocab_size": 1024, "n_positions": 64})).save_pretrained("twin")
    params = tiny("gpt2", "model.hidden_size=32", "model.filter_size=128", "optimizer.learning_rate=0")
    results = train("gpt2", params, 1, checkpoint_path="twin")
    torch.testing.assert_close(results.model.state_dict(), load("twin").state_dict())
    with pytest.raises(InputError, match=r"num_heads is 2.*has 4"):
        train("gpt2", params, 1, checkpoint_path="twin", overrides=["model.num_heads=2"])
    with pytest.raises(InputError, match="cannot take"):
        train("t5", None, 1, checkpoint_path="twin")


def test_sampling_keeps_to_the_top():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().expand(4000, -1)
    torch.manual_seed(0)
    for sampling, chances in [
        (Sampling(0), [1]),
        (Sampling(1e-300), [1]),
        (Sampling(1), [0.5, 0.3, 0.15, 0.05]),
        (Sampling(1, top_k=2), [0.625, 0.375]),
        (Sampling(1, top_p=0.85), [0.526, 0.316, 0.158]),
        (Sampling(0.5, top_k=2), [0.735, 0.265]),
    ]:
        assert (sampling.choose(logits).flatten().bincount() / 4000).tolist() == pytest.approx(chances, abs=0.03)


@pytest.mark.parametrize("positions", ["learned", "fixed", "relative", "rotary", "alibi"])
def test_cached_generation_equals_recomputing_and_outlasts_the_window(positions):
    model = train(
        "gpt2", tiny("gpt2", f"model.position_embedding_type={positions}", "model.initializer_range=0.3"), 1
    ).model.eval()
    ids = torch.tensor([[5, 9, 200]])
    generated = torch.cat([ids, *generate_tokens(model.decoding(), ids, 70, None)], 1)
    assert generated.shape == (1, 73)
    assert model.logits(generated[:, :63]).argmax(-1)[0, 2:].equal(generated[0, 3:64])
