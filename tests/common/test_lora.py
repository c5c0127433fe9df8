"""LoRA in a run: what is selected, what is trained, on every device, and checkpoints that refer to their base."""

import copy
import json
import os
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT, Line, agree, fit, on_ranks, points, serving, tiny, train
from small_runs import JOBS, Job, Lab
from torch import nn
from torch.testing import assert_close
from twins import printed, refusal

from modelzoo.cli.main import main
from modelzoo.common import mdl_file
from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.params import load_params
from modelzoo.common.params.lora import LoraConfig
from modelzoo.common.params.writing import to_trainer_dialect
from modelzoo.common.pytorch.lora import adapters_of, add_lora, is_adapter_weight, merge_lora
from modelzoo.common.run_utils import Callback
from modelzoo.common.trainer import Results
from modelzoo.device import kernels
from modelzoo.device.emulator.remote.connection import Connection
from modelzoo.device.kernels import cross_entropy
from modelzoo.errors import InputError
from modelzoo.models import load
from modelzoo.models.catalog import model_folder

GPT, TAGGER = Job("gpt2", "finetune"), Job("bert/token_classifier", "tokens")
LORA = {"r": 2, "alpha": 4}
FROM_WEIGHTS = {"load_checkpoint_states": "model"}
SET_R = "model.lora_params.r=2"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


def losses(results):
    return [record["loss"] for record in results.history]


def with_lora(params, lora_params=LORA):
    return params | {"model": params["model"] | {"lora_params": lora_params}}


def tune(lab, job=GPT, lora_params=LORA, **flags):
    flags = {"checkpoint_path": lab.trained(job)} | FROM_WEIGHTS | flags
    return lab.run(job, with_lora(lab.params(job), lora_params), **flags)


def held(path):
    """The names of the weights that the file itself holds."""
    return {name.removeprefix("model/") for name in Checkpoint(path).header["tensors"] if name.startswith("model/")}


# What is selected.


def adapted(name, targets, *sets):
    """The adapted layers of a one-block model, by the last two parts of their paths."""
    sizes = ["model.vocab_size=20", "model.max_position_embeddings=8", "model.num_hidden_layers=1"]
    model = model_folder(name).code()[0]({"model": tiny(name, *sizes, *sets)["model"]})
    add_lora(model, [LoraConfig(r=1, target_modules=targets)], getattr(model, "vendor_classes", {}))
    return " ".join(adapter.site.name for adapter in adapters_of(model))


UNGROUPED = ("model.attention_module=aiayn_attention", "model.extra_attention_params=null")
GROUPED = ("model.attention_module=multiquery_attention", "model.extra_attention_params={num_kv_groups: 1}")


@pytest.mark.parametrize(
    "name, targets, sets, expected",
    [
        ("gpt2", None, (), "word_embeddings position_embeddings q_proj k_proj v_proj out_proj linear1 linear2 lm_head"),
        ("gpt2", ["TransformerDecoderLayer"], (), "q_proj k_proj v_proj out_proj linear1 linear2"),
        ("gpt2", ["TransformerDecoderLayer", "FeedForwardNetwork"], (), "linear1 linear2"),
        ("gpt2", ["Linear"], (), "q_proj k_proj v_proj out_proj linear1 linear2 lm_head"),
        ("gpt2", ["v_proj", "o_proj", "down_proj"], (), "v_proj out_proj linear2"),
        ("gpt2", "all-linear", (), "q_proj k_proj v_proj out_proj linear1 linear2"),
        ("bert", ["MultiheadAttention"], (), "q_proj k_proj v_proj out_proj"),
        ("llama", ["MultiheadAttention"], UNGROUPED, "q_proj k_proj v_proj o_proj"),
        ("llama", ["MultiQueryAttention", "Linear"], GROUPED, "q_proj k_proj v_proj o_proj"),
        ("llama", ["TransformerDecoderLayer", "SingleFeedForwardLayer"], (), "gate_proj up_proj down_proj"),
        ("llama", ["EmbeddingLayer"], (), "embedding"),
        ("llama", ["mlp"], (), "gate_proj up_proj down_proj"),
        ("gptj", ["GPTJDecoderLayer"], (), "q_proj k_proj v_proj o_proj up_proj down_proj"),
    ],
)
def test_selection(name, targets, sets, expected):
    assert adapted(name, targets, *sets) == expected


