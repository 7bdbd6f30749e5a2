"""What `CheckpointManager` does about old checkpoints and remote copies."""

import os
import warnings
from unittest import mock

import pytest

from support.buckets import server
from support.managers import CONFIG, FULL, MANIFEST, manager, on_ranks, value_in
from unshard.arch import UnshardError

pytestmark = pytest.mark.slow


def whole(root):
    return sorted(str(path.parent.relative_to(root)) for path in root.rglob(MANIFEST))


def test_retention_across_a_restart(tmp_path):
    def save(saver, run, step, role="actor", keep=2):
        saver.save_checkpoint(tmp_path / run / f"global_step_{step}" / role, None, step, keep)

    def first():
        actor = manager()
        for step in 1, 2, 3, 8, 9, 50:
            save(actor, "run2", step, keep=None)
        save(actor, "run1", 1)
        save(manager(role="critic"), "run2", 8, "critic")
        save(manager(role="critic"), "run2", 4)  # Whatever its folder is called.

    def second():
        actor = manager()
        with mock.patch("os.fsync", side_effect=FULL), pytest.raises(UnshardError):
            save(actor, "run2", 10, keep=1)
        assert whole(tmp_path) == before
        save(actor, "run2", 10)

    on_ranks(1, first)
    run = tmp_path / "run2"
    (run / "global_step_2/actor/notes.txt").write_text("mine")
    (run / "global_step_3/actor" / MANIFEST).unlink()
    (run / "global_step_5").symlink_to(tmp_path / "run1/global_step_1")
    before = whole(tmp_path)
    on_ranks(1, second)
    kept = "10/actor", "4/actor", "50/actor", "8/critic", "9/actor"
    assert whole(tmp_path) == ["run1/global_step_1/actor", *(f"run2/global_step_{k}" for k in kept)]
    assert not (run / "global_step_1").exists()
    assert os.listdir(run / "global_step_2/actor") == ["notes.txt"]
    assert (run / "global_step_3/actor/dist_ckpt/.metadata").exists()


def test_retention_where_paths_name_no_step(tmp_path):
    def run():
        manager().save_checkpoint(tmp_path / "exp1", global_step=1)
        saver = manager()
        for name in "exp2", "b", "a", "a":
            saver.save_checkpoint(tmp_path / name, global_step=2, max_ckpt_to_keep=2)

    on_ranks(1, run)
    assert whole(tmp_path) == ["a", "b", "exp1"]


@pytest.mark.parametrize("scheme", ["file", "memory", "s3"])
def test_remote_copies(scheme, tmp_path):
    from unshard.tools.manager import remote

    url = f"{scheme}://{tmp_path}/remote/actor"
    if scheme == "s3":
        url = f"{server().bucket()}/run[lr=1]/actor"
    local, elsewhere = tmp_path / "local", tmp_path / "elsewhere"

    def run():
        manager(1).save_checkpoint(local, url)
        assert value_in(elsewhere, url, del_local_after_load=True) == 1
        assert not elsewhere.exists()

        def no_shards(source, *rest, copy=remote.copy_file):
            if source.name == "__1_0.distcp":
                raise FULL
            copy(source, *rest)

        with mock.patch.object(remote, "copy_file", no_shards):
            for to in url, f"{url}2":
                with pytest.raises(UnshardError, match="is saved, but its upload"):
                    manager(2).save_checkpoint(local, to)
        with pytest.raises(UnshardError, match=r"neither .* holds a checkpoint"):
            value_in(elsewhere, f"{url}2")
        assert value_in(elsewhere, url, del_local_after_load=True) == 1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for copy in None, url, f"{url}2", f"file://{local}":
                assert value_in(local, copy, del_local_after_load=True) == 2
                assert (local / MANIFEST).exists()

        manager(3).save_checkpoint(local, url)
        assert value_in(local, url, del_local_after_load=True) == 3
        assert not local.exists()
        assert value_in(local, url) == 3
        return "\n".join(str(warning.message) for warning in caught)

    assert on_ranks(2, run)[0].count("holds no whole copy") == 2


def test_a_checkpoint_whose_shards_were_pruned_loads_its_hf_model(tmp_path):
    from unshard.tools import CheckpointManager

    def run():
        parts = ["model", "hf_model"]
        saver = CheckpointManager(
            model=manager(1).model, hf_config=CONFIG, checkpoint_contents=parts
        )
        saver.save_checkpoint(tmp_path)
        for path in (tmp_path / "dist_ckpt").iterdir():
            path.unlink()
        assert value_in(tmp_path) == 1

    on_ranks(1, run)
