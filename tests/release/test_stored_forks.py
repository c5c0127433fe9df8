"""The folders that the first release's `modelzoo new` made still run, unedited, and give the same results."""

import tarfile

import pytest
from helpers import python
from pinned import DATA_OF, FIXTURES, FORKS, assert_matches, copy_here, history, run_fork, stored, use_fork


def unpack(fork):
    with tarfile.open(FIXTURES / "forks.tar.xz") as archive:
        archive.extractall(filter="data")
    if fork in DATA_OF:
        copy_here(DATA_OF[fork])


@pytest.mark.parametrize("fork", FORKS)
def test_a_fork_trains_evaluates_predicts_and_compiles(fork):
    unpack(fork)
    assert_matches(use_fork(fork), stored("forks")[fork])


@pytest.mark.parametrize("fork", ["blank", "gpt2", "bert/token_classifier", "bert/qa"])
def test_a_fork_trains_on_the_emulator(fork):
    unpack(fork)
    assert_matches(history(run_fork(fork, target_device="CSX")), stored("forks")[fork]["history"])


def test_a_forks_script_runs():
    unpack("blank")
    assert "Finished at step 2" in python("forks/blank/run.py", "CPU", "--max_steps", "2")
