"""What `CheckpointManager` does about crashes, full disks and damaged checkpoints."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from support.families import TINY
from support.managers import CONFIG, FULL, MANIFEST, manager, on_ranks, value_in
from unshard.arch import UnshardError

pytestmark = pytest.mark.slow


def test_a_full_disk_on_one_rank_is_raised_on_all_and_keeps_the_old_checkpoint(tmp_path):
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.dist_checkpointing.strategies.common import TorchCommonSaveStrategy

    writes = [
        (0, Path, "write_text"),
        (0, TorchCommonSaveStrategy, "save_common"),
        (1, filesystem_async, "_write_item"),
        (0, filesystem_async.FileSystemWriterAsync, "finish"),
        (0, serialization, "save_config"),
        (0, os, "fsync"),
    ]

    def run():
        path = tmp_path / "actor"
        manager(1).save_checkpoint(path)
        for rank, owner, name in writes:
            failing = mock.patch.object(owner, name, mock.create_autospec(getattr(owner, name)))
            if int(os.environ["RANK"]) == rank:
                failing.start().side_effect = FULL
            with pytest.raises(UnshardError, match=r"could not be saved.*No space left"):
                manager(2).save_checkpoint(path, max_ckpt_to_keep=1)
            mock.patch.stopall()
            assert value_in(path) == 1
            assert os.listdir(tmp_path) == ["actor"]
        manager(3).save_checkpoint(path)
        assert value_in(path) == 3

    on_ranks(2, run)


def test_one_ranks_mistake_is_raised_on_all(tmp_path):
    (tmp_path / "file").touch()

    def run():
        rank, saver = int(os.environ["RANK"]), manager()
        for path, cause in [
            (tmp_path / "file", "is a file"),
            (tmp_path / "file" / "actor", "Not a directory"),
            (tmp_path / str(rank), "different places"),
            ("memory://actor" if rank else tmp_path, "Give it as hdfs_path"),
        ]:
            with pytest.raises(UnshardError, match=cause):
                saver.save_checkpoint(path)
        with pytest.raises(UnshardError, match="holds no checkpoint"):
            saver.load_checkpoint(tmp_path / "absent")
        saver.save_checkpoint(tmp_path / "actor")
        with pytest.raises(UnshardError, match="holds the actor's checkpoint"):
            manager(role="critic").save_checkpoint(tmp_path / "actor")
        for config, cause in [
            (TINY["qwen3"], r"Only in the checkpoint: .*linear_qkv\.bias"),
            (CONFIG | {"num_hidden_layers": 2}, "shape mismatch"),
            (CONFIG | {"vocab_size": 100}, "has vocab_size 50"),
        ]:
            with pytest.raises(UnshardError, match=cause):
                manager(config=config).load_checkpoint(tmp_path / "actor")
        if rank == 1:
            saver.model.decoder.final_layernorm.weight.untyped_storage().resize_(0)
        with pytest.raises(UnshardError, match=r"offloaded.*final_layernorm"):
            saver.save_checkpoint(tmp_path / "actor")

    on_ranks(2, run)


def test_what_a_save_would_fail_on_is_refused_when_the_manager_is_made():
    from support import megatron
    from unshard.tools import CheckpointManager

    def run():
        keywords = {"model": megatron.build_model(CONFIG), "hf_config": CONFIG}
        with pytest.raises(UnshardError, match="must be a transformers tokenizer"):
            CheckpointManager(**keywords, tokenizer="some/folder")
        with pytest.raises(UnshardError, match="has no state_dict"):
            CheckpointManager(**keywords, optimizer_scheduler=object())

    on_ranks(1, run)


@pytest.mark.parametrize("contents", [["model"], ["model", "hf_model"]])
def test_copies_that_drifted_are_saved_and_then_reported(tmp_path, contents):
    from unshard.tools import CheckpointManager

    def run():
        model = manager(1).model
        keywords = {"model": model, "hf_config": CONFIG, "checkpoint_contents": contents}
        saver = CheckpointManager(**keywords, role="actor")
        saver.save_checkpoint(tmp_path / "step_1", global_step=1)
        model.decoder.final_layernorm.weight.data[3] += int(os.environ["RANK"])
        with pytest.raises(UnshardError, match=r"is saved, but .*final_layernorm.*allow_mismatch"):
            saver.save_checkpoint(tmp_path / "step_2", global_step=2, max_ckpt_to_keep=1)
        assert value_in(tmp_path / "step_1") == value_in(tmp_path / "step_2") == 1
        CheckpointManager(**keywords, allow_mismatch=True).save_checkpoint(tmp_path / "step_3")

    on_ranks(2, run)


def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    """The disk is copied before each rename, which is what a kill at that moment leaves."""

    def run():
        live, numbers, rename = tmp_path / "live", itertools.count(), os.rename
        manager(1).save_checkpoint(live / "actor")
        (live / "actor" / "notes.txt").write_text("mine")

        def copy_first(source, to):
            shutil.copytree(live, tmp_path / str(next(numbers)))
            return rename(source, to)

        with mock.patch.object(os, "rename", copy_first):
            manager(2).save_checkpoint(live / "actor")
        values = []
        for number in range(next(numbers)):
            left = tmp_path / str(number)
            again = shutil.copytree(left, tmp_path / f"again{number}")
            values.append(value_in(left / "actor"))
            manager(3).save_checkpoint(again / "actor")
            assert value_in(again / "actor") == 3
            assert os.listdir(again) == ["actor"]
            assert sorted(os.listdir(again / "actor")) == sorted(os.listdir(live / "actor"))
        assert (live / "actor" / "notes.txt").read_text() == "mine"
        return values

    (values,) = on_ranks(1, run)
    assert values == sorted(values) and set(values) == {1, 2} and len(values) > 5


def test_files_in_the_way_are_set_aside(tmp_path):
    for name in "huggingface/README.md", "model/mp_rank_00/model.pt":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("mine")

    def run():
        with pytest.warns(UserWarning, match="Files in the way"):
            manager(1).save_checkpoint(tmp_path)
        assert value_in(tmp_path) == 1

    on_ranks(1, run)
    assert [path.read_text() for path in tmp_path.glob(".replaced-*/**/*.*")] == ["mine"] * 2


def test_unfinished_damaged_and_newer_checkpoints_are_refused(tmp_path):
    def edit(**fields):
        return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    def run():
        manager(1).save_checkpoint(tmp_path / "good")
        for number, (name, change, cause) in enumerate(
            [
                (MANIFEST, Path.unlink, "unfinished checkpoint"),
                (MANIFEST, edit(format_version=2, files=None), "format_version 2.*Upgrade"),
                (MANIFEST, edit(format_version=None), "no valid format_version"),
                (MANIFEST, edit(files={"../good/x": 0}), "outside the checkpoint"),
                ("dist_ckpt/__0_0.distcp", lambda path: os.truncate(path, 9), "not whole.*__0_0"),
            ]
        ):
            copy = shutil.copytree(tmp_path / "good", tmp_path / str(number))
            change(copy / name)
            with pytest.raises(UnshardError, match=cause):
                value_in(copy)

    on_ranks(1, run)


def test_retention_never_takes_another_runs_checkpoint(tmp_path):
    """Runs of a sweep differ by a number too."""
    runs = {
        "warmup_steps=100/latest": 9000,
        "warmup_steps=200/latest": 50,
        "sft_epochs1/latest": 9000,
        "sft_epochs3/latest": 50,
        "decay_step_100/actor": 9000,
        "decay_step_200/actor": 200,
        "seed/1": 9000,
        "seed/2": 2,
    }

    def run():
        for name, step in runs.items():
            manager().save_checkpoint(tmp_path / name, global_step=step, max_ckpt_to_keep=1)

    on_ranks(1, run)
    assert all((tmp_path / name / MANIFEST).exists() for name in runs)


def test_ranks_agree_on_where_a_path_leads(tmp_path):
    def run():
        rank, saver = os.environ["RANK"], manager(1)
        (tmp_path / rank).mkdir()
        os.chdir(tmp_path / rank)
        os.environ["HOME"] = str(tmp_path)
        for call in saver.save_checkpoint, saver.load_checkpoint:
            for places in ["relative"], [tmp_path / "same", f"memory://{rank}"]:
                with pytest.raises(UnshardError, match="different places"):
                    call(*places)
        saver.save_checkpoint("~/actor" if int(rank) else "../actor")
        assert value_in(tmp_path / "actor") == 1

    on_ranks(2, run)
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "actor"]
    assert not os.listdir(tmp_path / "0")
