"""The commands of docs/recipes.md, with tiny models in place of the hub's."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from helpers import ROOT, SHARED, train

from modelzoo.cli.main import main
from modelzoo.models import load

_, LLAMA, CHAT, LOOP, TAGGER = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")


def commands(section):
    return re.findall(r"(?s)```sh\n(.*?)```", section)


def shell(script, status=0):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-ec", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def on_tiny_base(section, name, *settings):
    """Both the base and the run are cut down."""
    main(["convert", str(train(name, steps=1, mode="train", overrides=settings).checkpoint), "base"])
    script = re.sub(r"^base=.*", "base=base", commands(section)[0], flags=re.MULTILINE)
    return script.replace("--checkpoint_path $base", "--checkpoint_path $base --max_steps 3")


def test_a_sites_llama_file():
    site = SHARED / "compat/configs/2.10.0/llama/params_llama2_7b.yaml"
    shutil.copy(site if site.exists() else ROOT / "configs/llama/llama2_7b.yaml", "params.yaml")
    assert "cszoo fit job/params.yaml" in shell("".join(commands(LLAMA)))
    assert [row["num_csx"] for row in json.loads(Path("runs/plan/plan.json").read_text())] == [1, 2, 4]
    evaluation = json.loads(Path("runs/small/last_evaluation.json").read_text())
    assert evaluation["metrics"]["loss"] < 6.6  # of 6.93 untrained
    assert (load("job/checkpoint_40.mdl").blocks[0].mlp.up_proj.weight == 0).float().mean() == pytest.approx(0.5)


def test_a_chat_model():
    turns = [[("user", f"What follows {number}?"), ("assistant", str(number + 1))] for number in range(200)]
    records = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "generated_text" in shell(on_tiny_base(CHAT, "llama", "model.max_position_embeddings=256"))
    best = json.loads(Path("runs/chat/sweep.json").read_text())["points"][0]
    assert best["folder"] == "learning_rate_scale=3" and Path("chat.html").is_file()
    ids = load("base").lm_head.weight.new_ones(1, 4).long()
    exported = transformers.AutoModelForCausalLM.from_pretrained("chat_model")(ids).logits
    assert exported.allclose(load(f"runs/chat/{best['folder']}").logits(ids), atol=1e-5)


def test_a_loop_with_three_faults():
    main(["new", "mine", "--from", "blank", "--loop"])
    sound = Path("mine/train.py").read_text()
    faults = {
        "host-read": ("        loss.backward()\n", "        print(loss.item())\n        loss.backward()\n"),
        "frozen-value": ("labels.long())\n", "labels.long()) * min(1, step / 10)\n"),
        "step-order": ("        optimizer.zero_grad()\n", "        optimizer.step()\n        optimizer.zero_grad()\n"),
    }
    faulty = sound
    for before, after in faults.values():
        faulty = faulty.replace(before, after)
    check, trial = commands(LOOP)
    Path("train.py").write_text(faulty)
    shell(check, status=1)
    found = json.loads(Path("model_dir/compile/report.json").read_text())["findings"]
    lines = {one["code"]: faulty.splitlines()[one["line"] - 1] for one in found if one["severity"] != "note"}
    assert lines.keys() == faults.keys() and all(lines[code].strip()[-12:] in faults[code][1] for code in faults)
    Path("train.py").write_text(sound)
    assert "warning" not in shell(check + trial).lower()


def test_a_tagger():
    sentence = [("The", "DET"), ("loop", "NOUN"), ("ends", "VERB")]
    rows = ["\t".join([str(place), word, word, tag, *"______"]) for place, (word, tag) in enumerate(sentence, 1)]
    Path("tagged.conllu").write_text(
        "".join(f"# sent_id = {number}\n" + "\n".join(rows) + "\n\n" for number in range(40))
    )
    Path("sentences.txt").write_text("The loop ends.\nIt ends\n")
    shell(on_tiny_base(TAGGER, "bert/token_classifier", "model.max_position_embeddings=512"))
    records = [json.loads(line) for line in Path("runs/tagger/predictions.jsonl").read_text().splitlines()]
    assert len(records) == 2 and {tag for record in records for tag in record["tags"]} <= {"DET", "NOUN", "VERB"}
    assert records[0]["words"] == ["The", "loop", "ends", "."]
