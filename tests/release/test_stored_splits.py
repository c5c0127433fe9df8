"""The first release trained on the emulator in its plan's micro-batches. Its runs go on in the same pieces.

`LOSSES` is what commit 319cb48 prints for `PYTHONPATH=tests python tests/release/test_stored_splits.py`, from an empty
folder. With dropout, other pieces give other losses.
"""

import shutil
from pathlib import Path

import pytest
from pinned import DATA_OF, END, MIDDLE, assert_matches, copy_here, name_of, run_model

LOSSES = {
    ("gpt2", 70000): [5.10326, 4.93619, 4.84531, 4.7323],  # in pieces of 2 rows
    ("t5", 70000): [6.04133, 5.71891, 5.64429, 5.59625],  # whole, with activations off the wafer
    ("t5", 100000): [5.9829, 5.77267, 5.32126, 6.09905],  # 1 row
    ("bert", 20000): [10.67223, 12.11489, 11.52526, 10.17301],  # 2 rows, with activations off the wafer
}


def resume(model, core_memory_bytes, max_steps=END):
    model_dir = Path("runs", name_of(model))
    if not model_dir.exists():
        copy_here("params", DATA_OF[model], model_dir)
        (model_dir / f"checkpoint_{END}.mdl").unlink()
    Path("small.yaml").write_text(f"fabric_width: 1\nfabric_height: 1\ncore_memory_bytes: {core_memory_bytes}\n")
    flags = {"target_device": "CSX", "system": "small.yaml", "mode": "train", "logging": "ERROR"}
    return run_model(model, max_steps=max_steps, **flags).losses[MIDDLE:]


@pytest.mark.parametrize("model, core_memory_bytes", LOSSES)
def test_a_resumed_run_keeps_its_pieces_however_often_it_is_resumed(model, core_memory_bytes):
    resume(model, core_memory_bytes, max_steps=MIDDLE + 1)
    assert_matches(resume(model, core_memory_bytes), LOSSES[model, core_memory_bytes])


if __name__ == "__main__":
    for case in LOSSES:
        print(f"{case}: {[round(loss, 5) for loss in resume(*case)]},")
        for folder in ("params", "runs", "shards"):
            shutil.rmtree(folder)
