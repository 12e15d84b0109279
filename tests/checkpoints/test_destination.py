"""What `export` does to the folder that it writes, also when it fails or is killed."""

import errno
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from filelock import FileLock
from safetensors import SafetensorError
from support.modelopt_exports import make_export, settings, write

from nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.checkpoints.export import export_checkpoint
from nemotron_h_vl.checkpoints.loading import open_checkpoint
from nemotron_h_vl.cli.main import main

USERS_FILES = (".git/HEAD", ".gitattributes", "README.md", "checkpoint-500/model.safetensors", "train.py", "log.json")


def export(*args):
    return main(["export", *map(str, args)])


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("Mine.")
    return folder


@pytest.fixture(scope="module")
def fresh(published, tmp_path_factory):
    """The files of an export into a new folder."""
    folder = tmp_path_factory.mktemp("fresh") / "out"
    assert export(published, folder) == 0
    return contents(folder)


@pytest.fixture
def old(tmp_path):
    """A checkpoint in shards, quantised and with the published code, among other files."""
    folder = write(tmp_path / "old", make_export("FP8")[0], beside=settings("FP8"), sharded=True)
    (folder / "modeling.py").write_text("from .helper import name\n")
    return add_files(folder, "helper.py", *USERS_FILES)


def test_overwrite_replaces_a_checkpoints_own_files_and_no_others(published, old, fresh, monkeypatch):
    monkeypatch.chdir(old)
    assert export(published, ".", "--overwrite") == 0
    assert contents(old) == fresh | dict.fromkeys(USERS_FILES, b"Mine.")


def test_a_trainers_checkpoint_is_exported_into_its_run(published, old, fresh):
    step = shutil.copytree(published, old / "checkpoint-1000")
    assert export(step, old, "--overwrite") == 0
    assert contents(step) == contents(published)
    assert (old / "model.safetensors").read_bytes() == fresh["model.safetensors"]


def test_a_new_repo_takes_a_checkpoint(published, fresh, tmp_path):
    add_files(tmp_path, *USERS_FILES[:3])
    assert export(published, tmp_path, "--overwrite") == 0
    assert contents(tmp_path) == fresh | dict.fromkeys(USERS_FILES[:3], b"Mine.")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["thesis.txt"], "not a checkpoint, and --overwrite replaces"),
        (["config.json"], "not a checkpoint"),
        (["config.json", "model.safetensors", "adapter_config.json"], "holds an adapter"),
    ],
)
def test_other_folders_are_refused(published, tmp_path, capsys, files, message):
    before = contents(add_files(tmp_path, *files))
    assert export(published, tmp_path, "--overwrite") == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_refusal_names_a_keyword_in_python_and_a_flag_in_the_command(published, old, capsys):
    with pytest.raises(FileExistsError, match="pass overwrite=True to"):
        export_checkpoint(open_checkpoint(str(published)), old)
    assert export(published, old) == 1
    assert "pass --overwrite to" in capsys.readouterr().err
    assert export(old, old, "--overwrite") == 1
    assert "replace the input" in capsys.readouterr().err


def test_an_empty_folder_needs_nothing_of_its_parent(published, fresh, tmp_path):
    """As a Docker volume, which cannot be renamed either. Permissions would not stop root, so the times tell."""
    volume = tmp_path / "volume"
    volume.mkdir()
    os.utime(tmp_path, ns=(0, 0))
    inode = volume.stat().st_ino
    assert export(published, volume) == 0
    assert (tmp_path.stat().st_mtime_ns, volume.stat().st_ino) == (0, inode)
    assert contents(volume) == fresh


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)"),
        Exception("No space left on device (os error 28)"),  # from tokenizers
    ],
)
def test_a_disk_that_fills_up_is_named_and_nothing_changes(published, old, monkeypatch, capsys, error):
    before = contents(old)
    monkeypatch.setattr(NemotronNanoVLV2Processor, "save_pretrained", Mock(side_effect=error))
    assert export(published, old, "--overwrite") == 1
    assert f"The disk is full, so {old} was not written" in capsys.readouterr().err
    assert contents(old) == before


def test_a_disk_that_is_too_small_is_refused_at_the_start(published, tmp_path, monkeypatch, capsys):
    size = (published / "model.safetensors").stat().st_size
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=size - 1))
    assert export(published, tmp_path / "out") == 1
    assert "The disk is too full" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
    assert export(published, tmp_path / "out", "--quantize=nvfp4") == 0


def test_an_interrupted_swap_is_undone_and_never_shows_a_mixture(published, old, monkeypatch):
    before = contents(old)
    replace = Path.replace
    mixtures = []

    def replace_until_the_config_arrives(source, target):
        mixtures.append((old / "config.json").exists() and not (old / "tokenizer.json").exists())
        if source.match("new/config.json"):
            assert (old / "model.safetensors").exists()
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_until_the_config_arrives)
    assert export(published, old, "--overwrite") == 130
    assert contents(old) == before
    assert not any(mixtures)


def test_a_stopped_export_cleans_up(published, tmp_path, monkeypatch):
    def stop(*_):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(NemotronNanoVLV2Processor, "save_pretrained", stop)
    with pytest.raises(SystemExit, match="143"):
        export(published, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_the_next_export_removes_what_a_killed_one_left_but_not_what_a_running_one_has(
    published, fresh, tmp_path, capsys
):
    add_files(tmp_path, "unfinished-export/new/model-00001-of-00007.safetensors")
    with FileLock(tmp_path / "unfinished-export" / "lock"):
        assert export(published, tmp_path) == 1
        assert "Another export is writing" in capsys.readouterr().err
        assert len(contents(tmp_path / "unfinished-export" / "new")) == 1
    assert export(published, tmp_path) == 0
    assert contents(tmp_path) == fresh