@pytest.mark.parametrize(
    "name, targets, sets, message",
    [
        (
            "llama",
            ["MultiheadAttention"],
            GROUPED,
            r"no layer with \[MultiheadAttention\].*q_proj.*MultiQueryAttention",
        ),
        ("llama", ["MultiQueryAttention", "FeedForwardNetwork"], GROUPED, "must all be on the way"),
        ("gptj", ["TransformerDecoderLayer"], (), "GPTJDecoderLayer"),
        ("gpt2", ["q_prj"], (), "Did you mean 'q_proj'"),
        ("gpt2", ["q_proj", "Linear"], (), "mixes the name q_proj with the class Linear"),
    ],
)
def test_a_selection_of_nothing_says_what_there_is(name, targets, sets, message):
    with pytest.raises(InputError, match=message):
        adapted(name, targets, *sets)


def test_a_name_that_matches_nothing_is_reported(capsys):
    assert adapted("gpt2", ["q_proj", "v_prj"]) == "q_proj"
    assert "[v_prj]. Did you mean 'v_proj'" in printed(capsys)


def test_the_first_mapping_wins_and_rank_0_excludes():
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abc"})
    add_lora(model, [LoraConfig(target_modules=["a"]), LoraConfig(r=1, target_modules=["a", "b"]), LoraConfig(r=3)])
    assert {adapter.site.path: len(adapter.a) for adapter in adapters_of(model)} == {"b": 1, "c": 3}


@pytest.mark.parametrize(
    "setting, message",
    [
        ("model.lora_params.alpha=2", "r is 0"),
        ("model.lora_params.lora_alpha=2", "unknown key.* alpha"),
        ("model.lora_params=8", "expected a mapping"),
        ("model.lora_params=[{r: 1}, {r: -1}]", r"lora_params\.1\.r: expected"),
        ("model.lora_params={r: 1, modules_to_save: [layr]}", "Did you mean 'layer'"),
        ("model.lora_params={r: 1, fan_in_fan_out: true}", r"layer stores its weight as \[out, in\]"),
    ],
)
def test_mistakes_in_the_keys(setting, message):
    with pytest.raises(InputError, match=message):
        fit(Line, points, setting)


def test_both_dialects_give_the_same_keys():
    dialect = {"trainer": {"init": {"model": {}, "callbacks": [{"Lora": {"lora_params": [{"r": 1}, {"r": 4}]}}]}}}
    params = load_params(dialect, ["model.lora_params.alpha=3"])
    assert params["model"]["lora_params"] == [{"r": 1, "alpha": 3}, {"r": 4, "alpha": 3}]
    assert load_params(to_trainer_dialect(params))["model"] == params["model"]


# A user's own layers.


class InOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 5))

    def forward(self, x):
        return x @ self.weight


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
        self.cross = nn.MultiheadAttention(8, 2, kdim=3, vdim=3, add_bias_kv=True, batch_first=True)
        self.out = InOut()

    def forward(self, ids):
        x = self.encoder(self.table(input=ids), src_key_padding_mask=ids == 0)
        memory = torch.arange(24.0).view(2, 4, 3).sin()
        return self.out(self.cross(x, memory, memory)[0])[ids != 0]


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("targets", [None, ["q_proj", "v_proj"], ["o_proj"], ["layers.1.linear2"]])
def test_torchs_layers_compute_what_their_merged_weights_do(targets):
    """In eval mode without gradients, where torch has fast paths that would pass the adapters by."""
    ids, plain = torch.tensor([[1, 2, 3, 0], [4, 5, 6, 7]]), Own().eval()
    model = copy.deepcopy(plain)
    transposed = LoraConfig(r=2, target_modules=["out"], fan_in_fan_out=True)
    add_lora(model, [transposed, LoraConfig(r=2, alpha=3, dropout=0.5, target_modules=targets)])
    assert_close(model(ids), plain(ids))
    assert plain.state_dict().keys() == {name for name in model.state_dict() if not is_adapter_weight(name)}

    for adapter in adapters_of(model):
        adapter.a.normal_(std=0.3), adapter.b.normal_(std=0.3)
    expected = model(ids)
    assert (expected - plain(ids)).abs().max() > 0.01
    merged = copy.deepcopy(model)
    merge_lora(merged)
    plain.load_state_dict(merged.state_dict())
    assert_close(plain(ids), expected, atol=1e-4, rtol=0)
    assert model(ids).equal(expected)


