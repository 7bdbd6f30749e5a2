"""What `CheckpointManager` makes up for in particular releases of megatron-core."""

import errno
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
