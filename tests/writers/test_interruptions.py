"""Whatever stops a run, and wherever, the destination is as it was or whole."""

import errno
import os
import resource
import shutil
import signal
import stat
import sys
from itertools import count
from pathlib import Path

import pytest

from support.corpus import CORPUS, assert_converted, copy_case, snapshot
from support.faults import CHANGES, fork, stopped, wait
from unshard.arch import UnshardError
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.publishing import staged
from unshard.registry import convert
from unshard.tools.cli import main

CASE = "fsdp-v2-qwen2-tied"
SOURCE = CORPUS / CASE / "ckpt"
INDEX = "model.safetensors.index.json"
NEW = {"config.json": b"new", "model-1.safetensors": b"new 1", INDEX: b"new index"}
NEW |= {"tokenizer.json": b"same", "lora_adapter/adapter_model.safetensors": b"new adapter"}
OLD = {"config.json": b'{"model_type": "x"}', "model-1.safetensors": b"old", INDEX: b"old"}
OLD |= {"adapter_model.safetensors": b"old", "lora_adapter/adapter_model.safetensors": b"old"}
WEIGHTLESS = {"config.json": OLD["config.json"], INDEX: b"stale", "notes.txt": b"mine"}
KEPT = {"config.json.orig": OLD["config.json"]}
# What is there, whether its config is the one in use, and what is there afterwards.
SCENES = {
    "new": (None, False, NEW),
    "empty": ({}, False, NEW),
    "model": (OLD, False, NEW),
    "working folder": (OLD, False, NEW),
    "own model": (OLD | {"tokenizer.json": b"same"}, True, NEW | KEPT),
    "weightless": (
        WEIGHTLESS,
        True,
        NEW | KEPT | {f"{INDEX}.orig": b"stale", "notes.txt": b"mine"},
    ),
}


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def publish(out, own=False, inside=False):
    if inside:
        os.chdir(out)
    with staged(Destination(path=out, overwrite=True, config_folder=out if own else None), 0) as s:
        fill(s.folder, NEW)
        s.commit()


def recover(out):
    with staged(Destination(path=out, overwrite=True, config_folder=out), 0):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
def test_a_kill_at_any_step_of_a_switch_and_of_its_undoing_loses_nothing(tmp_path, scene):
    before, own, after = SCENES[scene]
    outcomes = []
    for step in count():
        out = tmp_path / str(step) / "out"
        fill(out.parent if before is None else out, before or {})
        if not stopped(
            lambda out=out: publish(out, own, scene == "working folder"), step, events=CHANGES
        ):
            break
        seen = snapshot(out)
        if seen.get(INDEX) == NEW[INDEX]:
            assert seen == after
        elif INDEX in seen:
            assert all(seen[name] == before[name] for name in seen)
        assert not own or "config.json" in seen
        while (status := stopped(lambda out=out: recover(out), 1)) == -signal.SIGKILL:
            pass  # Each run gets one rename further.
        assert status == 0
        assert snapshot(out) == (after if seen == after else before or {})
        assert set(os.listdir(out.parent)) <= {"out"}
        outcomes.append(seen == after)
    assert snapshot(out) == after
    assert set(outcomes) == {False, True}


@pytest.mark.parametrize("inside", [False, True])
def test_an_old_model_comes_back_into_a_folder_that_was_made_again(out, inside):
    fill(out, OLD)
    stopped(lambda: publish(out, inside=inside), 5 if inside else 1)
    assert not snapshot(out)
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    recover(out)
    assert snapshot(out) == OLD


@pytest.mark.parametrize(("inside", "step"), [(False, 1), (True, 5), (True, 9)])
@pytest.mark.parametrize("weights", ["model.safetensors", "model-1.safetensors"])
def test_an_old_model_and_one_that_took_its_place_are_both_kept(cli, out, inside, step, weights):
    fill(out, OLD)
    stopped(lambda: publish(out, inside=inside), step)
    shutil.rmtree(out, ignore_errors=True)
    theirs = {weights: b"their weights", "tokenizer.json": b"their tokenizer"}
    fill(out, theirs)
    old = out.with_name(".out.unshard") / "old"
    assert str(old) in cli("convert", SOURCE, out, "--overwrite", status=2).err
    assert (snapshot(out), snapshot(old)) == (theirs, OLD)
    old.rename(out.with_name("rescued"))
    cli("convert", SOURCE, out, "--overwrite")
    assert_converted(out, CASE)
    assert sorted(os.listdir(out.parent)) == ["out", "rescued"]


def test_an_old_model_outlives_the_deletion_of_what_was_staged(out):
    fill(out, OLD)
    stopped(lambda: publish(out), 1)
    shutil.rmtree(out.with_name(".out.unshard") / "new")
    recover(out)
    assert snapshot(out) == OLD