def test_dropout_is_on_the_adapters_input_in_training_only():
    layer, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    base = layer(x)
    add_lora(layer, [LoraConfig(r=2, dropout=1.0)])
    nn.init.ones_(layer[0].lora_B)
    assert layer.train()(x).equal(base) and not layer.eval()(x).allclose(base)


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Tricky(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gated = nn.Embedding(5, 4), Gated(4, 4)

    def forward(self, ids):
        return self.gated(self.table(ids)) @ self.table.weight.T


def test_layers_that_would_not_merge_exactly_are_named(capsys):
    add_lora(model := Tricky(), [LoraConfig(r=1)])
    said = printed(capsys)
    assert "cannot adapt gated" in said and "Tricky.forward reads table.weight" in said
    assert [adapter.site.path for adapter in adapters_of(model)] == ["table"]
    with pytest.raises(InputError, match="cannot adapt gated"):
        add_lora(Tricky(), [LoraConfig(r=1, target_modules=["gated"])])


# Frozen weights cost nothing.


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("rank", [0, 3])
def test_the_fused_loss_with_a_frozen_weight_or_an_adapter(is_frozen, rank):
    torch.manual_seed(0)
    hidden, weight, bias, low, b = (
        torch.randn(shape).double() for shape in ((9, 8), (50, 8), 50, (9, rank), (50, rank))
    )
    trained = [one.requires_grad_() for one in (hidden, bias, *[weight] * (not is_frozen), *[low, b] * bool(rank))]
    labels, shares = torch.randint(50, (9,)), torch.rand(9).double()
    arguments = (hidden, weight, bias, labels, shares, 0.1, (low, b) if rank else None)
    step = mock.Mock(wraps=cross_entropy.linear_cross_entropy_step)
    with mock.patch.multiple(cross_entropy, ROWS=4, COLUMNS=16, linear_cross_entropy_step=step):
        fused, plain = kernels.linear_cross_entropy(*arguments), kernels.plain_linear_cross_entropy(*arguments)
    assert_close((fused, torch.autograd.grad(fused, trained)), (plain, torch.autograd.grad(plain, trained)))

    with torch.no_grad():
        results = step(*step.call_args.args)
        assert results[2].shape == (50, rank + (0 if is_frozen else 8))
        assert_close(
            cross_entropy.rounded_linear_cross_entropy_step(lambda x, part: None, 8.0, *step.call_args.args), results
        )


def test_the_plan_charges_no_gradient_or_optimizer_state_for_frozen_weights():
    only_v = "model.lora_params={r: 1, target_modules: [layers.0.self_attn.v_proj]}"
    full, lora = (train("gpt2", tiny("gpt2", *sets), device="CSX", compile_only=True).report for sets in ([], [only_v]))
    trained = lora["parameters"] - full["parameters"]
    assert full["memory"]["weight_store_bytes"] == 16 * full["parameters"]
    assert lora["memory"]["weight_store_bytes"] == 4 * full["parameters"] + 16 * trained
    # The gradients' third is saved, and the embeddings have no backward pass. Other weights still go in for both.
    assert 1 / 2 < lora["estimate"]["demand"]["link"] / full["estimate"]["demand"]["link"] < 2 / 3
    heads = [next(one for one in report["kernels"] if one["name"].startswith("lm_head")) for report in (full, lora)]
    assert heads[1]["flops"] == pytest.approx(heads[0]["flops"] * 2 / 3)
    assert not [finding for finding in lora["findings"] if finding["severity"] != "note"]


@pytest.mark.parametrize("job", [*JOBS, Job("llama", "finetune"), Job("gptj", "finetune")], ids=str)
def test_every_model_learns_alike_on_the_emulator_and_leaves_its_base_alone(lab, job):
    is_new = job.model in ("llama", "gptj")
    params = lab.params(GPT if is_new else job)
    params["model"] |= {"position_embedding_type": "rotary", "rotary_dim": 4} if is_new else {}
    base = lab.run(job, params, mode="train", max_steps=1)
    start = {"checkpoint_path": str(base.checkpoint)} | FROM_WEIGHTS
    on_cpu, on_csx = (lab.run(job, with_lora(params), target_device=name, **start) for name in ("CPU", "CSX"))
    agree(losses(on_csx), losses(on_cpu))

    weights, checkpoint = dict(on_cpu.model.named_parameters()), Checkpoint(on_cpu.checkpoint)
    adapters = set(filter(is_adapter_weight, weights))
    assert held(on_cpu.checkpoint) == adapters == checkpoint.state("optimizer").keys()
    assert all(weights[name].equal(weight) for name, weight in base.model.named_parameters())
    assert all(weights[name].any() for name in adapters)
    assert_close(load(on_cpu.model_dir).state_dict(), on_cpu.model.state_dict(), rtol=0, atol=0)


class Averaging(Line):
    """Keeps a moving average in a frozen weight."""

    def __init__(self, params):
        super().__init__(params)
        self.average = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, batch):
        self.average.mul_(0.5).add_(batch[0].mean(0))
        return super().forward(batch)


