"""File systems and limits as clusters have them: no locks, no fsync, few descriptors, no room, no permission."""

import errno
import fcntl
import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from modelzoo import console, files
from modelzoo.cli.main import main
from modelzoo.common.checkpoints.foreign import open_foreign
from modelzoo.common.data.shards import Shards
from modelzoo.common.mdl_file import MdlFile
from modelzoo.data_preprocessing import preprocess
from modelzoo.data_preprocessing.samples import sample_folder
from modelzoo.errors import ModelZooError


@pytest.fixture(autouse=True)
def no_warning_yet():
    files._warn_once.cache_clear()


def refusing(number):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return refuse


@contextmanager
def soft_limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    (folder / "a.txt").write_text("".join(f"line {number} of the text\n" for number in range(500)))
    options = {"tokenizer": sample_folder("text", "lm"), "max_seq_length": 16, "shard_mb": 0.00006, "processes": 1}
    preprocess("lm", folder / "a.txt", folder / "shards", **options)
    return folder / "shards"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_run_warns_once(number, monkeypatch, capsys):
    monkeypatch.setattr(fcntl, "lockf", refusing(number))
    assert fit(target_device="CSX", weight_store="store").step == 8
    assert capsys.readouterr().out.count("has no locks") == 1


def test_without_locks_another_jobs_partial_file_is_kept(monkeypatch):
    monkeypatch.setattr(fcntl, "lockf", refusing(errno.ENOSYS))
    young, old = Path(".young.partial"), Path(".old.partial")
    young.touch()
    old.touch()
    os.utime(old, (0, 0))
    with files.locked(Path(), ""):
        assert young.exists() and not old.exists()


@pytest.mark.parametrize("only_folders", [True, False])
def test_without_fsync_a_run_warns_once(only_folders, monkeypatch, capsys):
    def fsync(descriptor):
        if not only_folders or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            refusing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    assert fit(checkpoint_steps=2).checkpoint.is_file()
    assert capsys.readouterr().out.count("refuses fsync") == 1


def test_a_sync_that_fails_is_still_an_error(monkeypatch):
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(OSError, match=r"error: 'a\.txt'"):
        files.write_text(Path("a.txt"), "text")
    assert not os.listdir()


def test_several_folders_are_read_under_a_low_limit_on_open_files(many_shards):
    folders = [Shards(many_shards) for _ in range(3)]
    rows = np.arange(len(folders[0]))
    assert len(list(many_shards.glob("*.h5"))) > 100
    with soft_limit(resource.RLIMIT_NOFILE, 2 * len(os.listdir("/dev/fd")) + 64):
        taken = [folder.take(rows) for folder in folders]
    np.testing.assert_equal(taken[0], taken[2])


def test_too_many_open_files_is_not_damage(many_shards):
    shards, checkpoint = Shards(many_shards), fit().checkpoint
    for read in (lambda: shards.take(np.arange(2)), shards.verify, lambda: MdlFile(checkpoint)):
        with pytest.raises(ModelZooError, match=r"Too many files are open.*ulimit -n"):  # noqa: SIM117
            with soft_limit(resource.RLIMIT_NOFILE, 3):
                read()


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.ESTALE, errno.ENOMEM])
def test_no_refusal_of_the_system_is_called_damage(number, many_shards, monkeypatch):
    shards, checkpoint = Shards(many_shards), fit().checkpoint
    for read in (lambda: shards.take(np.arange(2)), lambda: MdlFile(checkpoint)):
        with monkeypatch.context() as patch, pytest.raises(ModelZooError) as caught:
            patch.setattr(Path, "open", refusing(number))
            read()
        assert os.strerror(number) in str(caught.value) and "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    "error",
    [
        *(OSError(number, "", "out/x") for number in (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EACCES)),
        Exception('Error while serializing: I/O error: No space left on device (os error 28) at path "out/x"'),
    ],
)
def test_a_command_says_where_it_cannot_write(error, capsys):
    with pytest.raises(SystemExit), console.command():
        raise error
    assert capsys.readouterr().err.startswith("Error: Cannot write to out/x: ")


def test_another_os_error_keeps_its_traceback():
    with pytest.raises(FileNotFoundError), console.command():
        Path("the users own file").read_text()


@pytest.mark.parametrize("destination", ["x.mdl", "exported", "file/x.mdl"])
def test_convert_says_that_it_cannot_write(destination, capsys):
    main(["run", "gpt2", "--mode", "train", "--max_steps", "1", "--model_dir", "run"])
    Path("file").touch()
    with pytest.raises(SystemExit), soft_limit(resource.RLIMIT_FSIZE, 200_000):
        main(["convert", "run", destination])
    assert "Error: Cannot write to " in capsys.readouterr().err
    assert sorted(os.listdir()) == ["file", "run"]


def test_tensorboards_python_readers_see_each_step_once_after_a_resume():
    fit(model_dir="run", checkpoint_steps=4)
    Path("run/checkpoint_8.mdl").unlink()
    fit(model_dir="run", checkpoint_steps=4)
    newer = plugin_event_accumulator.EventAccumulator("run/train").Reload().Tensors("loss")
    older = event_accumulator.EventAccumulator("run/train").Reload().Scalars("loss")
    assert [event.step for event in newer] == [event.step for event in older] == list(range(1, 9))


def test_preprocessing_goes_on_without_fsync(monkeypatch):
    tokenizer = sample_folder("text", "lm")
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL))
    Path("a.txt").write_text("a line of the text\n" * 100)
    preprocess("lm", "a.txt", "shards", tokenizer=tokenizer, max_seq_length=16, processes=1)
    assert len(Shards("shards")) > 0


def test_foreign_weights_that_cannot_be_opened_are_not_called_truncated():
    torch.save({"weight": torch.ones(2)}, "weights.pt")
    with pytest.raises(ModelZooError, match="Too many files are open"), soft_limit(resource.RLIMIT_NOFILE, 3):
        open_foreign("weights.pt")