@pytest.mark.slow
def test_a_killed_conversion_in_place_can_always_be_run_again(cli, tmp_path):
    results = []
    for step in count():
        ckpt = copy_case(CASE, tmp_path / str(step)) / "ckpt"
        args = ["convert", str(ckpt), str(ckpt / "huggingface"), "--max-shard-size", "10kB"]
        assert stopped(lambda args=args: main(args), step) == -signal.SIGKILL
        if (ckpt / "huggingface" / INDEX).exists():
            break
        cli(*args)
        assert sorted(os.listdir(ckpt)) == sorted(os.listdir(SOURCE))
        results.append(snapshot(ckpt))
    assert len(results) > 4
    assert all(snapshot(ckpt).items() >= result.items() == results[0].items() for result in results)
    assert_converted(ckpt / "huggingface", CASE)


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, OSError(errno.EIO, "I/O error")], ids=str
)
@pytest.mark.parametrize("step", [0, 1])
def test_a_signal_or_a_failed_rename_leaves_the_old_model(out, stop, step):
    fill(out, OLD)
    assert stopped(lambda: main(["convert", str(SOURCE), str(out), "--overwrite"]), step, stop) == 2
    assert (snapshot(out), os.listdir(out.parent)) == (OLD, ["out"])


def test_ctrl_c_while_writing_leaves_not_even_a_parent_folder(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(SOURCE, tmp_path / "a" / "b" / "out", progress=interrupt)
    assert os.listdir(tmp_path) == []


def test_the_next_run_clears_what_a_kill_while_writing_left(cli, out):
    def die(done, total):
        os.kill(os.getpid(), signal.SIGKILL)

    assert wait(fork(lambda: convert(SOURCE, out, progress=die))) == -signal.SIGKILL
    assert os.listdir(out.parent) == [".out.unshard"]
    cli("convert", SOURCE, out)
    assert os.listdir(out.parent) == ["out"]
    assert_converted(out, CASE)


@pytest.mark.parametrize("most", [100, 5000])
def test_a_failed_write_keeps_the_old_model(cli, out, most):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        with pytest.raises(UnshardError, match=r"cannot be written.*Free some space"):
            convert(SOURCE, out, overwrite=True)

    fill(out, OLD)
    assert wait(fork(run)) == 0
    assert (snapshot(out), os.listdir(out.parent)) == (OLD, ["out"])


def test_free_space_is_checked_before_a_byte_is_written(refused, monkeypatch):
    real = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=9_000))
    monkeypatch.delattr(os, "pwrite")
    refused(SOURCE, words=["needs", "9,000 free"])


def test_a_second_run_is_refused_while_the_first_writes(cli, out):
    refusals = []

    def compete(done, total):
        with pytest.raises(UnshardError, match="another run is writing") as refusal:
            convert(CORPUS / "fsdp-v1-llama" / "ckpt", out, overwrite=True)
        refusals.append(refusal)

    convert(SOURCE, out, progress=compete)
    assert refusals
    assert_converted(out, CASE)
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its pathlib does not see a patched os.stat")
@pytest.mark.parametrize("looks", [1, 1000], ids=["for a moment", "for longer"])
def test_a_second_run_is_refused_whenever_the_first_has_the_folder_away(out, monkeypatch, looks):
    """A switch is two renames, and a run looks at the folder before it asks for the lock."""
    fill(out, OLD)
    real, seen, step = os.stat, [], 0

    def look(path, **how):
        if str(path) == str(out):
            seen.append(path)
            if step < len(seen) <= step + looks:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return real(path, **how)

    with staged(Destination(path=out, overwrite=True), 0), monkeypatch.context() as patch:
        patch.setattr(os, "stat", look)
        for step in count():
            seen.clear()
            with pytest.raises(UnshardError, match="another run is writing"):
                convert(SOURCE, out, overwrite=True)
            if len(seen) <= step:
                break
    assert step > 1
    assert snapshot(out) == OLD


@pytest.mark.slow
def test_racing_runs_leave_one_whole_model(tmp_path, out):
    sources = SOURCE, CORPUS / "fsdp-v1-llama" / "ckpt"
    wholes = []
    for number, source in enumerate(sources):
        convert(source, tmp_path / str(number), max_shard_size="8kB")
        wholes.append(snapshot(tmp_path / str(number)))

    def run(source):
        for _ in range(8):
            try:
                convert(source, out, max_shard_size="8kB", overwrite=True)
            except UnshardError as error:
                assert "another run is writing" in str(error)

    children = [fork(lambda source=source: run(source)) for source in sources * 2]
    assert list(map(wait, children)) == [0] * 4
    assert snapshot(out) in wholes
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "out"]


@pytest.mark.parametrize("in_place", [False, True])
def test_fsync_reaches_every_file_before_the_switch_and_the_folders_after(
    cli, tmp_path, monkeypatch, in_place
):
    out, steps, rename = tmp_path / "a" / "b" / "out", [], os.rename
    if in_place:
        fill(out, {"config.json": OLD["config.json"]})
    monkeypatch.setattr(os, "fsync", lambda fd: steps.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(os, "rename", lambda a, b: (rename(a, b), steps.append(Path(b).name)))
    cli("convert", SOURCE, out, "--fsync", "--max-shard-size", "10kB")
    switch = steps.index(INDEX if in_place else "out")
    assert {path.stat().st_ino for path in out.iterdir()} <= set(steps[:switch])
    folders = [out] if in_place else [out, *out.parents[:3]]
    assert {folder.stat().st_ino for folder in folders} <= set(steps[switch:])
    assert steps[switch - 1] == out.stat().st_ino


def test_fsync_works_where_folders_cannot_be_synced(cli, out, monkeypatch):
    def files_only(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", files_only)
    cli("convert", SOURCE, out, "--fsync")
    assert_converted(out, CASE)