def test_the_disk_store_and_a_server_agree_and_frozen_weights_cross_the_link_once(lab):
    expected = losses(tune(lab, checkpoint_steps=2))
    agree(losses(tune(lab, target_device="CSX", weight_store="store")), expected)
    in_16_bits = tune(lab, target_device="CSX", overrides=["model.fp16_type=bfloat16"])
    assert losses(in_16_bits) == pytest.approx(expected, rel=0.05) and losses(in_16_bits) != expected

    with (
        serving() as (_, address),
        mock.patch.object(Connection, "ask", autospec=True, side_effect=Connection.ask) as ask,
    ):
        remote = tune(lab, target_device="CSX", cs_ip=address, checkpoint_steps=2)
        requests = [(call.args[1], call.kwargs.get("name", ""), "value" in call.kwargs) for call in ask.call_args_list]
        averaged = fit(Averaging, points, SET_R, target_device="CSX", cs_ip=address)
    agree(losses(remote), expected)
    fetched = {name for request, name, _ in requests if request == "get"}
    assert fetched == held(remote.checkpoint) and all(map(is_adapter_weight, fetched))
    assert requests.count(("put", "embedding.word_embeddings.weight", True)) == 1
    assert_close(averaged.model.average, fit(Averaging, points, SET_R).model.average)


def test_ddp_and_fsdp_agree_and_resume_with_a_new_head(lab):
    params = with_lora(lab.params(TAGGER), {"r": 2, "target_modules": ["q_proj", "down_proj"]})
    start = {"checkpoint_path": lab.trained(Job("bert/classifier", "classify"))} | FROM_WEIGHTS
    expected = lab.run(TAGGER, params, mode="train", **start)
    jobs = [
        [
            TAGGER.model,
            params,
            {"model_dir": how, "distributed_strategy": how, "mode": "train", "steps": steps} | start,
        ]
        for how in ("ddp", "fsdp")
        for steps in (2, 4)
    ]
    on_ranks(ROOT / "tests/ranks_worker.py", json.dumps(jobs))
    for how in ("ddp", "fsdp"):
        agree(losses(Results(Path(how))), losses(expected))
        assert held(f"{how}/checkpoint_4.mdl") == held(expected.checkpoint) >= {"classifier.weight"}
        assert_close(load(how).state_dict(), expected.model.state_dict())


