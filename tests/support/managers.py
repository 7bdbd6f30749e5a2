"""Checkpoint managers around a one-layer model, for the tests of their files."""

import errno

from support.families import TINY

CONFIG = TINY["qwen2"] | {"num_hidden_layers": 1}
MANIFEST = "unshard_checkpoint.json"
FULL = OSError(errno.ENOSPC, "No space left on device")


def on_ranks(world, fn, *args):
    # Imported before the fork, so that the ranks inherit them, and no sooner, for the quick run.
    import unshard.tools.manager.manager  # noqa: F401
    from support import megatron
    from support.ranks import run_ranks

    def run():
        megatron.init_parallel(tp=world)
        return fn(*args)

    return run_ranks(world, run, timeout=60)


def manager(value=0, role="actor", config=CONFIG):
    """A manager whose model has this value in every weight."""
    from support import megatron
    from unshard.tools import CheckpointManager

    (model,) = megatron.build_model(config, value_head=role == "critic")
    for parameter in model.parameters():
        parameter.data.fill_(value)
    made = CheckpointManager(
        model=model, hf_config=config, role=role, checkpoint_contents=["model"]
    )
    made.model = model
    return made


def value_in(path, *args, **keywords):
    reader = manager(-1)
    reader.load_checkpoint(path, *args, **keywords)
    (value,) = {x for p in reader.model.parameters() for x in p.unique().tolist()}
    return value
