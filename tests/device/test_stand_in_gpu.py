"""Runs `stand_in_cases.py` with the mock CUDA runtime of the reference folder."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SHARED, needs_shared


@needs_shared
@pytest.mark.skipif(
    not (torch.backends.cuda.is_built() and shutil.which("gcc")) or torch.cuda.is_available(),
    reason="the stand-in needs gcc and torch's CUDA build, and no real GPU",
)
def test_the_gpus_code_path():
    cases = Path(__file__).with_name("stand_in_cases.py")
    command = [SHARED / "tools/stand_in_gpu/run", sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
