"""The manual's commands run, its links lead somewhere, and its tables are those of the code."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, free_port

from modelzoo.common.trainer import Results

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("models/*/README.md")]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/workflow.md",
        "docs/lora.md",
        "docs/planning.md",
        "docs/sparsity.md",
        "docs/cluster.md",
        "docs/experiments.md",
    ],
)
def test_the_offline_commands(page):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))
    script = "".join(
        block for block in blocks if not re.search(r"^make |pip install|--params shakespeare", block, re.MULTILINE)
    )
    done = subprocess.run(["bash", "-exc", script], env=os.environ | {"PATH": PATH}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "modelzoo run" in done.stderr and all(line.startswith("+") for line in done.stderr.splitlines())


def test_the_tables_are_current_and_the_links_are_alive():
    with_tables = runpy.run_path(str(ROOT / "docs/generate.py"))["with_tables"]
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert with_tables(text) == text, "run `make docs`"
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
                    page,
                    anchor,
                )


def test_the_sbatch_template_saves_on_the_warning_and_requeues():
    for name, body in (
        ("srun", 'echo "$1" >> calls; shift; exec "$@"'),
        ("scontrol", 'echo "$@" >> calls; echo 127.0.0.1'),
    ):
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {
        "SLURM_JOB_NODELIST": "here",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "32",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    environment = os.environ | slurm | {"PATH": f"{Path.cwd()}:{PATH}", "RANKS_PER_NODE": "2", "PORT": str(free_port())}
    command = ["bash", ROOT / "docs/train.sbatch", "-m", "modelzoo", "run", "fc_mnist", "CPU", "--max_steps", "1000000"]
    job = subprocess.Popen([*command, "--set", "runconfig.checkpoint_steps=0"], env=environment, start_new_session=True)
    try:
        deadline = time.monotonic() + 200
        while not Results(Path("model_dir")).history and job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
        job.send_signal(signal.SIGUSR1)
        job.wait(100)
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGTERM)
    assert "--cpus-per-task=32" in Path("calls").read_text()
    assert "requeue 7" in Path("calls").read_text() and len(list(Path("model_dir").glob("checkpoint_*.mdl"))) == 1
