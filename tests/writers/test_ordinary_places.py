"""Destinations as users have them: volumes, team folders, containers and mounts."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from support.corpus import CORPUS, assert_converted, snapshot
from support.faults import stopped
from unshard.registry import convert
from unshard.tools.cli import main

CASE = "fsdp-v2-qwen2-tied"
SOURCE = CORPUS / CASE / "ckpt"
OTHER = CORPUS / "fsdp-v1-llama" / "ckpt"


def refusing(code):
    def refuse(*args, **keywords):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize(
    "name", ["lost+found/#12", ".DS_Store", "._config.json", ".ipynb_checkpoints/a.ipynb"]
)
def test_what_a_system_leaves_in_a_folder_neither_counts_nor_is_deleted(cli, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("theirs")
    cli("convert", OTHER, out)
    cli("convert", SOURCE, out, "--overwrite")
    assert_converted(out, CASE)
    assert (out / name).read_text() == "theirs"


def test_a_teams_folder_gives_the_files_its_group(cli, out):
    groups = {4100} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("this user has only one group")
    out.mkdir()
    os.chown(out, -1, group := min(groups))
    out.chmod(0o2770)
    for source in OTHER, SOURCE:
        cli("convert", source, out, "--overwrite")
        assert {path.stat().st_gid for path in (out, *out.iterdir())} == {group}
    assert out.stat().st_mode & 0o7777 == 0o2770


def test_a_model_in_an_images_layer_is_replaced(cli, out, monkeypatch):
    """An overlay renames the files of its lower layer, but not its folders."""
    cli("convert", OTHER, out)
    (out / "lora_adapter").mkdir()
    (out / "lora_adapter" / "adapter_config.json").write_text("{}")
    lower = {out, out / "lora_adapter"}

    def rename(source, to, real=os.rename):
        return (refusing(errno.EXDEV) if Path(source) in lower else real)(source, to)

    monkeypatch.setattr(os, "rename", rename)
    cli("convert", SOURCE, out, "--overwrite")
    cli("convert", SOURCE, out.with_name("fresh"))
    assert snapshot(out) == snapshot(out.with_name("fresh"))
    assert sorted(os.listdir(out.parent)) == ["fresh", "out"]


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP], ids=os.strerror)
def test_a_mount_without_modes_locks_links_or_sizes(cli, out, monkeypatch, code):
    for name in "os.chmod", "os.chown", "os.link", "os.utime", "os.getxattr", "fcntl.flock":
        monkeypatch.setattr(name, refusing(code), raising=False)
    nothing = shutil.disk_usage(out.parent)._replace(total=0, used=0, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nothing)
    cli("convert", OTHER, out)
    cli("convert", SOURCE, out, "--overwrite")
    assert_converted(out, CASE)
    assert os.listdir(out.parent) == ["out"]


def test_a_folder_in_a_parent_that_is_not_ours(cli, out, monkeypatch):
    def mkdir(path, *args, real=os.mkdir):
        return (refusing(errno.EACCES) if Path(path).parent == out.parent else real)(path, *args)

    out.mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != out.parent)
    monkeypatch.setattr(os, "mkdir", mkdir)
    cli("convert", SOURCE, out)
    assert_converted(out, CASE)


def test_a_working_folder_that_is_closed_to_us(cli, out, monkeypatch):
    def stat(path, real=os.stat, **keywords):
        return (refusing(errno.EACCES) if path == "." else real)(path, **keywords)

    out.mkdir()
    monkeypatch.setattr(os, "stat", stat)
    cli("convert", SOURCE, out)
    assert_converted(out, CASE)


def test_a_tilde_is_the_home(tmp_path, monkeypatch):
    shutil.copytree(SOURCE, tmp_path / "home" / "ckpt")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    convert("~/ckpt", Path("~/out"), hf_config="~/ckpt/huggingface")
    assert_converted(tmp_path / "home" / "out", CASE)
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=str)
def test_a_signal_while_the_old_model_is_deleted_lets_the_run_finish(cli, out, stop):
    cli("convert", OTHER, out)
    args = ["convert", str(SOURCE), str(out), "--overwrite"]
    assert stopped(lambda: main(args), 2, stop, events=("os.remove",)) == 0
    assert_converted(out, CASE)
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize("left_over", [False, True])
def test_a_private_folders_files_are_staged_privately(out, left_over):
    out.mkdir(0o700)
    stage, modes = out.with_name(".out.unshard"), set()
    if left_over:
        stage.mkdir(0o755)
    convert(SOURCE, out, progress=lambda *_: modes.add(stage.stat().st_mode & 0o777))
    assert modes == {0o700} == {out.stat().st_mode & 0o777}