# Checkpoints.


def test_the_same_command_resumes_exactly_from_another_folder(lab, monkeypatch):
    params = with_lora(lab.params(TAGGER), LORA | {"dropout": 0.3})
    params["optimizer"] = {"optimizer_type": "AdamW", "learning_rate": 0.01}
    shutil.copy(lab.trained(Job("bert/classifier", "classify")), "base.mdl")
    start = {"mode": "train", "checkpoint_path": "base.mdl"} | FROM_WEIGHTS
    whole = lab.run(TAGGER, params, max_steps=6, **start)
    folder = lab.run(TAGGER, params, max_steps=2, **start).model_dir
    lab.run(TAGGER, params, max_steps=4, model_dir=folder, **start)
    monkeypatch.chdir(lab.root)
    resumed = lab.run(TAGGER, params, max_steps=6, model_dir=folder, mode="train")
    assert losses(resumed) == losses(whole)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.model.classifier.weight.requires_grad and held(resumed.checkpoint) == held(whole.checkpoint)


def test_other_modes_and_new_runs_take_the_lora_params_from_the_checkpoint(lab, capsys):
    tuned, params = tune(lab, checkpoint_steps=2), lab.params(GPT)
    source = {"checkpoint_path": str(tuned.model_dir)}
    assert lab.run(GPT, params, mode="eval", **source).metrics == tuned.metrics
    assert lab.run(GPT, params, mode="eval_all", **source).metrics == tuned.metrics
    assert (lab.run(GPT, params, mode="predict", **source).model_dir / "predictions.jsonl").stat().st_size
    main(["generate", str(tuned.model_dir), "--prompt", "the cat"])
    main(["inspect", str(tuned.model_dir)])
    assert "the base matches" in printed(capsys)

    further = lab.run(GPT, params, max_steps=2, **source, **FROM_WEIGHTS)
    further = lab.run(GPT, params, model_dir=further.model_dir, **source, **FROM_WEIGHTS)
    assert further.step == 4 and losses(further)[0] < losses(tuned)[0]
    lab.run(GPT, with_lora(params, {"alpha": 9}), mode="eval", **source)
    assert "model.lora_params.alpha is 9, but" in printed(capsys)
    with pytest.raises(InputError, match=r"lora_params\.r is 3, and it has 2"):
        lab.run(GPT, with_lora(params, {"r": 3}), mode="eval", **source)
    with pytest.raises(InputError, match="merge them first"):
        lab.run(GPT, with_lora(params, None), disable_strict_checkpoint_loading=True, **source, **FROM_WEIGHTS)
    with pytest.raises(InputError, match="different lora_params"):
        lab.run(GPT, params, mode="eval_all", checkpoint_path=[str(tuned.checkpoint), lab.trained(GPT)])

    shutil.rmtree(tuned.model_dir)  # the later run refers to the first base, and not to this one
    assert_close(load(further.model_dir).state_dict(), further.model.state_dict(), rtol=0, atol=0)


def test_a_run_cannot_gain_or_lose_lora_half_way():
    fit(model_dir="plain")
    with pytest.raises(InputError, match="--load_checkpoint_states model"):
        fit(Line, points, SET_R, model_dir="plain", max_steps=9)
    fit(Line, points, SET_R, model_dir="lora")
    with pytest.raises(InputError, match=r"lora_params: .* -> unset"):
        fit(model_dir="lora")
    with pytest.raises(InputError, match="cannot go on without") as refused:
        fit(model_dir="lora", max_steps=9)
    setting = shlex.split(str(refused.value).partition("--set")[2])[0].rstrip(",")
    assert fit(Line, points, setting, model_dir="lora", max_steps=9).step == 9


def from_base(steps=4, **flags):
    flags = {"checkpoint_path": "work/base", "model_dir": "work/lora"} | FROM_WEIGHTS | flags
    return fit(Line, points, SET_R, max_steps=steps, **flags)


