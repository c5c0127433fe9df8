"""Each start of torchrun costs seconds, so one start runs a list of jobs from `ranks_worker.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import DECODERS, FIVE, ROOT, agree, free_port, on_ranks, python, tiny, train
from ranks_worker import CASES, callback_case, own_case

from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.trainer import Results
from modelzoo.device.hollow import hollow_model
from modelzoo.errors import InputError
from modelzoo.models import load

WORKER = str(ROOT / "tests/ranks_worker.py")
TORCHRUN = ["-m", "torch.distributed.run"]


def on_two(jobs):
    return on_ranks(WORKER, json.dumps(jobs))


def numbers(folder):
    history = Results(Path(folder)).history
    return [value for record in history for name, value in record.items() if name not in ("mode", "samples_per_sec")]


def uneven(name):
    """An odd batch, split again into micro-batches, and an evaluation set that divides by nothing."""
    settings = [
        "train_input.batch_size=7",
        "train_input.micro_batch_size=3",
        "eval_input.batch_size=4",
        "eval_input.num_samples=9",
    ]
    return tiny(name, *settings, "runconfig.eval_steps=null", exact=True)


def test_one_process_ddp_and_fsdp_agree_and_resume_each_other():
    jobs = []
    for name in ("gpt2", "bert"):
        train(name, uneven(name), model_dir=name)
        jobs += [
            [name, uneven(name), {"model_dir": f"{name}-{how}", "distributed_strategy": how}] for how in ("ddp", "fsdp")
        ]
    train("bert", uneven("bert"), 5, model_dir="relay", mode="train")
    for steps, how in ((10, "fsdp"), (15, "ddp")):
        jobs.append(
            [
                "bert",
                uneven("bert"),
                {"model_dir": "relay", "distributed_strategy": how, "steps": steps, "mode": "train"},
            ]
        )
    output = on_two(jobs)
    assert output.count("Finished at step 20") == 4 and "Warning" not in output
    for name in ("gpt2", "bert"):
        for how in ("ddp", "fsdp"):
            agree(numbers(f"{name}-{how}"), numbers(name))
    train("bert", uneven("bert"), model_dir="relay")
    agree(numbers("relay"), numbers("bert"))
    torch.testing.assert_close(load("gpt2-fsdp").state_dict(), load("gpt2").state_dict())
    python("-m", "modelzoo", "convert", "gpt2-fsdp", "exported")
    assert Path("exported/model.safetensors").exists()


def test_every_model_trains_and_resumes_exactly_with_dropout():
    jobs, pairs = [], [(name, "ddp", None) for name in FIVE]
    pairs += [
        ("unet", "fsdp", None),
        ("fc_mnist", "fsdp", "Adafactor"),
        ("t5", "fsdp", None),
        ("gpt2", "fsdp", "Lamb"),
        ("bert", "fsdp", None),
        ("mistral", "fsdp", None),
        ("gptj", "ddp", None),
    ]
    for name, how, optimizer in pairs:
        params = tiny(name, f"runconfig.distributed_strategy={how}")
        if optimizer:
            params["optimizer"] = {"optimizer_type": optimizer, "learning_rate": 0.01}
        jobs += [
            [name, params, {"model_dir": f"{name}-{how}-{folder}", "steps": steps}]
            for folder, steps in (("a", 6), ("b", 3), ("b", 6))
        ]
    on_two(jobs)
    for name, how, _ in pairs:
        whole, resumed = (Results(Path(f"{name}-{how}-{folder}")) for folder in "ab")
        assert len(whole.losses) == 6 and whole.losses == resumed.losses and whole.history[-1] == resumed.history[-1]
        assert Checkpoint(whole.model_dir / "checkpoint_6.mdl").params["runconfig"]["distributed_strategy"] == how


def test_sharded_optimizers_and_checkpoints_agree_with_one_process():
    """Of three ranks, one has fewer rows of most weights, and none of some."""
    jobs = []
    for optimizer in ("Lamb", "Lion", "Muon"):
        params = tiny("bert/classifier", "train_input.micro_batch_size=2", exact=True)
        params["optimizer"] = {"optimizer_type": optimizer, "learning_rate": 1e-4}
        train("bert/classifier", params, 4, model_dir=optimizer, mode="train", save_initial_checkpoint=True)
        flags = {"model_dir": f"{optimizer}-fsdp", "distributed_strategy": "fsdp", "mode": "train"}
        jobs += [["bert/classifier", params, flags | {"steps": steps}] for steps in (2, 4)]
    output = on_ranks(WORKER, json.dumps(jobs), size=3)
    assert "alone" not in output
    for optimizer in ("Lamb", "Lion", "Muon"):
        start, alone, sharded = (
            torch.nn.utils.parameters_to_vector(load(source).parameters())
            for source in (f"{optimizer}/checkpoint_0.mdl", optimizer, f"{optimizer}-fsdp")
        )
        assert (sharded - alone).norm() < 0.1 * (alone - start).norm()
        Checkpoint(f"{optimizer}-fsdp/checkpoint_4.mdl").verify()


def test_what_fsdps_short_cuts_must_not_change():
    assert "all cases passed" in on_ranks(str(ROOT / "tests/device/fsdp_cases.py"))


def test_ranks_pass_over_a_damaged_checkpoint_together():
    params = tiny("gpt2", "runconfig.checkpoint_steps=2", exact=True)
    whole = train("gpt2", params, 4, model_dir="out", mode="train").losses
    damaged = bytearray(Path("out/checkpoint_4.mdl").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    Path("out/checkpoint_4.mdl").write_bytes(damaged)
    output = on_two(
        [["gpt2", params, {"model_dir": "out", "distributed_strategy": "fsdp", "steps": 4, "mode": "train"}]]
    )
    assert "Using the last good checkpoint, checkpoint_2.mdl" in output
    agree(Results(Path("out")).losses, whole)


@pytest.mark.parametrize("name", [*FIVE, *DECODERS])
def test_other_ranks_need_not_draw_a_reference_models_weights(name):
    whole = train(name, steps=1, mode="train").model
    hollow = hollow_model(lambda: type(whole)(whole.config))
    assert [(weight.shape, weight.is_meta) for weight in hollow.parameters()] == [
        (weight.shape, True) for weight in whole.parameters()
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda net: torch.randn(2),
        lambda net: net.weight * 2,
        lambda net: net.bias.item(),
        lambda net: torch.nn.Linear(1, 1),
        lambda net: net.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("bias")),
    ],
)
def test_a_model_with_more_than_its_weights_at_stake_is_built_whole(make):
    def build():
        net = torch.nn.Linear(2, 1)
        net.kept = [make(net)]
        return net

    state = torch.get_rng_state()
    assert hollow_model(build) is None and torch.get_rng_state().equal(state)


def test_a_users_model_with_data_that_does_not_divide():
    on_two(
        [
            [case, None, {"model_dir": f"{case}-{how}", "distributed_strategy": how}]
            for case in CASES
            for how in ("ddp", "fsdp")
        ]
    )
    for case in CASES:
        own_case(case, model_dir=case)
        for how in ("ddp", "fsdp"):
            agree(numbers(f"{case}-{how}"), numbers(case))


def test_callbacks_act_as_in_one_process_and_replicas_that_drift_stop_the_run():
    jobs = [
        ["plateau", None, {"model_dir": how, "distributed_strategy": how, "max_steps": steps}]
        for how in ("ddp", "fsdp")
        for steps in (4, 8)
    ]
    output = on_ranks(WORKER, json.dumps([*jobs, ["noise", None, {}]]), status=1)
    assert "The ranks' weights have drifted apart" in output
    callback_case("plateau", model_dir="alone")
    for how in ("ddp", "fsdp"):
        agree(numbers(how), numbers("alone"))


def test_a_dead_rank_is_reported_and_the_restart_carries_on():
    job = [
        "gpt2",
        tiny("gpt2", "model.dropout_rate=0.1", "runconfig.checkpoint_steps=3"),
        {"model_dir": "whole", "steps": 8},
    ]
    on_two([job])
    output = on_ranks(
        "--max_restarts", 1, WORKER, json.dumps([[*job[:2], {"model_dir": "killed", "steps": 8, "dies_at": 5}]])
    )
    assert "Rank 0 lost another rank" in output and "Resuming from killed/checkpoint_3.mdl" in output
    assert numbers("killed") == numbers("whole")


def test_two_nodes_train_together():
    flags = ["--nnodes", "2", "--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    script = [
        ROOT / "models/fc_mnist/run.py",
        "CPU",
        "--params",
        ROOT / "configs/fc_mnist/tiny.yaml",
        "--max_steps",
        "20",
    ]
    nodes = [
        subprocess.Popen(
            [sys.executable, *TORCHRUN, *flags, "--node_rank", rank, *script], stdout=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    try:
        first, second = (node.communicate(timeout=200)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert (
        "CPU x 2" in first
        and "Finished at step 20" in first
        and not second
        and not any(node.returncode for node in nodes)
    )


def test_devices_that_cannot_be_had(monkeypatch):
    if not torch.cuda.is_available():
        with pytest.raises(InputError, match="asks for a GPU"):
            train("fc_mnist", device="GPU")
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "2")
    with pytest.raises(InputError, match="without torchrun"):
        train("fc_mnist", device="CSX")
    with pytest.raises(InputError, match="not by torchrun"):
        train("fc_mnist")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_nccl(how):
    on_two(
        [
            [
                "gpt2",
                uneven("gpt2"),
                {"model_dir": "out", "distributed_strategy": how, "device": "GPU", "allow_tf32": False},
            ]
        ]
    )
    assert Results(Path("out")).losses == pytest.approx(train("gpt2", uneven("gpt2")).losses, rel=1e-3)
