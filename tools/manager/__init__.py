"""Saving and resuming a Megatron job. The public name is `unshard.tools.CheckpointManager`."""