def test_a_moved_or_changed_base_is_refused_by_name_and_the_fix_works(capsys):
    fit(model_dir="work/base")
    expected, base = from_base().model.state_dict(), str(Path("work/base/checkpoint_8.mdl").resolve())
    os.rename("work", "both moved")
    assert_close(load("both moved/lora", model_fn=Line).state_dict(), expected)
    os.rename("both moved", "work")

    os.rename("work/base", "elsewhere")
    assert base in refusal(capsys, main, ["inspect", "work/lora"])
    for call in (lambda: load("work/lora", model_fn=Line), lambda: from_base(6)):
        with pytest.raises(InputError, match=f"{base}.*--lora_base PATH"):
            call()
    fit(model_dir="work/base", seed=2)
    with pytest.raises(InputError, match=f"{base} is not the base.*layer.weight differs.*--lora_base PATH"):
        load("work/lora", model_fn=Line)
    with pytest.raises(InputError, match="holds LoRA adapters too"):
        load("work/lora", model_fn=Line, lora_base="work/lora")

    assert_close(load("work/lora", model_fn=Line, lora_base="elsewhere").state_dict(), expected)
    main(["inspect", "work/lora", "--lora_base", "elsewhere"])
    resumed = from_base(6, lora_base="elsewhere")
    assert_close(
        load("work/lora", model_fn=Line).state_dict(), resumed.model.state_dict()
    )  # it has noted the new place


def test_a_base_is_not_pruned():
    fit(model_dir="work/base")
    expected = from_base().model.state_dict()
    fit(model_dir="work/base", max_steps=12, checkpoint_steps=1, max_checkpoints=1)
    assert sorted(path.name for path in Path("work/base").glob("*.mdl")) == ["checkpoint_12.mdl", "checkpoint_8.mdl"]
    assert_close(load("work/lora", model_fn=Line).state_dict(), expected)


def test_without_a_base_to_rely_on_a_checkpoint_is_whole():
    assert "layer.weight" in held(fit(Line, points, SET_R).checkpoint)
    fit(model_dir="work/base", max_checkpoints=1)
    with mock.patch("modelzoo.common.trainer.lora.protect_from_pruning", return_value=False):
        from_base()
    shutil.rmtree("work/base")
    resumed = fit(Line, points, SET_R, model_dir="work/lora", max_steps=6, checkpoint_steps=1, max_checkpoints=1)
    assert_close(load("work/lora", model_fn=Line).state_dict(), resumed.model.state_dict())


class Nudge(Callback):
    def on_step_end(self, trainer, loss):
        trainer.model.layer.bias.data += 0.01


class Normed(Line):
    def __init__(self, params):
        super().__init__(params)
        self.dropout = nn.BatchNorm1d(4)


def test_whatever_has_changed_in_the_frozen_model_is_saved():
    fit(Normed, model_dir="base")
    tuned = fit(Normed, points, SET_R, callbacks=[Nudge()], checkpoint_path="base", **FROM_WEIGHTS)
    assert {"layer.bias", "dropout.running_mean"} <= held(tuned.checkpoint) and "layer.weight" not in held(
        tuned.checkpoint
    )
    assert_close(load(tuned.checkpoint, model_fn=Normed).state_dict(), tuned.model.state_dict(), rtol=0, atol=0)


def test_only_checkpoints_with_adapters_are_beyond_the_first_release(monkeypatch):
    plain, whole, small = fit(model_dir="work/base"), fit(Line, points, SET_R), from_base()
    monkeypatch.setattr(mdl_file, "LORA_FORMAT_VERSION", 1)
    assert Checkpoint(plain.checkpoint).header.keys() == {"version", "written_by", "weights", "state", "tensors"}
    for results in (whole, small):
        with pytest.raises(InputError, match="Upgrade modelzoo"):
            Checkpoint(results.checkpoint)


