"""What `CheckpointManager` makes up for in particular releases of megatron-core."""

import errno
import time
import traceback
from unittest import mock

import pytest
from peers.stacks import OLDEST, megatron_core

from support.families import TINY
from support.trainer_stacks import MEGATRON_LM
from unshard.arch import UnshardError

pytestmark = pytest.mark.slow


def fill_the_disk(path, steps):
    import torch
    from peers import training

    from unshard.tools import CheckpointManager

    manager = CheckpointManager(model=training.build(TINY["qwen2"]), hf_config=TINY["qwen2"])
    full = OSError(errno.ENOSPC, "No space left on device")
    for step in steps:
        if torch.distributed.get_rank() == 0:
            mock.patch(step, side_effect=full).start()
        with pytest.raises(UnshardError, match="No space left"):
            manager.save_checkpoint(path)
        mock.patch.stopall()
    manager.save_checkpoint(path)


SAVER = "megatron.core.dist_checkpointing.serialization"


@pytest.mark.parametrize(
    ("stack", "step"),
    [
        (megatron_core("0.18.2"), f"{SAVER}.save_common"),
        (MEGATRON_LM, "torch.distributed.checkpoint.filesystem._write_item"),
    ],
    ids=["0.18", "newest"],
)
def test_a_full_disk_on_one_rank_is_raised_on_all(stack, step, tmp_path):
    stack.run(fill_the_disk, tmp_path / "actor", (step, f"{SAVER}.save_config"), tp=2, timeout=60)


def stall_one_rank(path):
    """Rank 1 opens its shards only once rank 0 waits at the store, which is in no collective."""
    import torch.distributed as dist
    from peers import training
    from torch.distributed.checkpoint.filesystem import FileSystem

    from unshard.tools import CheckpointManager

    manager = CheckpointManager(
        model=training.build(TINY["qwen2"]), hf_config=TINY["qwen2"], checkpoint_contents=["model"]
    )
    waiting, stalled = path.with_name("waiting"), path.with_name("stalled")
    store = dist.distributed_c10d._get_default_store()

    def wait(*args):
        waiting.touch()
        store.wait(*args)
        waiting.unlink()

    def stalling(function):
        def run(*args, **keywords):
            if any(str(arg).endswith(".distcp") for arg in args) and is_for_tensors():
                stalled.touch()
                while not waiting.exists():
                    time.sleep(0.01)
            return function(*args, **keywords)

        return run

    def is_for_tensors():
        return "load_common_state_dict" not in (frame.name for frame in traceback.extract_stack())

    if dist.get_rank() == 0:
        watched = mock.Mock(wraps=store, wait=wait)
        mock.patch.object(dist.distributed_c10d, "_get_default_store", lambda: watched).start()
    else:
        mock.patch("builtins.open", stalling(open)).start()
        mock.patch.object(FileSystem, "create_stream", stalling(FileSystem.create_stream)).start()
    for work in (manager.save_checkpoint, manager.load_checkpoint):
        work(path)
        if dist.get_rank() == 1:
            assert stalled.exists()
            stalled.unlink()


@pytest.mark.parametrize("stack", [megatron_core("0.16.1"), MEGATRON_LM], ids=["0.16", "newest"])
def test_no_rank_waits_in_a_collective_for_anothers_shards(stack, tmp_path):
    stack.run(stall_one_rank, tmp_path / "actor", tp=2, timeout=60)


def decays_around_a_load(path):
    from peers import training

    from unshard.tools import CheckpointManager

    models = training.build(TINY["qwen2"])
    # As in the local layer spec, a layer now starts with its norm, and so does the second stage.
    modules = models[0].module.decoder.layers[0].self_attention._modules
    modules["linear_proj"] = modules.pop("linear_proj")
    models, optimizer = training.with_optimizer(models)
    manager = CheckpointManager(model=models, hf_config=TINY["qwen2"], optimizer=optimizer)
    training.step(models, optimizer)
    before = [group["wd_mult"] for group in optimizer.param_groups]
    manager.save_checkpoint(path)
    manager.load_checkpoint(path)
    return before, [group["wd_mult"] for group in optimizer.param_groups]


def test_each_stage_keeps_its_own_weight_decays(tmp_path):
    first, second = OLDEST.run(decays_around_a_load, tmp_path / "actor", pp=2)
    assert first == ([1, 0], [1, 0])
    assert second == ([0, 1], [0, 1])