def test_a_model_that_has_its_adapters_already_keeps_them_and_gets_no_more():
    model = Line({})
    fit(lambda params: model, points, SET_R, model_dir="run")
    batch = next(iter(points({"batch_size": 40})))
    trained = model(batch).item()
    results = fit(lambda params: model, points, SET_R, evaluate=points, model_dir="run", mode="eval")
    assert results.metrics["loss"] == pytest.approx(trained, rel=1e-5)
    further = fit(lambda params: load("run", model_fn=Line), points, SET_R)
    assert load(further.checkpoint, model_fn=Line)(batch).item() == further.model(batch).item() < trained
    with pytest.raises(InputError, match="already has an adapter on layer, with r 2 and alpha 1"):
        fit(lambda params: model, points, "model.lora_params.r=3")


def test_an_alpha_that_is_left_out_never_rescales_stored_adapters(capsys):
    tuned, batch = fit(Line, points, SET_R, "model.lora_params.alpha=8"), next(iter(points({"batch_size": 40})))
    assert load(tuned.checkpoint, {"model": {"lora_params": {"r": 2}}}, model_fn=Line)(batch) == tuned.model(batch)
    load(tuned.checkpoint, {"model": {"lora_params": {"alpha": 2}}}, model_fn=Line)
    assert "model.lora_params.alpha is 2, but" in printed(capsys)
    with pytest.raises(InputError, match="other ranks, alphas or layers"):
        fit(Line, points, SET_R, model_dir=tuned.model_dir, max_steps=9)
    same = ("model.lora_params.alpha=8.0", "model.lora_params.dropout=0.1")
    assert fit(Line, points, SET_R, *same, model_dir=tuned.model_dir, max_steps=9).step == 9


class Two(Line):
    def __init__(self, params):
        super().__init__(params)
        self.dropout = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


class Tie(Callback):
    def on_train_start(self, trainer):
        trainer.model.dropout[1].weight = trainer.model.dropout[0].weight


def test_weights_that_a_callback_ties_are_found_in_the_base():
    fit(Two, model_dir="base")
    flags = {"callbacks": [Tie()], "checkpoint_path": "base"} | FROM_WEIGHTS
    whole = fit(Two, points, SET_R, max_steps=6, **flags)
    for steps in (2, 4, 6):
        resumed = fit(Two, points, SET_R, max_steps=steps, model_dir="resumed", **flags)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_base_that_goes_during_the_run_loses_nothing(capsys):
    class Delete(Callback):
        def on_step_end(self, trainer, loss):
            shutil.rmtree("work/base", ignore_errors=True)

    fit(model_dir="work/base")
    expected = from_base(callbacks=[Delete()]).model.state_dict()
    assert "has gone or changed" in printed(capsys)
    assert_close(load("work/lora", model_fn=Line).state_dict(), expected)


def test_another_model_is_not_taken_for_the_base():
    fit(model_dir="work/base")
    expected = from_base().model.state_dict()
    os.rename("work", "old")
    fit(model_dir="work/base", seed=2)
    assert_close(load("old/lora", model_fn=Line).state_dict(), expected)
    fit(model_dir="other", seed=3)
    with pytest.raises(InputError, match="already holds a run"):
        from_base(6, model_dir="old/lora", checkpoint_path="other", lora_base="old/base")


def test_adapters_stay_float32_in_a_16_bit_model_and_max_norm_is_refused():
    layer, x = nn.Sequential(nn.Linear(4, 4)).bfloat16(), torch.ones(4, dtype=torch.bfloat16)
    add_lora(layer, [LoraConfig(r=2)])
    layer(x).sum().backward()
    assert layer(x).dtype == torch.bfloat16 and layer[0].lora_B.grad.dtype == torch.float32
    with pytest.raises(InputError, match="max_norm"):
        add_lora(nn.Sequential(nn.Embedding(4, 4, max_norm=1)), [LoraConfig(r=2)])


def test_a_users_own_lora_a_is_an_ordinary_weight():
    class Own(Line):
        def __init__(self, params):
            super().__init__(params)
            self.lora_A = nn.Parameter(torch.ones(2), requires_grad=False)

    flags = {"checkpoint_path": str(fit(Own).checkpoint), "disable_strict_checkpoint_loading": True} | FROM_WEIGHTS
    assert fit(**flags).step == 8
